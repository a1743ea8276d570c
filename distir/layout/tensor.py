"""What is known of a tensor at compile time."""

import math
import re
from typing import Any, NamedTuple

from distir.arguments import as_integer, as_integers, unexpected
from distir.errors import DistirError, LayoutError
from distir.limits import MAX_ELEMENTS, MAX_TENSOR_DIMS

Shape = tuple[int, ...]

DYNAMIC = -1
NOMINAL_EXTENT = 1024
"""What a dynamic dimension counts as in costs and reports."""

ITEM_SIZES = {
    "bool": 1, "int8": 1, "uint8": 1, "int16": 2, "int32": 4, "int64": 8,
    "float8_e4m3fn": 1, "float8_e5m2": 1, "float16": 2, "bfloat16": 2, "float32": 4, "float64": 8,
    "complex64": 8, "complex128": 16, "index": 8, "undefined": 0,
}  # fmt: skip


def nominal(shape: Shape) -> Shape:
    """More than four dynamic dimensions share the size of four, so that counts of bytes fit in 64 bits."""
    if DYNAMIC not in shape:
        return shape
    extent = min(NOMINAL_EXTENT, int(NOMINAL_EXTENT ** (4 / shape.count(DYNAMIC))))
    return tuple(extent if n == DYNAMIC else n for n in shape)


def shape_fault(shape: Shape) -> str | None:
    """Why no tensor may have this shape. The limit on elements keeps counts of bytes within 64 bits."""
    if len(shape) > MAX_TENSOR_DIMS:
        return f"a tensor has at most {MAX_TENSOR_DIMS} dimensions, not {len(shape)}"
    if abs(math.prod(filter(None, shape))) > MAX_ELEMENTS:
        return f"a tensor has at most 2**{MAX_ELEMENTS.bit_length() - 1} elements"
    return None


def shapes_agree(first: Shape, second: Shape) -> bool:
    """Whether two shapes can be the same, for some values of their dynamic sizes."""
    return len(first) == len(second) and all(m == n or DYNAMIC in (m, n) for m, n in zip(first, second))


class Tensor(NamedTuple):
    """A shape, a NumPy dtype name and, for a small constant, its elements in row-major order."""

    shape: Shape
    dtype: str = "float32"
    value: tuple[Any, ...] | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(nominal(self.shape))

    @property
    def nbytes(self) -> int:
        return self.size * ITEM_SIZES[self.dtype]

    @property
    def is_float(self) -> bool:
        """Whether arithmetic rounds: true of complex numbers too."""
        return "float" in self.dtype or "complex" in self.dtype

    def __str__(self) -> str:
        return "x".join(map(str, (*self.shape, self.dtype)))


def as_dtype(given: object, kind: type[DistirError] = LayoutError) -> str:
    """The name of an element type."""
    if not isinstance(given, str) or given not in ITEM_SIZES:
        raise kind(f"a dtype is one of the names {', '.join(ITEM_SIZES)}, not {given!r:.60}")
    return given


def as_ndim(given: object) -> int:
    """A number of dimensions that a tensor may have."""
    if not 0 <= (ndim := as_integer(given, "a number of dimensions", LayoutError)) <= MAX_TENSOR_DIMS:
        raise LayoutError(f"a tensor has 0 to {MAX_TENSOR_DIMS} dimensions, not {ndim}")
    return ndim


def as_shape(given: object, kind: type[DistirError] = LayoutError) -> Shape:
    """A shape that a tensor may have."""
    wanted = f"a shape of up to {MAX_TENSOR_DIMS} sizes, with -1 for a dynamic one"
    shape = as_integers(given, wanted, kind)
    if len(shape) > MAX_TENSOR_DIMS or min(shape, default=0) < DYNAMIC:
        raise unexpected(wanted, given, kind)
    if fault := shape_fault(shape):
        raise kind(fault)
    return shape


def parse_shape(text: str) -> Shape:
    """The sizes that text such as `8x12` or `[?, 12]` spells."""
    body = text.strip().strip("[]()").strip().removesuffix(",")
    words = [word.strip() for word in re.split("[xX,]", body)] if body else []
    if not all(re.fullmatch(r"[0-9]{1,15}|-1|\?", word) for word in words):
        raise LayoutError(
            f"cannot read the shape {text!r:.80}: write it as 8x12, with ? for a dynamic extent"
        )
    return tuple(DYNAMIC if word == "?" else int(word) for word in words)


def as_tensor(given: Any) -> Tensor:
    """A tensor's type, from a shape alone or from what has one and a dtype: a `Tensor`, a value, an array."""
    if not hasattr(given, "dtype"):
        return Tensor(as_shape(given))
    dtype = getattr(given.dtype, "name", given.dtype)
    return Tensor(as_shape(getattr(given, "shape", None)), as_dtype(dtype))
