"""tacl.toml and the files that it includes, read and checked. Relative paths start at the file that names them."""

import glob
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from tacl.config.budget import BudgetConfig
from tacl.config.data import Input, anchored
from tacl.config.model import ModelConfig
from tacl.config.pool import POOL_NAME, POOL_NAME_RULE, PoolConfig
from tacl.config.section import NotNegative, Section, convert, read
from tacl.config.tariff import ReportConfig, TariffConfig
from tacl.config.worker import WorkerConfig
from tacl.core.domain import Costs
from tacl.core.events import Configured
from tacl.core.units import Seconds
from tacl.errors import TaclError, Unreachable

# Safe as a folder, a Redis key, a label and a spreadsheet cell.
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")
NAME_RULE = "use up to 100 letters, digits, '_', '-' and '.', starting with a letter or digit"
# These may hold Redis's password, so no command of a user's inherits them.
SECRET_VARIABLES = frozenset({"TACL_REDIS", "TACL_REDIS_PASSWORD"})
# What a live request needs around its training: dispatch, pinning and publishing.
OVERHEAD_S = 1.0


class SchedulerConfig(Section, frozen=True, kw_only=True):
    # Where the status page and /metrics are served;
    # "" turns it off. None: on loopback, at port 9465 or else any free one.
    listen: str | None = None
    # Domain names by which browsers reach that address, as through a proxy. IP addresses and plain names always do.
    hosts: tuple[str, ...] = ()
    lease: Seconds = Seconds("6s")
    worker_timeout: Seconds = Seconds("20s")
    miss_cost: NotNegative = 100.0
    late_cost_per_hour: NotNegative = 10.0
    handover: Seconds = Seconds("5s")

    def __post_init__(self) -> None:
        if self.listen and not (re.fullmatch(r".+:\d{1,5}", self.listen) and int(self.listen.split(":")[-1]) < 65536):
            raise ValueError(f'listen = {self.listen!r} is not an address such as "127.0.0.1:9465"')
        if self.lease < 1 or self.worker_timeout < 3:
            raise ValueError('"lease" must be at least 1s, and "worker_timeout" at least 3s')


class _TeamFile(Section, frozen=True, kw_only=True):
    models: dict[str, Any] = {}


class _MainFile(_TeamFile, frozen=True, kw_only=True):
    redis: str | None = None
    namespace: str = "tacl"
    store: str = "models"
    include: tuple[str, ...] = ()
    scheduler: SchedulerConfig = SchedulerConfig()
    worker: WorkerConfig = WorkerConfig()
    tariff: TariffConfig = msgspec.field(default_factory=TariffConfig)
    report: ReportConfig = ReportConfig()
    budget: BudgetConfig = BudgetConfig()
    pools: dict[str, Any] = {}


@dataclass(frozen=True)
class Config:
    path: Path
    # None: the private server that `tacl up` starts.
    redis: str | None = field(repr=False)
    namespace: str
    store: str
    include: tuple[str, ...]
    scheduler: SchedulerConfig
    worker: WorkerConfig
    tariff: TariffConfig
    models: dict[str, ModelConfig]
    report: ReportConfig = field(default_factory=ReportConfig)
    # The file of each model, by its name in lower case.
    origins: dict[str, Path] = field(default_factory=dict)
    # The first mistake in each included file that has one. The models that it affects are not in `models`.
    errors: dict[Path, str] = field(default_factory=dict)
    pools: dict[str, PoolConfig] = field(default_factory=dict)
    budget: BudgetConfig = field(default_factory=BudgetConfig)

    @property
    def mistakes(self) -> list[str]:
        return list(dict.fromkeys(self.errors.values()))

    @property
    def home(self) -> Path:
        """This machine's own files: the private Redis, caches and locks."""
        return self.path.parent / ".tacl"

    @property
    def socket_note(self) -> Path:
        """Where `tacl up` writes its Redis's address. A copy of the project looks under another name."""
        return self.home / f"socket-{zlib.crc32(os.fsencode(self.home.resolve())):08x}"

    @property
    def has_redis(self) -> bool:
        """Not so while a private Redis is stopped. It has then archived its log, so the store has all."""
        return bool(self.redis) or self.socket_note.exists()

    def redis_url(self) -> str:
        if self.redis:
            return self.redis
        try:
            return self.socket_note.read_text()
        except FileNotFoundError:
            raise Unreachable(f'tacl is not running here: start "tacl up", or set "redis" in {self.path}') from None

    def model(self, name: str) -> ModelConfig:
        if name not in self.models:
            if own := self.errors.get(self.origins.get(name.lower(), self.path)):
                raise TaclError(own)
            unread = "".join(f"; {mistake}" for mistake in self.mistakes[:3])
            raise TaclError(f'{self.path} has no model "{name}"; it has: {", ".join(self.models) or "none"}{unread}')
        return self.models[name]

    def event(self) -> Configured:
        """The policy in it, as the scheduler's machine takes it."""
        own = self.scheduler
        costs = Costs(own.miss_cost, own.late_cost_per_hour, float(own.handover), OVERHEAD_S)
        pools = {name: pool.policy() for name, pool in self.pools.items()}
        return Configured({name: model.policy() for name, model in self.models.items()}, costs, pools)


def load(path: str | Path | None = None) -> Config:
    """Read `path`, else the file that TACL_CONFIG names, else ./tacl.toml. TACL_REDIS overrides its `redis`.

    A mistake in an included file is not raised, but kept in `errors`, so that it stops no other team.
    """
    path = Path(os.path.abspath(path or os.environ.get("TACL_CONFIG") or "tacl.toml"))
    main = read(path, _MainFile, if_missing='"tacl init" writes one, and --config names another')
    if not NAME.fullmatch(main.namespace):
        raise TaclError(f"{path}: namespace: {main.namespace!r} cannot be a name; {NAME_RULE}")
    redis, store = os.environ.get("TACL_REDIS") or main.redis, locate(main.store, path.parent)
    models: dict[str, ModelConfig] = {}
    origins: dict[str, Path] = {}
    errors: dict[Path, str] = {}

    def add(file: Path, name: str, table: object) -> None:
        if not NAME.fullmatch(name):
            raise TaclError(f"{file}: models: {name!r} cannot be a model's name; {NAME_RULE}")
        # Some file systems would give "Demand" and "demand" one folder.
        if first := origins.get(name.lower()):
            error = f'{file}: model "{name}" is already defined in {first}'
            if first != path:  # Nothing says which of two included files owns it.
                models.pop(name, None)
                errors.setdefault(first, error)
            raise TaclError(error)
        origins[name.lower()] = file
        model = _anchored(convert(_spelt_out(table), ModelConfig, file=str(file), key=f"models.{name}"), file.parent)
        if any(_overlaps(str(source.data), store, name) for source in model.sources):
            raise TaclError(
                f"{file}: models.{name}.data: tacl keeps its own files in {store}/{name}, and would take them "
                'for data; move the data, or set another "store"'
            )
        if model.trigger.auto and main.budget.owner(model.team) is None:
            raise TaclError(
                f'{file}: models.{name}.trigger: "auto" needs a budget; add to {path.name}, for example: '
                '[budget] energy = "50 kWh"'
            )
        models[name] = model

    for name, table in main.models.items():
        add(path, name, table)
    for file in _included(path, main.include):
        with _noted(errors, file):
            for name, table in read(file, _TeamFile, if_missing=f'mend it, or "include" in {path}').models.items():
                with _noted(errors, file):
                    add(file, name, table)
    sections = main.scheduler, main.worker, main.tariff
    pools = {name: _pool(path, name, table) for name, table in main.pools.items()}
    return Config(
        path,
        redis,
        main.namespace,
        store,
        main.include,
        *sections,
        models,
        main.report,
        origins,
        errors,
        pools,
        budget=main.budget,
    )


def _pool(file: Path, name: str, table: object) -> PoolConfig:
    if not POOL_NAME.fullmatch(name):
        raise TaclError(f"{file}: pools: {name!r} cannot be a pool's name; {POOL_NAME_RULE}")
    pool = convert(table, PoolConfig, file=str(file), key=f"pools.{name}")
    return pool if pool.template is None else replace(pool, template=locate(pool.template, file.parent))


def _spelt_out(table: object) -> object:
    """With `trigger = "auto"` as the table that it is short for."""
    if not isinstance(table, dict):
        return table
    short = [key for key, value in table.items() if key.lower() == "trigger" and str(value).lower() == "auto"]
    return table | {key: {"auto": True} for key in short}


@contextmanager
def _noted(errors: dict[Path, str], file: Path) -> Iterator[None]:
    try:
        yield
    except TaclError as error:
        errors.setdefault(file, str(error))


def locate(place: str, folder: Path) -> str:
    """A URL as it is, or an absolute path."""
    return place if "://" in place else os.path.normpath(folder / os.path.expanduser(place))


class Reloader:
    """Follows edits. A bad one raises TaclError once. `config` then stays as it was, and `error` says why."""

    def __init__(self, config: Config) -> None:
        self.config, self.error = config, ""
        self._stamps: list[tuple[Path, int, int]] = []
        self._handled: list[tuple[Path, int, int]] = []

    def poll(self) -> bool:
        """Say whether `config` has just changed. An edit counts once it has stood still from one call to the next."""
        old = self.config
        stamps = list(map(_stamp, (old.path, *_included(old.path, old.include))))
        steady, self._stamps = stamps == self._stamps, stamps
        if not steady or stamps == self._handled:
            return False
        self._handled = stamps
        try:
            self.config, self.error = self._load(), ""
        except TaclError as error:
            self.error = str(error)
            raise
        return self.config != old

    def _load(self) -> Config:
        old = self.config
        new = load(old.path)
        if (new.redis, new.namespace, new.store) != (old.redis, old.namespace, old.store):
            raise TaclError(f'{old.path}: a change of "redis", "namespace" or "store" needs a restart')
        # The models of an included file with a mistake go on as they were.
        for name in sorted(old.models.keys() - new.models.keys()):
            if (file := old.origins[name.lower()]) in new.errors:
                new.models[name], new.origins[name.lower()] = old.models[name], file
        if old.models and not new.models:
            raise TaclError(f"{old.path} has no models left; restart if that is meant")
        return new


def _included(path: Path, patterns: tuple[str, ...]) -> list[Path]:
    """A file that is named without a wildcard is among them even if it is missing."""
    files: dict[Path, None] = {}
    for pattern in patterns:
        names = glob.glob(pattern, root_dir=path.parent, recursive=True) if glob.has_magic(pattern) else [pattern]
        files |= {Path(os.path.normpath(path.parent / name)): None for name in sorted(names)}
    return [file for file in files if file != path]


def _stamp(file: Path) -> tuple[Path, int, int]:
    try:
        return file, (stat := file.stat()).st_mtime_ns, stat.st_size
    except OSError:
        return file, 0, 0


def _anchored(model: ModelConfig, folder: Path) -> ModelConfig:
    here = partial(locate, folder=folder)
    paths = {key: getattr(model, key) for key in ("data", "workdir", "start_from")}
    inputs = {name: each if isinstance(each, Input) else Input(data=each) for name, each in model.inputs.items()}
    return replace(
        model,
        inputs={name: replace(each, data=anchored(each.place, here), sql=None) for name, each in inputs.items()},
        **{key: anchored(place, here) for key, place in paths.items() if place is not None},
    )


def _overlaps(data: str, store: str, model: str) -> bool:
    """A store further down in the data's folder is left out of the data, and so does no harm."""
    data, store = (place.removeprefix("file://").rstrip("/") + "/" for place in (data, store))
    return data == store or data.startswith(f"{store}{model}/")
