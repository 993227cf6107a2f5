"""A worker's process, with a made-up trainer whose model says exactly what it has learnt."""

import json
from contextlib import suppress

from faults import stdlib
from faults.kernel import kernel
from tacl.bus import Bus
from tacl.bus.messages import new_id
from tacl.core.domain import Energy, Hardware, WorkerInfo
from tacl.errors import TaclError
from tacl.store import Store
from tacl_workers.leg import machine
from tacl_workers.leg import run as legs
from tacl_workers.link import Link
from tacl_workers.sharing.coordinator import Pace, Seen
from tacl_workers.worker import Worker

HARDWARE = [Hardware("small", "cpu", 8.0), Hardware("large", "gpu", 80.0, (100.0,))]
# A model or a checkpoint is this many equal files, so that part of one is told from the whole.
PARTS = ("one", "two")


class Slot:
    """A GPU has a power sensor, and a CPU has none."""

    can_yield = False

    def __init__(self, name, hardware, world):
        self.id, self.hardware, self.world = name, hardware, world

    def set_limit(self, power_limit_w):
        pass

    def used_gb(self, pids=None):
        return None


class Usage:
    watts, gpu_is_working, utilisation = 10.0, True, 0.5

    def __init__(self, slot, cpu_s):
        self._slot, self._began_s, self._leg = slot, kernel.now_s, cpu_s.__self__.leg

    @property
    def energy(self):
        joules = self.watts * (kernel.now_s - self._began_s)
        energy = Energy(joules, 0.0) if self._slot.hardware.device == "gpu" else Energy(0.0, joules)
        self._slot.world.promises.burnt(self._leg, energy)
        return energy

    def close(self, peak_gb):
        return 1.0


class LegRun(legs.LegRun):
    """The real leg's transfers, retries and ending, around a trainer that is no process."""

    _answer, _beats, _busy_s, pids = None, None, 0.0, ()

    def answer(self, word):
        super().answer(word)
        self._answer.set_result(word)

    def observe(self):
        """Its hook reports ten batches for each second that it has computed."""
        if self._beats is None:
            return Seen(self.leg, through=self._through)
        grant, self._beats = self._granted, self._beats + 1
        pace = Pace(self._beats, grant.serial, not grant.share, "training", int(10 * self._busy_s), self._busy_s, 1.0)
        return Seen(self.leg, running=True, used_gb=1.0, pace=pace)

    def obey(self, grant):
        self._granted = grant
        if grant.admitted and not self._admitted.done():
            self._admitted.set_result(None)

    def _work(self):
        leg, folder, world = self.leg, self._folder, self._slot.world
        folder.checkpoint.mkdir(parents=True)
        try:
            base, resume = self._await(lambda: self._persist("fetch the inputs", self._fetch, legs.FETCH_PATIENCE_S))
            known = _read(base)["rows"] if base and self._model.train_on == "new" else []
            model = _read(resume) if resume else {"epochs": [], "rows": known + self._rows()}
        except TaclError as error:
            world.promises.could_not_start(leg, str(error))
            raise
        self._await_admission()
        self._beats = 0
        try:
            with world.promises.training(self._slot, self):
                self._train(model, world)
        finally:
            self._beats = None
        self._through = True
        if leg.rank:
            return {}, None
        folder.out.mkdir()
        _write(folder.out, model | {"attempt": leg.attempt})
        self._feed(machine.Trained(leg.attempt))
        save = self._store.model(leg.model).save_output
        self._await(lambda: self._persist("save the model", lambda: save(leg.update, leg.attempt, folder.out)))
        return {"score": 0.0 if world.mishap("bad model") else 1.0}, None

    def _rows(self):
        rows = []
        for path in self._folder.data.read_text().splitlines():
            with open(path) as file:
                rows += file.readlines()[1:]
        return rows

    def _train(self, model, world):
        leg = self.leg
        speaks, crew = leg.epochs and not leg.rank, world.crews.setdefault(leg.attempt, {})
        try:
            if speaks:
                self._say("start")
            for epoch in range(leg.first_epoch + 1, (leg.epochs or 1) + 1):
                self._compute(kernel.random.random() * world.epoch_s)
                if world.mishap("failing trainer"):
                    raise legs._Ended(kernel.random.choice(["failed", "failed", "out_of_memory"]), "made to fail")
                self._meet(crew, epoch)
                model["epochs"].append(epoch)
                if speaks and self._say("epoch", epoch) == "save":
                    _write(self._folder.checkpoint, model)
                    if self._say("saved") == "exit":
                        raise legs._Ended("paused")
        except legs._Ended:
            crew[leg.rank] = None
            raise

    def _compute(self, seconds):
        while self._granted and not self._granted.share:
            self._pass(1.0)
        self._pass(seconds)
        self._busy_s += seconds

    def _meet(self, crew, epoch):
        """No rank ends an epoch without the others. One that is gone fails them, at once or after a time-out."""
        crew[self.leg.rank], give_up_s = epoch, kernel.now_s + 20
        while not all((crew.get(rank) or 0) >= epoch for rank in range(len(self.leg.workers))):
            if None in crew.values() or kernel.now_s > give_up_s:
                raise legs._Ended("failed", "a peer is gone")
            self._pass(0.5)

    def _say(self, word, epoch=0):
        self._answer = stdlib.Future()
        self._feed(machine.Said(self.leg.attempt, word, epoch))
        self._pass(None, self._answer)
        return self._answer.result()

    def _pass(self, seconds, *futures):
        stdlib.wait([self._killed, *futures], seconds)
        if self._killed.done():
            raise legs._Ended("interrupted")


def _write(folder, model):
    for part in PARTS:
        (folder / part).write_text(json.dumps(model))


def _read(folder):
    with suppress(FileNotFoundError):
        if len(texts := {(folder / part).read_text() for part in PARTS}) == 1:
            return json.loads(texts.pop())
    raise TaclError(f"{folder.name} is not whole")


def serve(world, name, hardware, neighbours, stop):
    """What the agent does, for one worker and no devices."""
    config = world.config
    worker = Worker(
        Slot(name, hardware, world), None, Store(config.store), world.folder, config.models.get, neighbours=neighbours
    )
    worker.link = Link(
        Bus.of(config),
        [WorkerInfo(name, new_id(), hardware, neighbours=neighbours)],
        status=lambda _: worker.status(),
        deliver=lambda _, order: worker.order(order),
        logged=lambda _, report: worker.feed(machine.Logged(report.attempt, report.epoch)),
    )
    worker.link.open()
    while not stop.wait(1.0 if neighbours else 5.0):
        worker.tick()
    worker.feed(machine.Leaving(grace_s=2.0))
    while not worker.gone:
        kernel.sleep(1.0)
        worker.tick()
    worker.link.close(3.0)
