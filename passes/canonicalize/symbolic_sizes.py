"""Follows dynamic sizes as products of unknowns, through tensors' shapes and the ops that compute shapes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from distir.graph.nodes import Block, Node, Value, leaves
from distir.layout import DYNAMIC
from distir.ops.analysis import call_of
from distir.ops.entry import OpDef
from distir.ops.registry import lookup
from distir.ops.regrouping import Monomial, solved, total, unknown
from distir.ops.regrouping import Size as Term
from distir.ops.rule_helpers import FOLD_LIMIT, run_kernel

from ..dynamic_shapes import DynamicSizes, Place, Size


class Element(NamedTuple):
    """An element of a shape tensor. One of which nothing is known has the `size` -1, as it well may."""

    size: Term
    place: Place | None = None
    """The dimension of which it is the measure, with no arithmetic since."""
    scalar: Value | None = None
    """A tensor that holds this element alone."""


def entry_of(node: Node) -> OpDef:
    """A node's entry, or one that states nothing."""
    return lookup(node.name) or OpDef(node.name, None, None)


def traced_sizes(program: Block) -> DynamicSizes:
    """The dynamic sizes of a canonical program, with those that computed shapes give."""
    tracer = SizeTracer()
    for node in program.walk():
        tracer.follow(node)
    return tracer.sizes


class SizeTracer:
    """`follow` each node of a program in order."""

    def __init__(self) -> None:
        self.sizes = DynamicSizes()
        self.elements: dict[Value, list[Element]] = {}
        """What the tensors hold that are computed from measurements."""
        self._terms: dict[Size, Monomial] = {}
        self._sizes: dict[Monomial, Size] = {}

    def shape(self, x: Value) -> list[Term]:
        return [self._term(self.sizes.size((x, dim))) if n == DYNAMIC else n for dim, n in enumerate(x.shape)]

    def held(self, values: Sequence[Value]) -> list[Element] | None:
        """The elements of some integer tensors, unless one is long and nothing is known of it."""
        found: list[Element] = []
        for value in values:
            elements = self.elements.get(value, [Element(DYNAMIC)] if value.shape in ((), (1,)) else None)
            if value.tensor.value is not None:
                is_whole = all(map(_is_whole, value.tensor.value))
                elements = [Element(int(n)) for n in value.tensor.value] if is_whole else None
            if elements is None:
                return None
            found += [elements[0]._replace(scalar=value)] if len(elements) == 1 else elements
        return found

    def spelled(self, node: Node, at: int) -> list[Element]:
        """The elements of an operand, if any of them was measured."""
        parts = leaves(node.operands[at : at + 1])
        return [] if self.elements.keys().isdisjoint(parts) else self.held(parts) or []

    def asked_shape(self, node: Node, entry: OpDef) -> list[Element]:
        """The sizes that an op is told to give, if it reshapes a dynamic tensor or any was measured."""
        if not entry.shape_operand or (at := entry.shape_operand(call_of(node))) is None:
            return []
        x = leaves(node.operands)[0]
        is_dynamic = entry.reshapes and DYNAMIC in x.shape
        asked = self.held(leaves(node.operands[at : at + 1])) or [] if is_dynamic else self.spelled(node, at)
        if [len(asked)] != [result.ndim for result in leaves(node.results)]:
            return []
        if not entry.reshapes:
            return asked
        source = self.shape(x)
        if 0 in source or any(each.size == 0 for each in asked[len(source) :]):
            return []
        asked = [Element(source[dim], (x, dim)) if each.size == 0 else each for dim, each in enumerate(asked)]
        sizes = [each.size for each in asked]
        if sizes.count(DYNAMIC) == 1:
            sizes = solved(source, sizes)
        elif DYNAMIC not in sizes and total(grown := self._broadcast(sizes, source)) == total(source):
            sizes = grown  # no size is larger than what it broadcasts to, so with equal products none differs
        return [each._replace(size=size) for each, size in zip(asked, sizes)]

    def follow(self, node: Node, sizes: Sequence[Term] = ()) -> None:
        """`sizes` are those of the first result, where more is known than the node shows."""
        entry, operands, results = entry_of(node), leaves(node.operands), leaves(node.results)
        self.sizes.follow(node)
        if not (operands and results):
            return
        if DYNAMIC in results[0].shape:
            sizes = sizes or [each.size for each in self.asked_shape(node, entry)]
            self.equate(results[0], self.shape(operands[0]) if entry.unreshapes else sizes)
            if entry.reshapes:
                self._infer_rest(operands[0], results[0])
        if entry.gives_shape or entry.gives_extent:
            measures = [Element(n, (operands[0], dim)) for dim, n in enumerate(self.shape(operands[0]))]
            found = [measures if entry.gives_shape else measures[node.attrs["dim"] :][:1]]
        elif (entry.moves_sizes or entry.multiplies_sizes) and results[0].tensor.value is None:
            found = self._computed(node, entry)
        else:
            return
        # Results that are declared wrongly are left for their rule to refuse.
        if all(map(_may_hold_sizes, results)) and list(map(len, found)) == [v.tensor.size for v in results]:
            self.elements.update(zip(results, found))

    def equate(self, x: Value, sizes: Sequence[Term]) -> None:
        """Note the sizes of those dynamic dimensions of which nothing was known."""
        for dim, size in enumerate(sizes[: x.ndim]):
            if isinstance(size, Monomial) and x.shape[dim] == DYNAMIC and (x, dim) not in self.sizes.known:
                self.sizes.known[x, dim] = self._sizes.setdefault(size, frozenset([(x, dim)]))
                self._terms[self._sizes[size]] = size

    def _term(self, size: Size) -> Monomial:
        if size not in self._terms:
            self._terms[size] = term = unknown(len(self._terms))
            self._sizes[term] = size
        return self._terms[size]

    def _broadcast(self, sizes: Sequence[Term], source: Sequence[Term]) -> list[Term]:
        """Sizes in which each unknown is replaced by the size among `source` that it was broadcast to."""
        wider = [(self._sizes[n], n) for n in source if isinstance(n, Monomial)]

        def grown(size: Monomial) -> Term:
            if any(power != 1 for _, power in size.powers):
                return size
            factors = (unknown(number) for number, _ in size.powers)
            parts = (
                next((n for places, n in wider if self._sizes[each] <= places), each) for each in factors
            )
            return total([replace(size, powers=frozenset()), *parts])

        return [grown(size) if isinstance(size, Monomial) else size for size in sizes]

    def _infer_rest(self, x: Value, reshaped: Value) -> None:
        """A reshape keeps the number of elements, from which one size follows."""
        sizes = [
            self._term(self.sizes.known[reshaped, dim]) if (reshaped, dim) in self.sizes.known else n
            for dim, n in enumerate(reshaped.shape)
        ]
        if sizes.count(DYNAMIC) == 1:
            self.equate(reshaped, solved(self.shape(x), sizes))

    def _computed(self, node: Node, entry: OpDef) -> list[list[Element]]:
        """The elements of each result, found by running the kernel on stand-ins for the operands'."""
        data = leaves(node.operands[:1] if entry.moves_sizes else node.operands)
        is_constant = all(value.tensor.value is not None for value in data)
        pool: list[Element] = []
        arrays: list[Any] = []
        if not all(map(_may_hold_sizes, leaves(node.operands[:1]))) or (
            not is_constant and self.elements.keys().isdisjoint(data)
        ):
            return []
        for at, value in enumerate(leaves(node.operands)):
            elements = self.held([value]) if at < len(data) or value.tensor.value is not None else None
            if elements is None or len(elements) != value.tensor.size:
                return []
            sizes = [each.size for each in elements]
            if entry.moves_sizes and at < len(data):  # positions show where each element goes
                array = np.arange(len(pool), len(pool) + len(elements))
                pool += elements
            elif value.tensor.value is not None:
                array = np.array(sizes, np.int64)
            elif DYNAMIC not in sizes:
                array = np.array(sizes, object)
            else:
                return []
            arrays.append(array.reshape(value.shape))
        found = [np.ravel(array).tolist() for array in run_kernel(call_of(node), arrays)]
        if any(isinstance(n, float | complex) for n in leaves(found)):
            return []
        return [[pool[n] if entry.moves_sizes else Element(n) for n in each] for each in found]


def _is_whole(number: Any) -> bool:
    return isinstance(number, int | float) and abs(number) < 2**63 and number == int(number)


def _may_hold_sizes(value: Value) -> bool:
    return (
        value.dtype in ("int32", "int64") and DYNAMIC not in value.shape and value.tensor.size <= FOLD_LIMIT
    )
