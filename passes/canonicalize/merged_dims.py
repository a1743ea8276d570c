"""Keeps merged dimensions parted, so that each part can be split on its own.

No layout says how `[8, s, h]` lies as `[8 * s, h]` once both batch and sequence are split. So the ops from a
reshape that merges dimensions up to those that part them again become merged ops, and the reshapes go.
"""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from distir.graph.nodes import TO_LOCAL, Block, Node, Value, is_constant, leaves, made_by, pruned, uses
from distir.layout import DYNAMIC, Mesh, Shape
from distir.ops.analysis import call_of, check_results, rule_of
from distir.ops.builder import NodeBuilder
from distir.ops.merging import merged_shape
from distir.ops.parting import (
    Form,
    FreeFactors,
    Parter,
    Place,
    Region,
    Unspellable,
    as_form,
    occurrences,
    parted_shape,
    tensors_in,
)
from distir.ops.registry import entries_of, lookup
from distir.ops.rule_helpers import FOLD_LIMIT

from ..dynamic_shapes import DynamicSizes, Size
from .symbolic_sizes import traced_sizes

Segment = tuple[list[int], list[int]]
"""Dimensions before a reshape and after it that hold the same runs of elements, without those of size 1."""
Extent = int | Size


def parted_forms(program: Block) -> list[Block]:
    """The forms of a canonical program that are worth planning. The program itself is not changed.

    One has those dimensions parted for which that loses no split. Where there are others, a further form has
    all parted. Tensors that meet must agree in each dynamic part, and not only in the product, so with
    several such parts the program itself comes first, and wins unless parting gains something.
    """
    finder = _Finder(program)
    regions = finder.regions()
    if finder.needs_sizes(bool(regions)):
        finder = _Finder(program, traced_sizes(program))
        regions = finder.regions()
    if not regions:
        return [program]
    meshes = {v.layout.mesh for v in made_by(program.walk()) if v.layout}
    meshes.update(filter(None, [program.mesh, *(node.mesh for node in program.walk())]))
    harmless = [each for each in regions if meshes and all(each.loses_nothing(mesh) for mesh in meshes)]
    choices = [harmless] if len(harmless) == len(regions) else [harmless, regions]
    unparted = [program] * any(each.parts.count(DYNAMIC) > 1 for each in regions)
    return list(dict.fromkeys([*unparted, *map(finder.rewritten, choices)]))


@dataclass(eq=False)
class _Reshape:
    """A reshape, or its gradient, from `source` to `result`. `extents` has the sizes of both."""

    node: Node
    source: Value
    result: Value
    extents: tuple[list[Extent], list[Extent]]

    @cached_property
    def segments(self) -> list[Segment]:
        sides = [[(dim, n) for dim, n in enumerate(side) if n != 1] for side in self.extents]
        found = _leading(sides)
        sides = [side[::-1] for side in sides]
        found += [(before[::-1], after[::-1]) for before, after in _leading(sides)]
        before, after = ([dim for dim, _ in reversed(side)] for side in sides)
        return [*found, (before, after)] if before and after else found

    def parts(self, side: int, dim: int) -> list[Extent]:
        """The sizes on the other side of which a dimension is the product, if they are several."""
        ends = self.source, self.result
        for segment in self.segments:
            if segment[side] == [dim] and len(others := segment[1 - side]) > 1:
                shape = tuple(ends[1 - side].shape[at] for at in others)
                # With more dynamic parts, a check of the split ones would not show that all are equal.
                if shape.count(DYNAMIC) <= 2 and merged_shape(shape, (len(shape),)) == (
                    ends[side].shape[dim],
                ):
                    return [self.extents[1 - side][at] for at in others]
        return []


def _leading(sides: list[list[tuple[int, Extent]]]) -> list[Segment]:
    """Take from two lists of dimensions the segments that they provably start with."""
    found: list[Segment] = []
    counts, products = [0, 0], [1, 1]
    while all(sides):
        if counts == [0, 0] and sides[0][0][1] == sides[1][0][1]:
            counts = [1, 1]
        else:
            side = 0 if products[0] <= products[1] else 1
            if counts[side] == len(sides[side]) or not isinstance(n := sides[side][counts[side]][1], int):
                break
            counts[side] += 1
            products[side] *= n
        if products[0] == products[1]:
            before, after = ([dim for dim, _ in side[:count]] for side, count in zip(sides, counts))
            found.append((before, after))
            del sides[0][: counts[0]], sides[1][: counts[1]]
            counts, products = [0, 0], [1, 1]
    return found


def _declared(extents: Sequence[Extent]) -> Shape:
    return tuple(n if isinstance(n, int) else DYNAMIC for n in extents)


@dataclass(eq=False)
class _Found(Region):
    """A region, with the reshapes that merge its parts or part them again, by side and dimension."""

    extents: list[Extent] = field(default_factory=list)
    places: set[Place] = field(default_factory=set)
    ends: set[tuple[Node, int, int]] = field(default_factory=set)
    is_open: bool = False
    """Whether some op makes or needs one of its dimensions merged."""
    is_used: bool = False

    def leads(self, extents: Sequence[Extent]) -> bool:
        """Whether a shape starts with the first part, and that alone is dynamic."""
        return self.parts[0] == DYNAMIC and DYNAMIC not in self.parts[1:] and self.extents[0] in extents[:1]

    def loses_nothing(self, mesh: Mesh) -> bool:
        """Whether the parts can be split as well as the merged dimension, whichever axes split that."""
        if self.parts[0] != DYNAMIC and self.parts[0] % mesh.size == 0:
            return True
        if self.is_open:
            return False
        axes = [n for n in mesh.shape if n > 1]
        return DYNAMIC in self.parts or any(
            all(
                size % math.prod(n for n, to in zip(axes, picks) if to == at) == 0
                for at, size in enumerate(self.parts)
            )
            for picks in itertools.product(range(len(self.parts)), repeat=len(axes))
        )


class _Finder:
    """Finds the regions of a program. Without `sizes`, it takes no two dynamic sizes to be equal."""

    def __init__(self, program: Block, sizes: DynamicSizes | None = None) -> None:
        self._program, self._free, self._sizes = program, FreeFactors(), sizes or DynamicSizes()
        self._reshapes: dict[Node, _Reshape] = {}
        self._claimed: set[Place] = set()
        names = program.op_names()
        if TO_LOCAL in names:  # local shapes differ from rank to rank
            return
        entries = {name: entry for name, entry in entries_of(names).items() if not entry.overwrites}
        data = {name: int(e.unreshapes) for name, e in entries.items() if e.reshapes or e.unreshapes}
        for node in program.nodes:
            if node.name in data and len(tensors := tensors_in(node)) > data[node.name] + 1:
                source, result = tensors[data[node.name]], tensors[-1]
                if not (result.layout or is_constant(node) or 0 in source.shape + result.shape):
                    extents = self._extents(source), self._extents(tensors[0] if data[node.name] else result)
                    self._reshapes[node] = _Reshape(node, source, result, extents)

    def needs_sizes(self, any_region: bool) -> bool:
        """Whether tracing the dynamic sizes, which is slow, may change the regions."""
        pairs = {(each.source.shape, each.result.shape) for each in self._reshapes.values()}
        return any(
            any_region or old.count(DYNAMIC) != new.count(DYNAMIC) or math.prod(old) != math.prod(new)
            for old, new in pairs
            if DYNAMIC in old + new
        )

    @cached_property
    def _occurrences(self) -> dict[Value, list[tuple[Node, int]]]:
        return occurrences(self._program.nodes)

    def _extents(self, x: Value) -> list[Extent]:
        return [self._sizes.size((x, dim)) if n == DYNAMIC else n for dim, n in enumerate(x.shape)]

    def regions(self) -> list[_Found]:
        found = []
        for reshape in self._reshapes.values():
            for dim in range(reshape.result.ndim):
                if (reshape.result, dim) not in self._claimed and (parts := reshape.parts(1, dim)):
                    region = _Found(_declared(parts), parts, {(reshape.result, dim)})
                    # Other merged dimensions, such as heads, meet weights, which are never parted.
                    if self._grow(region, may_open=dim == 0) and region.is_used:
                        found.append(region)
                    self._claimed |= region.places
        return found

    def _grow(self, region: _Found, may_open: bool) -> bool:
        """Add all that ops tie to a region's first dimension. False if it is given up."""
        queue, merged, parted = list(region.places), list[list[Extent]](), []
        for value, dim in queue:
            for node, at in self._occurrences[value]:
                tensors, reshape = tensors_in(node), self._reshapes.get(node)
                tied: list[Place] = []
                side = 1 if reshape and (value is not reshape.source) else 0
                if reshape and _declared(parts := reshape.parts(side, dim)) == region.parts:
                    if side:  # a gradient's first operand has the shape of its result
                        merged.append(parts)
                        region.ends.add((node, side, dim))
                        tied = [(x, dim) for x in (tensors[0], reshape.result) if x is not reshape.source]
                    else:
                        parted.append((node, dim, parts))
                elif spots := self._free.at(node, at, dim):
                    tied, region.is_used = [(tensors[other], there) for other, there in spots], True
                elif not is_constant(node) and not ((entry := lookup(node.name)) and entry.gives_shape):
                    region.is_open = True
                    if reshape and not side and dim == 0 and region.leads(reshape.extents[1]):
                        region.ends.add((node, side, dim))
                        region.is_used = True
                if (region.is_open and not may_open) or not self._claimed.isdisjoint(tied):
                    return False
                queue += [place for place in dict.fromkeys(tied) if place not in region.places]
                region.places.update(tied)
        for node, dim, parts in parted:
            # Their product is the same, so one size follows from the others.
            if any(sum(a != b for a, b in zip(parts, each)) <= 1 for each in merged):
                region.ends.add((node, 0, dim))
                region.is_used = True
            else:
                region.is_open = True
        return may_open or not region.is_open

    def rewritten(self, regions: Collection[_Found]) -> Block:
        """The program with these regions parted, except those for which no reshape can be spelled."""
        if not regions:
            return self._program
        places = {place: each for each in regions for place in each.places}
        parter = Parter(NodeBuilder(), places, self._free)
        ends = {end: each for each in regions for end in each.ends}
        changed = {node for node, _, _ in ends}
        for reshape in map(self._reshapes.__getitem__, changed):  # other regions may pass through these
            for old, new in (pair for pair in reshape.segments if len(pair[0]) == len(pair[1]) == 1):
                if (region := places.get((reshape.source, old[0]))) and region is places.get(
                    (reshape.result, new[0])
                ):
                    ends[reshape.node, 0, old[0]] = ends[reshape.node, 1, new[0]] = region
        captured = {value for node in self._program.nodes if node.blocks for value in uses(node)}
        try:
            for node in self._program.nodes:
                if node not in changed:
                    parter.add(node)
                    continue
                reshape = self._reshapes[node]
                before, after = (
                    as_form(ends.get((node, side, dim)) for dim in range(value.ndim))
                    for side, value in enumerate((reshape.source, reshape.result))
                )
                _reshape_parted(parter, reshape, before, after, reshape.result in captured)
        except Unspellable as error:
            return self.rewritten([each for each in regions if each is not error.region])
        return replace(self._program, nodes=pruned(parter.builder.nodes, (), _only_serves_shapes))


def _reshape_parted(parter: Parter, reshape: _Reshape, before: Form, after: Form, stays: bool) -> None:
    """Append what is left of a reshape between two forms, which is often nothing."""
    node = reshape.node
    if rule := rule_of(call := call_of(node)):
        check_results(call, rule)
    x, shape = parter.version(reshape.source, before), parted_shape(reshape.result.shape, after)

    def spread(dims: list[int], form: Form) -> list[int]:
        counts = [len(region.parts) if region else 1 for region in form]
        return [sum(counts[:dim]) + at for dim in dims for at in range(counts[dim])] if form else dims

    pairs = [(spread(old, before), spread(new, after)) for old, new in reshape.segments]
    alike = [
        pair
        for (old, new), segment in zip(pairs, reshape.segments)
        if len(old) == len(new) and min(map(len, segment)) == 1
        for pair in zip(old, new)
    ]
    if before and isinstance(before[0], _Found) and before[0].leads(reshape.extents[1]):
        alike.append((0, 0))
    kept = tuple(sorted({new for old, new in alike if old == new and shape[new] == x.shape[old] == DYNAMIC}))
    if shape.count(DYNAMIC) - len(kept) > 1:
        raise Unspellable(next(region for region in before + after if region))
    if shape == x.shape and not (node.mesh or (stays and not after)):
        parter.define(reshape.result, after, x)
        return
    attrs = {"shape": shape, "kept": kept if shape.count(DYNAMIC) > 1 else ()}
    result = parter.define(reshape.result, after)
    parter.builder.nodes.append(
        replace(node, name="prim.reshape", operands=[x], results=[result], attrs=attrs)
    )


def _only_serves_shapes(node: Node) -> bool:
    """Whether a node may be left over from a reshape that went: it computes a shape, or only has one."""
    entry, results = lookup(node.name), leaves(node.results)
    if not (entry and entry.kernel and results) or entry.overwrites or entry.random or entry.stateful:
        return False
    is_shape = all(
        v.dtype in ("int32", "int64") and v.ndim < 2 and v.tensor.size <= FOLD_LIMIT for v in results
    )
    return is_shape or entry.reshapes or node.name == "prim.reshape" or entry.is_rematerialized(call_of(node))
