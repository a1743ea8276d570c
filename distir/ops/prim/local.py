"""Ops of per-rank programs, which are never split: the local halves of resharding, and a guard."""

from collections.abc import Sequence
from typing import Any

from distir.dtypes import identity_of
from distir.errors import RunError
from distir.layout import DYNAMIC, Shape, chunk
from distir.ops.registry import define
from distir.ops.rule import Rule


def _chunk(x: Any, *, parts: Sequence[int], dims: Sequence[int], picks: Sequence[int]) -> Any:
    """Cut k keeps chunk `picks[k]` of `parts[k]` along `dims[k]`."""
    spans = [(0, n) for n in x.shape]
    for count, dim, pick in zip(parts, dims, picks):
        spans[dim] = chunk(*spans[dim], count, pick)
    return x[(*(slice(*span) for span in spans), ...)]


def _window(
    x: Any,
    *,
    starts: Sequence[int],
    shape: Shape,
    parts: Sequence[int] = (),
    dims: Sequence[int] = (),
    picks: Sequence[int] = (),
) -> Any:
    """After any cuts, the box of `shape` at `starts`. Where it lies outside `x` it holds zeros."""
    x = _chunk(x, parts=parts, dims=dims, picks=picks)
    shape = tuple(have if n == DYNAMIC else n for n, have in zip(shape, x.shape))
    inside = x[(*(slice(max(at, 0), max(at + n, 0)) for at, n in zip(starts, shape)), ...)]
    if inside.shape == shape:
        return inside
    result = identity_of(shape, x.dtype)
    result[tuple(slice(max(-at, 0), max(-at, 0) + n) for at, n in zip(starts, inside.shape))] = inside
    return result


def _resize(x: Any, sizes: Any) -> Any:
    return _window(x, starts=(0,) * x.ndim, shape=tuple(sizes.tolist()))


def _term(
    x: Any,
    *,
    keep: bool,
    identity: int,
    scale: Sequence[int] = (1, 1),
    starts: Sequence[int] = (),
    shape: Shape = (),
) -> Any:
    """A rank's term of a pending reduction: the identity, or `x` padded and times the fraction `scale`."""
    if not keep:
        return identity_of(shape or x.shape, x.dtype, identity)
    if scale[0] != scale[1]:
        x = x * scale[0] / scale[1]
    return _window(x, starts=starts, shape=shape) if shape else x


def _same_size(*shards: Any, dims: Sequence[int]) -> tuple[()]:
    """Guards an op whose operands are split alike along these dynamic dimensions."""
    sizes = [shard.shape[dim] for shard, dim in zip(shards, dims)]
    if len(set(sizes)) > 1:
        raise RunError(
            f"dynamic dimensions that are split alike differ in size: a rank holds {sizes} of them. "
            "If one is 1 and should broadcast, declare it as 1 and not as -1"
        )
    return ()


define("prim.same_size", _same_size, lambda call: Rule([], [], flops=0))
define("prim.chunk", _chunk, None)
define("prim.window", _window, None)
define("prim.resize", _resize, None)
define("prim.term", _term, None)
