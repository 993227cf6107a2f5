"""Which updates wait only for a busy class, and not for a lower tariff or a merge. Those may borrow meanwhile."""

import numpy as np

from tacl.core.events import LoanProposed
from tacl.estimates.outlook import slack_until_s
from tacl.planner.roster import Roster
from tacl.planner.tables import NONE, Table

# The price now may be this much above the planned one.
SAME_PRICE = 0.01


class Loans:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        # On what each update's last proposal rested.
        self._asked: dict[str, tuple[str, bool, bool]] = {}

    def forget(self, name: str) -> None:
        self._asked.pop(name, None)

    def proposals(self, idle: dict[str, int], lenders: dict[str, bool]) -> list[LoanProposed]:
        """In the order of their planned starts. None comes twice, unless its update or its grounds have changed."""
        roster, plan = self._roster, self._roster.plan
        jobs, legs, now_s = plan.jobs, plan.legs[:, 0], plan.context[0]["now_s"]
        free = jobs["used"] & jobs["startable"] & (jobs["before"] == NONE) & (jobs["held_class"] == NONE)
        rows = np.flatnonzero(free & (jobs["leg_count"] > 0))
        rows = rows[np.argsort(legs["start_s"][rows], kind="stable")]
        jobs, legs = jobs[rows], legs[rows]
        then, now = _prices(plan.tariff, legs["start_s"]), _prices(plan.tariff, np.array([now_s]))
        on_purpose = (jobs["merge_saving"] > 0) | (now > then + SAME_PRICE * np.abs(then))
        made = []
        for row, late, content, (start_s, number, level, epochs) in zip(
            rows.tolist(),
            (jobs["penalty"] > 0).tolist(),
            on_purpose.tolist(),
            legs[["start_s", "worker_class", "level", "epochs"]].tolist(),
            strict=True,
        ):
            name, worker_class = roster.names[row], roster.class_names[number]
            job = roster.jobs[name]
            urgent = late or job.unknown
            if not job.may_borrow or idle.get(worker_class) or (content and not urgent):
                continue
            usable = (mode.worker_class for mode in job.modes) if urgent else (worker_class,)
            offers = [lenders[each] for each in usable if each in lenders]
            presses = any(offers) and (urgent or now_s >= slack_until_s(*job.bounds[0][:2], job.fastest_s))
            if offers and self._asked.get(name) != (grounds := (worker_class, urgent, presses)):
                self._asked[name] = grounds
                made.append(LoanProposed(roster.start(row, number, level, job.epochs_done + epochs), start_s, urgent))
        return made


def _prices(tariff: Table, times_s: Table) -> Table:
    return tariff["price"][np.maximum(np.searchsorted(tariff["start_s"], times_s, side="right") - 1, 0)]
