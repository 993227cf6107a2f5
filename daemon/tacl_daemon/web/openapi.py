"""The API's OpenAPI description, made from the table of operations and the types of their actions."""

import inspect
from importlib.metadata import version
from typing import Any

import msgspec

from tacl.actions.answers import Problem
from tacl.actions.operations import OPERATIONS, PREFIX, ROLES, Operation

Schema = dict[str, Any]

PROBLEMS = {
    400: "The arguments are wrong, or the action cannot be done as things stand.",
    401: "The token is missing, wrong, revoked or expired.",
    403: "The token's role or team does not allow this.",
    404: "There is no such model, request, update, worker or log.",
    413: "The body is too large.",
    429: "Too many calls. Nothing was done, and Retry-After says when to ask again.",
    503: "Redis, the store or a leading scheduler is away. An action may or may not have been done.",
}


def document() -> Schema:
    types = [
        kind
        for each in OPERATIONS
        for kind in (each.struct_of(in_path=True), each.struct_of(in_path=False), each.result_type)
    ]
    inputs = [_inline(kind) for number, kind in enumerate(types) if number % 3 < 2]
    (problem, *results), components = msgspec.json.schema_components(
        [Problem, *types[2::3]], ref_template="#/components/schemas/{name}"
    )
    paths: dict[str, Schema] = {}
    for operation, in_path, others, result in zip(OPERATIONS, inputs[::2], inputs[1::2], results, strict=True):
        paths.setdefault(PREFIX + operation.path, {})[operation.method.lower()] = _described(
            operation, in_path, others, result
        )
    roles = f"A token has one of the roles {', '.join(ROLES)}, and each may do all that those before it may."
    return {
        "openapi": "3.1.0",
        "info": {"title": "tacl", "version": version("tacl-scheduler"), "description": roles},
        "paths": paths,
        "security": [{"token": []}],
        "components": {
            "schemas": components,
            "responses": {str(code): {"description": why, "content": _json(problem)} for code, why in PROBLEMS.items()},
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _described(operation: Operation, in_path: Schema, others: Schema, result: Schema) -> Schema:
    summary, _, details = (inspect.getdoc(operation.function) or operation.name).partition("\n\n")
    described: Schema = {
        "operationId": operation.name,
        "summary": " ".join(summary.split()),
        "description": f"{details}\n\nIt needs the role {operation.role}.".strip(),
        "parameters": _parameters(in_path, "path"),
        "responses": {"200": {"description": "Done.", "content": _json(result)}}
        | {str(code): {"$ref": f"#/components/responses/{code}"} for code in PROBLEMS},
    }
    if operation.method == "GET":
        described["parameters"] += _parameters(others, "query")
    else:
        described["requestBody"] = {"required": bool(others["required"]), "content": _json(others)}
    return described


def _parameters(arguments: Schema, place: str) -> list[Schema]:
    return [
        {"name": name, "in": place, "required": name in arguments["required"], "schema": _without_null(schema)}
        for name, schema in arguments["properties"].items()
    ]


def _without_null(schema: Schema) -> Schema:
    """A query has no null: an argument that is None by default is left out."""
    choices = [each for each in schema.get("anyOf", ()) if each != {"type": "null"}]
    return choices[0] if len(choices) == 1 else schema


def _inline(arguments: type[msgspec.Struct]) -> Schema:
    """The schema of an operation's arguments, which hold no other struct."""
    schema: Schema = msgspec.json.schema(arguments)["$defs"][arguments.__name__]
    return schema


def _json(schema: Schema) -> Schema:
    return {"application/json": {"schema": schema}}
