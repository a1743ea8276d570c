"""The values of pir's tokens, and of the few phrases made straight from them."""

import json
import re
from functools import lru_cache
from typing import Any

from xdsl.ir import Attribute

from distir.dialects.syntax.spelling import NULL, PADDLE_REDUCTIONS
from distir.dialects.types import DTYPES, MLIR_DTYPES, tensor_type
from distir.errors import FormatError, LayoutError
from distir.graph.nodes import Rounded, Word
from distir.layout import Layout, Mesh, Partial, Placement, Replicate, Shape, Shard
from distir.layout.tensor import shape_fault
from distir.limits import CACHE_SIZE, MAX_TENSOR_DIMS

_REDUCTIONS = {spelling: kind for kind, spelling in PADDLE_REDUCTIONS.items()}
_WORDS = {"true": True, "false": False, NULL: None}
_SHORT_EXPONENT = re.compile(r"[-+]?\d(\.\d{0,5})?[eE]\+?\d+")
_SHAPED = re.compile(r"((?:(?:-?\d{1,40}|\?)x)*+)(\w+)")
_PLACEMENT = re.compile(
    r"Replicate\(\)|Shard\((?:dim=)?(-?\d{1,9})(?:, ?shard_order=(\d{1,9}))?\)"
    r"|Partial\((?:reduce_type=)?(\w*)\)"
)
_PARTIAL = re.compile(r",\s*partial\((\d{1,9}), ?(\w+)\)")


def number(text: str) -> int | float:
    """An integer or a float, which is `Rounded` if Paddle may have cut its digits."""
    digits = text.lstrip("+-")
    if not digits.isdecimal():
        real = float(text)
        return Rounded(real) if abs(real) >= 1e6 and _SHORT_EXPONENT.fullmatch(text) else real
    if len(digits) > 309:
        raise FormatError(f"a number of {len(digits)} digits is too large")
    return -0.0 if text == "-0" else int(text)


def complex_number(text: str) -> complex:
    """A number spelled as `real:1 imag:2`."""
    real, imaginary = text.removeprefix("real:").split(" imag:")
    try:
        return complex(float(real), float(imaginary))
    except ValueError:
        raise FormatError(f"{text:.80} is not a complex number") from None


def string(text: str) -> str:
    """A string without its quotes and escapes."""
    return text[1:-1].replace('\\"', '"')


def word(text: str) -> Any:
    """A bare word: a truth value, null, or else a `Word`."""
    return _WORDS[text] if text in _WORDS else Word(text)


def from_json(text: str) -> Any:
    """The value of a piece of JSON in the text."""
    try:
        return json.loads(text)
    except ValueError:
        raise FormatError(f"{text:.80} is malformed") from None


def integers(text: str) -> tuple[int, ...]:
    """A list such as `[0,1]`."""
    items = text[1:-1].strip()
    try:
        return tuple(map(int, items.split(","))) if items else ()
    except ValueError:
        raise FormatError(f"{text:.80} is not a list of integers") from None


def shaped(text: str) -> tuple[Shape, str]:
    """The shape and dtype of `4x-1xf32`."""
    match = _SHAPED.fullmatch(text)
    dtype = match and (DTYPES.get(match[2]) or MLIR_DTYPES.get(match[2]))
    if match is None or not dtype:
        raise FormatError(f"expected a shape and one of {', '.join(DTYPES)}, as in 4x8xf32, not {text:.80}")
    shape = tuple(map(int, match[1].replace("?", "-1").split("x")[:-1]))
    if fault := shape_fault(shape):
        raise FormatError(fault)
    return shape, dtype


def dist_tensor(text: str, layout: Layout | None, spelled: str = "") -> Attribute:
    """The distributed type for a shape and dtype such as `4x8xf32`, and a layout as it was `spelled`."""
    if layout is None:
        raise FormatError("a distributed tensor needs a mesh")
    return tensor_type(*shaped(text), layout, spelled)


@lru_cache(CACHE_SIZE)
def mesh(shape: str, ids: str, dim_names: str | None) -> Mesh:
    """The mesh with these fields, each as pir spells it."""
    names = from_json(dim_names.partition(":")[2]) if dim_names else None
    return Mesh.from_shape(integers(shape), integers(ids), names)


def _reduction(text: str) -> str:
    if text not in _REDUCTIONS:
        raise LayoutError(f"unknown reduction {text:.40}: use one of {', '.join(_REDUCTIONS)}")
    return _REDUCTIONS[text]


def placement(text: str) -> tuple[Placement, int]:
    """A placement, and its turn among the axes that split the same dimension."""
    match = _PLACEMENT.fullmatch(text)
    if match is None:
        raise LayoutError(f"expected Shard(dim=N), Replicate() or Partial(reduce_type=KIND), not {text:.60}")
    dim, turn, reduction = match.groups()
    if dim is not None:
        return Shard(int(dim)), int(turn or 0)
    return Replicate() if reduction is None else Partial(_reduction(reduction or "SUM")), 0


@lru_cache(CACHE_SIZE)
def layout(
    mesh_fields: tuple[str, str, str | None],
    dims_mappings: str,
    partials: tuple[str, ...],
    placements: tuple[str, ...] | None,
) -> Layout | None:
    """Where Paddle's two views disagree, `placements` wins. An omitted tensor has an empty mesh."""
    if mesh_fields[:2] == ("[]", "[]"):
        return None
    on, mapping = mesh(*mesh_fields), integers(dims_mappings)
    if len(mapping) > MAX_TENSOR_DIMS:
        raise LayoutError(f"a tensor has at most {MAX_TENSOR_DIMS} dimensions, not {len(mapping)}")
    if not all(-1 <= axis < on.ndim for axis in mapping):
        raise LayoutError(f"dims_mappings {list(mapping)} names an axis that a mesh of {on.ndim} lacks")
    if len(partials) > on.ndim:
        raise LayoutError(f"{len(partials)} pending reductions for a mesh of {on.ndim} axes")
    pending = tuple(_partial(text, on) for text in partials)
    if placements is None:
        return Layout(on, tuple(() if axis < 0 else (axis,) for axis in mapping), pending)
    turns = [placement(text) for text in placements]
    found = Layout.from_placements(on, [placed for placed, _ in turns], len(mapping))
    dims = tuple(tuple(sorted(axes, key=lambda axis: turns[axis][1])) for axes in found.dims)
    return Layout(on, dims, found.pending)


def _partial(text: str, on: Mesh) -> tuple[int, str]:
    match = _PARTIAL.fullmatch(text)
    if match is None or int(match[1]) >= on.ndim:
        raise LayoutError(
            f"expected partial(AXIS,KIND) with an axis below {on.ndim}, not {text[1:].strip():.60}"
        )
    return int(match[1]), _reduction(match[2])
