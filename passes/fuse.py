"""dist-fuse: independent collectives of one kind and group travel together."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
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
"""What a bucket's gathers add to memory before it is needed is at most the bucket's size over this."""
MAX_HOISTED = 48
OPEN_BUCKETS = 4


@dataclass(eq=False)
class _Bucket:
    """Steps that run as one, at the `position` of the first, and the nodes moved up to just before them."""

    position: int
    steps: list[Node]
    size: int
    growth: int
    hoisted: list[Node] = field(default_factory=list)

    def nodes(self) -> list[Node]:
        if len(self.steps) == 1:
            return self.steps
        operands = [slot for step in self.steps for slot in step.operands]
        results = [slot for step in self.steps for slot in step.results]
        return [*self.hoisted, replace(self.steps[0], operands=operands, results=results)]


def fuse(block: Block, bucket_bytes: int | None = None) -> Block:
    """A program in which each collective has joined an earlier one, if all that it needs can be computed
    first.

    A bucket holds at most `bucket_bytes`, by default what the program was planned for. The result is still
    one order for all ranks, so no rank can wait for another in a cycle.
    """
    if bucket_bytes is None:
        bucket_bytes = parse_bytes(block.settings.get(BUCKET, BUCKET_BYTES))
    nodes = [
        replace(node, blocks=[fuse(inner, bucket_bytes) for inner in node.blocks]) if node.blocks else node
        for node in block.nodes
    ]
    return replace(block, nodes=_Fusion(nodes, bucket_bytes).fused())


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


class _Fusion:
    """Puts each collective of some straight code in a bucket. A position is an index into `nodes`."""

    def __init__(self, nodes: list[Node], bucket_bytes: int) -> None:
        self._nodes, self._limit = nodes, bucket_bytes
        self._positions = {node: at for at, node in enumerate(nodes)}
        self._bucket_of: dict[Node, _Bucket] = {}
        """The bucket of each collective, and of each hoisted node."""
        payload_of, buckets = cache(_payload), defaultdict[Hashable, list[_Bucket]](list)
        for node in nodes:
            if node.name == STEP and (payload := payload_of(tuple(steps_of(node)))):
                key, size, growth = payload
                if not any(self._join(bucket, node, size, growth) for bucket in buckets[key][-OPEN_BUCKETS:]):
                    self._bucket_of[node] = _Bucket(self._positions[node], [node], size, growth)
                    buckets[key].append(self._bucket_of[node])

    def fused(self) -> list[Node]:
        nodes = []
        for node in self._nodes:
            if (bucket := self._bucket_of.get(node)) is None:
                nodes.append(node)
            elif bucket.steps[0] is node:
                nodes += bucket.nodes()
        return nodes

    @cached_property
    def _makers(self) -> dict[Value, Node]:
        return {value: node for node in self._nodes for value in leaves(node.results)}

    def _join(self, bucket: _Bucket, step: Node, size: int, growth: int) -> bool:
        size, growth = bucket.size + size, bucket.growth + growth
        if size > self._limit or growth * GROWTH_SHARE > self._limit:
            return False
        if (needed := self._to_hoist(step, bucket)) is None:
            return False
        for node in sorted(needed, key=self._positions.__getitem__):
            if node in self._bucket_of:
                self._bucket_of[node].hoisted.remove(node)
            bucket.hoisted.append(node)
        bucket.steps.append(step)
        bucket.size, bucket.growth = size, growth
        self._bucket_of.update(dict.fromkeys([step, *needed], bucket))
        return True

    def _to_hoist(self, step: Node, bucket: _Bucket) -> set[Node] | None:
        """The nodes that must move for a step to join a bucket; None if some cannot."""
        needed: set[Node] = set()
        stack = [step]
        while stack:
            for maker in filter(None, map(self._makers.get, leaves(stack.pop().operands))):
                home = self._bucket_of.get(maker)
                if maker in needed or (home.position if home else self._positions[maker]) < bucket.position:
                    continue
                is_collective = home is not None and maker not in home.hoisted
                if home is bucket and not is_collective:
                    continue
                is_pure = maker.name == STEP or lookup(maker.name) or not maker.operands
                if is_collective or maker.blocks or not is_pure or len(needed) == MAX_HOISTED:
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
