"""How the elements of a tensor array lie: all alike, so that each rank's array holds its own shards."""

from typing import NamedTuple

from distir.graph.control_flow import ControlFlow
from distir.graph.nodes import TO_LOCAL, Block, Node, Value, leaves, read_by
from distir.layout import Tensor
from distir.ops.analysis import factors_of
from distir.ops.entry import Load
from distir.ops.registry import entries_of, lookup
from distir.ops.rule import Call, Dims, Rule
from distir.ops.rule_helpers import dims_of
from distir.planning.factors import Factors


class Elements(NamedTuple):
    """What goes into one array and what comes out, as the operands and the results of a single op."""

    stored: list[Value]
    loaded: list[Value]
    factors: Factors


def split_arrays(program: Block) -> dict[Node, Elements]:
    """The elements of each array that may hold shards, under every node that takes or gives the array."""
    names = program.op_names()
    if TO_LOCAL in names:  # an op on a rank's own tensors takes an array as it is
        return {}
    if all(entry.stores is None for entry in entries_of(names).values()):
        return {}
    arrays: dict[Value, tuple[list[Value], dict[Node, None]]] = {}
    for node in program.walk():
        edges = ControlFlow(node).edges() if node.blocks else ()
        groups = [[edge.result, *edge.sources, *edge.arguments] for edge in edges]
        for group in groups if node.blocks else [leaves([*node.operands, *node.results])]:
            if joined := [arrays.get(value, ([value], {})) for value in group if value.opaque]:
                values = list(dict.fromkeys(value for each, _ in joined for value in each))
                users = {user: None for _, each in joined for user in each}
                arrays.update(dict.fromkeys(values, (values, users if node.blocks else users | {node: None})))
    found: dict[Node, Elements] = {}
    read = set(read_by(program.nodes))
    for nodes in {id(users): list(users) for _, users in arrays.values()}.values():
        if elements := _elements(nodes, read):
            found.update(dict.fromkeys(nodes, elements))
    return found


def _elements(nodes: list[Node], read: set[Value]) -> Elements | None:
    stored, loaded = list[Value](), dict[Value, Load]()
    for node in nodes:
        entry, operands, results = lookup(node.name), leaves(node.operands), leaves(node.results)
        if not entry or not entry.rule or entry.stateful:
            return None
        loads = entry.loads(node.attrs) if entry.loads else {}
        stored += [] if entry.stores is None else operands[entry.stores : entry.stores + 1]
        loaded |= {value: loads[at] for at, value in enumerate(results) if at in loads}
        # Any other tensor must be an index or the array's length, and not a measure of the elements.
        others = [
            value
            for value in operands + [each for each in results if each in read]
            if not (value.opaque or value in (*stored, *loaded))
        ]
        if any(
            value.tensor.is_float or value.shape not in ((), (1,)) or (loads and value in results)
            for value in others
        ):
            return None
    ranks = {value.ndim for value in stored} | {value.ndim - load.stacks for value, load in loaded.items()}
    if not stored or len(ranks) > 1:
        return None
    shape = stored[0].shape
    whole = {dim for value in stored for dim, n in enumerate(value.shape) if n != shape[dim]}
    axes = {value: load.axis % max(value.ndim, 1) for value, load in loaded.items() if load.axis is not None}
    dims = dims_of(shape, whole | {axis for value, axis in axes.items() if not loaded[value].stacks})
    results_dims: list[Dims] = [
        (*dims[: axes[value]], None, *dims[axes[value] :]) if load.stacks else dims
        for value, load in loaded.items()
    ]
    # Paddle leaves the sizes of what is loaded open, but they are those of what was stored.
    made = [Tensor(tuple(dim[1] if isinstance(dim, tuple) else 1 for dim in each)) for each in results_dims]
    rule = Rule(
        [dims] * len(stored), results_dims, dict.fromkeys(f"d{dim}" for dim in range(len(shape))), flops=0
    )
    return Elements(stored, list(loaded), factors_of(Call("", [v.tensor for v in stored], {}, made), rule))
