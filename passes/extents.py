"""Which dynamic sizes are provably the same, and which of them a computed shape is made of."""

from dataclasses import replace

from distir.graph.builder import NodeBuilder
from distir.graph.nodes import RESHARD, SHARD_TENSOR, STEP, Block, Node, Value, leaves, pruned, regroup
from distir.layout import DYNAMIC, Shape, Tensor
from distir.ops.analysis import call_of, dynamic_factors, fold

Place = tuple[Value, int]
"""A tensor and one of its dimensions."""
Size = frozenset[Place]
"""The size that these dimensions broadcast to."""

_MEASURING = ("pd_op.shape", "pd_op.shape64")
_MOVING = (
    "pd_op.assign", "pd_op.cast", "pd_op.concat", "pd_op.reshape", "pd_op.slice", "pd_op.squeeze",
    "pd_op.stack", "pd_op.strided_slice", "pd_op.unsqueeze",
)  # fmt: skip
_SHAPE_AT = {
    "pd_op.empty": 0, "pd_op.gaussian": 0, "pd_op.uniform": 0,
    "pd_op.expand": 1, "pd_op.full_with_tensor": 1, "pd_op.reshape": 1,
}  # fmt: skip
"""The operand that spells the shape of the result."""
_VIEWS = ("pd_op.reshape", "pd_op.flatten")
_FIRST_TOKEN = -(1 << 30)
"""A number from here down, which no shape holds, stands for a size. Constant folding then moves it about."""


class Extents:
    """Is shown a program's nodes in order."""

    def __init__(self) -> None:
        self.known: dict[Place, Size] = {}

    def size(self, place: Place) -> Size:
        return self.known.get(place) or frozenset([place])

    def follow(self, node: Node) -> list[list[Place]]:
        """Note the results' sizes. Gives the operands' dimensions that are split alike, yet may differ."""
        operands, results = leaves(node.operands), leaves(node.results)
        if not any(DYNAMIC in value.shape for value in operands):
            return []
        if node.name in (STEP, RESHARD, SHARD_TENSOR):
            for old, new in zip(operands, results):
                self.known.update(((new, dim), self.size((old, dim))) for dim in range(old.ndim))
            return []
        doubtful = []
        for given, made in dynamic_factors(node):
            distinct = {self.size(place): place for place in given}
            self.known.update(dict.fromkeys(made, frozenset[Place]().union(*distinct)))
            if len(distinct) > 1:
                doubtful.append(list(distinct.values()))
        return doubtful


def fix_shapes(program: Block) -> None:
    """Let reshapes of dynamic tensors split: a computed shape becomes a constant where one says the same,
    and a gradient is told which dimensions its forward op kept."""
    views = (node for node in program.walk() if node.name in _VIEWS)
    if any(DYNAMIC in value.shape for node in views for value in leaves(node.operands)):
        shapes = _Shapes()
        shapes.fill(program)
        program.nodes = pruned(program.nodes, (), shapes.traced.__contains__)


class _Shapes:
    def __init__(self) -> None:
        self.traced: set[Node] = set()
        self._extents = Extents()
        self._tokens: dict[Size, int] = {}
        self._meanings: dict[int, Size] = {}
        self._views: dict[tuple[Value, Shape], set[Shape]] = {}
        self._elements: dict[Value, tuple[int, ...]] = {}

    def fill(self, block: Block) -> None:
        builder = NodeBuilder()
        for node in block.nodes:
            for inner in node.blocks:
                self.fill(inner)
            spelled = self._result_shape(node)
            if spelled and node.name == "pd_op.reshape":
                self._fix(node, spelled, builder)
            if node.name.removesuffix("_grad") in _VIEWS:
                self._pair(node)
            self._extents.follow(node)
            for dim, n in enumerate(spelled):
                if n in self._meanings:
                    self._extents.known.setdefault((leaves(node.results)[0], dim), self._meanings[n])
            if (elements := self._trace(node)) is not None:
                self._elements.update(dict.fromkeys(leaves(node.results), elements))
                self.traced.add(node)
            builder.nodes.append(node)
        block.nodes = builder.nodes

    def _token(self, size: Size) -> int:
        token = self._tokens.setdefault(size, _FIRST_TOKEN - len(self._tokens))
        self._meanings[token] = size
        return token

    def _shape(self, x: Value) -> tuple[int, ...]:
        sizes = enumerate(x.shape)
        return tuple(self._token(self._extents.size((x, dim))) if n == DYNAMIC else n for dim, n in sizes)

    def _held(self, value: Value) -> Tensor:
        """`value` as a constant. An unknown scalar is -1, which it may well turn out to be."""
        unknown = (DYNAMIC,) if value.shape in ((), (1,)) else None
        return value.tensor._replace(value=value.tensor.value or self._elements.get(value, unknown))

    def _trace(self, node: Node) -> tuple[int, ...] | None:
        if node.name in _MEASURING:
            return self._shape(leaves(node.operands)[0])
        moved = leaves(node.operands[:1])
        if node.name not in _MOVING or self._elements.keys().isdisjoint(moved):
            return None
        if any(value.dtype not in ("int32", "int64") for value in leaves(node.results)):
            return None
        call = call_of(node)
        first = regroup(node.operands[:1], list(map(self._held, moved)))
        return fold(replace(call, operands=[*first, *call.operands[1:]]))

    def _result_shape(self, node: Node) -> Shape:
        """The sizes that an op is told to give, if any of them was measured."""
        at = _SHAPE_AT.get(node.name)
        if node.name == "pd_op.arange":
            start, _, step = (value.tensor.value for value in leaves(node.operands))
            at = 1 if (start, step) == ((0,), (1,)) else None
        parts = [] if at is None else leaves(node.operands[at : at + 1])
        if self._elements.keys().isdisjoint(parts):
            return ()
        sizes = tuple(n for part in parts for n in self._held(part).value or ())
        return sizes if [len(sizes)] == [result.ndim for result in leaves(node.results)] else ()

    def _fix(self, node: Node, spelled: Shape, builder: NodeBuilder) -> None:
        x, spec = leaves(node.operands)[0], leaves(node.results)[0].shape
        if 0 in spec:
            return
        if spec.count(DYNAMIC) > 1:
            own = dict(enumerate(self._shape(x)))
            spec = tuple(
                declared if declared != DYNAMIC else 0 if n in (0, own.get(dim)) else max(n, DYNAMIC)
                for dim, (declared, n) in enumerate(zip(spec, spelled))
            )
            if spec.count(DYNAMIC) > 1:
                return
            # This makes a 0 copy the operand's size even when that is empty.
            node.attrs = {**node.attrs, "shard": (DYNAMIC,) * len(spec)}
        node.operands = [x, builder.slot(spec)]

    def _pair(self, node: Node) -> None:
        """A view and its gradient op meet by the view's operand and the type of its result."""
        is_view = node.name in _VIEWS
        x, viewed = leaves([node.operands[0], *(node.results if is_view else node.operands[1:])])[:2]
        if viewed.shape.count(DYNAMIC) < 2:
            return
        seen = self._views.setdefault((x, viewed.shape), set())
        if is_view:
            origins = {dim: given[0][1] for given, made in dynamic_factors(node) for _, dim in made}
            seen.add(tuple(origins.get(dim, -1) for dim in range(viewed.ndim)))
        elif len(seen) == 1:
            node.attrs = {**node.attrs, "origins": min(seen)}
