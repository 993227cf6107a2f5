import pytest

from tacl_ops.simulator.folder import read_scenario

SMALL = {
    "scenario": "handover_s = 7",
    "workers": "class,count,memory_gb,idle_watts\nfast,1,16,50\nslow,1,8,0",
    "profiles": "profile,class,power_limit_w,seconds_per_sample,seconds_per_epoch,watts,memory_gb\n"
    "net,fast,,1,0,350,4\nnet,fast,200,1.5,0,200,4\nnet,slow,,4,0,36,4",
    "requests": "id,profile,arrival_s,samples,epochs,bound_s\na,net,5,10,6,100",
}


@pytest.fixture
def scenario_of(tmp_path):
    """Write a small scenario into `tmp_path`, with any of its files replaced, and read it."""

    def write_and_read(**files):
        for name, text in (SMALL | files).items():
            (tmp_path / f"{name}.{'toml' if name == 'scenario' else 'csv'}").write_text(text, encoding="utf-8")
        return read_scenario(tmp_path)

    return write_and_read
