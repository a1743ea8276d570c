"""Between calls of torch's ops and nodes, by the ops' schemas.

The operands are the tensor arguments in order. The others are attributes, as is a number that stands for a
tensor. Where a tensor lies, and how it is strided, is left out.
"""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from functools import cache
from typing import Any, NamedTuple

import torch

from distir.errors import CompileError
from distir.graph.nodes import Slot, Value, Word
from distir.layout import Tensor
from distir.layout.tensor import ITEM_SIZES
from distir.torch.internals import OpOverload, schema_of


class _Kind(Enum):
    """What becomes of an argument. Each has the types that a schema declares it by."""

    TENSOR = ("Tensor",)
    TENSORS = ("List[Tensor]",)
    SOME_TENSORS = ("List[Optional[Tensor]]",)
    SCALAR = ("number",)
    DTYPE = ("ScalarType",)
    DEVICE = ("Device",)
    GENERATOR = ("Generator",)
    DROPPED = ("Layout", "MemoryFormat")
    PLAIN = ()


class _Argument(NamedTuple):
    name: str
    kind: _Kind
    default: Any
    by_keyword: bool
    is_required: bool


@cache
def _arguments(op: OpOverload) -> list[_Argument]:
    found = []
    for each in schema_of(op).arguments:
        declared = each.real_type
        text = str(declared.getElementType() if isinstance(declared, torch.OptionalType) else declared)
        kind = next((kind for kind in _Kind if text in kind.value), _Kind.PLAIN)
        kind = _Kind.DROPPED if each.name == "pin_memory" else kind
        found.append(
            _Argument(each.name, kind, each.default_value, each.kwarg_only, not each.has_default_value())
        )
    return found


def name_of(op: OpOverload) -> str:
    """The name of an op's nodes, such as `aten.mm` or `aten.add.Tensor`."""
    return str(op).removesuffix(".default")


@cache
def op_named(name: str) -> OpOverload:
    """The inverse of `name_of`."""
    namespace, packet, overload, *_ = (*name.split("."), "default")
    try:
        op: OpOverload = getattr(getattr(getattr(torch.ops, namespace), packet), overload)
    except AttributeError:
        raise CompileError(f"torch has no kernel for {name}") from None
    return op


def dtype_name(dtype: torch.dtype) -> Word:
    """distir's name for a dtype."""
    if (name := str(dtype).removeprefix("torch.")) not in ITEM_SIZES:
        raise CompileError(f"distir has no tensors of {dtype}")
    return Word(name)


def torch_dtype(name: str) -> torch.dtype:
    """The inverse of `dtype_name`."""
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def type_of(tensor: torch.Tensor) -> Tensor:
    """A tensor's shape and dtype."""
    if tensor.layout != torch.strided or tensor.is_nested:
        raise CompileError("distir has no sparse or nested tensors")
    return Tensor(tuple(tensor.shape), str(dtype_name(tensor.dtype)))


def placeholder(tensor: Tensor) -> torch.Tensor:
    """A contiguous tensor of this type on the meta device."""
    return torch.empty(tensor.shape, dtype=torch_dtype(tensor.dtype), device="meta")


def bound(
    op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], value_of: Callable[[torch.Tensor], Value]
) -> tuple[list[Slot], dict[str, Any]]:
    """The operands and attributes of a call."""
    operands: list[Slot] = []
    attrs: dict[str, Any] = {}
    for at, (name, kind, default, *_) in enumerate(_arguments(op)):
        given = args[at] if at < len(args) else kwargs.get(name, default)
        if kind == _Kind.TENSOR:
            operands.append(value_of(given) if isinstance(given, torch.Tensor) else None)
            if operands[-1] is None and given is not None:
                attrs[name] = given
        elif kind in (_Kind.TENSORS, _Kind.SOME_TENSORS):
            operands.append([value_of(each) for each in given or () if each is not None])
            if kind == _Kind.SOME_TENSORS:
                attrs[f"{name}_present"] = tuple(each is not None for each in given)
        elif given is None:
            continue
        elif kind == _Kind.GENERATOR:
            raise CompileError(f"{name_of(op)} is given a generator, which the ranks cannot share")
        elif kind == _Kind.DTYPE:  # a default is the dtype's number
            attrs[name] = dtype_name(given if isinstance(given, torch.dtype) else _numbered_dtypes()[given])
        elif kind in (_Kind.PLAIN, _Kind.SCALAR):
            attrs[name] = tuple(given) if isinstance(given, list | tuple) else given
    return operands, attrs


@cache
def _numbered_dtypes() -> list[torch.dtype]:
    names = "uint8 int8 int16 int32 int64 float16 float32 float64"
    return [torch_dtype(name) for name in names.split()]


def unbound(
    op: OpOverload, operands: Sequence[Any], attrs: Mapping[str, Any], device: torch.device
) -> tuple[list[Any], dict[str, Any]]:
    """The inverse of `bound`: the arguments of a call on `device`, less keywords at their defaults."""
    args, kwargs, rest = [], {}, iter(operands)
    for name, kind, default, by_keyword, is_required in _arguments(op):
        given = attrs.get(name)
        if kind == _Kind.SOME_TENSORS:
            present = iter(next(rest) or ())
            given = [next(present) if is_present else None for is_present in attrs[f"{name}_present"]]
        elif kind in (_Kind.TENSOR, _Kind.TENSORS):
            given = given if (operand := next(rest, None)) is None else operand
        elif kind == _Kind.DEVICE:
            given = device
        elif given is None:
            given = default
        elif kind == _Kind.DTYPE:
            given = torch_dtype(given)
        elif isinstance(given, tuple | str):
            given = list(given) if isinstance(given, tuple) else str(given)
        if not by_keyword:
            args.append(given)
        elif is_required or type(given) is not type(default) or given != default:
            kwargs[name] = given
    return args, kwargs


def takes(op: OpOverload, name: str) -> bool:
    """Whether an op has an argument of this name."""
    return any(each.name == name for each in _arguments(op))


def with_floats(op: OpOverload, attrs: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes with floats for the integers that stand for elements. Text spells 2.0 as 2."""
    numbers = {each.name for each in _arguments(op) if each.kind in (_Kind.TENSOR, _Kind.SCALAR)}
    return {key: float(x) if key in numbers and type(x) is int else x for key, x in attrs.items()}
