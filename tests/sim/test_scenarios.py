import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tacl.errors import TaclError
from tacl_ops.simulator import report as reports
from tacl_ops.simulator.folder import read_scenario, write_scenario
from tacl_ops.simulator.ledger import LedgerRow, SimulationLedger
from tacl_ops.simulator.policies import BUILT_IN, make_policy, run_policies
from tacl_ops.simulator.reference import reference_day

EXAMPLES = Path(__file__).parents[2] / "examples"
REQUESTS = "id,profile,arrival_s,samples,epochs,bound_s\n"
PROFILES = "profile,class,seconds_per_sample,watts,memory_gb_per_sample\n"


def tacl_simulate(*arguments, cwd):
    command = [sys.executable, "-m", "tacl_ops", "simulate", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"profiles": PROFILES + "net,fast,1,99,2"}, 'line 2: request "a" fits no worker: it needs 20 GB on fast'),
        ({"workers": "class,count,memory_gb\nfast,0,16\nslow,0,8"}, 'request "a" fits no worker'),
        ({"requests": REQUESTS + "a,Net,0,1,1,1"}, 'request "a" names profile "Net"'),
        ({"requests": REQUESTS + "a,net,0,1,1,1\na,net,0,1,1,1"}, "line 3: the same id as on line 2"),
        ({"requests": REQUESTS + "a+b,net,0,1,1,1"}, "id: 'a\\+b'"),
        ({"requests": REQUESTS + "=cmd(),net,0,1,1,1"}, "must start with a letter or digit"),
        ({"requests": REQUESTS + "a,net,0,1,0,1"}, "epochs: expected a whole number >= 1"),
        ({"requests": REQUESTS}, "has no rows"),
        ({"profiles": PROFILES + "net,quick,1,99,0"}, 'no class "quick"'),
        ({"profiles": PROFILES + "net,fast,1,10,0"}, "below the 50 idle watts"),
        ({"profiles": PROFILES + "net,fast,0,99,0"}, "would take no time"),
        ({"scenario": "handover = 3"}, 'did you mean "handover_s"'),
        ({"scenario": 'penalty = "steep"'}, "'steep' is not one of"),
        ({"tariff": "start_s,price\n60,1"}, "no price before start_s = 60"),
        ({"tariff": "start_s,price\n0,1\n60,"}, "line 3: price: the cell is empty"),
    ],
)
def test_a_wrong_scenario_is_refused_by_name(scenario_of, files, message):
    with pytest.raises(TaclError, match=message):
        scenario_of(**files)


@pytest.mark.parametrize("name", ["quickest", "no_such_module:decide", "math:absent", "math:pi"])
def test_a_wrong_policy_is_refused_by_name(name, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(TaclError, match=name):
        make_policy(name, 0)


def test_a_written_scenario_reads_back_and_overwrites_nothing(scenario_of, tmp_path_factory):
    for scenario in (reference_day(), scenario_of(tariff="start_s,price\n0,1.125\n60,-2")):
        folder = tmp_path_factory.mktemp("copies") / scenario.name
        write_scenario(scenario, folder)
        assert read_scenario(folder) == scenario
        with pytest.raises(TaclError, match="not empty"):
            write_scenario(scenario, folder)


def test_the_command_sets_all_policies_side_by_side(scenario_of, tmp_path):
    scenario_of()
    done = tacl_simulate(".", "--out", "out", "--compare", "all", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert (summary["policy"], tuple(summary["policies"])) == ("tacl", BUILT_IN)
    own, fastest = summary["policies"]["tacl"], summary["policies"]["fastest"]
    assert own["late"] == 0 and own["wh_per_request"] < fastest["wh_per_request"] == 5
    assert (tmp_path / "out/legs.csv").read_text().startswith("requests,worker,power_limit_w,start_s,end_s,epochs\na,")


def test_the_example_policy_runs_on_the_built_in_day(tmp_path):
    done = tacl_simulate("--policy", "policy:decide", "--compare", "random", "--out", tmp_path, cwd=EXAMPLES)
    assert done.returncode == 0, done.stderr
    own, random = json.loads((tmp_path / "summary.json").read_text())["policies"].values()
    assert own["requests"] == 300 and own["late"] < random["late"] / 5


def test_names_stay_text_in_the_report_and_it_loads_nothing(scenario_of, tmp_path):
    scenario = scenario_of(requests="id,model,profile,arrival_s,samples,epochs,bound_s\na<script>,<b>m,net,0,1,1,0")
    reports.write(tmp_path, scenario, {"<img>": run_policies(scenario, ["random"], 0)["random"]}, 0)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "a&lt;script&gt; of &lt;b&gt;m" in page
    assert not re.search(r"<script|<img|<link|https?:|url\(", page)


@pytest.mark.parametrize("workers", [2, 10_000])
def test_the_report_stays_small(scenario_of, tmp_path, workers):
    scenario = scenario_of(workers=f"class,count,memory_gb\nfast,{workers},16\nslow,0,8")
    ledger = [LedgerRow("a", f"fast-{n % workers + 1}", None, n, n + 1, 1) for n in range(30_000)]
    reports.write(tmp_path, scenario, {"tacl": SimulationLedger(ledger)}, 0)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert 100 < page.count("<rect") <= 6000 and len(page) < 1_000_000
