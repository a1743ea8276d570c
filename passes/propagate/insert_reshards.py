"""Writes ops in their chosen layouts, with a reshard wherever an operand lies otherwise."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import repeat

from distir.errors import CompileError, DistirError
from distir.graph.nodes import (
    RESHARD,
    TO_LOCAL,
    Block,
    Node,
    Value,
    is_constant,
    leaves,
    pruned,
)
from distir.layout import Layout, Mesh
from distir.planning.cost import CostModel
from distir.planning.factors import Split
from distir.planning.reshard import plan_between

from ..signatures import Expansion, Signature, Signatures, inlined_attrs
from ..splices import SplitSplice, split_splice


@dataclass(eq=False, slots=True)
class Version:
    """A tensor in one layout, and how deep in branches and loops it is defined."""

    value: Value
    depth: int


@dataclass(frozen=True)
class Policy:
    """How reshards are inserted: what they are priced by, and whether unwritten ones are refused."""

    cost: CostModel
    strict: bool = False


def laid_out(value: Value, layout: Layout | None) -> Value:
    """A new version of `value`. Only a whole tensor can be a known constant."""
    tensor = value.tensor
    if tensor.value is not None and layout and not layout.is_replicated:
        tensor = value.type
    return Value(tensor, layout, value.opaque, value)


class Emitter:
    """Keeps every version of each source value, so that a reshard is made once and from the cheapest."""

    def __init__(self, policy: Policy, signatures: Signatures, constants: Mapping[Value, Node]) -> None:
        self.policy, self.signatures = policy, signatures
        self.constants = dict(constants)
        self.versions: dict[Value, list[Version]] = {}
        self.scopes: list[tuple[Block, bool]] = [(Block(), False)]
        self.hubs: dict[tuple[Value, Mesh], Layout] = {}
        self.generated: set[Node] = set()
        self.pinned: set[Value] = set()
        self._created: list[list[list[Version]]] = [[]]
        self.seconds_moving = 0.0
        self.splits: list[tuple[Signature, Split]] = []

    def add(self, node: Node) -> None:
        self.scopes[-1][0].nodes.append(node)

    def define(self, source: Value, layout: Layout | None) -> Value:
        value = laid_out(source, layout)
        self.versions[source] = [Version(value, len(self.scopes) - 1)]
        return value

    @contextmanager
    def scope(self, is_loop: bool) -> Iterator[Block]:
        self.scopes.append((block := Block(), is_loop))
        self._created.append([])
        yield block
        self.scopes.pop()
        for versions in self._created.pop():
            versions[:] = [version for version in versions if version.depth < len(self.scopes)]

    def need(self, source: Value, layout: Layout, user: Node) -> Value:
        """`source` in `layout`, for `user`."""
        versions = self.versions.get(source)
        if versions is None:
            versions = self.versions[source] = []
        for version in versions:
            if (held := version.value.layout) is layout or (hash(held) == hash(layout) and held == layout):
                return version.value
        if source.opaque:
            raise CompileError(f"{user.name} needs a tensor array that lives on another mesh", user.location)
        if source in self.constants:
            if layout.is_replicated:
                return self._constant(source, layout, layout.mesh, user)
            self.need(source, Layout.replicated(layout.mesh, source.ndim), user)
        elif hub := self.hubs.pop((source, layout.mesh), None):
            self.need(source, hub, user)
            return self.need(source, layout, user)
        return self._reshard(source, layout, user)

    def alias(self, result: Value, source: Value, layout: Layout, user: Node, only: bool) -> None:
        """`result` is `source` in `layout`. Unless `only`, it can be had from any version of `source` too."""
        value, depth = self.need(source, layout, user), len(self.scopes) - 1
        known = self.versions[source]
        first = next((version for version in known if version.value is value), Version(value, depth))
        self.versions[result] = [first, *(version for version in known if version is not first and not only)]

    def pin(self, source: Value, layout: Layout, user: Node) -> None:
        """Have `source` in `layout`, even if nothing uses that."""
        self.pinned.add(self.need(source, layout, user))

    def finish(self) -> list[Node]:
        """The program, less the reshards and constants that turned out not to be needed."""
        removable = {node for node in self.generated if node.results[0] not in self.pinned}
        return pruned(self.scopes[0][0].nodes, (), removable.__contains__)

    def _reshard(self, source: Value, layout: Layout, user: Node) -> Value:
        versions = self.versions[source]
        # Other meshes may not take part in the branch or loop that we are in.
        meshes = (layout.mesh, _layout(versions[0]).mesh)
        tensor = source.type
        offers: list[tuple[float, int, int, Version]] = []
        refusal = None
        for version in versions:
            if (held := _layout(version)).mesh in meshes:
                try:
                    plan = plan_between(tensor, held, layout, self.policy.cost)
                    offers.append((plan.seconds, len(plan.steps), len(offers), version))
                except DistirError as error:
                    refusal = error
        if not offers:
            raise CompileError(f"{user.name}: {refusal}", user.location)
        seconds, _, _, best = min(offers)
        if seconds and self.policy.strict and user.name != RESHARD:
            raise CompileError(
                f"{user.name} needs communication that is not written as a reshard: "
                f"{tensor} goes from [{_layout(best)}] to [{layout}]",
                user.location,
            )
        self.seconds_moving += seconds
        # What does not change in a loop is resharded before it.
        loops = [at for at, (_, is_loop) in enumerate(self.scopes) if is_loop and at > best.depth]
        depth = loops[0] - 1 if loops else len(self.scopes) - 1
        value = laid_out(source, layout)
        node = Node(RESHARD, [best.value], [value], {}, None, user.origin, user.location)
        self.scopes[depth][0].nodes.append(node)
        self.generated.add(node)
        self._keep(versions, value, depth)
        return value

    def _keep(self, versions: list[Version], value: Value, depth: int) -> None:
        versions.append(Version(value, depth))
        if depth:
            self._created[depth].append(versions)

    def _constant(self, source: Value, layout: Layout | None, mesh: Mesh, user: Node) -> Value:
        recipe = self.constants[source]
        operands = [
            self._constant(value, layout and Layout.replicated(mesh, value.ndim), mesh, user)
            if value in self.constants
            else self.operand(value, layout and Layout.replicated(mesh, value.ndim), mesh, user)
            for value in leaves(recipe.operands)
        ]
        value = laid_out(source, layout)
        node = self.like(recipe, operands, [value], mesh)
        self.generated.add(node)
        if layout:
            self._keep(self.versions.setdefault(source, []), value, len(self.scopes) - 1)
        return value

    def operand(self, source: Value, layout: Layout | None, mesh: Mesh, user: Node) -> Value:
        """As `need`; with no layout, the plain tensor that an op on a rank's own values sees."""
        if layout is not None:
            return self.need(source, layout, user)
        if source in self.constants:
            return self._constant(source, None, mesh, user)
        first = self.versions[source][0].value
        if first.layout is None or first.opaque:
            return first
        whole, local = self.need(source, Layout.replicated(mesh, source.ndim), user), laid_out(source, None)
        self.add(Node(TO_LOCAL, [whole], [local], {}, mesh, None, user.location))
        return local

    def like(self, node: Node, operands: list[Value], results: list[Value], mesh: Mesh) -> Node:
        """Append a copy of `node` on other values."""
        self.add(made := node.on(operands, results, mesh))
        return made

    def place(
        self, node: Node, mesh: Mesh, needs: Sequence[Layout | None], gives: Sequence[Layout | None]
    ) -> Node:
        operands = list(map(self.operand, leaves(node.operands), needs, repeat(mesh), repeat(node)))
        return self.like(node, operands, list(map(self.define, leaves(node.results), gives)), mesh)

    def split(self, node: Node, signature: Signature, split: Split, used: Sequence[bool]) -> None:
        """Emit an op under a split: as it is or, if the split calls for that, as its expansion."""
        needs, gives = signature.chooser.layouts(split)
        if not (signature.factors.expanded and signature.is_expanded(split)):
            placed = self.place(node, signature.mesh, needs, gives)
            if signature.splices and (spliced := split_splice(placed)):
                self._exchange(spliced, node)
            self.splits.append((signature, split))
            return
        expansion = signature.expansion(used, split)
        for arg, source, need in zip(expansion.args, leaves(node.operands), needs):
            self.versions[arg] = [Version(self.need(source, need, node), len(self.scopes) - 1)]
        if split not in expansion.inner_splits:
            expansion.inner_splits[split] = _inner_splits(
                expansion, self.signatures, signature.mesh, needs, gives
            )
        self._inline(expansion.inner_splits[split], node)
        for source, inner, layout in zip(leaves(node.results), expansion.results, gives):
            if inner is not None:
                value = self.need(inner, layout, node)
                if value.source is inner and inner not in expansion.args:
                    value.source = source
                self.versions[source] = [Version(value, len(self.scopes) - 1)]

    def _exchange(self, spliced: SplitSplice, node: Node) -> None:
        """Count the rows that a splice moves between ranks."""
        if self.policy.strict and spliced.communicates:
            raise CompileError(
                "an op needs communication that is not written as a reshard: "
                f"ranks lack rows along dimension {spliced.dim}, which is split",
                node.location,
            )
        self.seconds_moving += spliced.seconds(self.policy.cost)

    def _inline(self, steps: list["_Inner"], outer: Node) -> None:
        for inner, signature, split, used in steps:
            attrs = inlined_attrs(inner, outer)
            node = Node(inner.name, inner.operands, inner.results, attrs, None, outer.origin, outer.location)
            if signature is None:
                (constant,) = leaves(node.results)
                self.constants[constant], self.versions[constant] = node, []
            else:
                self.split(node, signature, split, used)


def _layout(version: Version) -> Layout:
    assert version.value.layout is not None
    return version.value.layout


_Inner = tuple[Node, Signature | None, Split, list[bool]]
"""A node of an expansion, its signature unless it is a constant, its split, and which of its results are
used."""


def _inner_splits(
    expansion: Expansion, signatures: Signatures, mesh: Mesh, needs: Sequence[Layout], gives: Sequence[Layout]
) -> list[_Inner]:
    """Each op of an expansion follows its operands. One that they leave whole follows its users."""
    layouts: dict[Value, Layout] = dict(zip(expansion.args, needs))
    wanted: dict[Value | None, Layout | None] = dict(zip(expansion.results, gives))
    steps: list[tuple[Node, Signature | None, Split]] = []
    for node in expansion.nodes:
        if is_constant(node):
            steps.append((node, None, ()))
            continue
        signature = signatures.of(node, mesh)
        given = tuple(map(layouts.get, leaves(node.operands)))
        if signature.splices:  # a single row is whole, and so cannot say how the result is split
            given += tuple(map(wanted.get, leaves(node.results)))
        split = signature.chooser.follow(given)
        layouts.update(zip(leaves(node.results), signature.chooser.layouts(split)[1]))
        steps.append((node, signature, split))
    for at, (node, found, split) in reversed(list(enumerate(steps))):
        if found is None:
            continue
        operands = leaves(node.operands)
        if not any(split):
            guess = found.chooser.follow((*[None] * len(operands), *map(wanted.get, leaves(node.results))))
            if not (operands and found.is_expanded(guess)):
                steps[at] = node, found, (split := guess)
        for value, need in zip(operands, found.chooser.layouts(split)[0]):
            wanted[value] = need if wanted.get(value, need) == need else None
    return [(*step, [value in wanted for value in leaves(step[0].results)]) for step in steps]


def expansion_seconds(
    signature: Signature, used: Sequence[bool], signatures: Signatures, cost: CostModel, split: Split
) -> tuple[float, float]:
    """The work and the communication of an expanded op, found by emitting it."""
    emitter = Emitter(Policy(cost), signatures, {})
    for value, layout in zip(leaves(signature.node.operands), signature.chooser.layouts(split)[0]):
        emitter.versions.setdefault(value, []).append(Version(laid_out(value, layout), 0))
    emitter.split(signature.node, signature, split, used)
    work = sum(inner.chooser.seconds(its_split, cost)[0] for inner, its_split in emitter.splits)
    return work, emitter.seconds_moving
