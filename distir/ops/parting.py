"""Rewrites ops on merged dimensions as merged ops, which take and give those dimensions parted."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from distir.errors import CompileError
from distir.graph.nodes import (
    MERGED,
    UPSTREAM_DIALECTS,
    Node,
    Slot,
    Value,
    is_constant,
    leaves,
    regroup,
    uses,
)
from distir.layout import DYNAMIC, Shape, Tensor
from distir.ops.analysis import call_of, free_factors, rule_of
from distir.ops.builder import NodeBuilder
from distir.ops.entry import OpDef
from distir.ops.merging import PLAIN, Merging, Word, merge, merged_shape, part
from distir.ops.registry import lookup

Place = tuple[Value, int]
"""A tensor and one of its dimensions."""
_Spots = tuple[tuple[int, int], ...]
"""Where a factor is in an op: pairs of a tensor, counting operands and then results, and a dimension."""


@dataclass(eq=False)
class Region:
    """Dimensions that ops tie together, and that are all kept as these parts."""

    parts: Shape


class Unspellable(Exception):
    """No reshape can part a dimension of this region where that is needed."""

    def __init__(self, region: Region) -> None:
        self.region = region


class Expanded(NamedTuple):
    """An op's expansion, on operands of its own."""

    nodes: list[Node]
    results: list[Slot]


def expanded(entry: OpDef, b: NodeBuilder, operands: Sequence[Slot], attrs: Mapping[str, Any]) -> Expanded:
    """Build an op's expansion in `b`."""
    assert entry.expand is not None
    made = entry.expand(b, *operands, **{name: attrs[name] for name in entry.expand_attrs & attrs.keys()})
    return Expanded(b.nodes, list(made) if isinstance(made, tuple) else [made])


def tensors_in(node: Node) -> list[Value]:
    """A node's operands, and then its results."""
    return leaves([*node.operands, *node.results])


class FreeFactors:
    """The factors along which ops treat their rows alike and in any order, so that they may be parted."""

    def __init__(self) -> None:
        self._known: dict[tuple[Any, ...], tuple[Mapping[str, Any], dict[_Spots, bool | None]]] = {}

    def _factors(self, node: Node) -> dict[_Spots, bool | None]:
        """Whether each candidate is free; None for an expanded one that has not been tried."""
        entry = lookup(node.name)
        if not entry or not _may_wrap(node, entry):
            return {}
        key = (node.name, id(node.attrs), *(value.tensor for value in tensors_in(node)))
        key += tuple(len(leaves([slot])) for slot in (*node.operands, *node.results))
        if key not in self._known:
            rule = rule_of(call := call_of(node))
            found: dict[_Spots, bool | None] = {}
            for name, spots in free_factors(call, rule).items() if rule else ():
                if rule and name not in rule.expanded:
                    found[spots] = True
                elif rule and rule.flops is None and entry.expand:
                    found[spots] = None
            self._known[key] = node.attrs, found
        return self._known[key][1]

    def at(self, node: Node, tensor: int, dim: int) -> _Spots:
        """The spots of the factor of one dimension, or none if that is not free."""
        factors = self._factors(node)
        spots = next((spots for spots in factors if (tensor, dim) in spots), ())
        if spots and factors[spots] is None:
            factors[spots] = self._expands_freely(node, spots)
        return spots if spots and factors[spots] else ()

    def _expands_freely(self, node: Node, spots: _Spots) -> bool:
        """Whether no op of the expansion needs this factor merged again."""
        entry, args = lookup(node.name), [Value(value.tensor) for value in leaves(node.operands)]
        assert entry is not None
        try:
            nodes, results = expanded(entry, b := NodeBuilder(), regroup(node.operands, args), node.attrs)
        except (CompileError, TypeError, ValueError):
            return False  # the search reports this, if it wants the expansion
        if b.depends_on_cuts:
            return False
        made = [leaves(results[at : at + 1]) for at in range(len(node.results))]
        ends = [*args, *(v for slot, got in zip(node.results, made) for v in _padded(got, leaves([slot])))]
        places = self.reach(nodes, [(ends[at], dim) for at, dim in spots])
        merged: set[Place] = set()
        for inner in nodes:
            count = len(leaves(inner.operands))
            for at, value in enumerate(tensors_in(inner)):
                for dim in range(value.ndim):
                    if (value, dim) in places and (value, dim) not in merged and not self.at(inner, at, dim):
                        if at < count:
                            return False
                        merged.add((value, dim))
        return True

    def reach(self, nodes: Sequence[Node], seeds: Iterable[Place]) -> set[Place]:
        """The dimensions that free factors of some nodes tie to these."""
        found, touching = set(seeds), occurrences(nodes)
        queue = list(found)
        for value, dim in queue:
            for node, at in touching.get(value, ()):
                tensors = tensors_in(node)
                tied = {(tensors[other], there) for other, there in self.at(node, at, dim)}
                queue += tied - found
                found |= tied
        return found


def _padded(made: list[Value], declared: list[Value]) -> list[Value]:
    return [*made, *declared[len(made) :]][: len(declared)]


def _may_wrap(node: Node, entry: OpDef) -> bool:
    return not (
        node.blocks
        or node.name.startswith((MERGED, *UPSTREAM_DIALECTS))
        or entry.kernel is None
        or entry.overwrites
        or entry.aliasing
        or entry.echoes
        or entry.gives_shape
        or entry.random
        or is_constant(node)
        or any(value.layout or value.opaque for value in leaves(node.results))
    )


def occurrences(nodes: Iterable[Node]) -> dict[Value, list[tuple[Node, int]]]:
    """The nodes that make or take each value, and its place among their tensors."""
    found: dict[Value, list[tuple[Node, int]]] = {}
    for node in nodes:
        for at, value in enumerate(uses(node) + leaves(node.results) if node.blocks else tensors_in(node)):
            found.setdefault(value, []).append((node, at))
    return found


Form = tuple[Region | None, ...]
"""For each dimension of a value, the region by whose parts it is replaced. It is empty if none is."""


def _counts(form: Form, ndim: int) -> Shape:
    return tuple(len(region.parts) if region else 1 for region in form) or (1,) * ndim


def parted_shape(shape: Shape, form: Form) -> Shape:
    """The shape of a value in a form."""
    return tuple(size for n, each in zip(shape, form) for size in (each.parts if each else [n])) or shape


def as_form(regions: Iterable[Region | None]) -> Form:
    """The form with these regions, one for each dimension."""
    form = tuple(regions)
    return form if any(form) else ()


class Parter:
    """Appends nodes to `builder`, as merged ops where they work on regions, with the reshapes they need."""

    def __init__(self, builder: NodeBuilder, regions: Mapping[Place, Region], free: FreeFactors) -> None:
        self.builder, self._regions, self._free = builder, regions, free
        self._touched = {value for value, _ in regions}
        self._versions: dict[Value, dict[Form, Value]] = {}
        self._witnesses: dict[Region, tuple[Value, int]] = {}
        """For each region a tensor that has its parts, and the first dimension of those."""
        self._attrs: dict[tuple[int, Merging], tuple[Mapping[str, Any], Mapping[str, Any]]] = {}

    def define(self, value: Value, form: Form, version: Value | None = None) -> Value:
        """Note the version in which a value is made, which is a new one unless given."""
        if version is None and form:
            version = Value(Tensor(parted_shape(value.shape, form), value.dtype), name=value.name)
        if version is None:
            return value
        self._versions[value] = {form: version}
        counts = _counts(form, value.ndim)
        for dim, region in enumerate(form):
            if region:
                self._witnesses[region] = version, sum(counts[:dim])
        return version

    def version(self, value: Value, form: Form) -> Value:
        """A value in a form."""
        versions = self._versions.get(value) or {(): value}
        if form not in versions:
            self._versions[value] = versions
            made = next(iter(versions))
            common = as_form(a if a is b else None for a, b in zip(made, form))
            if common not in versions:
                versions[common] = self._merged(value, versions[made], made, common)
            if form not in versions:
                versions[form] = self._parted(value, versions[common], common, form)
        return versions[form]

    def _merged(self, value: Value, x: Value, old: Form, new: Form) -> Value:
        pairs = zip(_counts(old, value.ndim), _counts(new, value.ndim))
        counts = tuple(n for before, after in pairs for n in ([1] * after if before == after else [before]))
        result = Value(Tensor(merged_shape(x.shape, counts), x.dtype)) if new else value
        merge(self.builder, x, counts, result)
        return result

    def _parted(self, value: Value, x: Value, old: Form, new: Form) -> Value:
        def sizes() -> list[int | Value]:
            found: list[int | Value] = []
            counts = _counts(old, value.ndim)
            for dim, region in enumerate(new):
                if region and region not in self._witnesses:
                    raise Unspellable(region)
                like, start = self._witnesses[region] if region else (x, sum(counts[:dim]))
                for at in range(start, start + (len(region.parts) if region else 1)):
                    found.append(
                        self.builder.extent(like, at) if like.shape[at] == DYNAMIC else like.shape[at]
                    )
            return found

        part(self.builder, x, result := Value(Tensor(parted_shape(value.shape, new), x.dtype)), sizes)
        return result

    def add(self, node: Node) -> None:
        """Append a node."""
        tensors, count = tensors_in(node), len(leaves(node.operands))
        forms, words, parts = self._wrapping(node, tensors)
        if not parts:
            for value in uses(node) if node.blocks else ():
                self.version(value, ())
            operands = [self.version(value, ()) for value in tensors[:count]]
            same = operands == tensors[:count]
            self.builder.nodes.append(
                node if same else replace(node, operands=regroup(node.operands, operands))
            )
            return
        operands = list(map(self.version, tensors[:count], forms))
        wrapped = node.on(operands, list(map(self.define, tensors[count:], forms[count:])), node.mesh)
        self.builder.nodes.append(wrapped)
        if (entry := lookup(node.name)) and entry.splices:  # it takes any number of other dimensions
            wrapped.attrs = {
                **node.attrs,
                "dim": sum(_counts(forms[0], tensors[0].ndim)[: node.attrs["dim"]]),
            }
            return
        sides = regroup(node.operands, words[:count]), regroup(node.results, words[count:])
        given, made = (tuple(tuple(leaves([slot])) for slot in side) for side in sides)
        merging = Merging(given, made, parts)
        # Nodes that shared their attributes still do, so that they are analysed once.
        attrs = self._attrs.setdefault(
            (id(node.attrs), merging), (node.attrs, {**node.attrs, **merging.attrs})
        )
        wrapped.name, wrapped.attrs = MERGED + node.name, attrs[1]

    def _wrapping(self, node: Node, tensors: list[Value]) -> tuple[list[Form], list[Word], tuple[Shape, ...]]:
        """The form and the word of each tensor of a node, and the parts of each letter."""
        if self._touched.isdisjoint(tensors):
            return [], [], ()
        letters: dict[tuple[int, int], int] = {}
        regions: list[Region] = []
        for at, value in enumerate(tensors):
            for dim in range(value.ndim):
                if (at, dim) not in letters and (region := self._regions.get((value, dim))):
                    spots = self._free.at(node, at, dim)
                    if spots and all(self._regions.get((tensors[t], d)) is region for t, d in spots):
                        letters |= dict.fromkeys(spots, len(regions))
                        regions.append(region)
        words = [
            tuple(letters.get((at, dim), PLAIN) for dim in range(v.ndim)) for at, v in enumerate(tensors)
        ]
        forms = [as_form(None if letter == PLAIN else regions[letter] for letter in word) for word in words]
        return forms, [w if f else () for w, f in zip(words, forms)], tuple(each.parts for each in regions)
