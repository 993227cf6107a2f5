"""The `[pools.NAME]` tables: workers that the scheduler starts and stops."""

import re
from typing import Annotated, Literal

from msgspec import Meta

from tacl.config.model import Command
from tacl.config.section import NotNegative, Section
from tacl.core.domain import Device
from tacl.core.pools import PoolPolicy
from tacl.core.units import Seconds

# Short enough for a worker's name to fit a Kubernetes label.
POOL_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,39}")
POOL_NAME_RULE = "use up to 40 letters, digits, '_', '-' and '.', starting with a letter or digit"
MAX_POOL_WORKERS = 100_000
# For each engine, the keys that it needs, and those that it may have besides.
_ENGINE_KEYS = {
    "kubernetes": ({"template"}, {"context"}),
    "slurm": ({"template"}, set[str]()),
    "command": ({"start", "stop"}, set[str]()),
}


class PoolConfig(Section, frozen=True, kw_only=True):
    engine: Literal["kubernetes", "slurm", "command"]
    # A Pod manifest or an sbatch script that runs `tacl worker`. It is read anew for each start.
    template: str | None = None
    # A context of the kubeconfig. None: its current one, or in a pod the pod's own account.
    context: str | None = None
    start: Command | None = None
    stop: Command | None = None

    max: Annotated[int, Meta(ge=0, le=MAX_POOL_WORKERS)]
    min: Annotated[int, Meta(ge=0, le=MAX_POOL_WORKERS)] = 0
    device: Device = "cpu"
    # None: every model.
    models: tuple[str, ...] | None = None
    hourly_price: NotNegative = 0.0
    idle_watts: NotNegative = 0.0
    spot: bool = False

    # How long a start takes, until one has been timed.
    boot: Seconds = Seconds("1m")
    # A worker that has not joined after this long is given up.
    start_timeout: Seconds = Seconds("15m")
    # A worker that has had no scheduler for this long hands over and leaves.
    leave_after: Seconds = Seconds("5m")
    calls_per_second: Annotated[float, Meta(ge=0.1, le=1000)] = 10.0

    def __post_init__(self) -> None:
        needed, optional = _ENGINE_KEYS[self.engine]
        given = {key for key in ("template", "context", "start", "stop") if getattr(self, key) is not None}
        if missing := sorted(needed - given):
            raise ValueError(f'engine = "{self.engine}" needs "{missing[0]}"')
        if foreign := sorted(given - needed - optional):
            raise ValueError(f'engine = "{self.engine}" takes no "{foreign[0]}"')
        if self.min > self.max:
            raise ValueError(f'"min" ({self.min}) is more than "max" ({self.max})')
        if self.leave_after < 1 or self.start_timeout < 1:
            raise ValueError('"leave_after" and "start_timeout" must be at least 1s')

    def policy(self) -> PoolPolicy:
        costs = self.hourly_price, self.idle_watts
        return PoolPolicy(self.max, self.min, *costs, self.spot, self.device, self.models, float(self.boot))
