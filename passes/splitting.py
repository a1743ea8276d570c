"""Compiles one op under one given split, so that its rule can be tested."""

from collections.abc import Collection

from distir.graph.nodes import DATA, SHADOW_OUTPUT, Block, Node, Value, Word, leaves
from distir.layout import Mesh
from distir.planning.cost import CostModel
from distir.planning.factors import Split

from .emitter import Emitter, Policy
from .kinds import Kinds
from .plan import Plan
from .widening import widen_sums


def compile_split(node: Node, mesh: Mesh, split: Split, finite: Collection[int] = ()) -> Plan:
    """A plan for `node` alone. Its inputs x0, x1... are the operands that are not constants, and its outputs
    y0, y1... the results, numbered with by-products counted but left out. All lie as the split says.
    `finite` lists the operands that hold no infinity."""
    kinds, cost = Kinds(), CostModel()
    kind = kinds.of(node, mesh)
    kind = kind.with_bounded(tuple(at for at in kind.unbounded if at in finite))
    needs, gives = kind.chooser.layouts(split)
    emitter, source = Emitter(Policy(cost), kinds, {}), Block()
    for value, layout in zip(leaves(node.operands), needs):
        if value in emitter.versions or value in emitter.constants:
            continue
        about = {"shape": value.shape, "dtype": Word(value.dtype)}
        if value.tensor.value is None:
            source.nodes.append(Node(DATA, [], [value], {"name": f"x{len(source.nodes)}", **about}))
            emitter.place(source.nodes[-1], mesh, [], [layout])
        else:
            emitter.constants[value] = Node(
                "pd_op.assign_value", [], [value], {"values": value.tensor.value, **about}
            )
    results: list[Value] = leaves(node.results)
    used = [at not in kind.factors.by_products for at in range(len(results))]
    constants = list(emitter.constants.values())
    emitter.split(node, kind, split, used)
    source.nodes += [*constants, node]
    for at, (value, layout) in enumerate(zip(results, gives)):
        if used[at]:
            source.nodes.append(Node(SHADOW_OUTPUT, [value], [], {"output_name": f"y{at}"}))
            emitter.place(source.nodes[-1], mesh, [layout], [])
    return Plan(source, widen_sums(Block(emitter.finish())), cost, {})
