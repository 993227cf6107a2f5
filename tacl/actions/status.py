"""How the pool stands now."""

from msgspec.structs import replace

from tacl.actions.context import Context, Names
from tacl.errors import TaclError
from tacl.views.status import Status, gather


def status(context: Context, models: Names = (), require_redis: bool = False) -> Status:
    """Say whether each model is fresh, and list the open updates and the classes of workers.

    If Redis does not answer, `problems` says so and the rest comes from the store, unless `require_redis` is set.
    """
    for name in models:
        context.require_model(name)
    config = context.known_config
    names = models or (None if context.caller.team is None else context.visible_models())
    try:
        found = gather(context.bus, config, names)
    except TaclError as error:
        if require_redis:
            raise
        context.forget_bus()
        found = gather(None, config, names)
        found.problems.insert(0, str(error))
    return found if context.caller.team is None else _for_team(context, found)


def _for_team(context: Context, found: Status) -> Status:
    hide = context.without_other_teams
    return replace(
        found,
        problems=list(map(hide, found.problems)),
        models={name: model for name, model in found.models.items() if context.may_see(name)},
        updates=[
            replace(update, why=hide(update.why), packed_with=list(map(hide, update.packed_with)))
            for update in found.updates
            if context.may_see(update.model)
        ],
    )
