"""dist-micro-batch: runs a program on a few rows of its batch at a time, with the result of the whole."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from distir.convert.from_xdsl import read
from distir.convert.to_xdsl import rewrite
from distir.graph.nodes import (
    ACCUMULATE,
    COLLECT,
    INPUT_NAMES,
    MICRO_BATCH,
    MICRO_BATCHES,
    VIEWING,
    Block,
    Node,
    Value,
    leaves,
    read_by,
    uses,
)
from distir.graph.phases import Phase, closed, with_operands
from distir.layout import DYNAMIC, Tensor
from distir.ops.builder import NodeBuilder
from distir.ops.registry import lookup

from ..canonicalize import canonicalize
from ..flow import Flow
from ..options import as_count
from ..signatures import Localizer, Signatures
from .rows import Cut, Rows

MOST_SEEDS = 4
"""How many dimensions of inputs are tried as the batch."""


def batch_of(program: Block) -> Rows | None:
    """The rows along which most of a canonical program's work can be cut, if there are any."""
    names = {node.name for node in program.walk()}
    if names & {*VIEWING, MICRO_BATCHES} or any(entry.stateful for entry in filter(None, map(lookup, names))):
        return None
    data = Flow(program.nodes).data
    met = {value: None for node in program.nodes for value in uses(node) if value in data}
    seeds = [(v, dim) for dim in (0, 1) for v in met if dim < v.ndim and v.shape[dim] not in (0, 1)]
    signatures, found = Signatures(), list[Rows]()
    for seed, dim in seeds[:MOST_SEEDS]:
        found.append(Rows(program.nodes, seed, dim, signatures))
        if found[-1].flops * 2 > found[-1].all_flops():
            break
    return max((rows for rows in found if rows.cuts), key=lambda rows: rows.flops, default=None)


def micro_batch(program: Block, count: int, rows: Rows | None) -> Block:
    """A canonical program in which the nodes that `rows` cuts run `count` times, or once for each row.

    Where `count` does not divide the batch, the micro-batches with one row more have a loop of their own.
    """
    if rows is None or count == 1:
        return program
    count = count if rows.count == DYNAMIC else min(count, rows.count)
    before, after = _around(rows)
    longer = 0 if rows.count == DYNAMIC else rows.count % count
    wanted, phases, totals = (
        set(read_by(after)),
        [Phase([before])],
        dict[Value, Value](),
    )
    for first, stop in (0, longer), (longer, count):
        if first < stop:
            body = _Body(rows, {"rows": rows.count, "of": count, "first": first}, wanted, totals)
            phases += [Phase([body.nodes], stop - first), Phase([[]])]
            totals = body.totals
    batches = dict.fromkeys([(rows.seed, rows.dim), *body.taken])
    if rows.count == DYNAMIC and len(batches) > 1:  # a size of 1 would broadcast, and could not be cut
        values, dims = zip(*batches)
        before.append(Node("prim.same_size", values, [], {"dims": dims}))
    ending = NodeBuilder()
    for value, total in totals.items():
        if total.dtype != value.dtype:
            totals[value] = ending.op("prim.cast", total, dtype=value.dtype)
    for value in (value for value in body.by_products if value in wanted):  # no kernel reads its elements
        totals[value] = ending.full([max(n, 0) for n in value.shape], 0, value.dtype)
    phases[-1].tasks[0] = ending.nodes + [with_operands(node, totals) for node in after]
    return closed(program, phases)


def _around(rows: Rows) -> tuple[list[Node], list[Node]]:
    """The inputs with all that the loop needs, and the other nodes that are not in it."""
    needed: set[Value] = set()
    before, after = list[Node](), list[Node]()
    for node in reversed(rows.nodes):
        if node in rows.cuts:
            needed.update(uses(node))
        elif node.name in INPUT_NAMES or not needed.isdisjoint(leaves(node.results)):
            needed.update(uses(node))
            before.append(node)
        else:
            after.append(node)
    return before[::-1], after[::-1]


class _Body:
    """The nodes of one loop. `totals` has what it leaves of each `wanted` value, on top of `so_far`."""

    def __init__(
        self, rows: Rows, attrs: Mapping[str, int], wanted: set[Value], so_far: Mapping[Value, Value]
    ) -> None:
        self._attrs, self._builder = attrs, NodeBuilder()
        self.nodes = self._builder.nodes
        self.totals: dict[Value, Value] = {}
        self.by_products: list[Value] = []
        self._alike: dict[Value, Value] = {}
        """The values that every micro-batch gives whole."""
        self.taken: list[tuple[Value, int]] = []
        self._pieces: dict[tuple[Value, int], Value] = {}
        self._localizer = Localizer()
        for node in rows.nodes:
            if cut := rows.cuts.get(node):
                for value, piece, dim in self._cut(node, cut):
                    if value in wanted and dim is None:  # the largest of equal values is that value
                        total = self._builder.op(
                            ACCUMULATE, piece, so_far.get(value), reduce=cut.reduction or "max"
                        )
                        self.totals[value] = total
                    elif value in wanted:
                        self.totals[value] = self._builder.op(
                            COLLECT, piece, so_far.get(value), dim=dim, **attrs
                        )

    def _cut(self, node: Node, cut: Cut) -> Iterator[tuple[Value, Value, int | None]]:
        """Append a node on one micro-batch. Gives each result with its piece, and where that has its rows."""
        operands = list(map(self._operand, leaves(node.operands), cut.operands))
        results = leaves(node.results)
        pieces = list(map(self._piece, results, cut.results))
        local = node.on(operands, pieces, node.mesh)
        self.nodes += self._localizer.localize(node, local)
        self.nodes.append(local)
        for at, (value, piece, dim) in enumerate(zip(results, pieces, cut.results)):
            if dim is not None:
                self._pieces[value, dim] = piece
            elif not cut.is_term(at):
                self._alike[value] = piece
            if at in cut.by_products:
                self.by_products.append(value)
            else:
                yield value, piece, dim

    def _operand(self, value: Value, dim: int | None) -> Value:
        if dim is None:
            return self._alike.get(value, value)
        if (value, dim) not in self._pieces:
            self.taken.append((value, dim))
            self._pieces[value, dim] = self._builder.op(MICRO_BATCH, value, dim=dim, **self._attrs)
        return self._pieces[value, dim]

    def _piece(self, value: Value, dim: int | None) -> Value:
        shape, (rows, count, first) = list(value.shape), self._attrs.values()
        if dim is not None and rows != DYNAMIC:
            shape[dim] = shape[dim] // rows * len(range(first, rows, count))
        return replace(value, tensor=Tensor(tuple(shape), value.dtype))


@dataclass(frozen=True)
class MicroBatchPass(ModulePass):
    """Needs a global module. Leaves it with a loop over `count` micro-batches."""

    name = "dist-micro-batch"

    count: int = 2

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        canonicalize(program := read(op))
        rewrite(op, micro_batch(program, as_count(self.count, "count"), batch_of(program)))
