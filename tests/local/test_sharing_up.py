"""The real scheduler with a real worker that shares."""

import json

from support import eventually
from tacl.bus import Bus
from tacl.bus.log import Log
from tacl.client import Client

CONFIG = """
redis = "{url}"
scheduler = {{ listen = "" }}
worker = {{ gpus = [], neighbours = 1, most_legs = 1 }}
models.patient = {{ command = "python train.py patient", epochs = 3 }}
models.bounded = {{ command = "python train.py bounded", epochs = 3 }}
"""
# It notes its process, and stays in its second epoch while a file of its name is there.
TRAINER = """
import os, sys, time
from pathlib import Path
import tacl

name = sys.argv[1]
for epoch in tacl.epochs(save=lambda folder: (folder / "state").touch(), load=lambda folder: None):
    with open(f"{name}.pids", "a") as pids:
        print(os.getpid(), file=pids)
    tacl.pace()
    while epoch == 1 and Path(name).exists():
        time.sleep(0.01)
        tacl.pace()
Path(os.environ["TACL_OUT"], "model").write_text("weights")
"""


def test_a_leg_makes_room_for_a_bound_and_is_upgraded_in_the_same_process(project, real_redis):
    folder, client, log = project.folder, Client(redis=real_redis.url), Log(Bus(real_redis.url).connection)
    (folder / "tacl.toml").write_text(CONFIG.format(url=real_redis.url))
    (folder / "train.py").write_text(TRAINER)
    project.up("--workers", "1")

    def pids(name):
        return (folder / f"{name}.pids").read_text().split()

    def attempt(request):
        return log.latest_segment().state_after().updates[request].attempt

    for name in ("patient", "bounded"):  # What each needs alone is learnt first.
        assert client.wait(client.submit(name), 200).version == 1
        (folder / name).touch()
    patient = client.submit("patient")
    eventually(lambda: len(pids("patient")) == 5)
    # A bound that has passed leaves no slack, so the leg is guaranteed however fast the machine is.
    bounded = client.submit("bounded", within=0.001)
    eventually(lambda: len(pids("bounded")) == 5)
    assert attempt(bounded).leg.guaranteed and attempt(patient).borrowed
    eventually(lambda: [each["share"] is not None for each in project.status()["updates"]] == [False, True])

    (folder / "bounded").unlink()
    assert client.wait(bounded, 200).version == 2
    eventually(lambda: not attempt(patient).borrowed)
    (folder / "patient").unlink()
    assert client.wait(patient, 200).version == 2
    [leg] = json.loads(project.tacl("explain", patient, "--json").stdout)["legs"]
    assert leg["result"] == "finished" and len(set(pids("patient")[3:])) == 1
