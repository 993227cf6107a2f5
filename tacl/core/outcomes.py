"""Which outcomes a pipeline may take for success."""

from tacl.core.domain import Outcome


def ended_well(outcome: Outcome) -> bool:
    return outcome.status in ("published", "candidate") or outcome.code == "no_new_data"
