"""The interface between the annealer's plan and placement."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from tacl.core.events import ResizeProposed
from tacl.estimates.modes import Mode, Needs
from tacl.planner.observation import UpdateInfo


@dataclass(slots=True, eq=False)
class NextLeg:
    """An update's next leg, as it is planned."""

    name: str
    update: UpdateInfo
    mode: Mode
    until_epoch: int
    # The updates that merge with it, and the samples that they add.
    merge: tuple[str, ...]
    more_samples: float
    start_s: float
    takes_s: float
    # How much later the leg could run and keep its bound and margin, and when the energy price next rises.
    slack_s: float
    price_rise_s: float
    # `due`: the plan starts it as soon as it has a worker. `on_purpose`: it waits for a lower price or a merge.
    due: bool
    on_purpose: bool
    # It is planned to use up its margin or miss its bound.
    late: bool
    # The update's current leg is still running elsewhere.
    moving: bool

    @property
    def latest_start_s(self) -> float:
        """The latest start that keeps the bound and margin. An update of unknown length has no slack."""
        return self.start_s + (min(self.slack_s, 0.0) if self.update.unknown else self.slack_s)

    @property
    def needs(self) -> Needs:
        return self.needs_in(self.mode)

    def least_stay_s(self, mode: Mode) -> float:
        """How long a worker must stay for the leg to reach a checkpoint or its end."""
        update, merged = self.update, mode._replace(epoch_s=mode.epoch_s + self.more_samples * mode.sample_s)
        epochs = 1 if update.movable else max(update.epochs, self.until_epoch) - update.epochs_done
        return merged.safe_run_s(epochs, resumed=update.epochs_done > 0)

    def needs_in(self, mode: Mode) -> Needs:
        needs = mode.needs
        if self.more_samples and needs.memory_gb is not None:
            return needs._replace(memory_gb=needs.memory_gb + needs.sample_gb * self.more_samples)
        return needs


class LegTimes(NamedTuple):
    """A running leg's earliest possible stop, its planned end, and how much later it could end."""

    boundary_s: float
    end_s: float
    slack_s: float
    movable: bool


class Schedule(Protocol):
    """The annealer's plan. It assumes that what placement tells it happens, until it next observes the update."""

    def begin(self, leg: NextLeg, mode: Mode) -> int:
        """Record that the update starts now, and return the epoch that its leg ends with."""

    def leg_times(self, name: str) -> LegTimes: ...

    def pause(self, name: str) -> ResizeProposed:
        """End a running leg after its current epoch."""

    def delay(self, name: str, worker_class: str, until_s: float) -> None:
        """Set when a waiting update's workers can all be free."""
