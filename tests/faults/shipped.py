"""Puts the simulated I/O under the shipped modules. Nothing in tacl knows of it."""

import sys
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import redis
import structlog

import tacl.client
import tacl.sources.files.catalog  # A source imports these late.
import tacl.sources.files.copies  # noqa: F401
from faults import memory_redis, stdlib, trainer
from tacl import planner
from tacl.bus import connection, safety
from tacl.core.domain import NEVER
from tacl.planner.placement import borrowing
from tacl.sources.files import tree
from tacl.system import remote
from tacl_daemon import scheduler, watcher
from tacl_daemon.releases import cleanup
from tacl_daemon.scheduler import leadership, live_config, planning
from tacl_daemon.watcher import model, offers, upstream
from tacl_workers import link, worker
from tacl_workers.sharing import load, probe

# Rare work comes often, so that faults meet it, and idle polling seldom, so that a run is quick.
PACES = [
    (leadership, {"PERIODIC_S": 1.5, "SNAPSHOT_ENTRIES": 40, "SNAPSHOT_RETRY_S": 5.0, "MAINTENANCE_S": 6.0}),
    (cleanup, {"LEFTOVER_S": 5.0}),
    (offers, {"FIRST_PAUSE_S": 2.0, "LONGEST_PAUSE_S": 8.0}),
    (upstream, {"FIRST_PAUSE_S": 2.0, "LONGEST_PAUSE_S": 8.0}),
    (model, {"IDLE_S": 2.0, "REMOTE_S": 3.0}),
    (scheduler, {"RETRY_S": 1.5}),
    (live_config, {"RELOAD_S": 1.5}),
    (watcher, {"RELOAD_S": 1.5, "OUTCOMES_S": 1.5, "SHOW_S": 60.0}),
    (link, {"RETRY_S": 1.0}),
    (borrowing, {"WINDOW_S": 3.0}),
    (load, {"FIRST_S": 0.5, "EVERY_S": 3.0}),
    (probe, {"SAMPLE_S": 0.1, "SAMPLE_BATCHES": 1, "WARM_UP_BATCHES": 0, "BASELINE_SAMPLES": 1}),
]


class Nothing:
    """Takes the place of the metrics and the views, which decide nothing."""

    url, due_s = "", NEVER

    def __getattr__(self, name):
        return self

    def __call__(self, *_, **__):
        return self

    def __enter__(self):
        pass

    def __exit__(self, *_):
        pass


class Stage:
    """Leads each stand-in to the world of the present run."""

    world = None

    def __getattr__(self, level):
        return lambda event, **facts: self.world.logged(level, event, facts)


@contextmanager
def staged():
    stage = Stage()
    changes = [
        *PACES,
        (connection, {"_pool": Nothing()}),
        (redis.Redis, {"from_pool": lambda _: memory_redis.Client(stage.world.redis)}),
        (remote, {"connect": lambda url: (stage.world.s3, url)}),
        (safety, {"check": lambda *_, **__: True}),
        (tree, {"is_mounted_remotely": lambda folder: True}),
        (planner, {"warm_up": lambda: None}),
        (planning, {"Planner": lambda *args, **options: stage.world.planner(*args, **options)}),
        (planning, {"forecasts_of": lambda *_: {}}),
        (scheduler, {"Metrics": Nothing, "Site": Nothing()}),
        (leadership, {"StatusPublisher": Nothing(), "LeaderState": Nothing()}),
        (worker, {"LegRun": trainer.LegRun, "Usage": trainer.Usage}),
    ]
    stand_ins, logger = {id(real): own for real, own in stdlib.STAND_INS}, type(structlog.get_logger())
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in ("tacl", "tacl_daemon", "tacl_workers"):
            found = vars(module).items()
            changes.append((module, {key: stand_ins[id(value)] for key, value in found if id(value) in stand_ins}))
            changes.append((module, {key: stage for key, value in found if type(value) is logger}))
    with ExitStack() as stack:
        for target, values in changes:
            if values:
                stack.enter_context(patch.multiple(target, **values))
        yield stage
