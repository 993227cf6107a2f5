"""Which outcomes a pipeline may take for success."""

from tacl.core.domain import Outcome

# How the reason begins when a request is cancelled because its model has learnt all there is.
NOTHING_NEW = "there is no new data"


def ended_well(outcome: Outcome) -> bool:
    return outcome.status == "published" or (outcome.status == "cancelled" and outcome.reason.startswith(NOTHING_NEW))
