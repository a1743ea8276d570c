"""Lets ops split whose shapes are computed at run time, with no collective to learn a split size.

A computed shape becomes a constant as far as one says the same, and types learn the sizes that turn out to be
static. A size is measured alone, and a tensor that is only repeated up to it is stretched to fit the shard.
The gradient of a reshape is told which dimensions the reshape kept.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from distir.graph.nodes import Block, Node, Slot, Value, is_constant, leaves, pruned
from distir.layout import DYNAMIC, Shape, Tensor
from distir.ops.analysis import call_of, dynamic_factors, fold, implied_shapes
from distir.ops.builder import NodeBuilder
from distir.ops.entry import OpDef, changed_attrs
from distir.ops.merging import flatten
from distir.ops.registry import entries_of
from distir.ops.regrouping import Monomial, quotient, total

from ..dynamic_shapes import Place
from .symbolic_sizes import Element, SizeTracer, entry_of


def fold_computed_shapes(program: Block) -> None:
    """Change a program as this module describes."""
    entries = entries_of(program.op_names())
    shaping = {name for name, e in entries.items() if e.reshapes or e.gives_shape or e.shape_operand}
    tensors = (leaves([*node.operands, *node.results]) for node in program.walk() if node.name in shaping)
    if any(DYNAMIC in value.shape for each in tensors for value in each):
        folder = _Folder()
        folder.visit(program)
        folder.add_rulers(program)
        program.nodes = pruned(program.nodes, (), folder.only_serves_shapes)


class _Folder:
    def __init__(self) -> None:
        self._tracer = SizeTracer()
        self._known: set[Value] = set()
        """The values that have turned out to be constants."""
        self._replaced: set[Value] = set()
        """Constants and measurements that the changes may have left unused."""
        self._rulers: dict[Value, dict[int, Node]] = {}
        self._origins: dict[tuple[Value, Shape], set[Shape]] = {}

    def only_serves_shapes(self, node: Node) -> bool:
        results = leaves(node.results)
        if is_constant(node) and not node.operands:
            return results[0] in self._replaced
        is_traced = all(value in self._tracer.elements or value in self._replaced for value in results)
        return bool(results) and is_traced and not entry_of(node).overwrites

    def visit(self, block: Block) -> None:
        nodes: list[Node] = []
        for node in block.nodes:
            for inner in node.blocks:
                self.visit(inner)
            entry, b = entry_of(node), NodeBuilder()
            self._refine(node)
            asked = self._tracer.asked_shape(node, entry)
            for result in leaves(node.results) if asked else ():
                _retype(result, [each.size for each in asked])
            for at, count in entry.unread_sizes.items():
                sizes = self._tracer.spelled(node, at)
                if any(isinstance(each.size, Monomial) for each in sizes[:count]):
                    self._respell(node, at, [*[1] * count, *sizes[count:]], b)
            if asked and entry.fix_shape:
                self._reshape(node, entry, asked, b)
            elif entry.repeats is None or not self._stretch(node, entry.repeats, b):
                b.nodes.append(node)
            for made in b.nodes:
                made.mesh, made.location = node.mesh, node.location
                self._tracer.follow(made, [each.size for each in asked] if made is b.nodes[-1] else ())
            if (entry.reshapes or entry.unreshapes) and node in b.nodes:
                self._pair(node, entry.reshapes)
            nodes += self._measured_alone(node, entry) or b.nodes
        block.nodes = nodes

    def add_rulers(self, block: Block) -> None:
        """Each follows the tensor that it measures at once, so that the tensor need not be kept or sent."""

        def rulers(values: Sequence[Value]) -> list[Node]:
            return [ruler for value in values for ruler in self._rulers.get(value, {}).values()]

        nodes = rulers(block.args)
        for node in block.nodes:
            for inner in node.blocks:
                self.add_rulers(inner)
            nodes += [node, *rulers(leaves(node.results))]
        block.nodes = nodes

    def _refine(self, node: Node) -> None:
        """Give a node's results what follows from its operands, which Paddle may have known less well."""
        operands, results = leaves(node.operands), leaves(node.results)
        if any(DYNAMIC in value.shape for value in results):
            for value, shape in zip(results, implied_shapes(call_of(node))):
                _retype(value, shape or ())
        elif len(results) == 1 and results[0].tensor.value is None and self._may_fold(operands):
            self._know(results[0], fold(call_of(node)))

    def _may_fold(self, operands: Sequence[Value]) -> bool:
        return not self._known.isdisjoint(operands) and all(v.tensor.value is not None for v in operands)

    def _know(self, value: Value, elements: tuple[Any, ...] | None) -> None:
        value.tensor = value.tensor._replace(value=elements)
        self._known.add(value)

    def _respell(self, node: Node, at: int, elements: Sequence[int | Element], b: NodeBuilder) -> bool:
        """Replace an operand by a constant or else a list of scalars, unless some element has no scalar."""
        operand: Slot
        if len(numbers := [each for each in elements if isinstance(each, int)]) == len(elements):
            operand = b.slot(numbers)
        elif all(isinstance(each, int) or each.scalar or each.place for each in elements):
            operand = [_scalar(each, b) for each in elements]
        else:
            return False
        self._replaced.update(v for v in leaves(node.operands[at : at + 1]) if v.tensor.value is not None)
        node.operands = [operand if index == at else slot for index, slot in enumerate(node.operands)]
        return True

    def _reshape(self, node: Node, entry: OpDef, asked: list[Element], b: NodeBuilder) -> None:
        """Append a reshape. If its first size is a multiple of the operand's, that is merged in a step of its
        own, which can then be kept parted."""
        own, (result,) = self._tracer.shape(leaves(node.operands)[0]), leaves(node.results)
        times = quotient(asked[0].size, own[0]) if own and isinstance(own[0], Monomial) else None
        if isinstance(times, int) and times > 1 and result.shape[0] == DYNAMIC and not result.layout:
            is_merge = any(total(own[:count]) == asked[0].size for count in range(2, len(own) + 1))
            if not is_merge or self._sizes(node, asked).count(DYNAMIC) > 1:
                parted = Value(Tensor((DYNAMIC, times, *result.shape[1:]), result.dtype))
                first, parts = replace(node, results=[parted]), [Element(own[0]), Element(times), *asked[1:]]
                if self._fix_shape(first, entry, parts, b):
                    b.nodes.append(first)
                    self._tracer.equate(parted, [each.size for each in parts])
                    return flatten(b, parted, (2, *[1] * (result.ndim - 1)), result)
        if not self._tracer.elements.keys().isdisjoint(leaves(node.operands[1:])):
            self._fix_shape(node, entry, asked, b)
        b.nodes.append(node)

    def _sizes(self, node: Node, asked: list[Element]) -> list[int | None]:
        """The sizes that a reshape gives, as `OpDef.fix_shape` takes them."""
        own = dict(enumerate(self._tracer.shape(leaves(node.operands)[0])))
        return [
            n if isinstance(n, int) else None if n == own.get(dim) else DYNAMIC
            for dim, (n, *_) in enumerate(asked)
        ]

    def _fix_shape(self, node: Node, entry: OpDef, asked: list[Element], b: NodeBuilder) -> bool:
        """Leave out of a node's shape operand the sizes that it keeps, if that can be spelled."""
        assert entry.fix_shape and entry.shape_operand
        changes = entry.fix_shape(call := call_of(node), self._sizes(node, asked))
        if not changes or (at := entry.shape_operand(call)) is None:
            return False
        elements = [asked[dim] if n is None else n for dim, n in enumerate(changes[at])]
        if not self._respell(node, at, elements, b):
            return False
        node.attrs = changed_attrs(node.attrs, changes)
        return True

    def _stretch(self, node: Node, at: int, b: NodeBuilder) -> bool:
        """Append an op without its repeats up to measured sizes, and then those. False if it has none."""
        counts, x, result = self._tracer.spelled(node, at), leaves(node.operands)[0], leaves(node.results)[0]
        if not counts or len(counts) > result.ndim or result.layout:
            return False
        own = [1] * result.ndim + (self._tracer.shape(x) if at else [])
        elements: list[int | Element] = []
        places: dict[int, Place] = {}
        for dim, each in enumerate(counts, -len(counts)):
            if isinstance(each.size, int):
                is_unknown = each.size == DYNAMIC and each.scalar and each.scalar.tensor.value is None
                elements.append(each if is_unknown else each.size)
            elif each.place and own[dim] == 1:
                elements.append(1)
                places[result.ndim + dim] = each.place
            else:  # in a shape, -1 keeps the operand's size
                elements.append(DYNAMIC if entry_of(node).shape_operand and own[dim] == each.size else each)
        is_same = all(each is old or each == old.size for each, old in zip(elements, counts))
        if is_same or not self._respell(node, at, elements, b):
            return False
        shape = tuple(1 if dim in places else n for dim, n in enumerate(result.shape))
        b.nodes.append(replace(node, results=[y := Value(Tensor(shape, result.dtype))]))
        for dim, (measured, along) in places.items():
            y = b.op("prim.stretch", y, self._ruler(measured, along), dim=dim)
        b.nodes[-1].results = [result]
        return True

    def _ruler(self, x: Value, dim: int) -> Value:
        rulers = self._rulers.setdefault(x, {})
        if dim not in rulers:
            (b := NodeBuilder()).op("prim.ruler", x, dim=dim)
            (rulers[dim],) = b.nodes
            self._tracer.follow(rulers[dim])
        return leaves(rulers[dim].results)[0]

    def _measured_alone(self, node: Node, entry: OpDef) -> list[Node]:
        """Nodes in place of one that picks some sizes from a shape, so that the others go unmeasured."""
        results, b = leaves(node.results), NodeBuilder()
        if entry.gives_shape or entry.gives_extent or entry.overwrites or not results:
            return []
        picked = [self._tracer.elements.get(value) or [Element(DYNAMIC)] for value in results]
        if any(value.layout for value in results) or not all(map(_is_direct, chain(*picked))):
            return []
        offered, wanted = _places(self._tracer.spelled(node, 0)), list(map(_places, picked))
        is_joined = isinstance(node.operands[0], list)
        if any(wanted) and (is_joined or all(places >= offered for places in wanted)):
            return []
        for value, elements in zip(results, picked):
            if _places(elements):
                _measure(elements, value, b)
            else:
                self._know(value, numbers := tuple(each.size for each in elements))
                b.op("prim.constant", shape=value.shape, values=numbers, dtype=value.dtype)
            b.nodes[-1].results = [value]
        for made in b.nodes:
            made.mesh, made.location = node.mesh, node.location
            self._replaced.update(leaves(made.results))
        return b.nodes

    def _pair(self, node: Node, is_forward: bool) -> None:
        """A reshape and its gradient are matched by the reshape's operand and the shape of its result."""
        x, reshaped = leaves([node.operands[0], *(node.results if is_forward else node.operands[1:])])[:2]
        if reshaped.shape.count(DYNAMIC) < 2:
            return
        seen = self._origins.setdefault((x, reshaped.shape), set())
        if is_forward:
            origins = {dim: given[0][1] for given, made in dynamic_factors(node) for _, dim in made}
            seen.add(tuple(origins.get(dim, -1) for dim in range(reshaped.ndim)))
        elif len(seen) == 1:
            node.attrs = {**node.attrs, "origins": min(seen)}


def _retype(value: Value, sizes: Sequence[Any]) -> None:
    """Put in a type those of its dynamic sizes that are numbers."""
    if sizes and not value.layout:
        pairs = zip(value.shape, sizes)
        shape = tuple(
            new if old == DYNAMIC and isinstance(new, int) and new >= 0 else old for old, new in pairs
        )
        value.tensor = value.tensor._replace(shape=shape)


def _scalar(element: int | Element, b: NodeBuilder) -> Value:
    if isinstance(element, int):
        return b.full((), element, "int64")
    if element.scalar:
        return element.scalar
    assert element.place
    return b.extent(*element.place)


def _measure(elements: Sequence[Element], like: Value, b: NodeBuilder) -> None:
    """Append ops, of which the last gives these numbers and sizes in the type of a value."""
    scalars = [_scalar(n if isinstance(n, int) else Element(n, place), b) for n, place, _ in elements]
    y = b.op("prim.stack", scalars, axis=0) if like.ndim else scalars[0]
    if y.shape != like.shape:
        y = b.op("prim.reshape", y, shape=like.shape)
    if y.dtype != like.dtype:
        b.op("prim.cast", y, dtype=like.dtype)


def _places(elements: Sequence[Element]) -> set[Place | None]:
    """The dimensions whose dynamic sizes are among some elements."""
    return {each.place for each in elements if isinstance(each.size, Monomial)}


def _is_direct(element: Element) -> bool:
    """Whether an element is a known number, or the size of some dimension."""
    return element.size != DYNAMIC if isinstance(element.size, int) else element.place is not None
