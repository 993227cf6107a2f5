"""The real scheduler and simulated workers, as threads of the test."""

import threading
from contextlib import contextmanager

from tacl import config
from tacl.bus import Bus
from tacl.client import Client
from tacl.store import Store
from tacl_daemon import scheduler
from tacl_workers import simulated

MODELS = "abc"


class Pool:
    def __init__(self, folder, url):
        self.path, self.url = folder / "tacl.toml", url
        self.write(MODELS)
        self.config, self.client = config.load(self.path), Client(self.path)
        self.store = Store(self.config.store)
        (folder / "out").mkdir()
        (folder / "out/model").write_text("weights")

    def write(self, models, more=""):
        tables = "".join(f'[models.{name}]\nwithin = "5m"\nepochs = 4\nretries = 0\n' for name in models)
        self.path.write_text(f'redis = "{self.url}"\n[scheduler]\nlisten = ""\nlease = "2s"\n{more}\n{tables}')

    def scheduler(self):
        return running(lambda stop: scheduler.run(self.config, stop))

    def workers(self, number=2, epoch_s=0.005):
        def pace(worker, leg):
            return simulated.Pace(epoch_s=epoch_s, watts=50.0, error=leg.params.get("error", ""))

        def finish(leg):
            self.store.model(leg.model).save_output(leg.update, leg.attempt, self.path.parent / "out")

        return running(lambda stop: simulated.run(Bus(self.url), simulated.alike(number), stop, pace, finish))

    def train(self, model, **options):
        return self.client.wait(self.client.submit(model, **options), 90)

    def tally(self, model):
        view = self.client.status().models[model].requests
        return view.tally if view else None


@contextmanager
def running(work):
    stop = threading.Event()
    thread = threading.Thread(target=work, args=(stop,), daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
