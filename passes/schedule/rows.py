"""Finds the ops that can run on any few rows of the batch at a time, from their rules alone."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from distir.graph.nodes import RESHARD, SHARD_TENSOR, Node, Value, is_constant, leaves, read_by, regroup, uses
from distir.layout import DYNAMIC, Mesh
from distir.limits import MAX_TENSOR_DIMS
from distir.ops.analysis import call_of, ignores_by_products
from distir.ops.builder import NodeBuilder
from distir.ops.registry import lookup

from ..signatures import Signature, Signatures, inlined_attrs

ONE_DEVICE = Mesh.from_shape([1])


class Cut(NamedTuple):
    """How a node runs on some rows: for each operand and result, the dimension that holds them, if any.

    A result without rows is a term of `reduction`. If that is None, every micro-batch gives the whole value.
    """

    operands: Sequence[int | None]
    results: Sequence[int | None]
    reduction: str | None = None
    by_products: frozenset[int] = frozenset()
    flops: int = 0
    is_expanded: bool = False

    def is_term(self, result: int) -> bool:
        """Whether a result must be reduced over the micro-batches before it is used."""
        return self.results[result] is None and self.reduction is not None and result not in self.by_products


class Rows:
    """The rows along one dimension of an input, followed through a program.

    `nodes` is the program with those ops expanded whose kernels need the whole batch. `cuts` has the nodes
    that go in the loop over micro-batches. An op that couples the rows must wait for all of them, so it parts
    the program into levels; the loop takes the level with the most work.
    """

    def __init__(self, nodes: Sequence[Node], seed: Value, dim: int, signatures: Signatures) -> None:
        self.seed, self.dim, self.count = seed, dim, seed.shape[dim]
        self._signatures = signatures
        self._read = set(read_by(node for node in nodes if not ignores_by_products(node)))
        self._used = set(read_by(nodes))
        self._dims = {seed: dim}
        self._level: dict[Value, int] = {}
        """The first level at which a value can be had whole."""
        self._streamed: set[Value] = set()
        """The values whose rows can be had one level earlier, as they are made."""
        self.nodes: list[Node] = []
        self.cuts: dict[Node, Cut] = {}
        self._coupling: set[Node] = set()
        self._earliest: dict[Node, int] = {}
        for node in nodes:
            self._follow(node)
        self._choose_level()
        self._pull_in()
        self.flops = sum(cut.flops for cut in self.cuts.values())

    def all_flops(self) -> int:
        """The work of the whole program, in the loop or not."""
        computing = (node for node in self.nodes if node.operands and not node.blocks and lookup(node.name))
        return sum(self._signatures.of(node, ONE_DEVICE).factors.flops for node in computing)

    def _follow(self, node: Node) -> None:
        node = self._without_false_reads(node)
        dims = [self._dims.get(value) for value in leaves(node.operands)]
        cut = self._cut(node, dims, ()) if dims.count(None) < len(dims) else None
        if cut is None and not any(dim is not None for dim in dims) and self._repeats_itself(node):
            cut = Cut(dims, [None] * len(leaves(node.results)))
        if cut and cut.is_expanded:
            if inner := self._expansion(node):
                mark = len(self.nodes)
                for each in inner:
                    self._follow(each)
                if not self._couples(node, self.nodes[mark:]):
                    return
                for each in self.nodes[mark:]:
                    self.cuts.pop(each, None)
                del self.nodes[mark:]
                self._coupling.add(node)
            cut = None
        self.nodes.append(node)
        results = leaves(node.results)
        streamed = self._streamed if cut else ()
        level = max((self._level.get(v, 0) - (v in streamed) for v in uses(node)), default=0)
        self._earliest[node] = level
        self._streamed.difference_update(results)
        if cut is None:
            self._level.update(dict.fromkeys(results, level))
            self._guess_rows(node, dims)
            return
        self.cuts[node] = cut
        for at, (value, dim) in enumerate(zip(results, cut.results)):
            self._level[value] = level + 1
            if not cut.is_term(at):
                self._streamed.add(value)
            if dim is not None:
                self._dims[value] = dim

    def _repeats_itself(self, node: Node) -> bool:
        """Whether a node works on what every micro-batch gives alike, such as another dimension's size."""
        entry, read = lookup(node.name), leaves(node.operands)
        if entry is None or entry.is_random(node.attrs) or self._streamed.isdisjoint(read):
            return False
        return all(value.tensor.size <= MAX_TENSOR_DIMS for value in leaves(node.results))

    def _couples(self, op: Node, inner: Sequence[Node]) -> bool:
        """Whether the rows that an op's expansion gives depend on other rows' numbers, as a batch norm's do.

        A count of labels does not make it so: it is taken before the loop.
        """
        numbers = {value for value in leaves(op.operands) if value in self._dims and value.tensor.is_float}
        mixed: set[Value] = set()
        for node in inner:
            read, results = leaves(node.operands), leaves(node.results)
            if not mixed.isdisjoint(read):
                mixed.update(results)
            elif not numbers.isdisjoint(read):
                for value in results:
                    (numbers if value in self._streamed else mixed).add(value)
        return any(value in self._dims for value in mixed)

    def _guess_rows(self, node: Node, dims: Sequence[int | None]) -> None:
        """After an op that couples them, the rows are taken to be where they were. Any cut is right."""
        for (operand, dim), value in itertools.product(
            zip(leaves(node.operands), dims), leaves(node.results)
        ):
            if dim is not None and value.shape[dim : dim + 1] == (operand.shape[dim],) != (DYNAMIC,):
                self._dims.setdefault(value, dim)

    def _without_false_reads(self, node: Node) -> Node:
        """A node that does not wait for a sum over the batch, such as the loss, that it would not read."""
        entry = lookup(node.name)
        if entry is None or not self._level:
            return node
        measures = entry.gives_extent and self._dims.get(leaves(node.operands)[0]) == node.attrs["dim"]
        if measures and self.count == DYNAMIC:  # a guard holds all dynamic batches to one size
            return replace(node, operands=[self.seed], attrs={**node.attrs, "dim": self.dim})
        if not (entry.shape_only or entry.reads):
            return node
        wanted = [at for at, slot in enumerate(node.results) if not self._used.isdisjoint(leaves([slot]))]
        unread = {*entry.shape_operands(call_of(node)), *entry.unread(len(node.operands), wanted)}
        builder, operands = NodeBuilder(), list(node.operands)
        for at in unread:
            value = operands[at]
            is_sum = isinstance(value, Value) and self._level.get(value) and value not in self._dims
            if is_sum and isinstance(value, Value) and DYNAMIC not in value.shape:
                operands[at] = builder.full(value.shape, 1, value.dtype)
        self.nodes += builder.nodes
        return replace(node, operands=operands) if builder.nodes else node

    def _cut(self, node: Node, given: Sequence[int | None], wanted: Sequence[int | None]) -> Cut | None:
        """How a node runs with the rows of some operands or results in these dimensions, if it can."""
        if node.name in (RESHARD, SHARD_TENSOR):
            dim = next(dim for dim in (*given, *wanted) if dim is not None)
            return Cut([dim], [dim])
        if node.blocks or lookup(node.name) is None:
            return None
        signature = self._signatures.of(node, ONE_DEVICE)
        factors = signature.factors
        sides = zip(factors.operands + factors.results, (*given, *wanted))
        factor, *others = {dims[dim] for dims, dim in sides if dim is not None}
        if others or factor < 0 or not self._parts_into_rows(signature, factor):
            return None
        operands, results = (
            [dims.index(factor) if factor in dims else None for dims in side]
            for side in (factors.operands, factors.results)
        )
        if factor in factors.expanded:
            return Cut(operands, results, is_expanded=True)
        made, reduction = leaves(node.results), factors.reductions[factor]
        is_reduced = any(dim is None and at not in factors.by_products for at, dim in enumerate(results))
        adds_once = results[:1] == [None] and any(operands[at] is None for at in factors.addends)
        if (
            adds_once
            or (is_reduced and reduction == "avg")
            or any(made[at] in self._read for at in factors.by_products)
        ):
            return None
        return Cut(operands, results, reduction, factors.by_products, factors.flops)

    def _parts_into_rows(self, signature: Signature, factor: int) -> bool:
        """Whether a factor can be cut into single rows of the batch, with no row needing another."""
        factors = signature.factors
        if (
            signature.splices
            or factor in signature.ordered
            or any(factor in c.factors[1:] for c in factors.compounds)
        ):
            return False
        counts = factors.sizes[factor], factors.units[factor], signature.aligned.get(factor, 0)
        if DYNAMIC in (self.count, counts[0]):
            return counts == (self.count, 0, 0)
        return all(count % self.count == 0 for count in counts)

    def _expansion(self, node: Node) -> list[Node]:
        """The nodes of an op's expansion, on the op's own operands and results."""
        results = leaves(node.results)
        used = [value in self._used for value in results]
        expansion = self._signatures.of(node, ONE_DEVICE).expansion(used)
        values, copies = dict(zip(expansion.args, leaves(node.operands))), []
        for inner, value in zip(expansion.results, results):
            if inner in values or (inner and inner.tensor != value.tensor):
                copies.append(Node("prim.copy", [inner], [value], {}))
            elif inner:
                values[inner] = value
        nodes = []
        for each in [*expansion.nodes, *copies]:
            operands = [values[value] for value in leaves(each.operands)]
            made = (
                leaves(each.results)
                if each in copies
                else [values.setdefault(v, Value(v.tensor)) for v in leaves(each.results)]
            )
            attrs = inlined_attrs(each, node)
            slots = regroup(each.operands, operands), regroup(each.results, made)
            nodes.append(Node(each.name, *slots, attrs, node.mesh, node.origin, node.location))
            self._used.update(operands)
            self._read.update(() if ignores_by_products(each) else operands)
        return nodes

    def _choose_level(self) -> None:
        """Keep the cuts of the level with the most work. A node may wait for a later level than its first."""
        top = max(self._level.values(), default=0)
        whole_by: dict[Value, int] = {}
        rows_by: dict[Value, int] = {}
        latest: dict[Node, int] = {}
        work = Counter[int]()
        for node in reversed(self.nodes):
            cut, results = self.cuts.get(node), leaves(node.results)
            limits = (min(whole_by.get(v, top + 1) - bool(cut), rows_by.get(v, top)) for v in results)
            latest[node] = level = min(limits, default=top)
            for value in uses(node):
                needed = rows_by if cut and value in self._streamed else whole_by
                needed[value] = min(needed.get(value, level), level)
            if cut:
                work[self._earliest[node]] += cut.flops
                work[level + 1] -= cut.flops
        totals, total = {}, 0
        for level in range(top + 1):
            totals[level] = total = total + work[level]
        chosen = max(totals, key=totals.__getitem__)
        inside: set[Value] = set()
        after: set[Value] = set()
        for node in self.nodes:
            read, results = uses(node), leaves(node.results)
            if (
                node in self.cuts
                and self._earliest[node] <= chosen <= latest[node]
                and after.isdisjoint(read)
            ):
                for value in results:
                    (inside if value in self._streamed else after).add(value)
                continue
            self.cuts.pop(node, None)
            if not (inside.isdisjoint(read) and after.isdisjoint(read)):
                after.update(results)

    def _pull_in(self) -> None:
        """Add to the loop each node of which nothing is wanted but the rows that the loop takes."""
        wanted: dict[Value, int | None] = {}
        pending, self.nodes = self.nodes, []
        while pending:
            node = pending.pop()
            results = leaves(node.results)
            dims = [wanted.get(value) for value in results]
            is_taken = dims.count(None) < len(dims) and not is_constant(node) and node not in self._coupling
            if is_taken and node not in self.cuts and all(wanted.get(v, 0) is not None for v in results):
                cut = self._cut(node, [None] * len(leaves(node.operands)), dims)
                if cut and cut.is_expanded:
                    pending += self._expansion(node)
                    continue
                if cut:
                    self.cuts[node] = cut
            self.nodes.append(node)
            self._want(wanted, uses(node), self.cuts[node].operands if node in self.cuts else ())
        self.nodes.reverse()

    @staticmethod
    def _want(wanted: dict[Value, int | None], values: Iterable[Value], dims: Sequence[int | None]) -> None:
        for at, value in enumerate(values):
            dim = dims[at] if dims else None
            wanted[value] = dim if wanted.get(value, dim) == dim else None
