"""Two schedulers, two watchers and three workers, each started again when it dies, as systemd would."""

import json
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from redis_servers import Replicated
from support import eventually

HERE = Path(__file__).parent
# Faults of a few seconds then outlast leases.
SHORT_LEASES = 'lease = "2s"\nworker_timeout = "4s"'


def settings(url, leases, worker, pause_s):
    plain = f'command = ["sh", "{HERE}/plain.sh"]'
    hooked = f'command = ["{sys.executable}", "{HERE}/hooked.py"]\nepochs = 6\ncheckpoint_every = "0.1s"'
    data = 'train_on = "new"\ndata = '
    models = {
        "files": f'{plain}\nenv.PAUSE_S = "{3 * pause_s}"\n{data}"data/files"',
        "lines": f'{hooked}\nenv.PAUSE_S = "{pause_s}"\n{data}"data/lines.csv"',
        "asked": f'{plain}\nenv.PAUSE_S = "{pause_s}"',
    }
    tables = (f'[models.{name}]\n{own}\nwithin = "1m"\nretries = 50\nkeep = 100000\n' for name, own in models.items())
    return f'redis = "{url}"\n[scheduler]\nlisten = ""\n{leases}\n[worker]\nname = "{worker}"\n{"".join(tables)}'


class Daemon:
    def __init__(self, folder, command, name):
        self.name, self.log = name, folder / f"{name}.log"
        self._command = [sys.executable, "-m", "tacl_ops", command, "--config", str(folder / f"{name}.toml")]
        self.is_frozen = False
        self.start()

    def start(self):
        with self.log.open("a") as log:
            self.process = psutil.Popen(
                self._command, stdout=log, stderr=log, env=os.environ | {"OMP_NUM_THREADS": "1"}
            )

    def said(self, *events):
        """What it has logged of these events."""
        lines = (json.loads(line) for line in self.log.read_text().splitlines(True) if line.endswith("}\n"))
        return [line for line in lines if line["event"] in events]

    def trainers(self):
        with suppress(psutil.Error):
            return [trainer for guard in self.process.children() for trainer in guard.children()]
        return []

    def kill(self):
        with suppress(psutil.NoSuchProcess):
            self.process.kill()

    def freeze(self, seconds):
        def thaw():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGCONT)
            self.is_frozen = False

        process, self.is_frozen = self.process, True
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGSTOP)
        timer = threading.Timer(seconds, thaw)
        timer.daemon = True
        timer.start()


class Pool:
    def __init__(self, program, folder, *, leases=SHORT_LEASES, pause_s=0.3, down_after_ms=1000):
        self.folder, self._closing = folder, threading.Event()
        (folder / "data/files").mkdir(parents=True)
        self.redis = Replicated(program, folder / "servers", down_after_ms=down_after_ms)
        counts = {"scheduler": 2, "watch": 2, "worker": 3}
        names = {command: [f"{command}{n}" for n in range(count)] for command, count in counts.items()}
        for name in ("tacl", *(name for group in names.values() for name in group)):
            (folder / f"{name}.toml").write_text(settings(self.redis.url, leases, name, pause_s))
        self.daemons = {command: [Daemon(folder, command, name) for name in group] for command, group in names.items()}
        self.everyone = [daemon for group in self.daemons.values() for daemon in group]
        # Those that stay dead.
        self.abandoned = set()
        self._keeper = threading.Thread(target=self._keep_alive, daemon=True)
        self._keeper.start()

    def await_start(self):
        self.redis.settled()
        ready = ("leading", "waiting for the lease", "watching", "worker ready")
        eventually(lambda: time.sleep(0.2) or all(daemon.said(*ready) for daemon in self.everyone), 280)

    def busiest(self, command):
        """The scheduler that leads, the watcher that holds the models, or a worker that trains."""

        def claim(daemon):
            if command == "worker":
                return bool(daemon.trainers())
            said = [line for line in daemon.said("leading", "watching") if line.get("models", 1)]
            return said[-1]["timestamp"] if said else ""

        return max(self.daemons[command], key=claim)

    def close(self):
        self._closing.set()
        self._keeper.join()
        for daemon in self.everyone:
            daemon.kill()
            daemon.process.wait()
        self.redis.close()

    def _keep_alive(self):
        while not self._closing.wait(1.0):
            for daemon in self.everyone:
                if daemon not in self.abandoned and daemon.process.poll() is not None:
                    daemon.start()
