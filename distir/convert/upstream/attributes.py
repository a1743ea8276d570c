"""The attributes that the reader adds to an upstream op, for what MLIR says in its types and regions."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from xdsl.dialects.builtin import DenseIntOrFPElementsAttr, MemRefType
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.ir.affine import AffineBinaryOpExpr, AffineConstantExpr, AffineDimExpr, AffineExpr
from xdsl.traits import is_side_effect_free

from distir.dialects.attributes import value_of
from distir.dialects.types import describe, dtype_of
from distir.dtypes import dtype_named
from distir.layout import Tensor
from distir.layout.tensor import ITEM_SIZES
from distir.ops.entry import UNMODELLED
from distir.ops.registry import lookup
from distir.ops.upstream.structure import INDEX, Binary, Body, Constant, Expression, ScalarOp, Structure

DERIVED = frozenset({"shape", "dtype", "source_dtype", "data", "structure", "body", UNMODELLED})
"""The names of those attributes. The writer leaves them out."""


def tensor_of(type: Attribute) -> Tensor | None:
    """A tensor type, or a scalar type as a tensor with no dimensions."""
    if described := describe(type):
        return described[0]
    return None if (dtype := dtype_of(type)) is None else Tensor((), dtype)


def captured(op: Operation) -> list[SSAValue]:
    """The outer values that an op's regions use, in the order of their first use."""
    inner = [each for region in op.regions for each in region.walk()]
    own = {result for each in inner for result in each.results}
    own.update(
        arg
        for each in (op, *inner)
        for region in each.regions
        for block in region.blocks
        for arg in block.args
    )
    return list(dict.fromkeys(operand for each in inner for operand in each.operands if operand not in own))


def derived_attributes(op: Operation) -> Mapping[str, Any] | None:
    """What the op's entry needs besides its own attributes. None if it is on types that distir does not
    model."""
    tensors = [tensor_of(type) for type in (*op.result_types, *op.operand_types)]
    if None in tensors or any(isinstance(type, MemRefType) for type in op.operand_types):
        return None
    if op.name.startswith("linalg."):
        return {"structure": structure} if (structure := _structure(op)) else None
    if not op.results or (result := tensors[0]) is None:
        return {}
    found: dict[str, Any] = {"dtype": result.dtype}
    if op.name.startswith("tensor.") or not op.operands:
        found["shape"] = result.shape
    elif source := tensors[-1]:
        found["source_dtype"] = source.dtype
    if op.name == "arith.constant" and (data := _data(op.properties["value"], result.dtype)) is not None:
        found["data"] = data
    if op.regions:
        if (body := _body(op)) is None:
            return None
        found["body"] = body
    return found


def _data(attr: Attribute, dtype: str) -> bytes | None:
    """The bytes of a constant's elements, or of just one if all are the same."""
    if isinstance(attr, DenseIntOrFPElementsAttr):
        data, size = attr.data.data, ITEM_SIZES[dtype]
        return data[:size] if data[size:] == data[:-size] else data
    number = value_of(attr)
    return np.array(number).astype(dtype_named(dtype)).tobytes() if isinstance(number, int | float) else None


def _expression(expression: AffineExpr) -> Expression:
    if isinstance(expression, AffineBinaryOpExpr):
        return Binary(expression.kind.get_token(), _expression(expression.lhs), _expression(expression.rhs))
    if isinstance(expression, AffineConstantExpr):
        return Constant(expression.value)
    assert isinstance(expression, AffineDimExpr)  # the op's verifier refuses symbols
    return expression.position


def _structure(op: Operation) -> Structure | None:
    from xdsl.dialects.linalg.abstract_ops import LinalgStructuredOperation, PoolingOperation
    from xdsl.dialects.linalg.ops import BroadcastOp, ReduceOp

    maps: tuple[tuple[Expression, ...], ...]
    if isinstance(op, LinalgStructuredOperation):
        loops, inputs = len(op.get_iterator_types()), len(op.inputs)
        maps = tuple(tuple(map(_expression, each.data.results)) for each in op.get_indexing_maps())
    elif isinstance(op, BroadcastOp | ReduceOp):  # xDSL gives these two no indexing maps
        loops, inputs = max(tensor.ndim for type in op.operand_types if (tensor := tensor_of(type))), 1
        some = tuple(loop for loop in range(loops) if loop not in op.dimensions.get_values())
        maps = (some, tuple(range(loops))) if isinstance(op, BroadcastOp) else (tuple(range(loops)), some)
    else:
        return None
    # A transpose and a broadcast only copy, whatever region xDSL has made for them.
    body = Body(2, (), (0,)) if op.name in ("linalg.transpose", "linalg.broadcast") else _body(op)
    if body and isinstance(
        op, PoolingOperation
    ):  # xDSL combines the input with the window, not with the result
        body = body._replace(ops=(body.ops[0]._replace(operands=(0, 2)),))
    if body is None or not op.results or len(body.yields) != len(op.results):
        return None
    return Structure(loops, maps, inputs, body)


def _body(owner: Operation) -> Body | None:
    """An op's region. None if it has regions of its own, or ops that may have effects."""
    block = owner.regions[0].block
    numbers = {value: at for at, value in enumerate([*block.args, *captured(owner)])}
    arguments, ops = len(numbers), list[ScalarOp]()
    *inner, terminator = block.ops
    for op in inner:
        derived = {} if op.name == INDEX else derived_attributes(op)
        is_pure = op.name == INDEX or lookup(op.name) is not None or is_side_effect_free(op)
        if (
            derived is None
            or op.regions
            or len(op.results) != 1
            or not is_pure
            or not numbers.keys() >= set(op.operands)
        ):
            return None
        attrs = {name: value_of(attr) for name, attr in (op.attributes | op.properties).items()}
        ops.append(
            ScalarOp(
                op.name, tuple(numbers[value] for value in op.operands), tuple({**attrs, **derived}.items())
            )
        )
        numbers[op.results[0]] = len(numbers)
    return Body(arguments, tuple(ops), tuple(numbers[value] for value in terminator.operands))
