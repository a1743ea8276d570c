"""Types: builtin tensors, distributed tensors, lists of tensors, null, and whatever else Paddle has."""

import re
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Self

from xdsl.dialects import builtin
from xdsl.dialects.builtin import DYNAMIC_INDEX, ArrayAttr, IntAttr, StringAttr, TensorType
from xdsl.ir import Attribute, ParametrizedAttribute, TypeAttribute
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from distir.dialects.attributes import MeshAttr, PlacementAttr, attribute_of
from distir.dialects.syntax.brackets import parse_bracketed
from distir.dialects.syntax.meshes import MESH, read_mesh, spell_mesh
from distir.dialects.syntax.spelling import spell
from distir.dialects.xdsl_internals import int_attr, kept_on_attribute, unchecked
from distir.errors import FormatError, LayoutError
from distir.layout import DYNAMIC, Layout, Shape, Tensor
from distir.layout.spelling import parse_layout
from distir.limits import CACHE_SIZE, MAX_TENSOR_DIMS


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
_MLIR_SPELLINGS = {"bool": "i1", "uint8": "ui8", "float8_e4m3fn": "f8E4M3FN", "float8_e5m2": "f8E5M2"}
"""Where MLIR has another word for a dtype than pir has. Distributed types are read with either."""
MLIR_DTYPES = {spelling: dtype for dtype, spelling in _MLIR_SPELLINGS.items()}
_DTYPES_OF_ELEMENTS = {element: dtype for dtype, (_, element) in _ELEMENTS.items()}
_NO_ENCODING = builtin.NoneAttr()


_LAID_OUT = re.compile(rf"(?:(?P<shaped>[-?\w]++)\s*+,\s*+)?mesh\s*+{MESH}\s*+,(?P<placements>.*)", re.DOTALL)
_MESH_ALIAS = re.compile(r"((?:[-?\w]++\s*+,\s*+)?)(#[-\w.$]++)")


class _Parsed(list[Attribute]):
    """The parameters of an attribute that is already made. xDSL's parser hands them to `new`."""

    def __init__(self, attr: ParametrizedAttribute) -> None:
        super().__init__(attr.parameters)
        self.attr = attr


class LaidOut(ParametrizedAttribute):
    """What the two attributes share that say how a tensor lies. Both have these three parameters:

    `mesh`; `placements`, one for each mesh axis; and `nesting`, each axis's turn among those that split one
    dimension, outermost 0.
    """

    if TYPE_CHECKING:
        mesh: MeshAttr
        placements: ArrayAttr[PlacementAttr]
        nesting: ArrayAttr[IntAttr]

    def layout(self, ndim: int) -> Layout:
        """The layout of a tensor with so many dimensions."""
        found = Layout.from_placements(
            self.mesh.data, [placement.data for placement in self.placements], ndim
        )
        turns = [turn.data for turn in self.nesting]
        if len(turns) != found.mesh.ndim:
            raise LayoutError(f"{len(turns)} turns for a mesh of {found.mesh.ndim} axes")
        return Layout(
            found.mesh,
            tuple(tuple(sorted(axes, key=turns.__getitem__)) for axes in found.dims),
            found.pending,
        )

    @abstractmethod
    def body(self, mesh: str) -> str:
        """The text between the angle brackets, given that of the mesh."""

    def print_parameters(self, printer: Printer) -> None:
        printer.print_string(f"<{self.body(f'mesh{spell_mesh(self.mesh.data)}')}>")

    @classmethod
    def parse_parameters(cls, parser: AttrParser) -> Sequence[Attribute]:
        def read(body: str) -> _Parsed:
            if alias := _MESH_ALIAS.match(body):
                if not isinstance(mesh := parser.attribute_aliases.get(alias[2]), MeshAttr):
                    raise FormatError(f"{alias[2]} is not the name of a mesh")
                body = f"{alias[1]}mesh{spell_mesh(mesh.data)}{body[alias.end() :]}"
            return _read_body(body, cls is DistTensorType)

        return parse_bracketed(parser, read)

    @classmethod
    def new(cls, params: Sequence[Attribute]) -> Self:
        return (
            params.attr
            if isinstance(params, _Parsed) and isinstance(params.attr, cls)
            else super().new(params)
        )


@irdl_attr_definition
class LayoutAttr(LaidOut):
    """A layout as the encoding of a builtin tensor: `tensor<8x4xf32, #pd_dist.layout<#mesh, [S[0], R]>>`.

    Ops of other dialects get their layouts so, since their verifiers want builtin tensors.
    """

    name = "pd_dist.layout"

    mesh: MeshAttr
    placements: ArrayAttr[PlacementAttr]
    nesting: ArrayAttr[IntAttr]

    def body(self, mesh: str) -> str:
        return f"{mesh}, [{_placements_text(self)}]"


@irdl_attr_definition
class DistTensorType(LaidOut, TypeAttribute):
    """A tensor's global shape and its layout: `!pd_dist.tensor<8x?xf32, mesh[dp=2, tp=4], [S[0], R]>`."""

    name = "pd_dist.tensor"

    shape: ArrayAttr[IntAttr]
    element_type: Attribute
    mesh: MeshAttr
    placements: ArrayAttr[PlacementAttr]
    nesting: ArrayAttr[IntAttr]

    def body(self, mesh: str) -> str:
        before, after = _around_mesh(self)
        return before if after is None else f"{before}{mesh}{after}"

    def verify(self) -> None:
        try:
            if describe(self) is None:
                raise VerifyException(f"a distributed tensor cannot hold {self.element_type}")
        except LayoutError as error:
            raise VerifyException(error.cause) from None


@kept_on_attribute("distir_placements_text")
def _placements_text(attr: Attribute) -> str:
    assert isinstance(attr, LaidOut)
    return str(attr.layout(MAX_TENSOR_DIMS))


@kept_on_attribute("distir_around_mesh")
def _around_mesh(type: Attribute) -> tuple[str, str | None]:
    """A distributed type's text before and after its mesh; or all of it, and None, in Paddle's spelling."""
    (tensor, layout), text = describe(type) or (Tensor(()), None), type_text(type)
    if text != _spell_tensor(tensor, spell(layout)):  # a spelling of Paddle's that must come back
        return text[len(type.name) + 1 : -1], None
    return f"{_shaped(tensor, in_mlir=True)}, ", f", [{layout}]"


@lru_cache(CACHE_SIZE)
def _read_body(body: str, is_type: bool) -> _Parsed:
    from distir.dialects.syntax import lines, tokens  # the grammar builds these types

    match, attr = _LAID_OUT.fullmatch(body), None
    if is_type and re.match(r"[-?\w]++, mesh_shape:", body):
        attr = lines.read_type(f"pd_dist.tensor<{body}>")
    elif match and is_type and match["shaped"]:
        shape, dtype = tokens.shaped(match["shaped"])
        attr = tensor_type(shape, dtype, parse_layout(match["placements"], read_mesh(match), len(shape)))
    elif match and not is_type and not match["shaped"]:
        attr = layout_attr(parse_layout(match["placements"], read_mesh(match), MAX_TENSOR_DIMS))
    if not isinstance(attr, LaidOut):
        sample = "a type like !pd_dist.tensor<8x?xf32, " if is_type else "an attribute like #pd_dist.layout<"
        raise FormatError(f"expected {sample}mesh[dp=2, tp=4], [S[0], R]>")
    return _Parsed(attr)


@lru_cache(CACHE_SIZE)
def _layout_parameters(layout: Layout, names: object) -> dict[str, Attribute]:
    turns = {axis: turn for axes in layout.dims for turn, axis in enumerate(axes)}
    return {
        "mesh": attribute_of(layout.mesh),
        "placements": unchecked(ArrayAttr, data=tuple(map(attribute_of, layout.placements))),
        "nesting": unchecked(
            ArrayAttr, data=tuple(int_attr(turns.get(axis, 0)) for axis in range(layout.mesh.ndim))
        ),
    }


def layout_attr(layout: Layout) -> LayoutAttr:
    """The attribute of a layout."""
    return unchecked(LayoutAttr, **_layout_parameters(layout, layout.mesh.names))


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
    fields: dict[str, Any] = {"distir_described": (tensor, layout)}
    if spelled or written != tensor:
        fields["distir_type_text"] = _spell_tensor(written, spelled or (spell(layout) if layout else ""))
    extents = tuple([int_attr(DYNAMIC_INDEX if n == DYNAMIC else n) for n in tensor.shape])
    fields |= {"shape": unchecked(ArrayAttr, data=extents), "element_type": element_type(dtype)}
    if layout is None:
        return unchecked(TensorType, encoding=_NO_ENCODING, **fields)
    if len(layout.dims) != tensor.ndim:
        raise LayoutError(
            f"a layout of {len(layout.dims)} dimensions does not fit a tensor that has {tensor.ndim}"
        )
    return unchecked(DistTensorType, **fields, **_layout_parameters(layout, names))


@kept_on_attribute("distir_encoded")
def encoded(type: Attribute) -> Attribute:
    """A distributed type as a builtin tensor whose encoding is the layout. Any other type stays as it is."""
    if not isinstance(type, DistTensorType):
        return type
    layout = unchecked(LayoutAttr, mesh=type.mesh, placements=type.placements, nesting=type.nesting)
    return unchecked(TensorType, shape=type.shape, element_type=type.element_type, encoding=layout)


def element_type(dtype: str) -> Attribute:
    """The builtin type of a scalar of this dtype."""
    return _ELEMENTS[dtype][1]


def dtype_of(type: Attribute) -> str | None:
    """The dtype of a builtin scalar type; None for any other type."""
    return None if isinstance(type, builtin.NoneType) else _DTYPES_OF_ELEMENTS.get(type)


def vec_type(elements: Iterable[Attribute]) -> VecType:
    """The type of a list of tensors."""
    return unchecked(VecType, members=unchecked(ArrayAttr, data=tuple(elements)))


@kept_on_attribute("distir_described")
def describe(type: Attribute) -> tuple[Tensor, Layout | None] | None:
    """The shape, dtype and layout of a tensor type; None for any other type."""
    if not isinstance(type, TensorType | DistTensorType):
        return None
    laid_out = type if isinstance(type, DistTensorType) else type.encoding
    dtype = _DTYPES_OF_ELEMENTS.get(type.element_type)
    if dtype is None or not (isinstance(laid_out, LaidOut) or laid_out == _NO_ENCODING):
        return None
    shape = tuple(DYNAMIC if n.data == DYNAMIC_INDEX else n.data for n in type.shape)
    return Tensor(shape, dtype), laid_out.layout(len(shape)) if isinstance(laid_out, LaidOut) else None


@kept_on_attribute("distir_type_text")
def type_text(type: Attribute) -> str:
    """A type as pir spells it."""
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


def _shaped(tensor: Tensor, in_mlir: bool = False) -> str:
    element = (in_mlir and _MLIR_SPELLINGS.get(tensor.dtype)) or _ELEMENTS[tensor.dtype][0]
    return "x".join([*("?" if in_mlir and n == DYNAMIC else str(n) for n in tensor.shape), element])
