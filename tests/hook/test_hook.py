"""The hook outside tacl, and an update that the scheduler's own machine moves between two real workers."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import tacl
from support import eventually
from tacl import machine
from tacl.bus.messages import message
from tacl.core import events
from tacl.core.domain import ModelPolicy
from tacl.core.instructions import Pin, Publish, Send
from tacl.store.records import Pinning
from worker_rig import rigged

NUMPY = """
import os, random, numpy as np, tacl
np.random.seed(0); random.seed(0)
x = np.random.randn(64, 5); y = x @ np.arange(5)
weights, velocity = np.zeros(5), np.zeros(5)
def save(folder):
    np.save(folder / "state", [weights, velocity]); random.random(); np.random.rand()
def load(folder):
    weights[:], velocity[:] = np.load(folder / "state.npy")
for epoch in tacl.epochs(6, save=save, load=load):
    for batch in np.reshape(random.sample(range(64), 64), (8, 8)):
        dropped = x[batch] * (np.random.rand(8, 5) > 0.2)
        velocity[:] = 0.9 * velocity + dropped.T @ (dropped @ weights - y[batch]) / 8
        weights -= 0.01 * velocity
weights.tofile(os.environ["TACL_OUT"] + "/weights")
"""

TORCH = """
import os, torch, tacl
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
torch.manual_seed(0); torch.set_num_threads(1)
x = torch.randn(64, 5)
batches = DataLoader(TensorDataset(x, x.sum(1, keepdim=True)), batch_size=8, shuffle=True)
model = nn.Sequential(nn.Linear(5, 16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
def save(folder):
    torch.save([model.state_dict(), optimizer.state_dict()], folder / "state")
def load(folder):
    for part, state in zip([model, optimizer], torch.load(folder / "state")): part.load_state_dict(state)
for epoch in tacl.epochs(6, save=save, load=load):
    for inputs, targets in batches:
        optimizer.zero_grad(); nn.functional.mse_loss(model(inputs), targets).backward(); optimizer.step()
nn.utils.parameters_to_vector(model.parameters()).detach().numpy().tofile(os.environ["TACL_OUT"] + "/weights")
"""


def test_outside_tacl_it_is_a_plain_loop(capsys):
    assert list(tacl.epochs(3, save=pytest.fail, load=pytest.fail)) == [0, 1, 2]
    assert list(tacl.epochs(save=pytest.fail, load=pytest.fail)) == [0]
    assert "runs one epoch" in capsys.readouterr().err


def test_importing_tacl_needs_only_the_standard_library():
    script = "import sys, tacl; print(*{name.partition('.')[0] for name in sys.modules} - sys.stdlib_module_names)"
    loaded = subprocess.check_output([sys.executable, "-S", "-c", script], cwd=Path(tacl.__file__).parents[1])
    assert set(loaded.split()) == {b"__main__", b"tacl"}
    assert tacl.Client.__name__ == "Client"


@pytest.mark.parametrize(
    "script",
    [NUMPY, pytest.param(TORCH, marks=pytest.mark.skipif(not find_spec("torch"), reason="needs torch"))],
    ids=["numpy", "torch"],
)
def test_a_moved_update_ends_with_the_weights_of_an_unbroken_run(tmp_path, fake_redis_url, monkeypatch, script):
    command = [sys.executable, "-c", script]
    subprocess.run(command, env=os.environ | {"TACL_OUT": str(tmp_path)}, check=True)
    state, applied, legs, published = machine.State(), [], [], []

    def log(*more):
        rig.bus.append(*map(message, more))

    def carry_out():
        rig.events()
        for entry in rig.messages[len(applied) :]:
            applied.append(entry)
            for todo in machine.apply(state, events.Entry(entry.id, len(applied), entry.event)):
                if isinstance(todo, Pin):
                    rig.store.pin(Pinning(todo.update, 0, None))
                    log(events.Pinned(todo.update))
                elif isinstance(todo, Send):
                    legs.append(todo.order)
                    rig.send(todo.order, [worker.id for worker in rig.workers].index(todo.worker))
                elif isinstance(todo, Publish):
                    published.append(todo)
        return state.updates["u"]

    with rigged(tmp_path, fake_redis_url, monkeypatch) as rig:
        rig.start(workers=2, command=command)
        log(events.Configured({"m": ModelPolicy(epochs=6)}), events.Requested("u", "m"))
        for worker, until in zip(rig.workers, (2, 6), strict=True):
            log(events.StartProposed("u", (worker.id,), None, until))
            eventually(lambda until=until: (carry_out().attempt, carry_out().epochs_done) == (None, until))
        assert [(leg.workers, leg.first_epoch) for leg in legs] == [(("host-cpu0",), 0), (("host-cpu1",), 2)]
        assert (rig.output(published[0]) / "weights").read_bytes() == (tmp_path / "weights").read_bytes()
