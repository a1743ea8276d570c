"""The entries of merged ops, each made from that of the op that it wraps."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from distir.graph.nodes import MERGED, Value, leaves
from distir.layout import DYNAMIC, Shape
from distir.layout.tensor import NOMINAL_EXTENT, nominal
from distir.ops.analysis import flops_of, rule_of
from distir.ops.builder import NodeBuilder
from distir.ops.entry import Changes, OpDef
from distir.ops.merging import PLAIN, Merging, Word, Words, mapped, merging_of, paired, parted_sizes, runs
from distir.ops.parting import Form, FreeFactors, Parter, Place, Region, as_form, expanded
from distir.ops.registry import define_wrapper
from distir.ops.rule import Call, Dim, Dims, Entry, NoRule, Rule
from distir.ops.rule_helpers import factor_of


def _parts_in(merging: Merging, call: Call) -> list[Sequence[int]]:
    tensors = paired(call.operands, merging.operands) + paired(call.results or (), merging.results)
    return merging.measured([(tensor.shape, word) for tensor, word in tensors])


def _rule(call: Call) -> Rule:
    """The op's own rule, with each merged factor replaced by its parts."""
    merging = merging_of(call)
    rule, parts = rule_of(inner := merging.call(call)), _parts_in(merging, call)
    if rule is None:
        raise NoRule(f"{inner.name} has no rule")
    names: dict[str, list[str]] = {}

    def parted(dim: Dim, letter: int) -> list[Dim]:
        if (factor := factor_of(dim)) is None:  # a shard's merged size may be 1
            return list(parts[letter])
        names[factor] = [f"{factor}.{at}" for at in range(len(parts[letter]))]
        return list(zip(names[factor], parts[letter]))

    def parted_dims(dims: Dims, word: Word) -> Dims:
        pairs = zip(dims, word, strict=True) if word else ((dim, PLAIN) for dim in dims)
        return tuple(
            new for dim, letter in pairs for new in ([dim] if letter == PLAIN else parted(dim, letter))
        )

    def entries(given: Sequence[Entry], words: Words) -> list[Entry]:
        # One entry may serve all members of a vec, which have a word each.
        each = [
            [entry] * len(words[at]) if isinstance(entry, tuple) and words[at:] and words[at][1:] else entry
            for at, entry in enumerate(given)
        ]
        return mapped(parted_dims, each, words)

    operands, results = entries(rule.operands, merging.operands), entries(rule.results, merging.results)
    # A dynamic size counts as one nominal extent, however many dimensions it stands for.
    dynamic = [math.prod(nominal(tuple(sizes))) for sizes in parts if DYNAMIC in sizes]
    return replace(
        rule,
        operands=operands,
        results=results,
        reductions={new: kind for old, kind in rule.reductions.items() for new in names.get(old, [old])},
        expanded=[new for old in rule.expanded for new in names.get(old, [old])],
        flops=rule.flops and flops_of(inner, rule) * math.prod(dynamic) // NOMINAL_EXTENT ** len(dynamic),
    )


def _kernel(entry: OpDef) -> Callable[..., Any]:
    def kernel(*operands: Any, merged: str, parts: Sequence[Shape], **attrs: Any) -> Any:
        assert entry.kernel is not None
        merging = Merging.of(merged, parts)
        sizes = merging.measured([(np.shape(x), word) for x, word in paired(operands, merging.operands)])

        def merge(x: Any, word: Word) -> Any:
            return x.reshape(list(map(math.prod, runs(x.shape, merging.counts(word))))) if word else x

        def part(x: Any, word: Word) -> Any:
            return x.reshape(parted_sizes(x.shape, word, sizes)) if word and x is not None else x

        given = {name: attrs[name] for name in entry.kernel_attrs & attrs.keys()}
        made = entry.kernel(*mapped(merge, operands, merging.operands), **given)
        return tuple(mapped(part, made if isinstance(made, tuple) else (made,), merging.results))

    return kernel


class _InnerBuilder(NodeBuilder):
    """Builds the expansion of a wrapped op, which may ask how its dimensions that are not merged are cut."""

    def __init__(self, outer: NodeBuilder, sources: Mapping[Value, tuple[Value, Shape]]) -> None:
        super().__init__(unused=outer.unused)
        self._outer, self._sources = outer, sources

    def cuts(self, operand: Value, dim: int) -> tuple[int, ...]:
        parted, counts = self._sources.get(operand, (operand, ()))
        return self._outer.cuts(parted, sum(counts[:dim]) if counts else dim)


def _expansion(entry: OpDef) -> Callable[..., Any]:
    def expand(b: NodeBuilder, *operands: Any, merged: str, parts: Sequence[Shape], **attrs: Any) -> Any:
        merging, free = Merging.of(merged, parts), FreeFactors()
        regions = [Region(sizes) for sizes in merging.parts]

        def form(word: Word) -> Form:
            return as_form(None if letter == PLAIN else regions[letter] for letter in word)

        def merged_arg(x: Value, word: Word) -> Value:
            return Value(merging.tensor(x.tensor, word)) if word else x

        args = mapped(merged_arg, operands, merging.operands)
        given = [(arg, x, word) for arg, (x, word) in zip(leaves(args), paired(operands, merging.operands))]
        inner = _InnerBuilder(b, {arg: (x, merging.counts(word)) for arg, x, word in given})
        nodes, results = expanded(entry, inner, args, attrs)
        ends = paired(args, merging.operands) + paired(results, merging.results)
        places: dict[Place, Region] = {}
        for letter, region in enumerate(regions):
            seeds = [(x, dim) for x, word in ends if x for dim, each in enumerate(word) if each == letter]
            places |= dict.fromkeys(free.reach(nodes, seeds), region)
        parter = Parter(b, places, free)
        for arg, x, word in given:
            parter.define(arg, form(word), x)
        for node in nodes:
            parter.add(node)
        return tuple(mapped(lambda x, word: x and parter.version(x, form(word)), results, merging.results))

    return expand


def _localize(entry: OpDef, whole: Call, local: Call) -> Changes:
    merging = merging_of(whole)
    changes = entry.localize(merging.call(whole), merging.call(local)) if entry.localize else {}
    return {**changes, "parts": tuple(map(tuple, _parts_in(merging, local)))}


def _local_op(entry: OpDef, call: Call) -> tuple[str, Mapping[str, Any]] | None:
    merging = merging_of(call)
    other = entry.local_op(merging.call(call)) if entry.local_op else None
    return other and (MERGED + other[0], {**other[1], **merging.attrs})


def _merged(entry: OpDef) -> OpDef:
    """Facts about sizes and constants are dropped, and all others hold as they do of the op itself."""

    def through(fact: Any) -> Any:
        return (lambda call: fact(merging_of(call).call(call))) if callable(fact) else fact

    return replace(
        entry,
        name=MERGED + entry.name,
        kernel=entry.kernel and _kernel(entry),
        rule=_rule,
        expand=entry.expand and _expansion(entry),
        localize=functools.partial(_localize, entry),
        local_op=entry.local_op and functools.partial(_local_op, entry),
        splices=False,
        extra_attrs=tuple(sorted(entry.kernel_attrs | entry.expand_attrs)),
        own_kernel_only=True,
        dtypes=through(entry.dtypes),
        bounded=through(entry.bounded),
        shape_only=through(entry.shape_only),
        rematerialized=through(entry.rematerialized),
        fold=None,
        corrected=None,
        shape_operand=None,
        fix_shape=None,
        moves_sizes=False,
        multiplies_sizes=False,
        gives_extent=False,
        repeats=None,
        unread_sizes={},
        broadcasts=False,
        counts=None,
        joins=None,
        takes_points=False,
        reshapes=False,
        unreshapes=False,
    )


define_wrapper(MERGED, _merged)
