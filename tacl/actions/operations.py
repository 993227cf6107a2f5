"""The table of operations. The HTTP routes, their roles, their description and the remote client follow from it."""

import inspect
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import import_module
from typing import Any, Literal, get_args, get_origin, get_type_hints

import msgspec

from tacl.actions.context import Context, Waits

PREFIX = "/api/v1"
# Each role may also do all that the roles before it may.
Role = Literal["viewer", "submitter", "maintainer", "operator"]
ROLES: tuple[Role, ...] = get_args(Role)
# An action's parameters with these names come from its context. All others are the operation's arguments.
FROM_CONTEXT = ("context", "config", "store", "bus", "by")


@dataclass(frozen=True)
class Operation:
    """`action` names a function in this package as "module.function". It is imported only when it is needed.

    A token with a team may call an operation that has a `model` argument for its team's models. It may call another
    only if that `filters_by_team`, which means that the action itself keeps to what `Context.may_see` allows.
    """

    action: str
    method: Literal["GET", "POST"]
    path: str
    role: Role
    filters_by_team: bool = False

    @property
    def name(self) -> str:
        return self.action.partition(".")[2]

    @cached_property
    def function(self) -> Callable[..., Any]:
        function: Callable[..., Any] = getattr(
            import_module(f"{__package__}.{self.action.partition('.')[0]}"), self.name
        )
        return function

    @cached_property
    def parameters(self) -> list[inspect.Parameter]:
        """The action's arguments, with their types."""
        types, declared = get_type_hints(self.function, include_extras=True), _parameters_of(self.function)
        return [each.replace(annotation=types[name]) for name, each in declared.items() if name not in FROM_CONTEXT]

    @cached_property
    def in_path(self) -> list[str]:
        return [each.name for each in self.parameters if f"{{{each.name}}}" in self.path]

    @cached_property
    def result_type(self) -> Any:
        returned = get_type_hints(self.function, include_extras=True)["return"]
        return get_args(returned)[2] if get_origin(returned) is Generator else returned

    def struct_of(self, *, in_path: bool) -> type[msgspec.Struct]:
        """A type that checks the arguments in the path, or else the others."""
        fields = [
            (each.name, each.annotation) if each.default is each.empty else (each.name, each.annotation, each.default)
            for each in self.parameters
            if (each.name in self.in_path) == in_path
        ]
        name = f"{self.name.title().replace('_', '')}Arguments"
        return msgspec.defstruct(name, fields, kw_only=True, forbid_unknown_fields=True)


OPERATIONS = (
    Operation("status.status", "GET", "/status", "viewer", filters_by_team=True),
    Operation("requests.scheduler", "GET", "/scheduler", "viewer", filters_by_team=True),
    Operation("history.explain", "GET", "/explain", "viewer", filters_by_team=True),
    Operation("history.history", "GET", "/history", "viewer", filters_by_team=True),
    Operation("history.workers", "GET", "/workers", "viewer"),
    Operation("report.report", "GET", "/report", "viewer", filters_by_team=True),
    Operation("logs.logs", "GET", "/models/{model}/logs", "viewer"),
    Operation("logs.changed_logs", "GET", "/models/{model}/logs/changed", "viewer"),
    Operation("versions.versions", "GET", "/models/{model}/versions", "viewer"),
    Operation("versions.held", "GET", "/models/{model}/held", "viewer"),
    Operation("versions.held_files", "GET", "/models/{model}/held/files", "viewer"),
    Operation("candidates.candidates", "GET", "/models/{model}/candidates", "viewer"),
    Operation("provenance.show", "GET", "/models/{model}/provenance", "viewer"),
    Operation("exclusions.list_exclusions", "GET", "/models/{model}/exclusions", "viewer"),
    Operation("requests.wait", "GET", "/wait", "viewer", filters_by_team=True),
    Operation("requests.submit", "POST", "/models/{model}/submit", "submitter"),
    Operation("requests.report_quality", "POST", "/models/{model}/quality", "submitter"),
    Operation("control.cancel", "POST", "/cancel", "submitter", filters_by_team=True),
    # A maintainer's, since it also releases held data.
    Operation("control.retry", "POST", "/retry", "maintainer", filters_by_team=True),
    Operation("control.pause", "POST", "/pause", "maintainer", filters_by_team=True),
    Operation("control.resume", "POST", "/resume", "maintainer", filters_by_team=True),
    Operation("candidates.promote", "POST", "/models/{model}/promote", "maintainer"),
    Operation("candidates.reject", "POST", "/models/{model}/reject", "maintainer"),
    Operation("versions.rollback", "POST", "/models/{model}/rollback", "maintainer"),
    Operation("versions.decide_held", "POST", "/models/{model}/held", "maintainer"),
    Operation("exclusions.exclude", "POST", "/models/{model}/exclude", "maintainer"),
    Operation("exclusions.undo_exclusion", "POST", "/models/{model}/exclusions/undo", "maintainer"),
    Operation("control.drain", "POST", "/drain", "operator"),
    Operation("versions.resync", "POST", "/resync", "operator"),
    Operation("export.export", "GET", "/export", "operator"),
)


def operation_of(action: Callable[..., Any]) -> Operation:
    name = f"{action.__module__.rpartition('.')[2]}.{action.__name__}"
    return next(each for each in OPERATIONS if each.action == name)


def steps_of(action: Callable[..., Any], context: Context, arguments: Mapping[str, Any]) -> Waits[Any]:
    """Run an action one step at a time. One that does not wait has a single step."""
    declared = _parameters_of(action)
    # An action whose `bus` is None by default works without Redis, and connects by itself if it can.
    wanted = [name for name in FROM_CONTEXT if name in declared and (name, declared[name].default) != ("bus", None)]
    result = action(**{name: context if name == "context" else getattr(context, name) for name in wanted}, **arguments)
    return (yield from result) if isinstance(result, Generator) else result


@cache
def _parameters_of(action: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(action).parameters
