"""Teams: what their requests weigh, and how many workers they use."""

from tacl.core.domain import ModelPolicy, Penalty
from tacl.core.events import Requested
from tacl.machine.state import State, Update


def priority_of(model: ModelPolicy, request: Requested) -> tuple[float, Penalty]:
    """A request's weight and penalty. Whatever a team's request asks for, it weighs no more than the team does."""
    weight = model.weight if request.weight is None else request.weight
    if (team := model.team) is None:
        return weight, request.penalty or model.penalty
    return team.weight * min(weight / team.heaviest, 1.0), model.penalty


def limit_of(state: State, update: Update) -> tuple[str, int] | None:
    """The team whose limit on workers the update counts against, and that limit. A trial counts against none."""
    team = state.models[update.model].policy.team
    return None if team is None or team.workers is None or update.trial else (team.name, team.workers)


def is_at_limit(state: State, update: Update) -> bool:
    """Whether starting a waiting update would take its team over the limit."""
    limit = limit_of(state, update)
    return limit is not None and state.team_workers.get(limit[0], 0) + update.workers > limit[1]


def count(state: State, update: Update, change: int) -> None:
    """Call this with 1 when an update takes its workers, and with -1 when it gives them up."""
    if limit := limit_of(state, update):
        state.team_workers[limit[0]] = state.team_workers.get(limit[0], 0) + change * update.workers


def recount(state: State) -> None:
    """Call this after the models' policies have changed. Legs that are over a lowered limit run on to their ends."""
    state.team_workers = {}
    for attempt in state.attempts:
        count(state, state.update_of(attempt), 1)
