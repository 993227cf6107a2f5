"""The `[models.NAME]` tables."""

import hashlib
import math
import re
from datetime import UTC, datetime
from typing import Annotated, Literal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import msgspec
from cronsim import CronSim, CronSimError
from msgspec import Meta
from msgspec.structs import force_setattr

from tacl.config import data as places
from tacl.config.data import Input, Marker, Rewritten, SourceConfig, Sql
from tacl.config.names import NAME, NAME_RULE
from tacl.config.scoring import Scoring
from tacl.config.section import AtLeastOne, NotNegative, Positive, Section
from tacl.config.tune import TuneConfig
from tacl.core.domain import NEVER, GangSize, ModelPolicy, Params, Penalty
from tacl.core.units import Bytes, Seconds

# A string runs through the shell as it stands; a list is the program and its arguments.
Command = Annotated[str, Meta(min_length=1)] | Annotated[tuple[str, ...], Meta(min_length=1)]


class QualityTrigger(Section, frozen=True, kw_only=True):
    """Fires on what servers report of the live version: the mean of the last `reports`, or a change for the worse."""

    metric: str
    below: float | None = None
    above: float | None = None
    reports: Annotated[int, Meta(ge=1, le=100_000)] = 1
    drift: Literal["adwin", "page_hinkley"] | None = None
    better: Literal["higher", "lower"] = "higher"

    def __post_init__(self) -> None:
        if self.below is None and self.above is None and self.drift is None:
            raise ValueError('say when it fires, with "below", "above" or "drift"')
        _require_range(self, "below", "above", "every report would fire it")


class Trigger(Section, frozen=True, kw_only=True):
    """When to retrain. Any one condition is enough, and with none the trigger fires on any new data."""

    rows: AtLeastOne | None = None
    files: AtLeastOne | None = None
    bytes: Bytes | None = None
    max_wait: Seconds | None = None
    cron: str | None = None
    timezone: str = "UTC"
    quality: QualityTrigger | None = None
    # The least time from one firing to the next. It postpones, and never discards.
    cooldown: Seconds = Seconds(0)
    # The sources whose changes count: "data", and names from `inputs`. None: all of them.
    on: tuple[str, ...] | None = None
    # It fires when an update pays, within the model's budget. `trigger = "auto"` is short for this alone.
    auto: bool = False
    importance: Positive = 1.0
    go_back: bool = False

    def __post_init__(self) -> None:
        if not self.auto and (self.go_back or self.importance != 1):
            raise ValueError('"importance" and "go_back" need "auto = true"')
        if self.bytes == 0:
            raise ValueError('"bytes" must be more than 0')
        try:
            self.next_tick_s(0.0)
            _check_steps(self.cron or "")
        except (CronSimError, StopIteration) as error:
            raise ValueError(f'cron = {self.cron!r} is not a schedule such as "30 2 * * MON": {error}') from None
        except (ZoneInfoNotFoundError, OSError, ValueError):
            raise ValueError(f'timezone = {self.timezone!r} is not a zone such as "Europe/Berlin"') from None

    def next_tick_s(self, after_s: float) -> float:
        """The schedule's first time after `after_s`; NEVER without one."""
        if self.cron is None:
            return NEVER
        zone = UTC if self.timezone == "UTC" else ZoneInfo(self.timezone)
        # When the clocks go back, a fixed time means the first of its two occurrences, which may be past.
        ticks_s = (tick.timestamp() for tick in CronSim(self.cron, datetime.fromtimestamp(after_s, zone)))
        return next(tick_s for tick_s in ticks_s if tick_s > after_s)


def _check_steps(cron: str) -> None:
    """Refuse a step that is longer than its field, such as */90 for minutes: cron would fire that every hour."""
    spans = {"days of the week": 7, "months": 12, "days": 31, "hours": 24, "minutes": 60, "seconds": 60}
    for field, (unit, span) in zip(reversed(cron.split()), spans.items(), strict=False):
        if any(int(step) > span for step in re.findall(r"/(\d+)", field)):
            raise CronSimError(f"{field} steps by more than {span} {unit}, which cron cannot do")


def _require_range(section: Section, lower: str, upper: str, otherwise: str) -> None:
    low, high = getattr(section, lower), getattr(section, upper)
    for key, value in ((lower, low), (upper, high)):
        if value is not None and math.isnan(value):
            raise ValueError(f'"{key}" must be a number, not nan')
    if low is not None and high is not None and low > high:
        raise ValueError(f"{lower} = {low:g} is more than {upper} = {high:g}, so {otherwise}")


class Canary(Section, frozen=True, kw_only=True):
    """Servers try each candidate first, and the mean of what they report of `metric` decides on it."""

    metric: str
    reports: Annotated[int, Meta(ge=1, le=10_000)] = 100
    at_least: float | None = None
    at_most: float | None = None
    better: Literal["higher", "lower"] | None = None
    # How much worse than the live version it may be. None: 0, or no comparison if there is a limit.
    tolerance: NotNegative | None = None
    # It is rejected if its reports have not all come by then.
    timeout: Seconds | None = None

    def __post_init__(self) -> None:
        _require_range(self, "at_least", "at_most", "no candidate could pass")
        if self.compares and self.better is None:
            raise ValueError('to compare it with the live version, say which is better: better = "higher" or "lower"')
        if self.timeout is not None and not self.timeout:
            raise ValueError('"timeout" must be more than 0; leave it out to wait for ever')

    @property
    def compares(self) -> bool:
        """Whether the candidate is compared with the live version."""
        has_limit = self.at_least is not None or self.at_most is not None
        return not has_limit or self.tolerance is not None or self.better is not None


class Gate(Section, frozen=True, kw_only=True):
    """What a candidate must pass to go live."""

    metric: str | None = None
    at_least: float | None = None
    at_most: float | None = None
    # Prints the score of the model in TACL_MODEL on TACL_DATA. The worker runs it for the candidate and the live one.
    command: Command | None = None
    better: Literal["higher", "lower"] = "higher"
    tolerance: NotNegative = 0.0
    # An update that passes the checks above waits for "tacl promote".
    approve: bool = False
    canary: Canary | None = None

    @property
    def makes_candidates(self) -> bool:
        """Whether an update that passes must still wait for a person or a canary."""
        return self.approve or self.canary is not None

    def __post_init__(self) -> None:
        if (self.metric is None) != (self.at_least is None and self.at_most is None):
            raise ValueError('"metric" and a limit on it, "at_least" or "at_most", go together')
        if self.metric is None and self.command is None and not self.makes_candidates:
            raise ValueError(
                'it checks nothing: give a "metric" with a limit, a "command", a "canary" or "approve = true"'
            )
        _require_range(self, "at_least", "at_most", "no candidate could pass")
        _require_command(self.command, "command")


def _require_command(command: Command | None, key: str) -> None:
    words = [command] if isinstance(command, str) else command
    if words and (not words[0].strip() or "\0" in "".join(words)):
        raise ValueError(f'"{key}" is blank, or has a NUL character')


def variable_name(name: str) -> str:
    return re.sub(r"[.-]", "_", name.upper())


class ModelConfig(Section, frozen=True, kw_only=True):
    """After loading, `data`, `workdir` and `start_from` are absolute paths or URLs."""

    # The worker's keys.
    command: Command | None = None
    workdir: str = "."
    env: dict[str, str] = {}
    params: Params = {}
    # The files that are its training code, as globs from `workdir`. None: they are found by following `command`.
    code: tuple[str, ...] | None = None
    timeout: Seconds | None = None
    # The longest silence between two epochs of a hooked trainer. None: worked out from its earlier epochs.
    stall: Seconds | None = None
    checkpoint_every: Seconds = Seconds("5m")
    data_as: Literal["files", "urls"] = "files"

    # The watcher's keys.
    data: str | Sql | None = None
    train_on: str | None = None
    # The column that holds each row's own time, by which a window goes.
    time: str | None = None
    inputs: dict[str, str | Input] = {}
    # The models whose live versions it is trained with. As a table, by the name of their TACL_INPUT_ variable.
    after: tuple[str, ...] | dict[str, str] = ()
    trigger: Trigger = Trigger()
    score: Scoring | None = None
    team: str | None = None
    # A file counts only once its folder, or one above, has a file of this name.
    marker: Marker | None = None
    # How long a file must stand still to count as finished. None: worked out from what is known of its writer.
    settle: Seconds | None = None
    # The pause between scans of a network mount or a URL. None: 2s and 10s, or longer if a scan takes long.
    poll: Seconds | None = None
    # None: "hold" for a model that trains on new data, and else "relearn".
    rewritten: Rewritten | None = None
    # Whether CSV files start with column names. None: worked out from their first rows.
    header: bool | None = None
    # Files of any other kind are lines of text too, and so may grow.
    lines: bool = False

    # The scheduler's keys.
    within: Seconds | None = None
    epochs: Annotated[int, Meta(ge=1, le=10**9)] | None = None
    device: Literal["cpu", "gpu", "any"] = "cpu"
    # How many workers an update needs at once. Several are a gang, which is launched through torchrun.
    workers: GangSize = 1
    memory: Bytes | None = None
    classes: tuple[str, ...] = ()
    weight: Positive = 1.0
    penalty: Literal["default", "indicator", "linear", "exponential"] = "default"
    penalty_eta: NotNegative = 10.0
    penalty_scale: Seconds = Seconds("1h")
    retries: Annotated[int, Meta(ge=0, le=1000)] = 2
    start_from: str | None = None
    gate: Gate | None = None
    on_publish: Command | None = None
    # How many of the latest versions keep their files. The live one, its parent and any in use downstream always do.
    keep: AtLeastOne = 20

    tune: TuneConfig | None = None

    def __post_init__(self) -> None:
        if self.data is not None and self.train_on is None:
            raise ValueError(f'"train_on" is missing: write {places.TRAIN_ON_CHOICES}')
        force_setattr(self, "train_on", places.checked_train_on(self.train_on))
        self._check_sources()
        self._check_after()
        if self.data is None and (self.trigger.rows or self.trigger.files or self.trigger.bytes):
            raise ValueError('its trigger counts data, but "data" is missing')
        for key in ("timeout", "stall", "poll", "within", "penalty_scale"):
            if getattr(self, key) == 0:
                raise ValueError(f'"{key}" must be more than 0; leave it out for the default')
        if self.window_s == 0:
            raise ValueError(
                f"train_on = {self.train_on!r} is a window that holds nothing: write {places.TRAIN_ON_CHOICES}"
            )
        if self.team is not None and not NAME.fullmatch(self.team):
            raise ValueError(f"team: {self.team!r} cannot be a name; {NAME_RULE}")
        if self.start_from == "":
            raise ValueError('"start_from" is empty; leave it out to start from nothing')
        for name, value in self.env.items():
            if not name or "=" in name or "\0" in name + value:
                raise ValueError(f'env: {name!r} cannot be set: it is empty, or has "=" or a NUL character')
        _require_command(self.command, "command")
        _require_command(self.on_publish, "on_publish")
        self._check_scoring()

    def _check_scoring(self) -> None:
        if self.score and self.score.command is not None:
            _require_command(self.score.command, "score.command")
            if self.data is None:
                raise ValueError('score: its command runs on new data, but "data" is missing')
        if self.trigger.go_back and self.train_on in (None, "new"):
            raise ValueError('trigger.go_back is for a model that trains afresh each time, on "all" or a window')
        if self.trigger.go_back and not (self.scoring and self.scoring.command):
            raise ValueError('trigger.go_back needs a command that scores its versions: score = { command = "..." }')

    @property
    def scoring(self) -> Scoring | None:
        """How its versions are scored: by `score`, or else under an automatic trigger by the gate's command."""
        if self.score is None and self.trigger.auto and self.data and self.gate and self.gate.command:
            return Scoring(command=self.gate.command, better=self.gate.better)
        return self.score

    def _check_sources(self) -> None:
        places.check_place(self.data)
        if self.inputs and self.data is None:
            raise ValueError('it has "inputs", but "data" is missing')
        taken = {places.MAIN}
        for name in self.inputs:
            # Each becomes a variable's name, in capitals.
            if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,59}", name) or name.lower() in taken:
                raise ValueError(f"inputs: {name!r} cannot be a name; use letters, digits and '_', and each name once")
            taken.add(name.lower())
        names = [source.name for source in self.sources]
        if unknown := [name for name in self.trigger.on or () if name not in names]:
            raise ValueError(f'trigger.on: it has no source "{unknown[0]}"; it has: {", ".join(names) or "none"}')

    def _check_after(self) -> None:
        names = list(self.after.values() if isinstance(self.after, dict) else self.after)
        if wrong := [name for name in (*names, *self.after) if not NAME.fullmatch(name)]:
            raise ValueError(f"after: {wrong[0]!r} cannot be a name; {NAME_RULE}")
        if len(self.upstreams) < len(names):
            raise ValueError('after: two of its names give one TACL_INPUT_ variable; write after = { NAME = "MODEL" }')

    @property
    def upstreams(self) -> dict[str, str]:
        """The models in `after`, each by the NAME in its variable TACL_INPUT_NAME: "embed" has the key "EMBED"."""
        named = self.after if isinstance(self.after, dict) else {name: name for name in self.after}
        return {variable_name(key): name for key, name in named.items()}

    @property
    def window_s(self) -> float | None:
        return places.window_s(self.train_on)

    @property
    def sources(self) -> list[SourceConfig]:
        """The settings of each source: first the model's `data`, and then its `inputs`."""
        if self.data is None:
            return []
        own = Input(data=self.data, time=self.time, marker=self.marker, header=self.header, lines=self.lines)
        others = {name: each if isinstance(each, Input) else Input(data=each) for name, each in self.inputs.items()}
        return [
            SourceConfig(
                data=each.place,
                name=name,
                train_on=each.train_on or self.train_on or "new",
                time=each.time,
                marker=each.marker,
                settle=self.settle,
                poll=self.poll,
                rewritten=self.rewritten,
                header=each.header,
                lines=each.lines,
                fires=self.trigger.on is None or name in self.trigger.on,
            )
            for name, each in {places.MAIN: own, **others}.items()
        ]

    def recipe_digest(self, **instead: object) -> str:
        """A hash of the keys that say how it is trained. Versions store it, so its computation may never change."""
        keys = {"command": self.command, "epochs": self.epochs, "params": self.params, "train_on": self.train_on}
        return hashlib.sha256(msgspec.json.encode(keys | instead, order="sorted")).hexdigest()[:16]

    def policy(self) -> ModelPolicy:
        return ModelPolicy(
            within_s=None if self.within is None else float(self.within),
            epochs=self.epochs,
            weight=self.weight,
            penalty=Penalty(self.penalty, self.penalty_eta, float(self.penalty_scale)),
            device=self.device,
            memory_gb=(self.memory or 0) / 1e9,
            classes=self.classes,
            retries=self.retries,
            workers=self.workers,
            has_data=self.data is not None,
        )
