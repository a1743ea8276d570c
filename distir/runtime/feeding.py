"""Checks the arrays that a user gives, and cuts from them only what each rank holds."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from distir.dtypes import NARROW, Array, dtype_named, name_of
from distir.errors import RunError
from distir.formats.arrays import Stored
from distir.layout import Box, Tensor
from distir.layout.tensor import ITEM_SIZES
from distir.runtime.manifest import Port
from distir.runtime.shards import fits, index_of, part_of

Source = Array | Stored

_LEVELS = {"b": 0, "u": 1, "i": 1, "f": 2, "c": 3}
"""The level of each kind of NumPy dtype. An input may be converted to a kind of the same or a higher one."""
_PADDLE_BITS = {"bfloat16": "uint16", "float8_e4m3fn": "int8", "float8_e5m2": "int8"}
"""The integers in which Paddle hands NumPy the bits of each float that NumPy lacks."""


def listed(names: Iterable[str], most: int = 6) -> str:
    """Some names for a message, with only the number of those past `most`."""
    names = list(names)
    return ", ".join(map(repr, names[:most])) + (
        f" and {len(names) - most} more" if len(names) > most else ""
    )


def _level(dtype: np.dtype[Any]) -> int | None:
    return _LEVELS["f"] if name_of(dtype) in NARROW else _LEVELS.get(dtype.kind)


def _holds_bits(given: np.dtype[Any], declared: str) -> bool:
    """Whether an array holds the bits of a narrow float: as Paddle gives them, or as NumPy saves them."""
    integers = _PADDLE_BITS.get(declared)
    return bool(integers) and name_of(given) in (integers, f"void{8 * ITEM_SIZES[declared]}")


def _array_of(given: Any) -> Array:
    """What was given, as an array. A Paddle tensor knows whether its integers are bits."""
    if not type(given).__module__.startswith("paddle"):
        return np.asarray(given)
    is_in_scope = hasattr(given, "_dtype") and not hasattr(given, "dtype")  # an Executor's DenseTensor
    own = given._dtype() if is_in_scope else getattr(given, "dtype", None)
    dtype = getattr(own, "name", "").lower().replace("bf16", "bfloat16").replace("fp8", "float8")
    if is_in_scope and dtype.startswith("float8"):
        raise TypeError("Paddle gives NumPy wrong bytes for a DenseTensor of float8; give a paddle.Tensor")
    array = np.asarray(given)
    if dtype in _PADDLE_BITS:
        return array.view(dtype_named(dtype))
    return array.astype(np.int32) if name_of(array.dtype) in _PADDLE_BITS.values() else array


def checked(name: str, given: Any, tensor: Tensor) -> Source:
    """`given` as an array that fits the input. Only its header is read from a file yet."""
    try:
        source: Source = given if isinstance(given, Stored) else _array_of(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise RunError(f"the input {name!r} is not an array: {error}") from None
    if not fits(source.shape, tensor.shape):
        raise RunError(
            f"the input {name!r} has shape {list(source.shape)}, but must have {list(tensor.shape)}"
        )
    dtype = dtype_named(tensor.dtype)
    if source.dtype != dtype and not _holds_bits(source.dtype, tensor.dtype):
        held, level = name_of(source.dtype), _level(source.dtype)
        if level is None or level > max(_level(dtype) or 0, _LEVELS["i"]):
            raise RunError(f"the input {name!r} holds {source.dtype}, but must hold {tensor.dtype}")
        if tensor.is_float and (floats := [kind for kind, bits in _PADDLE_BITS.items() if bits == held]):
            raise RunError(
                f"the input {name!r} holds {held}, which may be integers or Paddle's bits of "
                f"{' or '.join(floats)}: convert it to {tensor.dtype} first"
            )
    return source


def _converted(name: str, array: Array, declared: str) -> Array:
    dtype = dtype_named(declared)
    if not array.dtype.isnative:
        array = array.byteswap().view(array.dtype.newbyteorder())
    if array.dtype != dtype and _holds_bits(array.dtype, declared):
        array = array.view(dtype)
    result = np.asarray(array, dtype, order="C")
    if array.dtype != dtype and dtype.kind in "biu" and not np.array_equal(result, array):
        raise RunError(f"the input {name!r} holds {array.dtype} values that do not fit in {declared}")
    # A read-only view, so that no output can alias the user's array unnoticed.
    result = result.view() if result.flags.aligned else result.copy()
    result.flags.writeable = False
    return result


def cut(name: str, source: Source, port: Port, ranks: Sequence[int]) -> dict[int, Array]:
    """The shards of `ranks`. Replicas share one array."""
    layout, read = port.layout, dict[Box, Array]()
    if isinstance(source, Stored) and len(ranks) > 1:
        source = source[...]
    pieces = {}
    for rank in ranks:
        box = layout.box(source.shape, rank)
        if box not in read:
            read[box] = _converted(name, source[index_of(box)], port.tensor.dtype)
        pieces[rank] = part_of(read[box], layout, rank)
    return pieces


def dynamic_extent(sources: Mapping[str, Source], ports: Mapping[str, Port]) -> int:
    """The smallest size that a dynamic dimension has in this run."""
    pairs = (pair for name, source in sources.items() for pair in zip(source.shape, ports[name].tensor.shape))
    return min((n for n, declared in pairs if n != declared), default=1)
