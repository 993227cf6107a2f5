"""The `[models.NAME]` tables."""

from typing import Annotated, Literal

from msgspec import Meta

from tacl.config.section import AtLeastOne, NotNegative, Positive, Section
from tacl.domain import ModelPolicy, Params, Penalty
from tacl.units import Bytes, Seconds

# A string runs through the shell as it stands; a list is the program and its arguments.
Command = Annotated[str, Meta(min_length=1)] | Annotated[tuple[str, ...], Meta(min_length=1)]


class Trigger(Section, frozen=True, kw_only=True):
    """Any one of these fires. With none, any new data does."""

    rows: AtLeastOne | None = None
    files: AtLeastOne | None = None
    bytes: Bytes | None = None
    max_wait: Seconds | None = None


class Gate(Section, frozen=True, kw_only=True):
    """What a candidate must pass to go live."""

    metric: str | None = None
    at_least: float | None = None
    at_most: float | None = None
    # Prints the score of the model in TACL_MODEL on TACL_DATA. The worker runs it for the candidate and the live one.
    command: Command | None = None
    better: Literal["higher", "lower"] = "higher"
    tolerance: NotNegative = 0.0


class ModelConfig(Section, frozen=True, kw_only=True):
    """After loading, `data`, `workdir` and `start_from` are absolute paths or URLs."""

    # The worker's keys.
    command: Command | None = None
    workdir: str = "."
    env: dict[str, str] = {}
    params: Params = {}
    timeout: Seconds | None = None
    # The longest silence between two epochs of a hooked trainer. None: worked out from its earlier epochs.
    stall: Seconds | None = None
    checkpoint_every: Seconds = Seconds("5m")
    data_as: Literal["files", "urls"] = "files"

    # The watcher's keys.
    data: str | None = None
    train_on: str | None = None
    trigger: Trigger = Trigger()

    # The scheduler's keys.
    within: Seconds | None = None
    epochs: Annotated[int, Meta(ge=1, le=10**9)] | None = None
    device: Literal["cpu", "gpu", "any"] = "cpu"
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

    def __post_init__(self) -> None:
        choices = '"new" if the script goes on from the last version, else "all" or a window such as "90d"'
        if self.data is not None and self.train_on is None:
            raise ValueError(f'"train_on" is missing: write {choices}')
        try:
            _ = self.window_s
        except ValueError:
            raise ValueError(f"train_on = {self.train_on!r} is not understood: write {choices}") from None
        if not self.penalty_scale:
            raise ValueError('"penalty_scale" must be more than 0')

    @property
    def window_s(self) -> float | None:
        """How far back `train_on` reaches, if it names a window."""
        return None if self.train_on in (None, "new", "all") else float(Seconds(self.train_on))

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
        )
