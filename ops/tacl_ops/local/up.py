"""`tacl up`: the scheduler, the watcher and the workers as child processes, each started again if it dies."""

import os
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from typing import IO

import structlog

from tacl.bus import Bus, safety
from tacl.bus.log import Log
from tacl.bus.own_pool import require_own_pool
from tacl.config import Config
from tacl.core.backoff import backoff_s
from tacl.errors import TaclError, Unreachable
from tacl_ops.local.private_redis import PrivateRedis
from tacl_workers.devices import locks
from tacl_workers.devices.slots import discover

POLL_S = 0.25
# A part that exits with an error this soon after `tacl up` began has a problem that a restart will not fix.
STARTUP_S = 15.0
LONGEST_PAUSE_S, REDIS_PAUSE_S = 30.0, 2.0
# How long a part may take to stop, on top of the workers' `grace`.
STOP_S = 70.0

log = structlog.get_logger()


class Part:
    """A child process that runs a `tacl` command.

    It exits when its standard input closes, so it never outlives this one.
    """

    def __init__(self, config: Config, *words: str, lock: int, output: IO[str] | None = None) -> None:
        self.name, self._lock, self._output = words[0], lock, output
        self._stop_s = config.worker.grace + STOP_S
        self._command = [sys.executable, "-P", "-m", "tacl_ops", *words, "--config", str(config.path)]
        self._deaths = 0
        self._restart_s: float | None = None
        self._start()

    def _start(self) -> None:
        self._started_s, self._restart_s = time.monotonic(), None
        self._process = subprocess.Popen(
            self._command,
            env=os.environ | {"TACL_SUPERVISED": "1"},
            stdin=subprocess.PIPE,
            stdout=self._output,
            stderr=self._output,
            start_new_session=True,
            pass_fds=[self._lock],
        )

    def keep_alive(self, *, starting: bool) -> None:
        code, clock_s = self._process.poll(), time.monotonic()
        if code is None:
            return
        if starting and code > 0:
            raise PartFailed(self.name)
        if self._restart_s is None:
            self.ask_to_stop()
            steady = clock_s - self._started_s > 2 * LONGEST_PAUSE_S
            self._deaths = 1 if steady else self._deaths + 1
            self._restart_s = clock_s + backoff_s(self._deaths, POLL_S, LONGEST_PAUSE_S)
            log.warning("a part died; starting it again", name=self.name, exit_code=code)
        elif clock_s >= self._restart_s:
            self._start()

    def ask_to_stop(self) -> None:
        if self._process.stdin:
            self._process.stdin.close()

    def stop(self) -> None:
        self.ask_to_stop()
        try:
            self._process.wait(self._stop_s)
        except subprocess.TimeoutExpired:
            self.kill()

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()


class PartFailed(Exception):
    """A part could not start, and has already printed why."""


def run(config: Config, stop: threading.Event, cpu_workers: int | None, output: IO[str] | None = None) -> None:
    for name, model in config.models.items():
        if model.command is None and config.origins[name.lower()] == config.path:
            raise TaclError(
                f'{config.path}: models.{name}: "command" is missing, and "tacl up" trains every model here'
            )
    with ExitStack() as stack:
        _claim(config, stack)
        redis = None if config.redis else PrivateRedis(config)
        if redis:
            stack.callback(redis.stop)
            try:
                redis.start()
            except TaclError:
                # Ctrl-C also reaches a child that has not yet got its own session.
                if stop.wait(POLL_S):
                    return
                raise
        bus = Bus.of(config)
        safety.check(bus.connection)
        # The parts inherit this lock, so after `tacl up` is killed it stays held until they have all exited.
        if (parts_lock := locks.claim(config.home / "parts.lock", 0)) is None:
            log.info('waiting for the parts of the last "tacl up" to stop')
            while (parts_lock := locks.claim(config.home / "parts.lock", 0)) is None:
                if stop.wait(POLL_S):
                    return
        stack.callback(os.close, parts_lock)
        if redis is None:
            require_own_pool(config)
        parts: list[Part] = []

        def start(*words: str) -> None:
            parts.append(Part(config, *words, lock=parts_lock, output=output))
            # The parts stop in reverse order, so the scheduler still hears the workers' last reports.
            stack.callback(parts[-1].stop)

        start("scheduler")
        if not config.pools or discover(config.worker, cpu_workers):
            start("worker", *(["--workers", str(cpu_workers)] if cpu_workers is not None else []))
        began_s, watching, slow_s = time.monotonic(), False, time.monotonic() + 5
        redis_retry_s = 0.0
        while not stop.wait(POLL_S if watching else 0.02):
            if not (config.home / "up.lock").exists():
                with suppress(OSError):
                    _claim(config, stack)
            if redis and not redis.is_reachable() and time.monotonic() >= redis_retry_s:
                _revive(redis)
                redis_retry_s = time.monotonic() + REDIS_PAUSE_S
            for part in parts:
                part.keep_alive(starting=not watching or time.monotonic() - began_s < STARTUP_S)
            # A bound runs from its trigger, so the watcher waits until the scheduler leads.
            if not watching and _has_leader(bus):
                start("watch")
                began_s, watching = time.monotonic(), True
                log.info("tacl is up", models=", ".join(config.models), store=config.store)
            elif not watching and time.monotonic() > slow_s:
                log.info("waiting for the scheduler")
                slow_s = float("inf")
        log.info("stopping")
        if not watching:
            parts[0].kill()  # The scheduler does not lead yet, so it has nothing to hand over.


def _claim(config: Config, stack: ExitStack) -> None:
    config.home.mkdir(mode=0o700, exist_ok=True)
    if (lock := locks.claim(config.home / "up.lock", 0)) is None:
        raise TaclError(f'"tacl up" is already running for {config.path}')
    stack.callback(os.close, lock)


def _revive(redis: PrivateRedis) -> None:
    """Try to restart Redis. It exits on a full disk, and may not start until a trainer's files have been removed."""
    log.warning(
        "Redis's files were deleted; starting it again" if redis.is_running() else "Redis died; starting it again"
    )
    try:
        redis.start()
    except (TaclError, OSError) as error:
        log.error("Redis did not start; trying again", error=str(error))


def _has_leader(bus: Bus) -> bool:
    try:
        return Log(bus.connection).has_leader()
    except Unreachable:
        return False
