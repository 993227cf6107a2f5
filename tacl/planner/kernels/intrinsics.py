"""Three operations for which numba's own code is slow to compile and to run, and how to compile them instead."""

# numba's extension API has no annotations.
# mypy: allow-untyped-calls, allow-untyped-decorators

from typing import Any

from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    infer_getattr,
    lower_builtin,
    lower_getattr_generic,
    models,
    register_model,
    type_callable,
)

from tacl.planner.kernels.arrays import Plan, Row, Table


def by_reference(plan: Plan) -> Plan:
    """The plan as a pointer, which is valid until the calling kernel returns.

    numba passes a tuple by value, which for a plan is over a hundred machine words at every call.
    """
    return plan


def copy_row(source: Row, target: Row) -> None:
    """Overwrite one row with another. For `table[index] = source`, numba emits a load and a store for every byte."""
    for name in source.dtype.names:
        target[name] = source[name]


def slide_rows(table: Table, start: int, stop: int, by: int) -> None:
    """Move a range of rows of a contiguous table. numba would copy them to a new array first."""
    table[start + by : stop + by] = table[start:stop]


class _TuplePointer(types.Type):
    def __init__(self, fields: Any) -> None:
        self.fields = fields
        super().__init__("TuplePointer")

    @property
    def key(self) -> Any:
        return self.fields


@register_model(_TuplePointer)
class _TuplePointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, pointer: _TuplePointer) -> None:
        super().__init__(manager, pointer, manager.lookup(pointer.fields).get_value_type().as_pointer())


@infer_getattr
class _TuplePointerFields(AttributeTemplate):
    key = _TuplePointer

    def generic_resolve(self, pointer: _TuplePointer, name: str) -> Any:  # type: ignore[override]
        return pointer.fields[Plan._fields.index(name)]


@lower_getattr_generic(_TuplePointer)
def _load_field(context: Any, builder: Any, pointer: _TuplePointer, value: Any, name: str) -> Any:
    return builder.load(cgutils.gep_inbounds(builder, value, 0, Plan._fields.index(name)))


@type_callable(by_reference)
def _type_by_reference(context: Any) -> Any:
    return lambda plan: _TuplePointer(plan)


@lower_builtin(by_reference, types.BaseNamedTuple)
def _lower_by_reference(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return cgutils.alloca_once_value(builder, arguments[0])


@type_callable(copy_row)
def _type_copy_row(context: Any) -> Any:
    return lambda source, target: types.none if source == target else None


@lower_builtin(copy_row, types.Record, types.Record)
def _lower_copy_row(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    source, target = arguments
    cgutils.raw_memmove(builder, target, source, context.get_constant(types.intp, signature.args[0].size), 1)
    return context.get_dummy_value()


@type_callable(slide_rows)
def _type_slide_rows(context: Any) -> Any:
    return lambda table, start, stop, by: types.none if (table.ndim, table.layout) == (1, "C") else None


@lower_builtin(slide_rows, types.Array, types.intp, types.intp, types.intp)
def _lower_slide_rows(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    table, start, stop, by = arguments
    rows = context.make_array(signature.args[0])(context, builder, table)
    source, target = builder.gep(rows.data, [start]), builder.gep(rows.data, [builder.add(start, by)])
    cgutils.raw_memmove(builder, target, source, builder.sub(stop, start), signature.args[0].dtype.size)
    return context.get_dummy_value()
