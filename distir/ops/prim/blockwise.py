"""`prim.blockwise`, which runs another op on each block of its operands.

With a block for each rank, it says on global values that every rank runs that op on its own shard.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from distir.graph.nodes import Value, leaves
from distir.layout import Shape, Tensor
from distir.ops.analysis import infer
from distir.ops.builder import Argument, NodeBuilder
from distir.ops.entry import Changes, OpDef
from distir.ops.registry import define, full_name, lookup
from distir.ops.rule import Call, Entry, NoRule, Operand, Rule


def _inner(name: str) -> OpDef:
    entry = lookup(name)
    if entry is None or entry.kernel is None or entry.rule is None:
        raise ValueError(f"{name} has no kernel or no rule")
    return entry


def _block_shape(shape: Shape, blocks: Shape) -> Shape:
    if any(count < 1 or (count > 1 and (n < 0 or n % count)) for n, count in zip(shape, blocks, strict=True)):
        raise ValueError(f"{list(shape)} is not {list(blocks)} blocks")
    return tuple(n // count for n, count in zip(shape, blocks))


def _blockwise(
    *operands: Any, op: str, attributes: Sequence[Any], blocks: Shape, shared: Shape = (), summed: Shape = ()
) -> tuple[Any, ...]:
    entry = _inner(op)
    assert entry.kernel is not None
    attrs = {key: value for key, value in attributes if key in entry.kernel_attrs}

    def block(x: Any, place: Shape) -> Any:
        return x[tuple(slice(at * n, (at + 1) * n) for at, n in zip(place, _block_shape(x.shape, blocks)))]

    def joined(parts: Sequence[Any]) -> Any:
        for dim, count in reversed(list(enumerate(blocks))):
            parts = [np.concatenate(parts[at : at + count], dim) for at in range(0, len(parts), count)]
        return parts[0]

    each = []
    for place in np.ndindex(*blocks):
        made = entry.kernel(
            *(x if at in shared else block(x, place) for at, x in enumerate(operands)), **attrs
        )
        each.append(made if isinstance(made, tuple) else (made,))
    return tuple(sum(parts) if at in summed else joined(parts) for at, parts in enumerate(zip(*each)))


def _on_one_block(call: Call) -> Call:
    def parted(slots: Sequence[Operand], whole: Collection[int]) -> list[Operand]:
        return [
            Tensor(_block_shape(slot.shape, call.attrs["blocks"]), slot.dtype)
            if isinstance(slot, Tensor) and at not in whole
            else slot
            for at, slot in enumerate(slots)
        ]

    operands = parted(call.operands, call.attrs.get("shared", ()))
    results = call.results and parted(call.results, call.attrs.get("summed", ()))
    return Call(call.attrs["op"], operands, dict(call.attrs["attributes"]), results, call.location)


def _blockwise_rule(call: Call) -> Rule:
    """The other op's rule, in which a dimension of several blocks is split between them."""
    inner, blocks = _on_one_block(call), call.attrs["blocks"]
    rule_of = _inner(inner.name).rule
    assert rule_of is not None
    rule = rule_of(inner)
    results = infer(inner, rule)

    def entries(given: Sequence[Entry], slots: Sequence[Operand], whole: Collection[int]) -> list[Entry]:
        found = list(given)
        for at, slot in enumerate(slots):
            if at in whole:
                continue
            dims = found[at] if at < len(found) else None
            if not isinstance(slot, Tensor) or not isinstance(dims, tuple):
                raise NoRule("only tensors whose dimensions the rule lists are taken in blocks")
            found[at] = tuple(
                (f"block{dim}", n * count) if count > 1 else each
                for dim, (each, n, count) in enumerate(zip(dims, slot.shape, blocks))
            )
        return found

    counts = {f"block{dim}": count for dim, count in enumerate(blocks)}
    return replace(
        rule,
        operands=entries(rule.operands, inner.operands, call.attrs.get("shared", ())),
        results=entries(rule.results, results, call.attrs.get("summed", ())),
        expanded=(),
        units={**rule.units, **dict.fromkeys(rule.expanded, 1), **counts},
        dtypes=[tensor.dtype for tensor in leaves(results)],
        flops=rule.flops and rule.flops * math.prod(blocks),
        ragged={},
    )


def _localize(whole: Call, local: Call) -> Changes:
    first = next(at for at in range(len(whole.operands)) if at not in whole.attrs.get("shared", ()))
    sizes = zip(whole.attrs["blocks"], whole.tensor(first).shape, local.tensor(first).shape)
    blocks = tuple(count * own // n if count > 1 and n else count for count, n, own in sizes)
    attrs = dict(whole.attrs["attributes"])
    if localize := _inner(whole.attrs["op"]).localize:
        own = replace(local, attrs={**local.attrs, "blocks": blocks})
        attrs |= localize(_on_one_block(whole), _on_one_block(own))
    return {"blocks": blocks, "attributes": tuple(attrs.items())}


def _local_op(call: Call) -> tuple[str, Mapping[str, Any]] | None:
    is_single = math.prod(call.attrs["blocks"]) == 1
    return (call.attrs["op"], dict(call.attrs["attributes"])) if is_single else None


define("prim.blockwise", _blockwise, _blockwise_rule, localize=_localize, local_op=_local_op)


def blockwise(
    builder: NodeBuilder,
    name: str,
    operands: Sequence[Argument],
    attrs: Mapping[str, Any],
    counts: Mapping[int, int],
    *,
    shared: Shape = (),
    summed: Shape = (),
    unused: Collection[int] = (),
) -> list[Value]:
    """The results of an op on `counts[dim]` blocks along each dimension. It omits those in `unused`."""
    first = operands[0]
    assert isinstance(first, Value)
    results = builder.multi(
        "prim.blockwise",
        *operands,
        op=full_name(name),
        attributes=tuple(sorted(attrs.items())),
        blocks=tuple(counts.get(dim, 1) for dim in range(first.ndim)),
        shared=shared,
        summed=summed,
    )
    builder.nodes[-1].results = [None if at in unused else slot for at, slot in enumerate(results)]
    return leaves(results)
