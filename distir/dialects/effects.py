"""Which ops xDSL's `cse`, `dce` and `canonicalize` may merge or remove.

A tensor here is a value only until an in-place op overwrites it. So an op counts as pure only while none of
its tensors shares memory with one that is overwritten.
"""

from collections.abc import Collection, Set
from typing import Any

from xdsl.ir import Operation, SSAValue
from xdsl.traits import EffectInstance, MemoryEffect, MemoryEffectKind, Pure

from distir.dialects.attributes import value_of
from distir.graph.nodes import ASYNC, MICRO_BATCHES, SHARD_TENSOR
from distir.ops.registry import is_unknown_in_place, lookup

_READ_WRITE = frozenset(map(EffectInstance, (MemoryEffectKind.READ, MemoryEffectKind.WRITE)))
_RENAMING = frozenset({"pir.builtin.combine", "pir.builtin.split", "pir.builtin.slice", SHARD_TENSOR})
"""The ops whose results are their operands under other names."""


def _attrs(op: Operation) -> dict[str, Any]:
    return {name: value_of(attr) for name, attr in (op.attributes | op.properties).items()}


def _shared_operands(op: Operation) -> Collection[int]:
    """The operands whose memory an op overwrites, or shares with a result."""
    entry = lookup(op.name)
    if (entry and entry.aliasing) or is_unknown_in_place(op.name) or op.name == "func.call":
        return range(len(op.operands))
    return entry.overwritten(_attrs(op)).values() if entry and entry.overwrites else ()


def may_change(value: SSAValue) -> bool:
    """Whether some op overwrites a tensor, under this name or another."""
    names, seen = [value], set[Operation]()
    for name in names:
        owner = [name.owner] if isinstance(name.owner, Operation) else []
        if any(map(_shared_operands, owner)) or any(
            use.index in _shared_operands(use.operation) for use in name.uses
        ):
            return True
        for op in (*owner, *(use.operation for use in name.uses)):
            if op.name in _RENAMING and op not in seen:
                seen.add(op)
                names += [*op.operands, *op.results]
    return False


def _is_in_tasks(op: Operation) -> bool:
    """Merging ops of two tasks would make one task need the other."""
    parent = op.parent_op()
    return parent is not None and parent.name == MICRO_BATCHES and "order" in parent.attributes


class PureUnlessOverwritten(Pure):
    """The trait of an op that only computes its results from its operands."""

    @classmethod
    def get_effects(cls, op: Operation) -> Set[EffectInstance]:
        is_bound = ASYNC in op.attributes or any(map(may_change, (*op.operands, *op.results)))
        return _READ_WRITE if is_bound or _is_in_tasks(op) else frozenset()


class EffectsOfEntry(MemoryEffect):
    """The trait of a compute op. Its effects are unknown without an entry, or if it draws or communicates."""

    @classmethod
    def get_effects(cls, op: Operation) -> Set[EffectInstance] | None:
        entry = lookup(op.name)
        if (
            entry is None
            or entry.kernel is None
            or op.regions
            or not op.results
            or "ring_id" in op.attributes
        ):
            return None
        if entry.stateful or "salt" in entry.kernel_attrs or entry.is_random(_attrs(op)):
            return None
        return PureUnlessOverwritten.get_effects(op)
