"""tacl.toml and the files that it includes, read and checked. Relative paths start at the file that names them."""

import glob
import os
import re
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from tacl.config import chains
from tacl.config.budget import BudgetConfig
from tacl.config.collector import ModelCollector, ModelFile
from tacl.config.mlflow import MlflowConfig
from tacl.config.model import ModelConfig
from tacl.config.names import NAME as NAME
from tacl.config.names import NAME_RULE as NAME_RULE
from tacl.config.names import locate as locate
from tacl.config.notify import URL_VARIABLE_PREFIX, NotifyConfig, read_targets
from tacl.config.pool import POOL_NAME, POOL_NAME_RULE, PoolConfig
from tacl.config.section import NotNegative, Section, convert, read
from tacl.config.tariff import ReportConfig, TariffConfig
from tacl.config.team import TeamConfig, with_teams
from tacl.config.worker import WorkerConfig
from tacl.core.domain import Costs
from tacl.core.events import Configured
from tacl.core.units import Seconds
from tacl.errors import NotFound, TaclError, Unreachable

# These may give Redis's password or the API's token, so no command of a user's inherits them.
_REDIS_VARIABLES = frozenset({"TACL_REDIS", "TACL_REDIS_PASSWORD", "TACL_TOKEN", "TACL_TOKEN_FILE"})
# What a live request needs around its training: dispatch, pinning and publishing.
OVERHEAD_S = 1.0


class SchedulerConfig(Section, frozen=True, kw_only=True):
    # Where the status page, the API and /metrics are served;
    # "" turns it off. None: on loopback, at port 9465 or else any free one.
    listen: str | None = None
    # Domain names by which browsers reach that address, as through a proxy. IP addresses and plain names always do.
    hosts: tuple[str, ...] = ()
    # PEM files. With them, that address speaks HTTPS. The key may also be in the certificate's file.
    certificate: str | None = None
    private_key: str | None = None
    lease: Seconds = Seconds("6s")
    worker_timeout: Seconds = Seconds("20s")
    miss_cost: NotNegative = 100.0
    late_cost_per_hour: NotNegative = 10.0
    handover: Seconds = Seconds("5s")

    def __post_init__(self) -> None:
        if self.listen and not (re.fullmatch(r".+:\d{1,5}", self.listen) and int(self.listen.split(":")[-1]) < 65536):
            raise ValueError(f'listen = {self.listen!r} is not an address such as "127.0.0.1:9465"')
        if self.private_key and not self.certificate:
            raise ValueError('"private_key" needs a "certificate"')
        if self.lease < 1 or self.worker_timeout < 3:
            raise ValueError('"lease" must be at least 1s, and "worker_timeout" at least 3s')


class _MainFile(ModelFile, frozen=True, kw_only=True):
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
    teams: dict[str, Any] = {}
    notify: dict[str, Any] = {}
    mlflow: MlflowConfig | None = None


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
    teams: dict[str, TeamConfig] = field(default_factory=dict)
    notify: dict[str, NotifyConfig] = field(default_factory=dict)
    mlflow: MlflowConfig | None = None

    @property
    def mistakes(self) -> list[str]:
        return list(dict.fromkeys(self.errors.values()))

    @property
    def home(self) -> Path:
        """This machine's own files: the private Redis, caches and locks."""
        return self.path.parent / ".tacl"

    @property
    def socket_note(self) -> Path:
        """The file with the private Redis's address. Its name depends on the folder, so that a copy has its own."""
        return self.home / f"socket-{zlib.crc32(os.fsencode(self.home.resolve())):08x}"

    @property
    def has_redis(self) -> bool:
        """False while the private Redis of `tacl up` is stopped. Its whole log is then in the store's archive."""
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
            raise NotFound(f'{self.path} has no model "{name}"; it has: {", ".join(self.models) or "none"}{unread}')
        return self.models[name]

    def event(self) -> Configured:
        """The event that gives the scheduler's state machine this config's policies, without commands or paths."""
        own = self.scheduler
        costs = Costs(own.miss_cost, own.late_cost_per_hour, float(own.handover), OVERHEAD_S)
        pools = {name: pool.policy() for name, pool in self.pools.items()}
        models = {name: model.policy() for name, model in self.models.items()}
        return Configured(with_teams(models, self.models, self.teams), costs, pools)


def load(path: str | Path | None = None) -> Config:
    """Read `path`, else the file that TACL_CONFIG names, else ./tacl.toml. TACL_REDIS overrides its `redis`.

    A mistake in an included file is not raised, but kept in `errors`, so that it stops no other team.
    """
    path = Path(os.path.abspath(path or os.environ.get("TACL_CONFIG") or "tacl.toml"))
    main = read(path, _MainFile, if_missing='"tacl init" writes one, and --config names another')
    if not NAME.fullmatch(main.namespace):
        raise TaclError(f"{path}: namespace: {main.namespace!r} cannot be a name; {NAME_RULE}")
    redis, store = os.environ.get("TACL_REDIS") or main.redis, locate(main.store, path.parent)
    teams = {name: _team(path, name, table) for name, table in main.teams.items()}
    include = (*main.include, *(pattern for team in teams.values() for pattern in team.include))
    found, owners = ModelCollector(path, main, store, main.budget, teams), _owners(path, teams)
    for file in _included(path, include):
        found.include(file, owners.get(file))
    found.check_chains()
    sections = main.scheduler, main.worker, main.tariff
    pools = {name: _pool(path, name, table) for name, table in main.pools.items()}
    return Config(
        path,
        redis,
        main.namespace,
        store,
        include,
        *sections,
        found.models,
        main.report,
        found.origins,
        found.errors,
        pools,
        budget=main.budget,
        teams=teams,
        notify=read_targets(str(path), main.notify),
        mlflow=main.mlflow,
    )


def inherited_environment() -> dict[str, str]:
    """This process's environment without the variables that hold tacl's own secrets, for a command of the user's."""
    return {
        name: value
        for name, value in os.environ.items()
        if name not in _REDIS_VARIABLES and not name.startswith(URL_VARIABLE_PREFIX)
    }


def _team(file: Path, name: str, table: object) -> TeamConfig:
    if not NAME.fullmatch(name):
        raise TaclError(f"{file}: teams: {name!r} cannot be a team's name; {NAME_RULE}")
    return convert(table, TeamConfig, file=str(file), key=f"teams.{name}")


def _owners(path: Path, teams: dict[str, TeamConfig]) -> dict[Path, str]:
    """The team of each file that one of them includes."""
    owners: dict[Path, str] = {}
    for name, team in teams.items():
        for file in _included(path, team.include):
            if owners.setdefault(file, name) != name:
                raise TaclError(f'{path}: teams.{name}.include: {file} already belongs to team "{owners[file]}"')
    return owners


def _pool(file: Path, name: str, table: object) -> PoolConfig:
    if not POOL_NAME.fullmatch(name):
        raise TaclError(f"{file}: pools: {name!r} cannot be a pool's name; {POOL_NAME_RULE}")
    pool = convert(table, PoolConfig, file=str(file), key=f"pools.{name}")
    return pool if pool.template is None else replace(pool, template=locate(pool.template, file.parent))


class Reloader:
    """Reloads an edited config. A bad edit raises TaclError once, leaves `config` as it was, and sets `error`."""

    def __init__(self, config: Config) -> None:
        self.config, self.error = config, ""
        self._stamps: list[tuple[Path, int, int]] = []
        self._handled: list[tuple[Path, int, int]] = []

    def poll(self) -> bool:
        """Return whether `config` has changed. An edit is read once the files are the same in two calls in a row."""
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
        if new.errors and (cycle := chains.cycle(new.models)):
            raise TaclError(f"{new.mistakes[0]}; with that file's earlier models, {chains.cycle_message(cycle)}")
        if old.models and not new.models:
            raise TaclError(f"{old.path} has no models left; restart if that is meant")
        return new


def _included(path: Path, patterns: tuple[str, ...]) -> list[Path]:
    """The files that the patterns name. One without a wildcard is listed even if it is missing."""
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
