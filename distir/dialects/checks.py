"""What the ops' verifiers share."""

from collections.abc import Iterable

from xdsl.ir import Operation, SSAValue
from xdsl.utils.exceptions import VerifyException

from distir.dialects.types import describe, type_text
from distir.layout import Layout, Shape, Tensor
from distir.layout.tensor import shapes_agree


def require(condition: object, fault: str) -> None:
    """Fail verification with `fault` unless a condition holds."""
    if not condition:
        raise VerifyException(fault)


def described(value: SSAValue) -> tuple[Tensor, Layout | None]:
    """The tensor and the layout of a value that must be a tensor."""
    found = describe(value.type)
    if found is None:
        raise VerifyException(f"expected a tensor, not {type_text(value.type):.80}")
    return found


def tensors(values: Iterable[SSAValue]) -> list[Tensor]:
    """The shapes and dtypes of values that must be tensors."""
    return [described(value)[0] for value in values]


def layout_of(value: SSAValue, role: str) -> Layout:
    """The layout of a value that must have one. `role` names the value in the message."""
    layout = described(value)[1]
    if layout is None:
        raise VerifyException(f"the {role} must be a distributed tensor, not {type_text(value.type)}")
    return layout


def require_tensor(found: Tensor, shape: Shape, dtype: str, role: str) -> None:
    """Fail verification unless a tensor has this dtype, and a shape that agrees with this one."""
    agree = found.dtype == dtype and shapes_agree(found.shape, shape)
    require(agree, f"the {role} must be {Tensor(shape, dtype)}, not {found}")


def pairs(op: Operation) -> list[tuple[Tensor, Tensor]]:
    """Each operand with its result, for an op that handles several tensors at once."""
    counts = len(op.operands), len(op.results)
    require(counts[0] == counts[1] > 0, "needs one result for each operand, not {1} for {0}".format(*counts))
    return list(zip(tensors(op.operands), tensors(op.results)))
