"""dist-fuse: independent collectives of one kind and group travel together."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import cache
from operator import attrgetter

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from distir.convert.from_xdsl import read
from distir.convert.to_xdsl import rewrite
from distir.graph.nodes import STEP, Block, Node, Value, leaves
from distir.layout import Tensor
from distir.layout.tensor import nominal
from distir.ops.registry import lookup
from distir.planning.step import Step, fusion_key

from .box import steps_of
from .options import BUCKET, parse_bytes

BUCKET_BYTES = 32 << 20
GROWTH_SHARE = 32
"""A bucket may hold early only this fraction of its size in new data, such as gathered weights."""
MAX_HOISTED = 48
OPEN_BUCKETS = 4


@dataclass(eq=False)
class _Place:
    """A position in the block: a node or a bucket of steps, and the nodes moved up to just before it."""

    nodes: list[Node]
    hoisted: list[Node] = field(default_factory=list)
    size: int = 0
    growth: int = 0


def fuse(block: Block, bucket_bytes: int | None = None) -> Block:
    """A program in which each collective has joined an earlier one, if all that it needs can be computed
    first.

    A bucket holds at most `bucket_bytes`, by default what the program was planned for. The result is still
    one order for all ranks, so no rank can wait for another in a cycle.
    """
    if bucket_bytes is None:
        bucket_bytes = parse_bytes(block.settings.get(BUCKET, BUCKET_BYTES))
    schedule = _Schedule(bucket_bytes)
    for node in block.nodes:
        if node.blocks:
            node = replace(node, blocks=[fuse(inner, bucket_bytes) for inner in node.blocks])
        schedule.add(node)
    nodes = []
    for place in schedule.places:
        nodes += place.hoisted
        if len(place.nodes) > 1:
            operands = [slot for node in place.nodes for slot in node.operands]
            results = [slot for node in place.nodes for slot in node.results]
            nodes.append(replace(place.nodes[0], operands=operands, results=results))
        else:
            nodes += place.nodes
    return replace(block, nodes=nodes)


def _payload(pairs: tuple[tuple[Step, Tensor], ...]) -> tuple[Hashable, int, int] | None:
    """What a collective can travel with, its size in bytes, and by how much its data grows."""
    key = fusion_key(*pairs[0])
    before, after = (
        sum(
            Tensor(end(step).local_shape(nominal(tensor.shape)), tensor.dtype).nbytes
            for step, tensor in pairs
        )
        for end in (attrgetter("source"), attrgetter("target"))
    )
    return None if key is None else (key, max(before, after), max(0, after - before))


class _Schedule:
    def __init__(self, bucket_bytes: int) -> None:
        self.limit, self.payload = bucket_bytes, cache(_payload)
        self.places: list[_Place] = []
        self.producer: dict[Value, Node] = {}
        self.position: dict[Node, int] = {}
        self.order: dict[Node, int] = {}
        self.buckets: dict[Hashable, list[int]] = {}
        self.bucket_positions: set[int] = set()

    def add(self, node: Node) -> None:
        self.order[node] = len(self.order)
        for value in leaves(node.results):
            self.producer[value] = node
        place = _Place([node])
        if node.name == STEP and (payload := self.payload(tuple(steps_of(node)))):
            key, place.size, place.growth = payload
            buckets = self.buckets.setdefault(key, [])
            if any(self.join(place, at) for at in buckets[-OPEN_BUCKETS:]):
                return
            buckets.append(len(self.places))
            self.bucket_positions.add(len(self.places))
        self.position[node] = len(self.places)
        self.places.append(place)

    def join(self, step: _Place, at: int) -> bool:
        bucket, (node,) = self.places[at], step.nodes
        size, growth = bucket.size + step.size, bucket.growth + step.growth
        if size > self.limit or growth * GROWTH_SHARE > self.limit:
            return False
        needed = self.to_hoist(node, at)
        if needed is None:
            return False
        for moved in sorted(needed, key=self.order.__getitem__):
            old = self.places[self.position[moved]]
            (old.nodes if moved in old.nodes else old.hoisted).remove(moved)
            bucket.hoisted.append(moved)
            self.position[moved] = at
        bucket.nodes.append(node)
        bucket.size, bucket.growth, self.position[node] = size, growth, at
        return True

    def to_hoist(self, node: Node, at: int) -> set[Node] | None:
        """The nodes that must move for `node` to run at a position; None if some cannot."""
        needed: set[Node] = set()
        stack = [node]
        while stack:
            for value in leaves(stack.pop().operands):
                maker = self.producer.get(value)
                if maker is None or maker in needed or self.position[maker] < at:
                    continue
                place = self.places[self.position[maker]]
                if self.position[maker] == at and maker in place.hoisted:
                    continue
                is_bucket = maker in place.nodes and self.position[maker] in self.bucket_positions
                is_pure = maker.name == STEP or lookup(maker.name) or not maker.operands
                if is_bucket or maker.blocks or not is_pure or len(needed) == MAX_HOISTED:
                    return None
                needed.add(maker)
                stack.append(maker)
        return needed


@dataclass(frozen=True)
class FusePass(ModulePass):
    """Needs a boxed module. Leaves steps that may each carry several tensors, up to `bucket` bytes."""

    name = "dist-fuse"

    bucket: str | int | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        rewrite(op, fuse(read(op), None if self.bucket is None else parse_bytes(self.bucket)))
