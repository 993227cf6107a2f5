"""A worker's process, with a made-up trainer whose model says exactly what it has learnt."""

import json
from contextlib import suppress

from faults import chains, stdlib
from faults.kernel import kernel
from tacl.bus import Bus
from tacl.bus.messages import new_id
from tacl.core.domain import Energy, Hardware, WorkerInfo
from tacl.errors import TaclError
from tacl.store import Store
from tacl_workers import rented
from tacl_workers.leg import machine
from tacl_workers.leg import run as legs
from tacl_workers.leg.transfers import EarlyEnd
from tacl_workers.link import Link
from tacl_workers.sharing.coordinator import HookReport, LegObservation
from tacl_workers.worker import LocalWorker

HARDWARE = [Hardware("small", "cpu", 8.0), Hardware("large", "gpu", 80.0, (100.0,))]
# A model or a checkpoint is this many equal files, so that part of one is told from the whole.
PARTS = ("one", "two")
# By model. Any two fit one worker, and all three overload it.
LOADS = {"a": 0.2, "b": 0.3, "c": 0.7}
# How often an epoch in company runs out of memory, while there are faults.
CROWDED_OUT = 0.2


class Slot:
    """A GPU has a power sensor, and a CPU has none."""

    can_lower_priority, cores, host_memory_gb = False, (), 64.0

    def __init__(self, name, hardware, world):
        self.id, self.hardware, self.world = name, hardware, world

    def set_limit(self, power_limit_w):
        pass

    def read_gpu(self):
        return None


class Usage:
    watts, utilisation = 10.0, 0.5

    def __init__(self, slot, cpu_s):
        self._slot, self._began_s, self._run = slot, kernel.now_s, cpu_s.__self__

    @property
    def energy(self):
        joules = self.watts * (kernel.now_s - self._began_s)
        energy = Energy(joules, 0.0) if self._slot.hardware.device == "gpu" else Energy(0.0, joules)
        self._slot.world.promises.burnt(self._run.leg, energy)
        return energy

    def close(self):
        pass

    def peak_memory_gb(self, host_gb):
        return None if self._is_hidden() else 1.0

    def load(self, cores):
        return None if self._is_hidden() else LOADS[self._run.leg.model]

    def _is_hidden(self):
        """Its GPU cannot tell legs in company apart."""
        return self._run.shared_worker and self._slot.hardware.device == "gpu"


class LegRun(legs.LegRun):
    """The real leg's transfers, retries and ending, around a trainer that is no process."""

    _answer, _beats, _busy_s, pids = None, None, 0.0, ()

    def answer(self, word):
        super().answer(word)
        self._answer.set_result(word)

    def observe(self):
        """Its hook reports ten batches for each second that it has computed."""
        if self._beats is None:
            return LegObservation(self.leg, work_done=self._work_done)
        grant, self._beats = self._granted, self._beats + 1
        pace = HookReport(
            self._beats, grant.serial, not grant.share, "training", int(10 * self._busy_s), self._busy_s, 1.0
        )
        return LegObservation(self.leg, running=True, used_gb=1.0, host_gb=1.0, pace=pace)

    @property
    def ordered(self):
        """The latest copy of its leg."""
        runs = [state.run for state in self._feed.__self__.states if state.run]
        return next((run.leg for run in runs if run.leg.attempt == self.leg.attempt), self.leg)

    def _host_use(self):
        return LOADS[self.leg.model], 1.0

    def apply_grant(self, grant, *, in_gaps):
        self._granted = grant
        if grant.admitted and not self._admitted.done():
            self._admitted.set_result(None)

    def _work(self):
        leg, folder, world = self.leg, self._folder, self._slot.world
        folder.checkpoint.mkdir(parents=True)
        try:
            base, resume = self._transfers.run("fetch the inputs", self._fetch)
            known = _read(base)["rows"] if base and self._model.train_on == "new" else []
            model = _read(resume) if resume else {"epochs": [], "rows": known + self._rows()}
            given = chains.given_upstream(self._upstream_env, _read)
            chains.require(model.setdefault("upstream", given) == given, f"{leg} resumes with {given}")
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
        self._work_done = True
        if leg.rank:
            return {}, None
        folder.out.mkdir()
        _write(folder.out, model | {"attempt": leg.attempt})
        self._feed(machine.TrainingEnded(leg.attempt))
        self._save_output()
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
                    raise EarlyEnd(kernel.random.choice(["failed", "failed", "out_of_memory"]), "made to fail")
                if self.shared_worker and world.mishap_rate and kernel.random.random() < CROWDED_OUT:
                    world.note("out of memory in company")
                    raise EarlyEnd("out_of_memory", "made to run out of memory")
                self._meet(crew, epoch)
                model["epochs"].append(epoch)
                if speaks and self._say("epoch", epoch) == "save":
                    _write(self._folder.checkpoint, model)
                    if self._say("saved") == "exit":
                        raise EarlyEnd("paused")
        except EarlyEnd:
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
                raise EarlyEnd("failed", "a peer is gone")
            self._pass(0.5)

    def _say(self, word, epoch=0):
        self._answer = stdlib.Future()
        self._feed(machine.TrainerSaid(self.leg.attempt, word, epoch))
        self._pass(None, self._answer)
        return self._answer.result()

    def _pass(self, seconds, *futures):
        stdlib.wait([self._killed, *futures], seconds)
        if self._killed.done():
            raise EarlyEnd("interrupted")


def _write(folder, model):
    for part in PARTS:
        (folder / part).write_text(json.dumps(model))


def _read(folder):
    with suppress(FileNotFoundError):
        if len(texts := {(folder / part).read_text() for part in PARTS}) == 1:
            return json.loads(texts.pop())
    raise TaclError(f"{folder.name} is not whole")


def serve(world, name, hardware, neighbours, stop, identity=None):
    """What the agent does, for one worker and no devices."""
    config, room = world.config, {"neighbours": neighbours, "most_legs": kernel.random.choice([1, 2, 32, 32])}
    scratch = world.folder / "legs"  # The data cache lies beside it, and must go with the world.
    worker = LocalWorker(Slot(name, hardware, world), None, Store(config.store), scratch, config.models.get, **room)
    rental = identity.rental if identity else ""
    worker.link = Link(
        Bus.of(config),
        [WorkerInfo(name, new_id(), hardware, awake_watts=5.0 * (hardware.device == "gpu"), rental=rental, **room)],
        status=lambda _: worker.status(),
        deliver=lambda _, order: worker.order(order),
        logged=lambda _, report: worker.feed(machine.CheckpointLogged(report.attempt, report.epoch)),
    )
    worker.link.open()
    if identity:
        watch = Bus.of(config), worker.link.dismissed, identity.leave_after_s, stop
        stdlib.Thread(rented.stop_when_unwanted, watch).start()
    while not stop.wait(1.0 if neighbours else 5.0):
        worker.tick()
    worker.feed(machine.Leaving(grace_s=2.0))
    while not worker.gone:
        kernel.sleep(1.0)
        worker.tick()
    worker.link.close(3.0)
