"""Packing and neighbours on the first GPU, which must be idle: python benchmarks/sharing_gpu.py [--fake]

Packing: eight small models under `tacl up` with default settings, against a shell that starts them all. In its first
round tacl knows nothing of them. Neighbours: each of two small models beside a guaranteed leg that is half idle.

It needs PyTorch and redis-server, and changes no setting of the GPU. With --fake, the simulated H100 of the tests
takes the place of the GPU and of PyTorch; all of tacl is real, but the figures are those of a model.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import structlog
from live import OrderedWorker, start_all, tacl_up, update_all, wait_for

from tacl_workers.devices import nvml

TESTS = Path(__file__).parents[1] / "tests"
EPOCHS, IDLE_S = 8, 0.04
# By kind, the steps of an epoch.
SMALL = {"mlp": 500, "cnn": 250}

# Both define `step`, `save` and `load`, for the `kind` of model.
ON_PYTORCH = """
import torch
from torch import nn
torch.set_num_threads(1)
if kind == "cnn":
    layers = [m for c in (3, *[64] * 9) for m in (nn.Conv2d(c, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU())]
    model, x = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()), torch.randn(64, 3, 32, 32)
else:
    depth, width, batch = (4, 1024, 1024) if kind == "mlp" else (24, 2048, 32768)
    model = nn.Sequential(*[m for _ in range(depth) for m in (nn.Linear(width, width), nn.ReLU())])
    x = torch.randn(batch, width)
model, x = model.cuda(), x.cuda()
y, optimizer = torch.randint(0, 10, (len(x),), device="cuda"), torch.optim.AdamW(model.parameters(), 1e-5)
def save(folder): torch.save([model.state_dict(), optimizer.state_dict()], folder / "state.pt")
def load(folder):
    weights, moments = torch.load(folder / "state.pt")
    model.load_state_dict(weights); optimizer.load_state_dict(moments)
def share(): tacl.share(model, optimizer)
def step():
    with torch.autocast("cuda", torch.bfloat16):
        loss = nn.functional.cross_entropy(model(x), y)
    optimizer.zero_grad(); loss.backward(); optimizer.step(); loss.item()
"""
ON_FAKE = """
import fake_gpu
from tacl.hook import pacing
time.sleep(2)  # As for importing PyTorch.
gpu, pacer = fake_gpu.Context({"mlp": "mlp", "cnn": "resnet18", "large": "resnet50"}[kind], 1500), pacing.current()
def save(folder): (folder / "state").write_text(kind)
def load(folder): pass
def share(): pacer.device = gpu; pacer.begin()
def step():
    if pacer: pacer.step(ends_batch=False)
    gpu.launch()
    if pacer: pacer.step(ends_batch=True, then_idle=True)
    gpu.finish()
"""
PACKED = f"""
import os, pathlib, sys, time, tacl
kind = sys.argv[1]
{{model}}
for epoch in tacl.epochs({EPOCHS}, save=save, load=load):
    for _ in range(int(sys.argv[2])):
        step()
save(pathlib.Path(os.environ.get("TACL_OUT") or sys.argv[3]))
"""
# It notes the time of each step's end, until it finds "NAME.stop".
PACED = """
import json, os, pathlib, time, tacl
own = json.load(open(os.environ["TACL_PARAMS"]))
kind = own["kind"]
{model}
share()
with open(own["name"], "w", buffering=1) as notes:
    while not os.path.exists(own["name"] + ".stop"):
        step()
        print(time.monotonic(), file=notes)
        if own["idle_s"]: time.sleep(own["idle_s"])
save(pathlib.Path(os.environ["TACL_OUT"]))
"""


def packing(folder: Path, model: str, scale: float) -> None:
    (folder / "train.py").write_text(PACKED.format(model=model))
    gpu, commands, text = nvml.find_gpus()[0][0], {}, 'scheduler.listen = ""\nworker.gpus = [0]\n'
    for name, kind in ((f"{kind}{number}", kind) for kind in SMALL for number in range(4)):
        (folder / name).mkdir()
        commands[name] = [sys.executable, "train.py", kind, str(round(scale * SMALL[kind])), name]
        settings = f'command = {json.dumps(commands[name])}, device = "gpu", epochs = {EPOCHS}, within = "30m"'
        text += f"models.{name} = {{ {settings} }}\n"
    (folder / "tacl.toml").write_text(text)

    def measured(name: str, work: Callable[[], None]) -> tuple[float, float]:
        began_s, began_j = time.monotonic(), gpu.energy_j()
        work()
        took_s, joules = time.monotonic() - began_s, gpu.energy_j() - began_j
        print(f"{name:20} {took_s:6.1f} s {joules:8.0f} J", flush=True)
        return took_s, joules

    start_all(folder, [[*commands["cnn0"][:3], "1", "cnn0"]])  # So that both ways find the libraries in the cache.
    shell_s, shell_j = measured("all from a shell", lambda: start_all(folder, list(commands.values())))
    with tacl_up(folder) as client:
        for number in (1, 2):
            took_s, joules = measured(f"tacl, round {number}", lambda: update_all(client, list(commands)))
    print(f"packed: {joules / shell_j:.2f} times the shell's joules, and {took_s / shell_s:.2f} times its time")


def neighbours(folder: Path, model: str, scale: float) -> None:
    (folder / "train.py").write_text(PACED.format(model=model))

    def ends_s(name: str) -> list[float]:
        return (
            [float(line) for line in (folder / name).read_text().split("\n")[:-1]] if (folder / name).exists() else []
        )

    def steps_per_s(seconds: float, *names: str) -> list[float]:
        began_s = time.monotonic()
        time.sleep(seconds)
        steps = [[end_s for end_s in ends_s(name) if end_s > began_s] for name in names]
        return [(len(each) - 1) / (each[-1] - each[0]) if len(each) > 1 else 0.0 for each in steps]

    with ExitStack() as stack:
        worker = OrderedWorker(folder, "gpus = [0], cpu_workers = 0", stack)
        for kind in SMALL:
            large = f"large-beside-{kind}"
            worker.send({"name": kind, "kind": kind, "idle_s": 0}, guaranteed=False, memory_gb=3)
            wait_for(lambda kind=kind: len(ends_s(kind)) > 100)
            (own_speed,) = steps_per_s(5 * scale, kind)
            worker.send({"name": large, "kind": "large", "idle_s": IDLE_S}, guaranteed=True, memory_gb=12)
            # The neighbour stands still until the guaranteed leg has its baseline.
            wait_for(lambda kind=kind, large=large: ends_s(large) and ends_s(kind)[-1] > ends_s(large)[0])
            beside, speed = steps_per_s(30 * scale, large, kind)
            (folder / f"{kind}.stop").touch()
            time.sleep(1)
            (alone,) = steps_per_s(10 * scale, large)
            (folder / f"{large}.stop").touch()
            time.sleep(2)
            print(
                f"{kind} as a neighbour: {speed / own_speed:.0%} of its own speed; the guaranteed batch of "
                f"{1000 / alone:.0f} ms takes {alone / beside - 1:+.1%}",
                flush=True,
            )


def plug_in_fake(folder: Path) -> None:
    """For this process, and as `pynvml` for those that it starts."""
    sys.path.append(str(TESTS))
    import fake_nvml

    (folder / "pynvml.py").symlink_to(fake_nvml.__file__)
    (folder / "fake_gpu.py").symlink_to(TESTS / "fake_gpu.py")
    os.environ.update(FAKE_NVML=str(folder / "boards.json"), PYTHONPATH=str(folder))
    fake_nvml.plug(fake_nvml.board("h100", f"simulated-{os.getpid()}", simulated=True))
    nvml.pynvml = fake_nvml


def main() -> None:
    parts = {"packing": packing, "neighbours": neighbours}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fake", action="store_true", help="simulate the GPU")
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--scale", type=float, default=1.0, help="of the work, for a shorter run")
    options = parser.parse_args()
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("warning"))
    with tempfile.TemporaryDirectory() as name:
        if options.fake:
            plug_in_fake(Path(name))
        if not (gpus := nvml.find_gpus()[0]):
            sys.exit("NVML finds no GPU on this machine; --fake simulates one")
        print(f"{'a simulated ' * options.fake}{gpus[0].name}, load {os.getloadavg()[0]:.1f}")
        for part in [options.only] if options.only else parts:
            (folder := Path(name, part)).mkdir()
            parts[part](folder, ON_FAKE if options.fake else ON_PYTORCH, options.scale)


if __name__ == "__main__":
    main()
