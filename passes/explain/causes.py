"""Traces a layout back, one mesh axis at a time, to the nearest annotation or op that fixes it."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum, auto
from functools import cache
from typing import NamedTuple

from distir.dialects.naming import locate, pir_name
from distir.errors import Location
from distir.graph.control_flow import ControlFlow
from distir.graph.nodes import (
    FETCH,
    INPUT_NAMES,
    MERGED,
    OUTPUT_NAMES,
    PARAMETER,
    PYLAYER,
    RESHARD,
    SHARD_TENSOR,
    Node,
    Value,
    leaves,
    port,
)
from distir.layout import Layout, Partial, Placement, Replicate, Shard

from ..plan import Plan
from ..signatures import Signatures


class CauseKind(Enum):
    """What can be behind a layout."""

    INPUT = auto()
    OUTPUT = auto()
    FETCH = auto()
    STATE = auto()
    """An input is overwritten, and so ends in the layout that it came in."""
    WRITTEN = auto()
    """A `shard_tensor` or `reshard`, or a type that `keep` binds."""
    EXACT = auto()
    """An op that works on each rank's own shard, such as `dtensor_to_local`."""
    CONDITION = auto()
    NO_RULE = auto()
    RULE = auto()
    """An op's rule does not let the earlier placement through."""
    ROWS = auto()
    """An op works along a split dimension, and so needs rows of other ranks."""
    PLACED = auto()
    """The program names the mesh on which an op runs."""
    STAGE = auto()
    """The model is cut into stages."""
    FREE_INPUT = auto()
    """An input has no annotation, and distir chose its layout."""
    FREE_OUTPUT = auto()
    """An output has no annotation, and so may have no pending reduction."""
    SEARCH = auto()


class Site(NamedTuple):
    """An op of the source program, and the name of the input or output that it is."""

    op: str = ""
    name: str = ""
    location: Location | None = None


class Cause(NamedTuple):
    """What is behind a layout: the op at `site` fixes the `layout` of `value`.

    `through` is an op that needs a tensor whole, because that layout splits the op's other tensors.
    """

    kind: CauseKind
    site: Site = Site()
    layout: Layout | None = None
    through: Site = Site()
    value: Value | None = None


class _Flow(NamedTuple):
    """Distributed values that one node takes and gives, through which a layout spreads."""

    node: Node
    takes: list[Value]
    gives: list[Value]


_Roots = list[tuple[Value, Cause]]
_CHOSEN = Cause(CauseKind.SEARCH)
_PORT_NAMES = INPUT_NAMES | OUTPUT_NAMES


def op_name(node: Node) -> str:
    """A node's name as the program has it: a merged op is called after the op that it stands for."""
    return node.name.removeprefix(MERGED)


class Causes:
    """Finds the nearest cause of each layout. One breadth-first pass for each axis serves every value."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._signatures = plan, Signatures()
        self._sources = {node.origin: node for node in plan.searched.walk() if node.origin}
        self._flows: list[_Flow] = []
        self._bound: _Roots = self._written()
        self._unbound: _Roots = []
        self._needed_whole: _Roots = []
        self._placements = cache(lambda layout: layout.placements)
        self._split, self._whole, self._mesh = cache(self._splits), cache(self._wholes), cache(self._meshes)
        self._ports()
        for node in plan.propagated.walk():
            if node.blocks:
                self._control_flow(node)
            elif node.name not in _PORT_NAMES:
                self._op(node)
        # An input's own annotation comes first, and any other annotation in program order.
        self._bound.sort(key=lambda root: root[1].kind is not CauseKind.INPUT)

    def site(self, node: Node) -> Site:
        """The source op that a node of the propagated program stems from."""
        node = self._sources.get(node.origin, node)
        if node.name not in _PORT_NAMES:
            # Cutting the batch may already have expanded an op, as it does a mean.
            origin = node.origin if node.name.startswith("prim.") else None
            return Site(pir_name(origin) if origin else op_name(node), "", node.location)
        name = node.attrs[_PORT_NAMES[node.name]]
        if node.location:
            return Site(node.name, name, node.location)
        # No line has this op: it stands for an argument or a result of a function or a torch module.
        role = "parameter" if node.name == PARAMETER else "input" if node.name in INPUT_NAMES else "output"
        return Site(role, name)

    def of_placement(self, value: Value, axis: int) -> Cause:
        """Why a value is split or pending along an axis or else, looking ahead, who needs it whole."""
        found = self._split(axis) if self._is_split(value, axis) else self._whole(axis)
        return found.get(value, _CHOSEN)

    def of_mesh(self, value: Value) -> Cause:
        """Why a value is on its mesh."""
        if (options := self._plan.options) and options.pipeline:
            return Cause(CauseKind.STAGE)
        return self._mesh().get(value, _CHOSEN)

    def splitting(self, axis: int) -> list[Value]:
        """The values of the searched program that are bound to a layout which is split along an axis."""
        roots = self._bound + [root for root in self._unbound if root[1].kind is CauseKind.FREE_INPUT]
        return [value.source for value, _ in roots if value.source and self._is_split(value, axis)]

    def lacks_rule(self, node: Node) -> bool:
        """Whether a node runs on replicas for want of a rule, which may cover other uses of its op."""
        if node.name not in self._plan.fallbacks or node.mesh is None:
            return False
        is_local = any(value.layout is None for value in leaves(node.results))
        return not is_local and self._signatures.of(node, node.mesh).rule is None

    def of_timing(self, user: Node, value: Value, earlier: Placement, parts: int) -> Cause | None:
        """Why an op does not take an operand in its `earlier` placement: its rule, or the search's choice."""
        if user.blocks or user.name in _PORT_NAMES or user.name.startswith("dist_op.") or not user.mesh:
            return None
        signature, at = self._signatures.of(user, user.mesh), leaves(user.operands).index(value)
        factors = signature.factors
        if signature.rule is None:
            return None
        if isinstance(earlier, Shard):
            factor = factors.operands[at][earlier.dim]
            could_stay = factor >= 0 and factors.units[factor] % parts == 0
        else:
            passed = [Partial(reduction) for reduction, members in factors.linear if at in members]
            could_stay = earlier in passed or at in factors.addends
        return _CHOSEN if could_stay else Cause(CauseKind.RULE, self.site(user))

    def _written(self) -> _Roots:
        """The values whose layouts the program writes out.

        Propagation removes the annotating ops, so each is matched to the copy of its tensor in its layout.
        """
        source, first = self._plan.searched, dict[Value | None, Value]()
        outputs = {port(node): node for node in source.outputs().values()}
        asked: dict[tuple[Value | None, Layout | None], Cause] = {}
        for node in source.walk():
            is_annotation = node.name in (RESHARD, SHARD_TENSOR)
            if is_annotation or self._plan.keep:
                for value in leaves(node.results):
                    if is_annotation:
                        first[value] = first.get(operand := leaves(node.operands)[0], operand)
                    if (
                        node.name == SHARD_TENSOR
                        and value in outputs
                        and outputs[value].location == node.location
                    ):
                        self._sources[node.origin] = outputs[value]  # how `annotate` binds an output
                    elif value.layout and node.name not in _PORT_NAMES:
                        cause = Cause(CauseKind.WRITTEN, self.site(node), value.layout)
                        asked.setdefault((first.get(value, value), value.layout), cause)
        return [
            (value, asked[key])
            for node in (self._plan.propagated.walk() if asked else ())
            for value in leaves([*node.results, *(block.args for block in node.blocks)])
            if (key := (first.get(value.source, value.source), value.layout)) in asked
        ]

    def _ports(self) -> None:
        source, program = self._plan.searched, self._plan.propagated
        inputs, outputs = source.inputs(), source.outputs()
        updated = {port(node): name for name, node in source.state().items()}

        def add(node: Node, kind: CauseKind, site: Site) -> None:
            is_free = kind in (CauseKind.FREE_INPUT, CauseKind.FREE_OUTPUT)
            value = port(node)
            (self._unbound if is_free else self._bound).append((value, Cause(kind, site, value.layout)))

        sites = {
            name: self.site(node)._replace(location=_annotated_at(node)) for name, node in inputs.items()
        }
        for name, node in program.inputs().items():
            add(node, CauseKind.INPUT if port(inputs[name]).layout else CauseKind.FREE_INPUT, sites[name])
        for name, node in program.state().items():
            add(node, CauseKind.STATE, sites[name])
        for name, node in program.outputs().items():
            given = port(outputs[name])
            typed = (leaves(outputs[name].results) or [given])[0].layout
            if node.name == FETCH and (typed is None or typed.is_replicated):
                add(node, CauseKind.FETCH, self.site(node))
            elif typed:
                add(node, CauseKind.OUTPUT, self.site(node))
            elif given in updated:
                add(node, CauseKind.STATE, sites[updated[given]])
            else:
                add(node, CauseKind.FREE_OUTPUT, self.site(node))

    def _op(self, node: Node) -> None:
        takes, gives = (
            [value for value in leaves(slots) if value.layout] for slots in (node.operands, node.results)
        )
        if node.name.startswith("dist_op.") and node.name != RESHARD:
            self._bound += [(v, Cause(CauseKind.EXACT, self.site(node), v.layout)) for v in takes + gives]
            return
        self._flows.append(_Flow(node, takes, gives))
        if self.lacks_rule(node):
            self._needed_whole += [(value, Cause(CauseKind.NO_RULE, self.site(node))) for value in takes]

    def _control_flow(self, node: Node) -> None:
        flow = ControlFlow(node)
        if node.name != PYLAYER:
            cause = Cause(CauseKind.CONDITION, self.site(node))
            self._needed_whole += [(value, cause) for value in flow.controls + flow.conditions]
        for result, sources, arguments in flow.edges():
            if result.layout:
                self._flows.append(_Flow(node, sources, [result, *arguments]))

    def _placement(self, value: Value, axis: int) -> Placement:
        placements: tuple[Placement, ...] = self._placements(value.layout)
        return placements[axis] if axis < len(placements) else Replicate()

    def _is_split(self, value: Value, axis: int) -> bool:
        return not isinstance(self._placement(value, axis), Replicate)

    def _unbroken(self, axis: int | None) -> Iterator[_Flow]:
        """All flows but the reshards that change the mesh, or what happens along an axis."""
        for flow in self._flows:
            if flow.node.name == RESHARD:
                ends = flow.takes + flow.gives
                if len({value.layout and value.layout.mesh for value in ends}) > 1:
                    continue
                if axis is not None and len({self._placement(value, axis) for value in ends}) > 1:
                    continue
            yield flow

    def _splits(self, axis: int) -> dict[Value, Cause]:
        """Why each value is split along an axis. All tensors that one op splits along it share a cause."""
        groups = [[v for v in f.takes + f.gives if self._is_split(v, axis)] for f in self._unbroken(axis)]
        tiers = [
            [root for root in self._bound if root[1].kind is not CauseKind.STATE],
            [root for root in self._unbound if root[1].kind is CauseKind.FREE_INPUT],
        ]
        return _nearest(tiers, zip(groups, groups))

    def _wholes(self, axis: int) -> dict[Value, Cause]:
        """Why each value is whole along an axis.

        A whole tensor can be sliced for free, so the cause is a later use, never an earlier annotation.
        """
        needs = [root for root in self._bound if root[1].kind is not CauseKind.INPUT] + self._needed_whole
        links = []
        for node, takes, gives in self._unbroken(axis):
            split = [value for value in takes + gives if self._is_split(value, axis)]
            if not split:
                links.append((gives, takes))
            elif whole := [value for value in takes if value not in split]:
                cause = self.of_placement(split[0], axis)._replace(through=self.site(node))
                needs += [(value, cause) for value in whole]
        return _nearest(
            [needs, [root for root in self._unbound if root[1].kind is CauseKind.FREE_OUTPUT]], links
        )

    def _meshes(self) -> dict[Value, Cause]:
        flows = list(self._unbroken(None))
        groups = [flow.takes + flow.gives for flow in flows]
        placed = [
            (value, Cause(CauseKind.PLACED, self.site(flow.node)))
            for flow, group in zip(flows, groups)
            if flow.node.name != RESHARD and (source := self._sources.get(flow.node.origin)) and source.mesh
            for value in group
        ]
        annotated = [root for root in self._bound if root[1].kind not in (CauseKind.FETCH, CauseKind.STATE)]
        return _nearest([annotated, placed], zip(groups, groups))


def _annotated_at(node: Node) -> Location | None:
    """Where an input gets its layout: at the `shard_tensor` that was folded into it, if there was one."""
    uses = node.origin.results[0].uses if node.origin else ()
    places = [locate(use.operation) for use in uses if pir_name(use.operation) == SHARD_TENSOR]
    return min(filter(None, places), default=node.location)


def _nearest(tiers: Sequence[_Roots], links: Iterable[tuple[list[Value], list[Value]]]) -> dict[Value, Cause]:
    """For each value, the cause of the nearest root in the first tier that reaches it.

    A link leads from each value of its first list to all those of its second.
    """
    onward: dict[Value, list[list[Value]]] = {}
    for starts, ends in links:
        waiting = list(ends)
        for value in starts:
            onward.setdefault(value, []).append(waiting)
    found: dict[Value, Cause] = {}
    for roots in tiers:
        queue = deque((value, cause._replace(value=cause.value or value)) for value, cause in roots)
        while queue:
            value, cause = queue.popleft()
            if value not in found:
                found[value] = cause
                for waiting in onward.get(value, ()):
                    queue.extend((end, cause) for end in waiting)
                    waiting.clear()  # crossed once, so that an op with many operands stays cheap
    return found
