"""A quick share of the fault simulation. `python benchmarks/faults.py` runs all of it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

COMMAND = Path(__file__).parents[2] / "benchmarks/faults.py"


def simulate(*words):
    return subprocess.run([sys.executable, COMMAND, *map(str, words)], capture_output=True, text=True)


@pytest.mark.parametrize("first", [0, 60])
def test_the_promises_hold(first):
    result = simulate("--first", first, "--seeds", 60)
    assert result.returncode == 0, result.stdout + result.stderr
    assert int(re.search(r"0 failed: (\d+) versions", result.stdout)[1]) > 60
    assert all(
        re.search(rf"[1-9]\d*  \({each}", result.stdout)
        for each in (
            "members",
            "legs beside",
            "upgrades",
            "packed",
            "pools",
            "versions with an upstream",
            "promotions by a person",
            "promotions by a canary",
        )
    )


def test_a_seed_replays_the_same_run():
    # A provenance file is named after its content, which has the run's temporary folder in it.
    varying = r"/\S*tmp\w+|provenance/\w+|[\d.]+ s of one core"
    first, second = (re.sub(varying, "", simulate("--seed", 19).stdout) for _ in range(2))
    assert first == second and "FAULT" in first and "Version(" in first


@pytest.mark.parametrize(
    ("safeguard", "promise"),
    [
        ("lease", "fencing"),
        ("never-live", "only a decision makes a candidate live"),
        ("learnt-data", "data is learnt once"),
        ("counted-joules", "joules count once"),
    ],
)
def test_it_fails_without_a_safeguard_and_names_the_seed(safeguard, promise):
    result = simulate("--without", safeguard, "--seeds", 500)
    assert result.returncode == 1 and re.match(rf"seed (\d+): {promise}: .*\n.* --seed \1\n", result.stdout), result
