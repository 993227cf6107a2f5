"""The I/O of one leg, in a thread of its own: fetch, train, score and upload. `machine.py` makes every decision."""

import json
import os
import re
import selectors
import shutil
import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import IO

import msgspec
import structlog

from tacl.config.model import Command, ModelConfig
from tacl.core.domain import SCORING_PREFIX, TRIAL_PREFIX, Leg
from tacl.core.events import LegEnd
from tacl.errors import TaclError
from tacl.hook import pacing
from tacl.sources.protocol import Fetched, Outdated
from tacl.store import Store
from tacl.store.model import CheckpointMissing
from tacl.system.masking import Mask
from tacl_workers.devices.slots import Slot
from tacl_workers.leg import gang, trainer
from tacl_workers.leg.container import MemoryWatch
from tacl_workers.leg.data import Cache, fetch_data
from tacl_workers.leg.machine import CheckpointStored, Event, Exited, LegFailed, TrainingEnded
from tacl_workers.leg.output import read_metrics, require_model
from tacl_workers.leg.process import GuardedProcess, GuardSettings
from tacl_workers.leg.protocol import Pipes, parse
from tacl_workers.leg.recipe import note_leg
from tacl_workers.leg.scoring import Scorer
from tacl_workers.leg.transfers import SAVE_TIMEOUT_S, EarlyEnd, JobQueue, Transfers
from tacl_workers.leg.upstream import fetch_upstream, fetch_upstream_of
from tacl_workers.sharing.coordinator import Grant, HookReport, LegObservation
from tacl_workers.sharing.mps import Mps

LOG_EVERY_S, LAST_LOG_S = 3.0, 2.0
# Using less than this share of a core does not count as activity: hung programs have threads that poll.
ACTIVE_CORES, ACTIVE_WINDOW_S = 0.01, 10.0
# OpenMP's threads spin while they wait for each other. Where legs compete for cores, that can slow them tenfold.
PACKED_DEFAULTS = {"OMP_WAIT_POLICY": "PASSIVE"}
# Text that hints at a shortage of memory, in CUDA's libraries or anywhere in a trainer's last lines.
_SHORTAGE = re.compile(r"out.?of.?memory|ALLOC_FAILED|fail\w* to allocate|find a valid cuDNN algorithm", re.IGNORECASE)

log = structlog.get_logger()


class LegRun:
    """Runs one leg. It sends events to the leg's machine through `feed`, and its public methods never block.

    The trainer starts only once a grant admits it. With `paced`, the trainer's hook gets the grants too.
    """

    def __init__(
        self,
        leg: Leg,
        model: ModelConfig | None,
        *,
        store: Store,
        slot: Slot,
        guard_settings: GuardSettings,
        root: Path,
        feed: Callable[[Event], None],
        paced: bool = False,
        mps: Mps | None = None,
    ) -> None:
        self.leg, self._model, self._slot, self._guard_settings, self._feed = leg, model, slot, guard_settings, feed
        self._store, self._folder = store, trainer.LegFolder(root)
        self._killed: Future[None] = Future()
        self._transfers, self._logging = Transfers(slot.id, leg.model, self._killed), JobQueue()
        self._processes: list[GuardedProcess] = []
        self._pipes: Pipes | None = None
        self._paused = self._work_done = False
        self._paced, self._mps, self._services = paced, mps, ExitStack()
        # Whether another leg's trainer ran beside this one's, and whether the GPU's memory was full in that time.
        self.shared_worker = self.gpu_was_full = False
        self._admitted: Future[None] = Future()
        self._granted: Grant | None = None
        self._data: dict[str, Fetched] = {}
        self._upstream_env: dict[str, str] = {}
        self._last_activity = (time.monotonic(), 0.0, 0)
        self._log_upload: Future[None] | None = None
        self._log_uploaded_s, self._log_uploaded_bytes = time.monotonic(), 0
        self.thread = threading.Thread(target=self._main, daemon=True)

    def cpu_s(self) -> float:
        for process in self._processes:
            process.sample()
        return sum(process.cpu_s for process in self._processes)

    @property
    def pids(self) -> set[int]:
        return {pid for process in self._processes for pid in process.pids}

    @property
    def runs_elsewhere(self) -> bool:
        """Whether its command passes the work on, as docker and ssh do, so that its use cannot be measured."""
        return any(process.runs_elsewhere for process in self._processes)

    def observe(self) -> LegObservation:
        pace = None
        if self._paced:
            with suppress(OSError, msgspec.DecodeError):
                pace = msgspec.json.decode((self._folder.root / pacing.REPORT).read_bytes(), type=HookReport)
        if not self._processes or self._processes[-1].exit_status:
            return LegObservation(self.leg, work_done=self._work_done, hooked=pace is not None)
        host_gb = self._processes[-1].resident_bytes / 1e9
        current = pace if self._pipes else None  # Without pipes, it is the gate's command that runs.
        return LegObservation(
            self.leg, running=True, used_gb=host_gb, host_gb=host_gb, pace=current, hooked=pace is not None
        )

    def apply_grant(self, grant: Grant, *, in_gaps: bool) -> None:
        """Admit or throttle the trainer. With `in_gaps`, it computes only in the windows of `set_window`."""
        if self._paced and grant != self._granted:
            with suppress(OSError):  # Its folder may not be made yet, or be gone.
                pacing.post(self._folder.root / pacing.GRANT, msgspec.json.encode(grant))
                self._granted = grant
        if grant.admitted and not self._admitted.done():
            self._admitted.set_result(None)
        if self._processes and not self._processes[-1].exit_status:
            share = grant.share if grant.signalled else 1.0
            self._processes[-1].throttle(share, in_gaps=in_gaps, low_priority=grant.low_priority)

    def set_window(self, *, is_open: bool) -> None:
        if self._processes:
            self._processes[-1].set_window(is_open=is_open)

    def answer(self, word: str) -> None:
        self._paused |= word == "exit"
        if self._pipes:
            self._pipes.answer(word)

    def kill(self) -> None:
        if not self._killed.done():
            self._killed.set_result(None)
        for process in self._processes:
            process.kill()

    def store_checkpoint(self, epoch: int) -> None:
        leg, taken = self.leg, self._folder.take_checkpoint(epoch)

        def upload() -> None:
            save = partial(self._store.model(leg.model).save_checkpoint, leg.update, leg.attempt, epoch, taken)
            try:
                self._transfers.retry("save the checkpoint", save, SAVE_TIMEOUT_S)
            except Exception as error:
                self._feed(LegFailed(leg.attempt, str(error)))
            else:
                self._feed(CheckpointStored(leg.attempt, epoch))
            shutil.rmtree(taken, ignore_errors=True)

        self._transfers.submit(upload)

    def check_activity(self) -> bool:
        """Return whether the leg has printed or computed anything lately. Also upload its log as that grows."""
        if not self._processes or self._processes[-1].exit_status:
            return True
        now_s, (then_s, cpu_then_s, bytes_then) = time.monotonic(), self._last_activity
        cpu_s, size = sum(process.cpu_s for process in self._processes), bytes_then
        with suppress(OSError):
            size = self._folder.log.stat().st_size
        self._folder.trim_logs()
        # Each upload is of the whole log, so a long one goes less often.
        due = now_s - self._log_uploaded_s > LOG_EVERY_S + min(size, trainer.LARGEST_LOG_BYTES) / 100_000
        if due and size != self._log_uploaded_bytes and (self._log_upload is None or self._log_upload.done()):
            self._log_upload, self._log_uploaded_s, self._log_uploaded_bytes = (
                self._logging.submit(self._upload_log),
                now_s,
                size,
            )
        computed = cpu_s - cpu_then_s > ACTIVE_CORES * max(now_s - then_s, 2.0)
        is_active = computed or size != bytes_then
        if is_active or now_s - then_s > ACTIVE_WINDOW_S:
            self._last_activity = now_s, cpu_s, size
        return is_active

    def _main(self) -> None:
        attempt, lines = self.leg.attempt, ""
        metrics: dict[str, float] = {}
        result: LegEnd = "finished"
        scores, cause = None, ""
        try:
            metrics, scores = self._work()
        except EarlyEnd as ended:
            result, cause = ended.result, ended.cause
        except Outdated as error:
            result, cause = "outdated", str(error)
        except CheckpointMissing as error:
            result, cause = "checkpoint_missing", str(error)
        except (TaclError, OSError) as error:
            result, cause = "failed", str(error)
        except Exception as error:
            log.exception("leg broke", model=self.leg.model)
            result, cause = "failed", f"the worker broke: {error!r}"
        for process in self._processes:
            process.kill()
            while not process.exit_status:
                process.listen()
        self._services.close()
        self._pipes, self._work_done = None, True
        self._transfers.flush()
        if self._processes:
            lines = self._folder.last_lines()
            wait([self._logging.submit(self._upload_log)], LAST_LOG_S)
        cores, host_gb = self._host_use()
        self._feed(Exited(attempt, result, cause, lines, None, metrics, scores, cores=cores, host_memory_gb=host_gb))
        self._folder.remove()
        self._transfers.submit(self._folder.remove)  # Again, after any download that was left running.
        self._transfers.close()
        self._logging.close()

    def _host_use(self) -> tuple[float | None, float | None]:
        """The mean number of cores that the trainer kept busy, and the peak GB of the trainer or the gate."""
        if not self._processes or self.runs_elsewhere:
            return None, None
        training = self._processes[0]
        return training.cpu_s / max(training.wall_s, 1e-3), max(each.peak_bytes for each in self._processes) / 1e9

    def _work(self) -> tuple[dict[str, float], tuple[float, float] | None]:
        leg, model, folder = self.leg, self._model, self._folder
        if model is None or model.command is None:
            raise TaclError(f'the tacl.toml of worker {self._slot.id} has no command for "{leg.model}"')
        folder.make()
        base, resume = self._transfers.run("fetch the inputs", self._fetch)
        defaults = self._slot.defaults | (PACKED_DEFAULTS if leg.packed else {})
        env = defaults | trainer.environment(leg, model, folder, base=base, resume=resume) | self._slot.env
        env |= self._upstream_env
        sharing = {"TACL_SHARE": str(folder.root)} if self._paced else {}
        folder.mask, is_trial = Mask(os.environ | env), leg.update.startswith(TRIAL_PREFIX)
        self._await_admission()
        env |= self._services.enter_context(self._mps.serving()) if self._mps else {}
        with folder.log.open("ab", buffering=0) as output:
            if leg.update.startswith(SCORING_PREFIX):
                return self._score_versions(model, env, output), None
            with closing(Pipes(folder.reports, folder.answers)) as self._pipes:
                try:
                    self._train(model.command, env | sharing, output)
                except EarlyEnd as ended:
                    if ended.result == "failed":
                        self._check_data()
                    raise
            self._pipes = None
            self._check_data()
            if leg.rank:
                self._feed(TrainingEnded(leg.attempt))
                return {}, None
            if self._paused:
                raise EarlyEnd("paused")
            if not is_trial:  # A trial needs only its metrics.
                require_model(folder.out)
            self._feed(TrainingEnded(leg.attempt))
            try:
                metrics = read_metrics(folder.out)
            except ValueError as error:
                metrics = {}
                output.write(f"tacl: metrics.json was not read: {error}\n".encode())
                log.warning("metrics.json was not read", model=leg.model, why=str(error))
            scores = None
            if model.gate and model.gate.command and not is_trial:
                scores = self._scorer(model.gate.command, env, output).score_candidate()
        self._work_done = True
        self._save_output()
        return metrics, scores

    def _save_output(self) -> None:
        leg = self.leg
        save = partial(self._store.model(leg.model).save_output, leg.update, leg.attempt, self._folder.out)
        self._transfers.run("save the model", save, SAVE_TIMEOUT_S)

    def _await_admission(self) -> None:
        wait([self._admitted, self._killed], return_when=FIRST_COMPLETED)
        if self._killed.done():
            raise EarlyEnd("interrupted")

    def _train(self, command: Command, env: dict[str, str], output: IO[bytes]) -> None:
        if len(self.leg.workers) == 1:
            self._run("the trainer", command, env, output, output)
            return
        who = f"the trainer of rank {self.leg.rank}, on {self._slot.id},"
        with self._folder.launcher_log.open("wb") as launcher:
            self._run(who, gang.command(self.leg, command), gang.environment(self.leg, env), output, launcher)

    def _fetch(self) -> tuple[Path | None, Path | None]:
        assert self._model is not None
        leg, root, store = self.leg, self._folder.root, self._store.model(self.leg.model)
        for name in ("inputs", "resume"):
            shutil.rmtree(root / name, ignore_errors=True)
        cache, is_shared = Cache(root.parent.with_name("cache")), bool(leg.epochs) or len(leg.workers) > 1
        self._data = fetch_data(store, leg.update, self._model, root / "inputs" / "sources", cache, is_shared=is_shared)
        base = store.fetch_base(leg.update, root.absolute() / "inputs" / "base")
        versions = pinning.upstream if (pinning := store.pinning(leg.update)) else {}
        self._upstream_env = fetch_upstream(self._store, self._model, versions, root / "inputs" / "upstream")
        resume = store.fetch_checkpoint(leg.update, leg.resume, root / "resume") if leg.resume else None
        paths = {name: fetched.paths for name, fetched in self._data.items()}
        self._folder.write_inputs(paths, self._model.params | leg.params, resume)
        if not leg.rank and not leg.update.startswith(TRIAL_PREFIX):
            note_leg(store, leg, self._model, json.loads(self._folder.params.read_text()), self._slot.hardware.name)
        return base, resume

    def _check_data(self) -> None:
        """Raise Outdated if a file that the trainer read in place has changed meanwhile."""
        for fetched in self._data.values():
            self._transfers.run("check the data", fetched.check)

    def _scorer(self, command: Command, env: dict[str, str], output: IO[bytes]) -> Scorer:
        assert self._model is not None
        name, folder = self.leg.model, self._folder
        upstream_of = partial(fetch_upstream_of, self._store, name, self._model, into=folder.root / "upstream")
        return Scorer(command, env, self._run, self._store.model(name), self._transfers, folder, output, upstream_of)

    def _score_versions(self, model: ModelConfig, env: dict[str, str], output: IO[bytes]) -> dict[str, float]:
        if model.scoring is None or model.scoring.command is None:
            raise TaclError(f'the tacl.toml of worker {self._slot.id} has no "score" command for "{self.leg.model}"')
        self._feed(TrainingEnded(self.leg.attempt))
        scores = self._scorer(model.scoring.command, env, output).score_versions(self.leg.params["versions"])
        self._check_data()
        return scores

    def _run(self, who: str, command: Command, env: dict[str, str], stdout: IO[bytes], stderr: IO[bytes]) -> None:
        """Run a command to its end, and raise EarlyEnd unless it succeeds. `who` names it in errors."""
        assert self._model is not None
        workdir, oom_kills = self._model.workdir, trainer.oom_kills()
        if self._killed.done():
            raise EarlyEnd("interrupted")
        process = GuardedProcess(
            command, workdir=workdir, env=env, guard_settings=self._guard_settings, stdout=stdout, stderr=stderr
        )
        self._processes.append(process)
        if self._killed.done():
            process.kill()
        memory = MemoryWatch(process)
        with selectors.PollSelector() as selector:
            selector.register(process.fileno(), selectors.EVENT_READ)
            if self._pipes:
                selector.register(self._pipes.fileno(), selectors.EVENT_READ)
            while not process.exit_status:
                ready = {key.fd for key, _ in selector.select(memory.poll_s)}
                memory.check()
                if self._pipes and self._pipes.fileno() in ready:
                    for line in self._pipes.lines():
                        self._feed(parse(self.leg.attempt, line))
                if process.fileno() in ready:
                    process.listen()
        if self._killed.done() or process.exit_status.signalled:
            raise EarlyEnd("interrupted")
        if memory.ran_out:
            raise EarlyEnd("out_of_memory", f"out of memory on {self._slot.hardware.name}: {who} filled its container")
        if status := process.exit_status.status:
            if self._pipes and len(self.leg.workers) > 1:
                status = gang.trainer_status(self._folder.launcher_log) or status
            lines = self._folder.last_lines()
            cause = trainer.describe_exit(who, status, lines)
            # Beside other legs a hint is enough: the leg is then retried alone, where any other cause shows again.
            is_suspected = self.shared_worker and (
                self.gpu_was_full or _SHORTAGE.search(lines) or trainer.oom_kills() != oom_kills
            )
            if is_suspected or trainer.ran_out_of_memory(status, lines, oom_kills):
                raise EarlyEnd("out_of_memory", f"out of memory on {self._slot.hardware.name}: {cause}")
            raise EarlyEnd("failed", cause, status)

    def _upload_log(self) -> None:
        leg = self.leg
        name = f"{leg.attempt}-rank{leg.rank}" if leg.rank else leg.attempt
        try:
            self._store.model(leg.model).save_log(leg.update, name, self._folder.log_to_keep())
        except (OSError, TaclError) as error:
            log.warning("log not saved", model=self.leg.model, why=str(error))
