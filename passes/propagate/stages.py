"""Cuts a program that is laid out on one mesh into the stages of a pipeline, each on a mesh like that one."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from distir.errors import CompileError
from distir.graph.nodes import INPUT_NAMES, RESHARD, TASK, Block, Node, Value, is_constant, leaves, port, uses
from distir.layout import Layout, Mesh
from distir.planning.cost import CostModel
from distir.planning.reshard import plan_reshard

from ..flow import Flow
from ..layers import Boundary, all_layers, boundaries, forward_layers, narrowest
from ..lower.rank import meshes_of
from ..names import match_names
from ..options import Choice, Stages
from ..timeline.meter import Meter

MOST_LAYERS = 1024
"""The stages are made of at most so many pieces."""


def meshes_in(program: Block) -> list[Mesh]:
    """Every mesh that a program names."""
    return list(dict.fromkeys(filter(None, [program.mesh, *meshes_of(program)])))


def stages_of(program: Block, choice: Choice) -> Stages | None:
    """The stages that a choice asks for: the program's mesh, cut into equal parts along its first axis."""
    if (count := choice.stage_count) == 1:
        return None
    if len(meshes := meshes_in(program)) != 1:
        raise CompileError(f"stages are cut from one mesh, but the program has {len(meshes) or 'none'}")
    (mesh,) = meshes
    shape, size = (mesh.shape[0] // count, *mesh.shape[1:]), mesh.size // count
    parts = [Mesh.from_shape(shape, mesh.ids[at : at + size], mesh.names) for at in range(0, mesh.size, size)]
    return Stages(parts, choice.schedule.chunks, () if isinstance(choice.stages, int) else choice.stages)


def on_mesh(program: Block, mesh: Mesh) -> Block:
    """A copy of a program that names one mesh at most, with `mesh` in its place."""
    return replace(_Moving().block(program, mesh), mesh=mesh)


def in_stages(program: Block, stages: Stages, cost: CostModel) -> Block:
    """A propagated program, with its loops flattened, in `chunks` pieces for each mesh, dealt out in turn.

    The pieces begin at the weights that `names` match, or else take about equally long.
    """
    meshes, chunks, names = stages
    flow, meter, count = Flow(program.nodes), Meter(program, cost), len(meshes) * chunks
    places = boundaries(flow, meter.size)
    cuts = _named(program, places, names) if names else _balanced(flow, places, count, meter)
    layers = all_layers(flow, forward_layers(flow, cuts), meter.size)
    _place_the_rest(program, layers)
    moving = _Moving(cost)
    for node in program.nodes:
        moving.add(node, meshes[layers[node] % len(meshes)])
    return replace(program, nodes=moving.nodes)


def _named(program: Block, places: Sequence[Boundary], names: Sequence[str]) -> list[Boundary]:
    inputs, cuts = program.inputs(), list[int]()
    for name in names:
        weights = {port(inputs[each]) for each in match_names({name: None}, inputs, "weight")}
        at = next((at for at, place in enumerate(places) if not weights.isdisjoint(place.weights)), None)
        if at is None:
            raise CompileError(f"a stage cannot begin at {name!r}: the forward pass reads no such weight")
        if cuts and at <= cuts[-1]:
            earlier = names[len(cuts) - 1]
            raise CompileError(f"the stage of {name!r} must begin after that of {earlier!r}, but it does not")
        cuts.append(at)
    return [places[at] for at in cuts[1:]]


def _balanced(flow: Flow, places: Sequence[Boundary], count: int, meter: Meter) -> list[Boundary]:
    cuts = narrowest(places, count - 1)
    if len(cuts) < count - 1:
        raise CompileError(
            f"the program cannot be cut into {count} pieces: each needs a weight of its own, "
            f"and the forward pass reads weights at {len(places)} places"
        )
    cuts = cuts[:: max(1, len(cuts) // max(MOST_LAYERS, count))]
    seconds = np.zeros(len(cuts) + 1)
    for node, layer in all_layers(flow, forward_layers(flow, cuts), meter.size).items():
        seconds[layer] += 0 if node in flow.update or node.blocks else meter.seconds(node)
    return [cuts[at - 1] for at in even_parts(seconds.tolist(), count)]


def even_parts(seconds: Sequence[float], count: int) -> list[int]:
    """Where to cut some layers into `count` runs, so that the squares of their times add up to least."""
    ends = np.cumsum([0, *seconds])
    squares = np.where(np.tri(len(ends), dtype=bool), np.inf, (ends - ends[:, None]) ** 2)
    least, choices = squares[0], []
    for _ in range(count - 1):
        totals = least[:, None] + squares
        choices.append(totals.argmin(axis=0))
        least = totals.min(axis=0)
    cuts = [len(seconds)]
    for choice in reversed(choices):
        cuts.append(int(choice[cuts[-1]]))
    return cuts[:0:-1]


def _place_the_rest(program: Block, layers: dict[Node, int]) -> None:
    """Put what needs no data with its first user or else with its operands, and state back with its input."""

    def follow(
        nodes: Sequence[Node], known: Callable[[Node], list[Value]], told: Callable[[Node], list[Value]]
    ) -> None:
        near: dict[Value, int] = {}
        for node in nodes:
            if node not in layers and (found := [near[value] for value in known(node) if value in near]):
                layers[node] = min(found)
            for value in told(node) if node in layers and not is_constant(node) else ():
                near[value] = min(near.get(value, layers[node]), layers[node])

    def results(node: Node) -> list[Value]:
        return leaves(node.results)

    follow(program.nodes[::-1], results, uses)
    follow(program.nodes, uses, results)
    follow(program.nodes[::-1], results, uses)
    for node in program.nodes:
        layers.setdefault(node, 0)
    inputs = program.inputs()
    layers.update((node, layers[inputs[name]]) for name, node in program.state().items())


def _route(source: Value, target: Value, cost: CostModel | None) -> list[Value]:
    """The stops of a transfer. Over a slow link, each replica takes a share, and then they gather."""
    assert source.layout and target.layout
    start, end, tensor = source.layout, target.layout, target.type
    idle = tuple(axis for axis in end.idle_axes if end.mesh.shape[axis] > 1)
    shares = (
        Layout(end.mesh, (*end.dims[:dim], axes + idle, *end.dims[dim + 1 :]), end.pending)
        for dim, axes in enumerate(end.dims)
        if idle and tensor.shape[dim] > 0 and tensor.shape[dim] % end.mesh.parts(axes + idle) == 0
    )
    if cost is None or cost.topology is None or (shared := next(shares, None)) is None:
        return [target]
    direct, *legs = (
        plan_reshard(tensor, *ends, cost).seconds for ends in ((start, end), (start, shared), (shared, end))
    )
    return [Value(tensor, shared, source=target.source), target] if sum(legs) < direct else [target]


class _Moving:
    """Copies nodes to other meshes, with a transfer wherever an operand is on another."""

    def __init__(self, cost: CostModel | None = None) -> None:
        self._cost = cost
        self.nodes: list[Node] = []
        self._versions: dict[Value, dict[Mesh, Value]] = {}
        self._constants: dict[Value, Node] = {}
        self._layouts: dict[tuple[Layout, Mesh], Layout] = {}

    def add(self, node: Node, mesh: Mesh) -> None:
        if is_constant(node) and node.name not in INPUT_NAMES and not node.name.startswith("dist_op."):
            self._constants[leaves(node.results)[0]] = node  # each mesh that needs it makes it
        else:
            self._copy(node, mesh)

    def block(self, block: Block, mesh: Mesh) -> Block:
        outer, self.nodes = self.nodes, []
        args = [self._define(value, mesh) for value in block.args]
        for node in block.nodes:
            self._copy(node, mesh)
        nodes, self.nodes = self.nodes, outer
        return replace(block, nodes=nodes, args=args, yields=[self._versions[v][mesh] for v in block.yields])

    def _copy(self, node: Node, mesh: Mesh) -> None:
        for value in uses(node) if node.blocks else ():  # what its blocks capture must arrive before it
            if value in self._versions or value in self._constants:
                self._operand(value, mesh, node)
        operands = [self._operand(value, mesh, node) for value in leaves(node.operands)]
        blocks = [self.block(block, mesh) for block in node.blocks]
        made = node.on(
            operands, [self._define(value, mesh) for value in leaves(node.results)], node.mesh and mesh
        )
        made.blocks = blocks
        self.nodes.append(node if node.name == TASK else made)

    def _define(self, value: Value, mesh: Mesh) -> Value:
        layout = value.layout
        if layout and (layout := self._layouts.get(key := (layout, mesh))) is None:
            layout = self._layouts[key] = Layout(mesh, key[0].dims, key[0].pending)
        made = self._versions.setdefault(value, {})[mesh] = replace(value, layout=layout) if layout else value
        return made

    def _operand(self, value: Value, mesh: Mesh, user: Node) -> Value:
        versions = self._versions.setdefault(value, {})
        if mesh not in versions and value in self._constants:
            self._copy(self._constants[value], mesh)
        elif mesh not in versions:
            if value.opaque or value.layout is None:
                cause = f"{user.name} is on another stage than a tensor array or local tensor that it uses"
                raise CompileError(cause, user.location)
            home = next(iter(versions.values()))
            for stop in _route(home, self._define(value, mesh), self._cost):
                self.nodes.append(Node(RESHARD, [home], [stop], {}, None, user.origin, user.location))
                home = stop
        return versions[mesh]
