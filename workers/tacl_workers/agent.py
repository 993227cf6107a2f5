"""The process that serves a machine's workers."""

import os
import shutil
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import structlog
from msgspec.structs import replace

from tacl.bus import Bus, safety
from tacl.bus.messages import new_id
from tacl.config import Config, Reloader, locate
from tacl.config.code import Recipes
from tacl.config.worker import WorkerConfig
from tacl.core.domain import NEVER, WorkerInfo
from tacl.core.pools import Identity
from tacl.core.units import show_duration
from tacl.errors import TaclError
from tacl.store import Store
from tacl_workers import rented
from tacl_workers.devices import locks
from tacl_workers.devices.slots import Slot, discover
from tacl_workers.leg import gang, machine
from tacl_workers.leg.process import GuardSettings
from tacl_workers.link import Link
from tacl_workers.sharing.mps import Mps
from tacl_workers.worker import LocalWorker

TICK_S, RELOAD_S = 0.25, 1.0
# After the grace period: the time for killed trainers to exit, and then for the last reports to reach Redis.
KILL_S, GOODBYE_S = 5.0, 3.0

log = structlog.get_logger()


def run(
    config: Config,
    stop: threading.Event,
    cpu_workers: int | None = None,
    *,
    drain: threading.Event | None = None,
    gone_by_s: float = NEVER,
    name: str | None = None,
    identity: Identity | None = None,
) -> None:
    """Serve until `stop`, which hands running legs over, or `drain`, which lets them finish first.

    It stops by itself in time to return by `gone_by_s`, on the monotonic clock. `name` overrides the config's. With an
    `identity` it is one worker of a pool, and also stops when it is dismissed or no scheduler leads.
    """
    stopping_s = config.worker.grace + KILL_S + GOODBYE_S
    if (leave_s := gone_by_s - stopping_s) <= time.monotonic():
        raise TaclError(
            f"--until leaves no time to train: the last {show_duration(stopping_s)} are for handing over; "
            'give a later time, or a shorter "grace" under [worker]'
        )
    bus, store, reloader, session = Bus.of(config), Store(config.store), Reloader(config), new_id()
    safety.require(bus.connection)
    until_s = bus.now_s() + leave_s - time.monotonic() if leave_s < NEVER else None
    with ExitStack() as stack:
        workers: dict[str, LocalWorker] = {}
        most_legs, neighbours = config.worker.most_legs, config.worker.neighbours
        give_up_s = time.monotonic() + locks.PATIENCE_S
        named = _named(config.worker, name)
        slots = [rented.slot(named, identity)] if identity else discover(named, cpu_workers)
        address = rented.address(named) if identity else named.address
        for slot in slots:
            scratch = _scratch(config) / slot.id
            if held := _claim(slot, scratch, (bus.connection.address, config.namespace), give_up_s, stack):
                slot.prepare(scratch)
                stack.callback(slot.set_limit, None)
                shutil.rmtree(scratch / "legs", ignore_errors=True)
                guard_settings = GuardSettings(slot.cores, held, slot.rescue)
                workers[slot.id] = LocalWorker(
                    slot,
                    guard_settings,
                    store,
                    scratch / "legs",
                    lambda name: reloader.config.models.get(name),
                    most_legs=most_legs,
                    neighbours=neighbours,
                    mps=Mps(slot.env, held) if config.worker.mps and slot.gpu else None,
                    until_s=leave_s,
                )
        if not workers:
            raise TaclError("this machine has no worker to offer: it has no free GPU, and no CPU worker was asked for")

        addresses = dict(zip(workers, gang.rendezvous_addresses(address, len(workers)), strict=True))
        site, rental = gang.site(address), identity.rental if identity else ""

        recipes = Recipes(config.models)

        def worker_infos() -> list[WorkerInfo]:
            models = tuple(sorted(name for name, model in reloader.config.models.items() if model.command))
            ids, infos = tuple(recipes.ids[name] for name in models), []
            for name, slot in ((name, worker.slot) for name, worker in workers.items()):
                info = WorkerInfo(name, session, slot.hardware, models, until_s, neighbours, addresses[name], site)
                if slot.gpu:  # A CPU worker's own load and memory already count the host's cores and memory.
                    info = replace(info, cores=slot.worth_cores, host_memory_gb=slot.host_memory_gb)
                infos.append(
                    replace(info, most_legs=most_legs, awake_watts=slot.awake_watts, rental=rental, recipes=ids)
                )
            return infos

        link = Link(
            bus,
            worker_infos(),
            status=lambda name: workers[name].status(),
            deliver=lambda name, order: workers[name].order(order),
            logged=lambda name, report: workers[name].feed(machine.CheckpointLogged(report.attempt, report.epoch)),
        )
        for worker in workers.values():
            worker.link = link
            stack.callback(worker.close)
        stack.callback(link.close, GOODBYE_S)
        link.open()
        if identity:
            watch = bus, link.dismissed, identity.leave_after_s, stop
            threading.Thread(target=rented.stop_when_unwanted, args=watch, daemon=True).start()
        for info in worker_infos():
            slot = workers[info.id].slot
            log.info("worker ready", worker=info.id, hardware=info.hardware.name, energy=slot.energy_source)
        if not worker_infos()[0].models:
            log.warning(f'no model in {config.path} has a "command", so these workers can run nothing yet')

        reload_s, give_up_s = 0.0, NEVER
        serving = list(workers.values())
        while not all(worker.gone for worker in serving) and time.monotonic() < give_up_s:
            if give_up_s < NEVER:
                time.sleep(0.02)
            elif stop.wait(TICK_S) or time.monotonic() >= leave_s:
                give_up_s = time.monotonic() + config.worker.grace + KILL_S
                _leave(serving, config.worker.grace)
            elif drain and drain.is_set():
                drain = None
                _leave(serving, NEVER)
            _tick(serving)
            if time.monotonic() >= reload_s:
                reload_s = time.monotonic() + RELOAD_S
                if _reloaded(reloader) | recipes.poll(reloader.config.models):
                    for info in worker_infos():
                        link.announce(info)


def _named(settings: WorkerConfig, name: str | None) -> WorkerConfig:
    try:
        return settings if name is None else replace(settings, name=name)
    except ValueError as error:
        raise TaclError(f"--name: {error}") from None


def _scratch(config: Config) -> Path:
    if config.worker.scratch:
        return Path(locate(config.worker.scratch, config.path.parent), "tacl-workers")
    config.home.mkdir(0o700, exist_ok=True)
    return config.home / "workers"


def _claim(
    slot: Slot, scratch: Path, installation: tuple[str, str], give_up_s: float, stack: ExitStack
) -> tuple[int, ...]:
    """Lock the worker's folder, and its GPU or else its name. Return the locks, or none if the GPU is taken."""
    scratch.mkdir(parents=True, exist_ok=True)
    held = []
    for file in (scratch / "lock", locks.shared(slot.gpu.uuid) if slot.gpu else locks.shared(*installation, slot.id)):
        if (descriptor := locks.claim(file, give_up_s)) is None:
            if slot.gpu:
                log.warning("GPU left out: another tacl on this machine has it", gpu=slot.gpu.uuid)
                return ()
            raise TaclError(
                f"worker {slot.id} is already running on this machine; for more workers use --workers N there, "
                'or give this one its own "name" under [worker]'
            )
        stack.callback(os.close, descriptor)
        held.append(descriptor)
    return tuple(held)


def _leave(workers: list[LocalWorker], grace_s: float) -> None:
    if busy := [worker.slot.id for worker in workers if worker.busy]:
        if grace_s == NEVER:
            log.info("draining", workers=" ".join(busy))
        else:
            log.info("handing over", workers=" ".join(busy), within=show_duration(grace_s))
    for worker in workers:
        worker.feed(machine.Leaving(grace_s))


def _tick(workers: list[LocalWorker]) -> None:
    for meter in dict.fromkeys(meter for worker in workers for meter in worker.slot.meters):
        meter.sample_if_due()
    for worker in workers:
        if worker.busy:
            worker.tick()


def _reloaded(reloader: Reloader) -> bool:
    before = reloader.config.worker
    try:
        changed = reloader.poll()
    except TaclError as error:
        log.warning("config not reloaded; the old one stays", why=str(error))
        return False
    if reloader.config.worker != before:
        log.warning("a change under [worker] needs a restart")
    return changed
