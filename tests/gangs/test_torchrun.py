"""A real gang: three `tacl worker` processes, torchrun and gloo."""

import json
import os
import runpy
import sys
from importlib.util import find_spec

import pytest

from manual import ROOT
from support import eventually
from tacl.bus import Bus
from tacl.bus.log import Log
from tacl.client import Client

pytestmark = pytest.mark.skipif(not find_spec("torch"), reason="needs torch")

CONFIG = """
redis = "{url}"
scheduler = {{ listen = "", worker_timeout = "5s" }}
worker = {{ gpus = [], cpu_class = "cpu", memory = "8GB" }}

[models.digits]
data = "data"
command = "python train.py"
train_on = "all"
within = "10m"
epochs = 8
workers = 2
checkpoint_every = 0
"""
# The example, with the second rank held in epoch 5 while a file "hold" is there.
HOLD = """    while epoch == 5 and dist.get_rank() == 1 and os.path.exists("hold"):
        Path("held").touch()
        __import__("time").sleep(0.05)
    shard.set_epoch(epoch)
"""


def test_it_trains_loses_a_member_resumes_exactly_and_publishes_once(project, real_redis, monkeypatch):
    folder, store, client = project.folder, project.model("digits"), Client(redis=real_redis.url)
    (folder / "tacl.toml").write_text(CONFIG.format(url=real_redis.url))
    script = (ROOT / "examples/gang/train.py").read_text().replace('os.environ["TACL_BASE"]', "None")
    (folder / "train.py").write_text(script.replace("    shard.set_epoch(epoch)\n", HOLD))
    monkeypatch.setattr(sys, "argv", ["digits.py", str(folder / "data"), "0"])
    runpy.run_path(str(ROOT / "examples/digits.py"))
    os.utime(folder / "data/batch-0.csv", (1e9, 1e9))
    (folder / "hold").touch()
    project.start("scheduler")
    workers = {f"{name}-cpu0": project.start("worker", "--name", name) for name in "abc"}

    def update():
        return Log(Bus(real_redis.url).connection).latest_segment().state_after().updates[request]

    request = client.submit("digits")
    eventually(lambda: (folder / "held").exists() and update().checkpoint, 200)
    first = update().attempt.leg
    workers[first.workers[1]].kill()
    (folder / "hold").unlink()
    outcome = client.wait(request, 200)
    assert (outcome.status, outcome.version) == ("published", 1) and outcome.metrics["training_accuracy"] > 0.9
    resumed = (folder / "models/digits/current/model.pt").read_bytes()

    assert client.wait(client.submit("digits"), 200).version == 2
    assert (folder / "models/digits/current/model.pt").read_bytes() == resumed, "an unbroken run ends the same"
    assert {log.attempt.partition("-rank")[2] for log in store.logs(request)} == {"", "1"}
    legs = json.loads(project.tacl("explain", request, "--json").stdout)["legs"]
    assert legs[-1]["first_epoch"] > 0 and first.workers[1] not in legs[-1]["workers"]
