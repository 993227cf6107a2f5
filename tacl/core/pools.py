"""Pools: workers that tacl starts and stops."""

from tacl.core.domain import Amount, Count, Device, Value, WorkerInfo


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
