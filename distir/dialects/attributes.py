"""Attributes, and their Python values.

Booleans and strings are builtin attributes. Anything else that pir can spell is a `PirAttr`, which
reads the same in MLIR syntax: `#pir.value<[4,-1]>`. xDSL's numbers and arrays are understood too.
"""

import json
import re
from functools import cached_property, lru_cache, partial
from typing import Any, ClassVar

from xdsl.dialects import builtin
from xdsl.dialects.builtin import ArrayAttr, BoolAttr, DenseArrayBase, FloatAttr, IntegerAttr, StringAttr
from xdsl.ir import Attribute, Data
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from distir.dialects.syntax.brackets import parse_bracketed
from distir.dialects.syntax.meshes import MESH, read_mesh, spell_mesh
from distir.dialects.syntax.spelling import OpDist as OpDist
from distir.dialects.syntax.spelling import spell
from distir.dialects.xdsl_internals import kept_on_attribute, remember, unchecked
from distir.errors import FormatError
from distir.graph.nodes import Word
from distir.layout import Layout, Mesh, Placement
from distir.limits import CACHE_SIZE

SETTING_PREFIX = "pd_dist."
"""How the names of distir's attributes on a module start. pir text has them on the first op."""
DEFAULT_MESH = "default_mesh"
"""The setting for where ops run that nothing else places."""
OP_MESH, REPLICATED_ON = "dist_mesh", "replicated_on"
"""Where an op runs, if its types do not say. With the second, its scalars and plain tensors are replicated
there."""
SPARES_OPERAND = "spares_operand"
"""Marks a copy that keeps a global tensor from an in-place op."""
SHARDING_RULE = "sharding_rule"
"""The attribute that `dist-print-rules` leaves, and that other passes drop."""

BOOL, STRING, ARRAY = "0.a_bool", "0.a_str", "0.a_array"
_NUMBER_KINDS: dict[Attribute, str] = {
    builtin.i1: BOOL,
    builtin.i32: "0.a_i32",
    builtin.i64: "0.a_i64",
    builtin.IndexType(): "0.a_index",
    builtin.f32: "0.a_f32",
    builtin.f64: "0.a_f64",
}


class PirAttr(Data[Any]):
    """A Python value, with its kind in Paddle's JSON where that is known."""

    holds: ClassVar[Any] = object
    kind: str | None = None

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Attribute:
        return parse_bracketed(parser, partial(_read_body, cls.name))

    def __post_init__(self) -> None:
        if type(self.data) is type(self):  # xDSL's parser wraps what `parse_parameter` gave, which is whole
            remember(self, **vars(self.data))
        else:
            self.verify()

    @cached_property
    def body(self) -> str:
        """The text between the angle brackets."""
        text = attribute_text(self)
        if text == spell(self.data):  # else it is a spelling of Paddle's that must come back
            text = spell_mesh(self.data) if isinstance(self.data, Mesh) else spell(self.data, names=True)
        return f"{text} as {json.dumps(self.kind)}" if self.kind else text

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.body}>")

    def verify(self) -> None:
        if not isinstance(self.data, self.holds):
            raise VerifyException(f"#{self.name} cannot hold {self.data!r:.80}")


@irdl_attr_definition
class ValueAttr(PirAttr):
    """A number, a bare word, null, or a list of them."""

    name = "pir.value"

    def __eq__(self, other: object) -> bool:
        """By spelling, so that NaN equals itself and -0 differs from 0."""
        return (
            isinstance(other, ValueAttr)
            and attribute_text(self) == attribute_text(other)
            and self.kind == other.kind
        )

    def __hash__(self) -> int:
        return hash(attribute_text(self))


@irdl_attr_definition
class MeshAttr(PirAttr):
    """A process mesh. Equality ignores the axis names."""

    name = "pd_dist.mesh"
    holds = Mesh

    @property
    def size(self) -> int:
        return int(self.data.size)

    def contains(self, rank: int) -> bool:
        return rank in self.data


@irdl_attr_definition
class PlacementAttr(PirAttr):
    """What the ranks along one mesh axis hold of a tensor: shards, replicas, or terms of a reduction."""

    name = "pd_dist.placement"
    holds = Placement


@irdl_attr_definition
class TensorDistAttr(PirAttr):
    """A layout as Paddle writes it in attributes."""

    name = "pd_dist.tensor_dist"
    holds = Layout


@irdl_attr_definition
class OperationDistAttr(PirAttr):
    """Paddle's `op_dist_attr`: where an op runs, and the layouts that it wants and gives."""

    name = "pd_dist.op_dist"
    holds = OpDist


DIST_ATTRS = (MeshAttr, PlacementAttr, TensorDistAttr, OperationDistAttr)


@lru_cache(CACHE_SIZE)
def _read_body(name: str, body: str) -> Attribute:
    from distir.dialects.syntax.lines import read_value  # which builds these attributes

    text, kind = body, None
    if kinded := re.search(r' as "([^"\\]*)"\Z', body):
        text, kind = body[: kinded.start()], kinded[1]
    mesh = re.fullmatch(MESH, text) if name == MeshAttr.name else None
    value = read_mesh(mesh) if mesh else read_value(text)
    attr = _wrap(value, kind, text)
    if attr.name != name:
        raise FormatError(f"#{name} cannot hold {text:.80}")
    return attr


def _wrap(value: Any, kind: str | None, text: str = "") -> PirAttr:
    cls = next((cls for cls in DIST_ATTRS if isinstance(value, cls.holds)), ValueAttr)
    if not _keeps_spelling(text):
        text = spell(value)
    return unchecked(cls, data=value, kind=kind, distir_value=value, distir_text=text)


def _keeps_spelling(text: str) -> bool:
    """Paddle spells one layout in several ways, so the source's is kept. Axis names are not Paddle's."""
    return "process_ids" in text and not re.search(r'"|\n|//', text)


def attribute_from_text(value: Any, text: str) -> Attribute:
    """The attribute for a value that was read from `text`, and prints as it."""
    return _wrap(value, None, text) if _keeps_spelling(text) else attribute_of(value)


@kept_on_attribute("distir_value")
def value_of(attr: Attribute) -> Any:
    """The Python value of an attribute; one that has none stands for itself."""
    match attr:
        case PirAttr() | StringAttr():
            return attr.data
        case builtin.BytesAttr():  # xDSL reads a string that is not ASCII as bytes
            return attr.data.decode(errors="replace")
        case IntegerAttr() if attr.type == builtin.i1:
            return bool(attr.value.data)
        case IntegerAttr() | FloatAttr():
            return attr.value.data
        case ArrayAttr():
            return tuple(map(value_of, attr.data))
        case DenseArrayBase():
            return tuple(attr.get_values())
    return attr


@kept_on_attribute("distir_text")
def attribute_text(attr: Attribute) -> str:
    """An attribute as pir spells it."""
    return spell(value_of(attr))


def kind_of(attr: Attribute) -> str | None:
    """The attribute's kind in Paddle's JSON, such as "0.a_i32" or "1.a_intarray". Text gives numbers none.

    The elements of a "0.a_array" made from attributes are in `attr.data`, each with its own kind.
    """
    match attr:
        case PirAttr():
            return attr.kind
        case StringAttr() | builtin.BytesAttr():
            return STRING
        case ArrayAttr():
            return ARRAY
        case IntegerAttr() | FloatAttr():
            return _NUMBER_KINDS.get(attr.type)
    return None


_INTERNED: dict[object, Attribute] = {}


def attribute_of(value: Any, like: Attribute | None = None, kind: str | None = None) -> Attribute:
    """The attribute for a Python value. It has the `kind` given, or that of the attribute it is `like`.

    A kind is kept as it is written. A tuple of attributes makes an array whose elements keep theirs.
    """
    if like is not None:
        if value is value_of(like):
            return like
        if not isinstance(like, PirAttr) and (same := _builtin_like(value, like)) is not None:
            return same
        kind = kind or (like.kind if isinstance(like, PirAttr) else None)
    key = (_key(value), kind)
    attr = _INTERNED.get(key)
    if attr is None:
        if len(_INTERNED) >= CACHE_SIZE:
            _INTERNED.clear()
        attr = _INTERNED[key] = _build(_plain(value), kind)
    return attr


def _builtin_like(value: Any, like: Attribute) -> Attribute | None:
    """A builtin number or array of the same type as `like`, if that can hold `value`."""
    value = _plain(value)
    try:
        match like, value:
            case IntegerAttr(), int() if isinstance(value, bool) == (like.type == builtin.i1):
                return IntegerAttr(value, like.type)
            case FloatAttr(), int() | float():
                return FloatAttr(float(value), like.type)
            case DenseArrayBase(), tuple():
                return DenseArrayBase.from_list(like.elt_type, value)
            case ArrayAttr(), tuple():
                first = like.data[0] if like.data else None
                return ArrayAttr([attribute_of(item, first) for item in value])
    except VerifyException:  # out of the type's range
        pass
    return None


def _key(value: Any) -> object:
    """Tells apart what Python holds equal: 1, 1.0 and True; 0.0 and -0.0; meshes with other names."""
    cls = type(value)
    if cls is int:
        return value
    if cls is bool or cls is str or cls is Word:
        return cls, value
    if isinstance(value, tuple | list):
        return (cls, *map(_key, value))
    if isinstance(value, float | complex):
        return cls, spell(value)
    if isinstance(value, Layout):
        return value, value.mesh.names
    if isinstance(value, Mesh):
        return value.key
    if isinstance(value, Attribute):
        return cls, id(value)  # the interned attribute keeps it alive
    return _key(value.tolist()) if hasattr(value, "tolist") else (cls, spell(value))


def _plain(value: Any) -> Any:
    """Lists become tuples, and NumPy's numbers Python's."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    return tuple(map(_plain, value)) if type(value) in (list, tuple) else value


def _needs_array(value: Any) -> bool:
    return type(value) is tuple and any(
        type(item) is str or isinstance(item, Attribute | Placement) or _needs_array(item) for item in value
    )


def _build(value: Any, kind: str | None) -> Attribute:
    if isinstance(value, Attribute):
        return value
    if type(value) is str:
        return unchecked(StringAttr, data=value)
    if type(value) is bool and kind in (None, BOOL):
        return BoolAttr.from_bool(value)
    if _needs_array(value):
        return unchecked(ArrayAttr, data=tuple(map(attribute_of, value)))
    return _wrap(value, kind)
