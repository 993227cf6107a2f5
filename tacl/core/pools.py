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
    # The provider may reclaim the pool's workers at any time.
    spot: bool = False
    device: Device = "cpu"
    # The models that it serves; None means every one.
    models: tuple[str, ...] | None = None
    # The time from requesting a worker until it joins. This is only used until a real start has been timed.
    boot_s: Amount = 60.0
    # A description of the pool's workers, if one is known before the first of them joins.
    example: WorkerInfo | None = None


class Identity(Value, frozen=True):
    """The identity of a pool's worker, which the engine passes to it in environment variables."""

    worker: str
    rental: str
    device: Device
    # The worker exits when it has not reached a scheduler for this long.
    leave_after_s: float

    def environment(self) -> dict[str, str]:
        values = self.worker, self.rental, self.device, f"{self.leave_after_s:g}"
        return dict(zip(IDENTITY_VARIABLES, values, strict=True))
