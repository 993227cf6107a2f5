"""Writes a line to the scheduler's own output for each notice, each start of a leg and each update's end."""

import structlog

from tacl.core.domain import Leg
from tacl.core.instructions import Instruction, Notice, Send, Settle
from tacl.core.units import show_duration

log = structlog.get_logger()


def log_decisions(instructions: list[Instruction]) -> None:
    told: set[str] = set()
    for each in instructions:
        if isinstance(each, Notice):
            log.warning(each.what, model=each.model, id=each.subject, detail=each.detail)
        elif isinstance(each, Send) and isinstance(leg := each.order, Leg):
            epochs = {"epochs": f"{leg.first_epoch + 1}-{leg.until_epoch} of {leg.epochs}"} if leg.epochs else {}
            log.debug("training", model=leg.model, update=leg.update, worker=each.worker, **epochs)
        elif isinstance(each, Settle) and (update := each.outcome.update or each.outcome.request) not in told:
            # Merged requests end together. The first is the oldest.
            told.add(update)
            outcome = each.outcome
            facts = {"version": outcome.version, "reason": outcome.reason, "late": outcome.late}
            (log.error if outcome.status in ("failed", "rejected") and not outcome.trial else log.info)(
                outcome.status,
                model=outcome.model,
                update=update,
                after=show_duration(outcome.latency_s),
                **{key: value for key, value in facts.items() if value},
            )
