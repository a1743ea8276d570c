"""Types and attributes in Paddle's JSON. A record is `{"#": kind, "D": data}`.

Data of the wrong form raises TypeError, ValueError or LookupError, which the reader of the op locates.
"""

import math
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Attribute

from distir.dialects.attributes import ARRAY, BOOL, STRING, OpDist
from distir.dialects.types import DTYPES, NULL_TYPE, OpaqueType, tensor_type, type_text, vec_type
from distir.errors import FormatError
from distir.graph.nodes import Slot, Value, Word
from distir.layout import REDUCTIONS, Layout, Mesh
from distir.layout.tensor import shape_fault
from distir.limits import CACHE_SIZE, MAX_NESTING

T = TypeVar("T")
Record = dict[str, Any]

VERSION = 4
"""The version of the format that Paddle 3.3 writes."""
NULL, DENSE, VEC, DIST_TENSOR = "NULL", "0.t_dtensor", "0.t_vec", "4.t_dist_dtensor"
INT_ARRAY, DTYPE, PLACE = "1.a_intarray", "1.a_dtype", "1.a_place"
MESH, TENSOR_DIST, OP_DIST = "4.a_process_mesh", "4.a_tensor_dist", "4.a_op_dist"
_INTEGERS = ("0.a_i32", "0.a_i64", "0.a_index")
_FLOATS = ("0.a_f32", "0.a_f64")
_COMPLEX = ("0.a_c64", "0.a_c128")

_DTYPES = {f"0.t_{'bool' if short == 'b' else short}": dtype for short, dtype in DTYPES.items()}
_DTYPES["0.t_ui8"] = _DTYPES.pop("0.t_u8")
_ELEMENT_KINDS = {dtype: kind for kind, dtype in _DTYPES.items()}
_OPAQUE = {
    "1.t_dense_tensor_array": "pd_op.tensor_array",
    "1.t_selected_rows": "pd_op.selectedrows",
    "1.t_sparse_coo_tensor": "pd_op.sparsecootensor",
    "1.t_sparse_csr_tensor": "pd_op.sparsecsrtensor",
}
_STACKS = {f"2.t_{name}": f"cf.{name}" for name in ("stack", "inlet", "outlet")}
_PLACES = {
    0: "undefined:{}",
    1: "cpu",
    2: "gpu:{}",
    3: "gpu_pinned",
    4: "xpu:{}",
    5: "xpu_pinned",
    7: "ipu:{}",
}
_NO_DTYPE = "Undefined(ALL_DTYPE)"


def checked(kind: type[T], data: Any) -> T:
    """A value from the JSON, once it is known to be of this Python type."""
    if type(data) is not kind:
        raise TypeError(f"{data!r:.40} is not of type {kind.__name__}")
    if isinstance(data, str):
        data.encode()  # JSON can spell half a surrogate pair, which no file can hold
    return data


def _integer(data: Any) -> int:
    if not -(2**63) <= checked(int, data) < 2**63:
        raise ValueError(f"{data!r:.40} does not fit in 64 bits")
    return int(data)


def _integers(data: Any) -> tuple[int, ...]:
    return tuple(map(_integer, checked(list, data)))


def _float(data: Any) -> float:
    return float(data if type(data) is float else _integer(data))


def _word(data: Any) -> Word:
    if not re.fullmatch(r"[A-Za-z]\w*", checked(str, data), re.ASCII):
        raise ValueError(f"{data!r:.40} is not a word")
    return Word(data)


def _place(data: Any) -> Word:
    kind, device, custom = data
    return Word(f"Place({(_PLACES.get(kind) or _word(custom) + ':{}').format(_integer(device))})")


def _scalar(data: Any) -> complex:
    _, *parts = data
    if len(parts) == 2:
        return complex(*map(_float, parts))
    (number,) = parts
    return number if type(number) in (bool, float) else _integer(number)


def _mesh(data: Any) -> Mesh | None:
    shape, ids, names = data
    return (
        _cached_mesh(tuple(shape), tuple(ids), tuple(checked(str, name) for name in names)) if ids else None
    )


@lru_cache(CACHE_SIZE)
def _cached_mesh(shape: tuple[int, ...], ids: tuple[int, ...], names: tuple[str, ...]) -> Mesh:
    return Mesh.from_shape(_integers(list(shape)), _integers(list(ids)), names or None)


def _layout(data: Any) -> Layout | None:
    """An entry of the mapping is an axis or -1. A live program's may be a list of axes."""
    mesh, mapping, pending = _mesh(data[0]["D"]), data[1], data[2]
    dims = tuple(_integers(axes if type(axes) is list else [] if axes == -1 else [axes]) for axes in mapping)
    kinds = dict(enumerate(REDUCTIONS))
    return (
        Layout(mesh, dims, tuple((_integer(axis), kinds[kind]) for axis, kind in pending)) if mesh else None
    )


def _op_dist(data: Any) -> OpDist | None:
    def entry(record: Record, in_vec: bool = False) -> Any:
        if record["#"] == ARRAY and not in_vec:
            return tuple(entry(item, True) for item in record["D"])
        return None if record["#"] == NULL else _layout(record["D"])

    record, operands, results, chunk_id = data
    if (mesh := _mesh(record["D"])) is None:
        return None
    return OpDist(mesh, tuple(map(entry, operands)), tuple(map(entry, results)), _integer(chunk_id))


_READERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(_INTEGERS, _integer),
    **dict.fromkeys(_FLOATS, _float),
    **dict.fromkeys(_COMPLEX, lambda data: complex(_float(data[0]), _float(data[1]))),
    BOOL: lambda data: checked(bool, data),
    STRING: lambda data: checked(str, data),
    "0.a_tensorname": lambda data: checked(str, data),
    "0.a_type": lambda data: read_type(data),
    INT_ARRAY: _integers,
    DTYPE: lambda data: _word("Undefined" if data == _NO_DTYPE else data),
    "1.a_layout": _word,
    "1.a_scalar": _scalar,
    PLACE: _place,
    MESH: _mesh,
    TENSOR_DIST: _layout,
    OP_DIST: _op_dist,
}


def read_value(record: Record, depth: int = 0) -> tuple[Any, str]:
    """An attribute's Python value and its kind. An array's kind goes on with that of its elements."""
    kind = record["#"]
    if kind == ARRAY:
        if depth >= MAX_NESTING:
            raise FormatError(f"an attribute nests more than {MAX_NESTING} deep")
        items = [read_value(item, depth + 1) for item in checked(list, record["D"])]
        kinds = {kind for _, kind in items}
        return tuple(value for value, _ in items), f"{ARRAY} {kinds.pop()}" if len(kinds) == 1 else ARRAY
    if kind == NULL:
        return None, kind
    if kind in _FLOATS and "VD" in record:
        return float(checked(str, record["VD"])), kind
    if kind not in _READERS:
        raise FormatError(f"attributes of kind {kind!r:.40} are not supported")
    return _READERS[kind](record["D"]), kind


def write_value(value: Any, kind: str) -> Record:
    """The record of a value that has this kind; a ValueError if it cannot have it. Any place is the CPU."""
    kind, _, element = kind.partition(" ")
    data: Any
    match value:
        case tuple() if kind == ARRAY:
            data = [write_value(item, element) for item in value]
        case tuple() if kind == INT_ARRAY:
            data = list(map(int, value))
        case Word() if kind == PLACE:
            data = [1, 0, ""]
        case str() if kind in (STRING, DTYPE, "1.a_layout"):
            data = _NO_DTYPE if (kind, value) == (DTYPE, "Undefined") else value
        case bool() if kind == BOOL:
            data = value
        case int() if kind in _INTEGERS:
            data = int(value)
        case int() | float() if kind in _FLOATS:
            if not math.isfinite(value):
                return {"#": kind, "VD": str(value).upper()}  # Paddle writes "NaN", but reads only "NAN"
            data = float(value)
        case int() | float() | complex() if kind in _COMPLEX and math.isfinite(abs(value)):
            data = [float(value.real), float(value.imag)]
        case _:
            raise ValueError(f"{value!r:.40} is not of kind {kind!r}")
    return {"#": kind, "D": data}


def read_type(record: Record, in_vec: bool = False) -> Attribute:
    """The xDSL type of a type's record."""
    kind = record["#"]
    if kind == DENSE:
        return _tensor(record["D"], None)
    if kind == DIST_TENSOR:
        return _tensor(record["D"][0]["D"], _layout(record["D"][1]["D"]))
    if kind == VEC and not in_vec:
        return vec_type(read_type(element, True) for element in checked(list, record["D"]))
    if kind == NULL:
        return NULL_TYPE
    if kind in _STACKS:
        return OpaqueType(StringAttr(_STACKS[kind]))
    if kind in _OPAQUE:
        dtype, shape = record["D"][:2]
        plain = type_text(_tensor([dtype, [] if "array" in kind else shape], None))
        return OpaqueType(StringAttr(plain.replace("tensor", _OPAQUE[kind], 1)))
    raise FormatError(f"values of type {kind!r:.40} are not supported")


def _tensor(data: Any, layout: Layout | None) -> Attribute:
    shape = _integers(data[1])
    if fault := shape_fault(shape):
        raise FormatError(fault)
    if data[0]["#"] not in _DTYPES:
        raise FormatError(f"elements of type {data[0]['#']!r:.40} are not supported")
    return tensor_type(shape, _DTYPES[data[0]["#"]], layout)


def dense_type(shape: list[int], dtype: str) -> Record:
    """The record of a plain tensor's type."""
    return {"#": DENSE, "D": [{"#": _ELEMENT_KINDS[dtype]}, shape, "NCHW", [], 0]}


def write_type(slot: Slot) -> Record:
    """The record of an operand's or a result's type."""
    if isinstance(slot, Value):
        return dense_type(list(slot.shape), slot.dtype)
    return {"#": NULL} if slot is None else {"#": VEC, "D": list(map(write_type, slot))}
