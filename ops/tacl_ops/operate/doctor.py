"""The checks of `tacl doctor`. None runs a user's command, and the only thing written to the store is a probe."""

import os
import shlex
import shutil
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from fnmatch import fnmatchcase
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import structlog
from msgspec import Struct

from tacl.actions.lookup import few
from tacl.bus import Bus, safety
from tacl.bus.messages import new_id
from tacl.config import Config, load
from tacl.config.data import SourceConfig
from tacl.config.model import Command, ModelConfig
from tacl.config.tariff_files import load_tariff
from tacl.core.domain import LARGEST, Hardware
from tacl.core.units import show_duration
from tacl.errors import TaclError, Unreachable
from tacl.sources.kinds import open_source
from tacl.store import RESERVED, ModelStore, Store
from tacl.store.files import UNFINISHED, files_at
from tacl.store.model import Damaged
from tacl.system import extras, remote
from tacl.views.history.rates import rates_of
from tacl.views.history.reader import Reader
from tacl.views.status import gather
from tacl_daemon.engines import engine_of
from tacl_daemon.registry.process import RegistryProcess
from tacl_ops.local.private_redis import HOW_TO_GET, find_server
from tacl_ops.operate.text import counted, table, toned
from tacl_workers.devices.slots import discover

MOST_SKEW_S, LEAST_FREE_BYTES = 30.0, 10**9
MLFLOW_TIMEOUT_S = 120.0
SCRIPTS = (".py", ".sh", ".r", ".jl", ".js", ".rb", ".pl")
# With one of these in a command, only the shell knows what it runs.
SHELL_SYNTAX = set("$`;&|<>(){}*?~\n")
SHELL_WORDS = {"cd", "exec", "source", ".", "export", "eval", "set", "ulimit", "umask", "time", "exit", ":", "!"}


class Check(Struct):
    subject: str
    result: Literal["ok", "warning", "failed"]
    detail: str
    fix: str = ""


def examine(path: Path | None, *, notify: bool = False) -> Iterator[Check]:
    """Run every check. With `notify`, each target of notifications is also sent a test message."""
    try:
        config = load(path)
    except TaclError as error:
        yield Check("config", "failed", str(error))
        return
    yield Check(
        "config", "ok" if config.models else "warning", f"{config.path}, {counted(len(config.models), 'model')}"
    )
    yield from (Check("config", "failed", mistake) for mistake in config.mistakes)
    hardware: list[Hardware] = []
    yield from _guarded("redis", partial(_redis, config, hardware), 'start it, or mend "redis" in tacl.toml')
    store_checks = list(_guarded("store", partial(_store, config), 'mend "store" in tacl.toml, or its permissions'))
    yield from store_checks
    if not any(check.result == "failed" for check in store_checks):
        store = Store(config.store, _answering_bus(config))
        for name in config.models:
            yield from _guarded(name, partial(_versions, store.model(name)))
    yield from _guarded("tariff", partial(_tariff, config))
    yield from _guarded("devices", partial(_devices, config, hardware))
    for name in config.pools:
        yield from _guarded(f"pool {name}", partial(_pool, name, config))
    for name in config.notify:
        yield from _guarded(f"notify.{name}", partial(_target, name, config, send=notify))
    yield from _guarded("mlflow", partial(_mlflow, config))
    standing = Counter(hardware)
    for name, model in config.models.items():
        rentable = Counter(
            {
                Hardware(own, pool.device, LARGEST): pool.max
                for own, pool in config.pools.items()
                if pool.models is None or name in pool.models
            }
        )
        found = list(_guarded(name, partial(_model, name, model, standing + rentable, has_pool=bool(rentable))))
        yield from found or [Check(name, "ok", "what it names is there, and a worker fits it")]


def checks_text(checks: list[Check]) -> str:
    rows: list[Any] = []
    for check in checks:
        rows += [(toned(check.result), check.subject, check.detail), *[("", "", f"fix: {check.fix}")] * bool(check.fix)]
    return table(("Result", "Check", "Found"), rows)


def _guarded(subject: str, look: Callable[[], Iterable[Check]], fix: str = "") -> Iterator[Check]:
    """Run some checks. An error becomes a failed check, and a warning that the code logs becomes a warning."""
    with _logged_warnings() as warnings:
        try:
            yield from look()
        except (TaclError, OSError) as error:
            yield Check(
                subject, "failed", str(error), fix if isinstance(error, OSError) or type(error) is Unreachable else ""
            )
    yield from (Check(subject, "warning", each) for each in warnings)


@contextmanager
def _logged_warnings() -> Iterator[list[str]]:
    def note(_logger: object, level: str, line: structlog.typing.EventDict) -> str:
        if level in ("warning", "error"):
            heard.append(": ".join(map(str, [line.pop("event"), *line.values()])))
        raise structlog.DropEvent

    heard: list[str] = []
    before = structlog.get_config()
    structlog.configure([note])
    try:
        yield heard
    finally:
        structlog.configure(**before)


def _redis(config: Config, hardware: list[Hardware]) -> Iterator[Check]:
    if not config.has_redis:
        if program := find_server():
            yield Check("redis", "ok", f'"tacl up" will start {program}')
            yield Check("daemons", "warning", "tacl is not running here", 'start "tacl up"')
        else:
            yield Check("redis", "failed", HOW_TO_GET)
        return
    bus = Bus.of(config)
    if safety.check(bus.connection):
        yield Check("redis", "ok", f"{bus.connection.address} is durable, and evicts nothing")
    else:
        fix = 'see to "appendonly yes" and "maxmemory-policy noeviction" yourself'
        yield Check("redis", "warning", f"{bus.connection.address} hides its settings", fix)
    if (skew_s := abs(bus.now_s() - time.time())) > MOST_SKEW_S:
        detail = (
            f"this machine's is {show_duration(skew_s)} off Redis's; bounds are safe, but versions' times will be off"
        )
        yield Check("clock", "warning", detail, "run NTP on both")
    status = gather(bus, config)
    for problem in (problems := status.problems + status.starting):
        detail, _, fix = problem.partition("; ")
        yield Check("daemons", "warning", detail, fix)
    if not problems:
        workers = counted(sum(each.workers for each in status.classes), "worker")
        yield Check(
            "daemons", "ok", f"a scheduler leads, with {workers}" + f", at {status.page_url}" * bool(status.page_url)
        )
    hardware += [each.info.hardware for each in Reader(config).state.workers.values()]


def _store(config: Config) -> Iterator[Check]:
    folder, shown = remote.local_path(config.store), remote.shown(config.store)
    if folder is not None and not os.path.exists(folder):
        parent = next(each for each in Path(folder).parents if each.exists())
        if not parent.is_dir() or not os.access(parent, os.W_OK):
            raise PermissionError(f"{shown} cannot be made in {parent}")
        yield Check("store", "ok", f"{shown} will be made")
        return
    files, key = files_at(f"{config.store.rstrip('/')}/{RESERVED}"), f"{UNFINISHED}doctor-{new_id()}"
    files.put(key, [b""], exclusive=True)
    try:
        files.put(key, [b""], exclusive=True)
        fix = "use a file system with hard links, or an S3 service that heeds If-None-Match"
        yield Check("store", "failed", f"{shown} lets two writers make the same file, so a version could be lost", fix)
    except FileExistsError:
        yield Check("store", "ok", f"{shown} takes writes, and makes a file for one writer only")
    finally:
        files.remove(key)
    if folder is not None and (free := shutil.disk_usage(folder).free) < LEAST_FREE_BYTES:
        yield Check("store", "warning", f"only {free / 1e6:,.0f} MB is free", 'make room, or lower the models\' "keep"')


def _answering_bus(config: Config) -> Bus | None:
    with suppress(TaclError):
        (bus := Bus.of(config)).now_s()
        return bus
    return None


def _versions(store: ModelStore) -> Iterator[Check]:
    """Check the files of every version that still has them against their checksums."""
    if gaps := store.missing_records():
        yield Check(store.name, "failed", f"its history lacks record {gaps[0]}", "restore the store from a backup")
    elif last := store.last():
        for number in range(last.state.oldest_kept, last.state.last_version + 1):
            try:
                if store.keeps_files(version := store.version(number, last), last):
                    store.check_version(version)
            except Damaged as damage:
                yield Check(store.name, "failed", str(damage))


def _tariff(config: Config) -> Iterator[Check]:
    now_s = time.time()
    tariff = load_tariff(config.tariff, config.path.parent, now_s)
    rates_of(config, (), now_s - 1, now_s)
    low, high = min(tariff.prices), max(tariff.prices)
    prices = f"{low:.4g}" + f" to {high:.4g}" * (high > low) + f" {tariff.unit}".rstrip() + " for a kWh"
    yield Check("tariff", "ok", "none, so tacl saves energy and cannot tell cost" if tariff.unit is None else prices)


def _devices(config: Config, hardware: list[Hardware]) -> Iterator[Check]:
    slots = discover(config.worker)
    # This machine's workers may be in the pool already.
    hardware += (Counter(slot.hardware for slot in slots) - Counter(hardware)).elements()
    if not slots:
        yield Check("devices", "warning", "this machine offers no worker", 'set "cpu_workers" under [worker]')
    for own, source in dict.fromkeys((slot.hardware, slot.energy_source) for slot in slots):
        count = sum(slot.hardware == own for slot in slots)
        yield Check("devices", "ok", f"{count} × {own.name}, {own.memory_gb:g} GB")
        if "estimated" not in source:
            yield Check("sensors", "ok", f"{own.name}: energy is {source}")
        elif own.device == "cpu":
            fix = 'let this user read /sys/class/powercap/*/energy_uj where there is one, or set "watts_per_core"'
            yield Check("sensors", "warning", f"{own.name}: energy is {source}", fix)
        else:
            yield Check("sensors", "warning", f"{own.name}: energy is {source}", "none: its driver offers no reading")


def _source(name: str, source: SourceConfig) -> Iterator[Check]:
    key = '"data"' if source.name == "data" else f'"inputs.{source.name}"'
    try:
        report = open_source(source).inspect()
    except (OSError, TaclError) as error:
        yield Check(name, "failed", f"cannot read {source.shown}: {error}", f"see to that, or mend {key}")
        return
    for alert in report.alerts:
        yield Check(name, "warning", alert, f"put its data there, or mend {key}")
    if report.ignored.files:
        first = ", ".join(f"{path} ({why})" for path, why in report.ignored.first.items())
        yield Check(name, "ok", f"{report.ignored.files:,} ignored in {source.shown}: {first}")


def _pool(name: str, config: Config) -> Iterator[Check]:
    """Check a pool's settings and its engine, without starting a worker."""
    pool, subject = config.pools[name], f"pool {name}"
    if unknown := [each for each in pool.models or () if each not in config.models]:
        yield Check(subject, "warning", f'there is no model "{unknown[0]}"', 'mend its "models"')
    served = [model for each, model in config.models.items() if pool.models is None or each in pool.models]
    if not any(model.device in ("any", pool.device) and model.workers <= pool.max for model in served):
        detail = f'no model can use its {pool.max:,} workers with device = "{pool.device}"'
        yield Check(subject, "warning", detail, 'mend its "device", "max" or "models"')
    if not config.redis and pool.engine != "command":
        detail = "workers on other machines cannot reach the private Redis"
        yield Check(subject, "warning", detail, 'set "redis" in tacl.toml')
    yield from (Check(subject, "ok", found) for found in engine_of(name, config).check())


def _target(name: str, config: Config, *, send: bool) -> Iterator[Check]:
    from tacl_daemon.notify.checks import check_target

    yield Check(f"notify.{name}", "ok", check_target(name, config, send=send))


def _mlflow(config: Config) -> Iterator[Check]:
    if config.mlflow:
        with closing(RegistryProcess(config.path.parent)) as process:
            process.run(config.mlflow, config.store, None, timeout_s=MLFLOW_TIMEOUT_S)
        yield Check("mlflow", "ok", f'its registry answers, and the alias "{config.mlflow.alias}" will follow tacl')


def _model(name: str, model: ModelConfig, hardware: Counter[Hardware], *, has_pool: bool) -> Iterator[Check]:
    for source in model.sources:
        yield from _source(name, source)
    start = model.start_from and remote.local_path(model.start_from)
    if start and not os.path.exists(start):
        yield Check(name, "failed", f"there is no model at {start}", 'mend "start_from"')
    if model.trigger.quality and model.trigger.quality.drift and not find_spec("river"):
        yield Check(name, "failed", "its drift trigger needs river", extras.install_command("drift"))
    if model.command is None:
        yield Check(
            name,
            "warning",
            "it has no command, so this machine will not train it",
            'set "command", unless other machines do',
        )
    if os.path.isdir(model.workdir):
        yield from _commands(name, model)
    elif has_pool and not model.on_publish:
        # A pool's workers may have the trainer in their image. The scheduler needs the folder only for on_publish.
        detail = f"there is no folder {model.workdir} on this machine, so its commands were not checked"
        yield Check(name, "warning", detail, 'mend "workdir", unless the workers of its pool have that folder')
    else:
        yield Check(name, "failed", f"there is no folder {model.workdir}", 'mend "workdir"')
        return
    fitting = [
        count
        for each, count in hardware.items()
        if model.device in ("any", each.device)
        and each.memory_gb >= (model.memory or 0) / 1e9
        and (not model.classes or any(fnmatchcase(each.name, pattern) for pattern in model.classes))
    ]
    if not fitting:
        detail = (
            f"no worker here or in the pool fits it; there are {few(dict.fromkeys(each.name for each in hardware))}"
        )
        yield Check(name, "warning", detail, 'start a worker that does, or mend its "device", "memory" or "classes"')
    elif (most := max(fitting)) < model.workers:
        detail = f"its gang needs {model.workers} workers of one class, and the largest here or in the pool has {most}"
        yield Check(name, "warning", detail, 'start more, or lower its "workers"')


def _commands(name: str, model: ModelConfig) -> Iterator[Check]:
    commands = {
        "command": model.command,
        "gate.command": model.gate and model.gate.command,
        "on_publish": model.on_publish,
    }
    for key, command in commands.items():
        if command and (problem := _problem_of(command, model)):
            yield Check(name, "failed", f"{key}: {problem[0]}", problem[1])
    if model.workers > 1 and model.command and _problem_of(("torchrun",), model):
        yield Check(
            name, "failed", "a gang needs torchrun, which is not on the PATH", "install torch beside its trainer"
        )


def _problem_of(command: Command, model: ModelConfig) -> tuple[str, str] | None:
    """Why the command could not run, and how to mend that. None if nothing is found."""
    words = list(command)
    if isinstance(command, str):
        if SHELL_SYNTAX & set(command):
            return None
        try:
            words = shlex.split(command, comments=True)
        except ValueError as error:
            return f"the shell cannot read it: {str(error).lower()}", "mend its quotes"
        while words and words[0].partition("=")[0].isidentifier() and "=" in words[0]:
            if words.pop(0).startswith("PATH="):
                return None
        if not words or words[0] in SHELL_WORDS:
            return None
    program, folder = words[0], Path(model.workdir)
    path = os.pathsep.join(
        [model.env.get("PATH") or os.environ.get("PATH") or os.defpath, os.path.dirname(sys.executable)]
    )
    if "/" not in program and not shutil.which(program, path=path):
        return f"{program} is not on the PATH", f"install it, or write its path, such as ./{program}"
    if "/" in program and not (folder / program).is_file():
        return f"there is no {folder / program}", 'mend its path, or "workdir"'
    if "/" in program and not os.access(folder / program, os.X_OK):
        return f"{folder / program} may not be run", f"chmod +x {shlex.quote(str(folder / program))}"
    script = "".join(words[1:2])
    if script.lower().endswith(SCRIPTS) and not script.startswith("-") and not (folder / script).exists():
        return f"there is no {folder / script}", 'mend its path, or "workdir"'
    return None
