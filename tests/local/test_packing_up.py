"""The real scheduler packs a real worker, with default settings and trainers that make no call."""

import json

from support import eventually
from tacl.client import Client

MODELS = ("a", "b", "c")
CONFIG = 'redis = "{url}"\nscheduler.listen = ""\nworker = {{ gpus = [], memory = "300MB" }}\n' + "".join(
    f'models.{name} = {{{{ command = "python -S train.py {name}", within = "30m", retries = 0 }}}}\n' for name in MODELS
)
# It mostly waits. While "hold" is there it stays, and takes much memory once it finds "grow-NAME".
TRAINER = """
import os, sys, time
from pathlib import Path

name, ballast = sys.argv[1], b""
Path(f"in-{name}").touch()
time.sleep(0.5)
while Path("hold").exists():
    if not ballast and Path(f"grow-{name}").exists():
        ballast = b"x" * 300_000_000
    time.sleep(0.05)
Path(f"in-{name}").unlink()
Path(os.environ["TACL_OUT"], "model").write_text("weights")
"""


def test_known_models_run_at_once_and_one_that_outgrows_its_company_is_tried_alone(project, real_redis):
    folder, client = project.folder, Client(redis=real_redis.url)
    (folder / "tacl.toml").write_text(CONFIG.format(url=real_redis.url))
    (folder / "train.py").write_text(TRAINER)
    project.up("--workers", "1")
    assert [client.wait(request, 200).version for request in [client.submit(name) for name in MODELS]] == [1] * 3

    (folder / "hold").touch()
    requests = [client.submit(name) for name in MODELS]
    eventually(lambda: all((folder / f"in-{name}").exists() for name in MODELS))
    (folder / "grow-c").touch()
    eventually(lambda: project.said("leg out of memory"))
    (folder / "hold").unlink()
    assert [client.wait(request, 200).version for request in requests] == [2] * 3
    legs = json.loads(project.tacl("explain", requests[2], "--json").stdout)["legs"]
    assert [leg["result"] for leg in legs] == ["out_of_memory", "finished"]
