"""Pools: workers that tacl starts and stops."""

from tacl.core.domain import Amount, Count, Device, Value, WorkerInfo

# In the order of the fields of Identity.
IDENTITY_VARIABLES = "TACL_WORKER", "TACL_RENTAL", "TACL_DEVICE", "TACL_LEAVE_AFTER"


class PoolPolicy(Value, frozen=True):
    """What the scheduler needs to know of a pool. It holds no template and no command."""

    most: Count
    least: Count = 0
    # What one worker costs while it is up, booting included: its rent, and the power that it draws when idle.
    hourly_price: Amount = 0.0
    idle_watts: Amount = 0.0
    # Its workers may be taken away at any time.
    spot: bool = False
    device: Device = "cpu"
    # The models that it serves; None means every one.
    models: tuple[str, ...] | None = None
    # How long a worker takes from its start until it is usable. This holds until a start has been timed.
    boot_s: Amount = 60.0
    # What its workers are like, if that is known before the first one joins.
    example: WorkerInfo | None = None


class Identity(Value, frozen=True):
    """Who a pool's worker is. Its engine passes this on in the environment."""

    worker: str
    rental: str
    device: Device
    # It leaves once it has had no scheduler for this long.
    leave_after_s: float

    def environment(self) -> dict[str, str]:
        values = self.worker, self.rental, self.device, f"{self.leave_after_s:g}"
        return dict(zip(IDENTITY_VARIABLES, values, strict=True))
