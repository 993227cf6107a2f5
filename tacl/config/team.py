"""The `[teams.NAME]` tables, in which the operator says how the workers are shared between teams."""

from collections.abc import Mapping
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from tacl.config.model import ModelConfig
from tacl.config.section import Positive, Section
from tacl.core.domain import ModelPolicy, TeamPolicy


class TeamConfig(Section, frozen=True, kw_only=True):
    # The most workers that the team's updates may use at once. None: no limit.
    workers: Annotated[int, Meta(ge=1, le=10**6)] | None = None
    # What the team's heaviest model weighs against the models of other teams.
    weight: Positive = 1.0
    # Files or globs, as in `include` at the top. Every model in them belongs to the team.
    include: tuple[str, ...] = ()


def with_teams(
    policies: Mapping[str, ModelPolicy], models: Mapping[str, ModelConfig], teams: Mapping[str, TeamConfig]
) -> dict[str, ModelPolicy]:
    """The models' policies, each with that of its team. A team without a table has the defaults."""
    heaviest: dict[str, float] = {}
    for model in models.values():
        if model.team is not None:
            heaviest[model.team] = max(heaviest.get(model.team, 0.0), model.weight)
    tables = {name: teams.get(name, TeamConfig()) for name in heaviest}
    by_team = {name: TeamPolicy(name, table.workers, table.weight, heaviest[name]) for name, table in tables.items()}
    return {name: replace(policy, team=by_team.get(models[name].team or "")) for name, policy in policies.items()}
