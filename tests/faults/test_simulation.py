"""A quick share of the fault simulation. `python benchmarks/faults.py` runs all of it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

COMMAND = Path(__file__).parents[2] / "benchmarks/faults.py"
pytestmark = pytest.mark.timeout(900)


def simulate(*words):
    # Linux shares the cores between sessions, so in a session of its own it is not the last test to end.
    command = [sys.executable, COMMAND, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, start_new_session=True)


def test_the_promises_hold():
    result = simulate("--seeds", 120)
    assert result.returncode == 0, result.stdout + result.stderr
    assert int(re.search(r"0 failed: (\d+) versions", result.stdout)[1]) > 120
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


PROMISES = {
    "lease": "fencing",
    "never-live": "only a decision makes a candidate live",
    "learnt-data": "data is learnt once",
    "counted-joules": "joules count once",
}


@pytest.fixture(scope="module")
def sabotaged():
    return simulate("--without", *PROMISES, "--seeds", 500)


@pytest.mark.parametrize(("safeguard", "promise"), PROMISES.items())
def test_it_fails_without_a_safeguard_and_names_the_seed(sabotaged, safeguard, promise):
    failure = rf"^without {safeguard}, seed (\d+): {promise}: .*\n.* --seed \1 --without {safeguard}\n"
    assert sabotaged.returncode == 1 and re.search(failure, sabotaged.stdout, re.MULTILINE), sabotaged
