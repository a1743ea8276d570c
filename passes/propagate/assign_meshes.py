"""Decides the mesh on which each op runs, and which values are local to a rank."""

import itertools
from collections.abc import Container

from distir.errors import CompileError
from distir.graph.control_flow import ControlFlow
from distir.graph.nodes import (
    FROM_LOCAL,
    OUTPUT_NAMES,
    SHARD_TENSOR,
    TO_LOCAL,
    Block,
    Node,
    Value,
    is_constant,
    leaves,
    typed_mesh,
    uses,
)
from distir.layout import Mesh
from distir.layout.mesh import enclosing
from distir.ops.registry import lookup

from ..flow import Flow, may_train
from ..layers import all_layers


class MeshAssignment:
    """Where a program runs: the `mesh` of every node but the constants, and the `home` of each value."""

    def __init__(self, program: Block) -> None:
        self.constants: dict[Value, Node] = {}
        self.local: set[Value] = set()
        self.local_nodes: set[Node] = set()
        self.mesh: dict[Node, Mesh] = {}
        self.home: dict[Value, Mesh] = {}
        self._stage: dict[Mesh, int] = {}
        self._nodes: list[Node] = []
        self._collect(program)
        if TO_LOCAL in program.op_names():
            self._mark_local(program)
        given = dict(self.mesh), dict(self.home)
        self._spread()
        if gradients := self._stages_of_gradients(program, given[0]):
            self.mesh, self.home = given
            for node, mesh in gradients.items():
                self._put(node, mesh)
            self._spread()
        default = program.mesh or next(iter(self.mesh.values()), None)
        if default is None:
            raise CompileError("the program has no sharding annotation: give a mesh and some placements")
        for node in self._nodes:
            if node not in self.mesh:
                self._put(node, default)
        self.default = default
        self._widen_control_flow(program)

    def _spread(self) -> None:
        # Forward first: an op stays where its operands are until the user moves them.
        while self._forward() or self._backward():
            pass

    def _stages_of_gradients(self, program: Block, given: Container[Node]) -> dict[Node, Mesh]:
        """The mesh of each op that depends on the data, where only the forward pass was given its stages."""
        if len(set(self.mesh.values())) < 2 or self.local or not may_train(program.nodes):
            return {}
        flow = Flow(program.nodes)
        is_placed = (node in given and node.name not in (SHARD_TENSOR, *OUTPUT_NAMES) for node in flow.later)
        if any(is_placed) or not all(node in self.mesh for node in flow.forward):
            return {}
        runs = [list(run) for _, run in itertools.groupby(flow.forward, self.mesh.get)]
        forward = {node: at for at, run in enumerate(runs) for node in run}
        layers = all_layers(flow, forward, lambda value: value.tensor.nbytes) if runs[1:] else {}
        return {node: self.mesh[runs[at][0]] for node, at in layers.items() if node not in given}

    def _collect(self, block: Block) -> None:
        for node in block.nodes:
            is_dist_op = node.name.startswith("dist_op.")
            if not is_dist_op and is_constant(node):
                self.constants[leaves(node.results)[0]] = node
                continue
            self._nodes.append(node)
            laid_out = typed_mesh(node)
            bound_by_type = is_dist_op or not node.operands or not leaves(node.results)
            if mesh := (laid_out or node.mesh if bound_by_type else node.mesh or laid_out):
                self._put(node, mesh)
            for inner in node.blocks:
                self._collect(inner)

    def _put(self, node: Node, mesh: Mesh) -> None:
        self.mesh[node] = mesh
        if node.operands:
            self._stage.setdefault(mesh, len(self._stage))
        fixed = node.name.startswith("dist_op.")
        values = leaves(node.results)
        for block in node.blocks:
            values += block.args
        for value in values:
            self.home[value] = value.layout.mesh if fixed and value.layout else mesh

    def _forward(self) -> bool:
        placed = len(self.mesh)
        if placed < len(self._nodes):
            for node in self._nodes:
                if node not in self.mesh and (meshes := self._homes_of_operands(node)):
                    self._put(node, meshes[0] if len(meshes) == 1 else self._latest_stage(meshes))
        return len(self.mesh) > placed

    def _homes_of_operands(self, node: Node) -> list[Mesh]:
        """The meshes on which a node might run, to be with what it reads."""
        values = list(filter(self.home.__contains__, uses(node)))
        homes = list(map(self.home.__getitem__, values))
        if not homes or homes.count(homes[0]) == len(homes):
            return homes[:1]
        # What cannot travel decides: a rank's own values, and tensor arrays.
        rooted = [value for value in values if value.opaque or value in self.local]
        if (entry := lookup(node.name)) and entry.optimizer_state:  # a step stays with its weight
            rooted += [value for value in leaves(node.operands[:1]) if value in self.home]
        return list(dict.fromkeys(self.home[value] for value in rooted or values))

    def _latest_stage(self, meshes: list[Mesh]) -> Mesh:
        """A pipeline flows on to the stage met last, and a stage beats the whole mesh around it."""

        def rank(mesh: Mesh) -> tuple[bool, int]:
            surrounds = any(other.size < mesh.size and all(map(mesh.contains, other.ids)) for other in meshes)
            return not surrounds, self._stage.get(mesh, len(self._stage))

        return max(meshes, key=rank)

    def _backward(self) -> bool:
        placed, wanted = len(self.mesh), dict[Value, Mesh]()
        if placed < len(self._nodes):
            for node in reversed(self._nodes):
                if node not in self.mesh and (
                    mesh := next(filter(None, map(wanted.get, leaves(node.results))), None)
                ):
                    self._put(node, mesh)
                if node in self.mesh:
                    wanted.update(dict.fromkeys(uses(node), self.mesh[node]))
        return len(self.mesh) > placed

    def _mark_local(self, block: Block) -> None:
        for node in block.nodes:
            if node.blocks and any(
                inner.name.startswith("dist_op.") for b in node.blocks for inner in b.walk()
            ):
                for inner_block in node.blocks:
                    self._mark_local(inner_block)
                self._refuse_local(
                    node, [*leaves(node.operands), *(v for b in node.blocks for v in b.yields)]
                )
            elif node.name == TO_LOCAL:
                self._refuse_local(node, uses(node))
                self.local.update(leaves(node.results))
            elif node.name in OUTPUT_NAMES or (node.name.startswith("dist_op.") and node.name != FROM_LOCAL):
                self._refuse_local(node, uses(node))
            elif node.name != FROM_LOCAL and not self.local.isdisjoint(uses(node)):
                for inner in Block([node]).walk():
                    if not is_constant(inner):
                        self.local_nodes.add(inner)
                        self.local.update(leaves(inner.results), *(b.args for b in inner.blocks))

    def _refuse_local(self, node: Node, values: list[Value]) -> None:
        if not self.local.isdisjoint(values):
            raise CompileError(
                f"{node.name} is given a rank's own tensor: pass it through dtensor_from_local first",
                node.location,
            )

    def _widen_control_flow(self, block: Block) -> None:
        """Every rank that has a part in a branch or loop must see its condition."""
        for node in block.nodes:
            for inner in node.blocks:
                self._widen_control_flow(inner)
            if node.blocks and node not in self.local_nodes:
                # A carried value lives where it is made, so that pipelines can run inside loops.
                for result, sources, arguments in ControlFlow(node).edges():
                    for carried in [result, *arguments]:
                        self.home[carried] = self.home.get(sources[0], self.home[carried])
                inside = [self.mesh[n] for b in node.blocks for n in b.walk() if n in self.mesh]
                touched = [self.home[v] for v in uses(node) + leaves(node.results) if v in self.home]
                self.mesh[node] = enclosing([self.mesh[node], *inside, *touched])
