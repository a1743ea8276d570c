"""Types: builtin tensors, distributed tensors, lists of tensors, null, and whatever else Paddle has."""

import json
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

from xdsl.dialects import builtin
from xdsl.dialects.builtin import DYNAMIC_INDEX, ArrayAttr, IntAttr, StringAttr, TensorType
from xdsl.ir import Attribute, ParametrizedAttribute, TypeAttribute
from xdsl.irdl import irdl_attr_definition
from xdsl.utils.exceptions import VerifyException

from distir.dialects.bodies import BodyAttr, unchecked
from distir.dialects.spelling import CACHE_SIZE, spell
from distir.errors import FormatError, LayoutError
from distir.layout import DYNAMIC, Layout, Mesh, Shape, Tensor


@irdl_attr_definition
class NullType(ParametrizedAttribute, TypeAttribute):
    """The type of an omitted operand or result."""

    name = "pir.null"


@irdl_attr_definition
class OpaqueType(ParametrizedAttribute, TypeAttribute):
    """A type that is kept as Paddle spells it, such as `pd_op.tensor_array<f32>`."""

    name = "pir.opaque"

    spelling: StringAttr


@irdl_attr_definition
class VecType(ParametrizedAttribute, TypeAttribute):
    """A list of tensors."""

    name = "pir.vec"

    members: ArrayAttr[Attribute]

    @property
    def elements(self) -> tuple[Attribute, ...]:
        return self.members.data


NULL_TYPE = NullType()

_ELEMENTS: dict[str, tuple[str, Attribute]] = {
    "bool": ("b", builtin.i1),
    "int8": ("i8", builtin.i8),
    "uint8": ("u8", builtin.IntegerType(8, builtin.Signedness.UNSIGNED)),
    "int16": ("i16", builtin.i16),
    "int32": ("i32", builtin.i32),
    "int64": ("i64", builtin.i64),
    "float8_e4m3fn": ("f8e4m3fn", builtin.f8E4M3FN),
    "float8_e5m2": ("f8e5m2", builtin.f8E5M2),
    "float16": ("f16", builtin.f16),
    "bfloat16": ("bf16", builtin.bf16),
    "float32": ("f32", builtin.f32),
    "float64": ("f64", builtin.f64),
    "complex64": ("c64", builtin.ComplexType(builtin.f32)),
    "complex128": ("c128", builtin.ComplexType(builtin.f64)),
    "index": ("index", builtin.IndexType()),
    "undefined": ("undefined", builtin.NoneType()),
}
"""For each dtype, its pir spelling and its xDSL type."""
DTYPES = {spelling: dtype for dtype, (spelling, _) in _ELEMENTS.items()}
_DTYPES_OF_ELEMENTS = {element: dtype for dtype, (_, element) in _ELEMENTS.items()}
_NO_ENCODING = builtin.NoneAttr()


@irdl_attr_definition
class DistTensorType(BodyAttr, TypeAttribute):
    """A tensor's global shape and its layout: `!pd_dist.tensor<8x?xf32, mesh[dp=2, tp=4], [S[0], R]>`."""

    name = "pd_dist.tensor"

    @classmethod
    def read_body(cls, body: str) -> Attribute:
        return _read_body(body)

    def write_body(self) -> str:
        tensor, layout = self.data
        text = type_text(self)
        if text != _spell_tensor(tensor, spell(layout)):  # a spelling of Paddle's that must come back
            return text[len(self.name) + 1 : -1]
        return f"{_shaped(tensor, '?')}, {_readable(layout.mesh, layout.mesh.names)}, [{layout}]"

    def verify(self) -> None:
        if fault := _misfit(*self.data):
            raise VerifyException(fault)


def _misfit(tensor: Tensor, layout: Layout) -> str | None:
    if len(layout.dims) == tensor.ndim:
        return None
    return f"a layout of {len(layout.dims)} dimensions does not fit a tensor that has {tensor.ndim}"


@lru_cache(CACHE_SIZE)
def _readable(mesh: Mesh, names: tuple[str, ...] | None) -> str:
    labels = [f"{name if name.isidentifier() else json.dumps(name)}=" for name in names or ()]
    axes = ", ".join(f"{label}{size}" for label, size in zip(labels or [""] * mesh.ndim, mesh.shape))
    return f"mesh[{axes}]" if mesh.ids == tuple(range(mesh.size)) else f"mesh[{axes}] of {list(mesh.ids)}"


@lru_cache(CACHE_SIZE)
def _read_body(body: str) -> Attribute:
    from distir.formats.mlir import read_dist_type  # it builds these types

    return read_dist_type(body)


@lru_cache(CACHE_SIZE)
def int_attr(number: int) -> IntAttr:
    return unchecked(IntAttr, data=number)


def tensor_type(
    shape: Sequence[int], dtype: str, layout: Layout | None = None, spelled: str = ""
) -> Attribute:
    """The type of a tensor, distributed if it has a layout. `spelled` is how the source wrote the layout."""
    return _tensor_type(tuple(shape), dtype, layout, layout and layout.mesh.names, spelled)


@lru_cache(CACHE_SIZE)
def _tensor_type(shape: Shape, dtype: str, layout: Layout | None, names: object, spelled: str) -> Attribute:
    if dtype not in _ELEMENTS:
        raise FormatError(f"unknown dtype {dtype!r}: use one of {', '.join(_ELEMENTS)}")
    # Paddle multiplies by -1 as by any size, so a dynamic one may be spelled as another negative number.
    written = Tensor(tuple(map(int, shape)), str(dtype))
    tensor = written._replace(shape=tuple([max(n, DYNAMIC) for n in written.shape]))
    known: dict[str, Any] = {"_distir_described": (tensor, layout)}
    if spelled or written != tensor:
        known["_distir_type_text"] = _spell_tensor(written, spelled or (spell(layout) if layout else ""))
    if layout is None:
        extents = tuple([int_attr(DYNAMIC_INDEX if n == DYNAMIC else n) for n in tensor.shape])
        known |= {"element_type": _ELEMENTS[dtype][1], "encoding": _NO_ENCODING}
        return unchecked(TensorType, shape=unchecked(ArrayAttr, data=extents), **known)
    if fault := _misfit(tensor, layout):
        raise LayoutError(fault)
    return unchecked(DistTensorType, data=(tensor, layout), **known)


def vec_type(elements: Iterable[Attribute]) -> VecType:
    return unchecked(VecType, members=unchecked(ArrayAttr, data=tuple(elements)))


def describe(type: Attribute) -> tuple[Tensor, Layout | None] | None:
    """The shape, dtype and layout of a tensor type; None for any other type."""
    try:
        return type._distir_described  # type: ignore[attr-defined, no-any-return]
    except AttributeError:
        described = type.__dict__["_distir_described"] = _describe(type)
        return described


def _describe(type: Attribute) -> tuple[Tensor, Layout | None] | None:
    if isinstance(type, DistTensorType):
        return type.data  # type: ignore[no-any-return]
    if not isinstance(type, TensorType) or type.encoding != _NO_ENCODING:
        return None
    dtype = _DTYPES_OF_ELEMENTS.get(type.element_type)
    shape = tuple(DYNAMIC if n == DYNAMIC_INDEX else n for n in type.get_shape())
    return None if dtype is None else (Tensor(shape, dtype), None)


def type_text(type: Attribute) -> str:
    """A type as pir spells it."""
    try:
        return type._distir_type_text  # type: ignore[attr-defined, no-any-return]
    except AttributeError:
        text = type.__dict__["_distir_type_text"] = _spell_type(type)
        return text


def _spell_type(type: Attribute) -> str:
    if described := describe(type):
        tensor, layout = described
        return _spell_tensor(tensor, "" if layout is None else spell(layout))
    match type:
        case VecType():
            return f"vec[{','.join(map(type_text, type.elements))}]"
        case NullType():
            return "<<NULL TYPE>>"
        case OpaqueType():
            return type.spelling.data
    return spell(type)


def _spell_tensor(tensor: Tensor, layout: str) -> str:
    return f"pd_dist.tensor<{_shaped(tensor)}, {layout}>" if layout else f"tensor<{_shaped(tensor)}>"


def _shaped(tensor: Tensor, unknown: str = "-1") -> str:
    return "x".join(
        [*(unknown if n == DYNAMIC else str(n) for n in tensor.shape), _ELEMENTS[tensor.dtype][0]]
    )
