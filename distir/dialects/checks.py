"""What the ops' verifiers share."""

from collections.abc import Iterable

from xdsl.ir import Operation, SSAValue
from xdsl.utils.exceptions import VerifyException

from distir.dialects.attributes import value_of
from distir.dialects.types import describe, type_text
from distir.graph.nodes import ASYNC, WAIT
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


def is_async(op: Operation) -> bool:
    """Whether an op only starts to communicate."""
    return ASYNC in op.attributes and value_of(op.attributes[ASYNC]) is True


def require_waits(op: Operation) -> None:
    """Each result of an async op is in flight until one wait in the same block takes it."""
    if ASYNC in op.attributes:
        require(isinstance(value_of(op.attributes[ASYNC]), bool), f"the attribute {ASYNC} must be a boolean")
    for result in op.results if is_async(op) else ():
        users = [use.operation for use in result.uses]
        require(
            len(users) == 1 and users[0].name == WAIT and users[0].parent is op.parent,
            f"result {result.index} is in flight, so its one use must be a {WAIT} in the same block",
        )
