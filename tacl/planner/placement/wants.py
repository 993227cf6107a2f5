"""What placement knows of the annealer's plan, and how it answers."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from tacl.core.events import ResizeProposed
from tacl.estimates.modes import Mode, Needs
from tacl.planner.changes import Job


@dataclass(slots=True, eq=False)
class Want:
    """An update's next leg, as it is planned."""

    name: str
    job: Job
    mode: Mode
    until_epoch: int
    # The updates that merge with it, and the samples that they add.
    merge: tuple[str, ...]
    more_samples: float
    start_s: float
    takes_s: float
    # How much later it could run and keep its bound and margin, and when energy next gets dearer.
    slack_s: float
    dearer_s: float
    # Its class has room for it as soon as it has a worker. Else it may wait `on_purpose`, for a price or a merge.
    due: bool
    on_purpose: bool
    # It is planned to use up its margin or miss its bound.
    late: bool
    # It still runs elsewhere.
    moving: bool

    @property
    def latest_start_s(self) -> float:
        """An update whose length is not known has no slack to count on."""
        return self.start_s + (min(self.slack_s, 0.0) if self.job.unknown else self.slack_s)

    @property
    def needs(self) -> Needs:
        return self.needs_in(self.mode)

    def least_stay_s(self, mode: Mode) -> float:
        """How long a worker must stay for the leg to save something."""
        job, merged = self.job, mode._replace(epoch_s=mode.epoch_s + self.more_samples * mode.sample_s)
        epochs = 1 if job.movable else max(job.epochs, self.until_epoch) - job.epochs_done
        return merged.safe_run_s(epochs, resumed=job.epochs_done > 0)

    def needs_in(self, mode: Mode) -> Needs:
        needs = mode.needs
        if self.more_samples and needs.memory_gb is not None:
            return needs._replace(memory_gb=needs.memory_gb + needs.sample_gb * self.more_samples)
        return needs


class Prospect(NamedTuple):
    """A running leg's plan: when it could stop at the earliest, when it ends, and how much later that could be."""

    boundary_s: float
    end_s: float
    slack_s: float
    movable: bool


class Schedule(Protocol):
    """The annealer's plan. It takes what placement tells it for granted, until it hears of the update again."""

    def begin(self, want: Want, mode: Mode) -> int:
        """Take the update as started now, and return the epoch that its leg ends with."""

    def prospect(self, name: str) -> Prospect: ...

    def pause(self, name: str) -> ResizeProposed:
        """End a running leg with the epoch under way."""

    def delay(self, name: str, worker_class: str, until_s: float) -> None:
        """Say when a waiting update's workers can be together."""
