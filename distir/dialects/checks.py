"""What the ops' verifiers share."""

from collections.abc import Callable, Iterable
from typing import Any

from xdsl.ir import Operation, SSAValue
from xdsl.utils.exceptions import VerifyException

from distir.dialects.attributes import value_of
from distir.dialects.types import describe, type_text
from distir.layout import Layout, Shape, Tensor
from distir.layout.tensor import shapes_agree


def require(condition: object, fault: str) -> None:
    if not condition:
        raise VerifyException(fault)


def attribute(op: Operation, name: str, accepts: Callable[[Any], object], wanted: str) -> Any:
    """The value of an attribute that must be there, and be what `wanted` says."""
    require(name in op.attributes, f"the attribute {name} is missing")
    value = value_of(op.attributes[name])
    require(accepts(value), f"the attribute {name} must be {wanted}")
    return value


def string(op: Operation, name: str) -> Any:
    return attribute(op, name, lambda value: isinstance(value, str), "a string")


def are_integers(value: Any, least: int = 0) -> bool:
    return type(value) is tuple and all(type(item) is int and item >= least for item in value)


def described(value: SSAValue) -> tuple[Tensor, Layout | None]:
    found = describe(value.type)
    if found is None:
        raise VerifyException(f"expected a tensor, not {type_text(value.type):.80}")
    return found


def tensors(values: Iterable[SSAValue]) -> list[Tensor]:
    return [described(value)[0] for value in values]


def layout_of(value: SSAValue, role: str) -> Layout:
    layout = described(value)[1]
    if layout is None:
        raise VerifyException(f"the {role} must be a distributed tensor, not {type_text(value.type)}")
    return layout


def require_tensor(found: Tensor, shape: Shape, dtype: str, role: str) -> None:
    agree = found.dtype == dtype and shapes_agree(found.shape, shape)
    require(agree, f"the {role} must be {Tensor(shape, dtype)}, not {found}")


def pairs(op: Operation) -> list[tuple[Tensor, Tensor]]:
    """Each operand with its result, for an op that handles several tensors at once."""
    counts = len(op.operands), len(op.results)
    require(counts[0] == counts[1] > 0, "needs one result for each operand, not {1} for {0}".format(*counts))
    return list(zip(tensors(op.operands), tensors(op.results)))
