"""Random reshards, and a check of one on every rank against plain NumPy."""

import math

import numpy as np
from hypothesis import strategies as st

from distir import CostModel, Layout, Mesh, parse_layout, parse_mesh, plan_reshard
from distir.graph.nodes import DATA, RESHARD, SHADOW_OUTPUT, Block, Node, Value, Word
from distir.passes import Plan
from distir.planning.traffic import total_traffic
from distir.runtime.session import Session
from distir.runtime.simulator import Simulator

FLAT = CostModel()
REDUCE = {
    "sum": np.sum,
    "avg": np.mean,
    "max": np.max,
    "min": np.min,
    "prod": np.prod,
    "any": np.any,
    "all": np.all,
}


def layout(text, mesh, ndim):
    return parse_layout(text, parse_mesh(mesh), ndim)


def kinds(plan):
    return [step.kind for step in plan.steps]


@st.composite
def meshes(draw, most=12):
    shape = draw(st.lists(st.sampled_from([2, 2, 2, 3, 4, 1]), min_size=1, max_size=3))
    while math.prod(shape) > most:
        shape.pop()
    first = draw(st.sampled_from([0, 0, 0, 1, most]))
    ids = list(range(first, first + math.prod(shape)))
    return Mesh.from_shape(shape, draw(st.one_of(st.just(ids), st.permutations(ids))))


@st.composite
def layouts(draw, mesh, ndim, reductions=("sum",)):
    dims, pending = [()] * ndim, []
    for axis in draw(st.permutations(range(mesh.ndim))):
        role = draw(st.sampled_from([*range(ndim), None, *reductions]))
        if isinstance(role, str):
            pending.append((axis, role))
        elif role is not None:
            dims[role] += (axis,)
    return Layout(mesh, tuple(dims), tuple(pending))


shapes = st.lists(st.sampled_from([8, 12, 5, 7, 24, 1, 2, 3, 10, 4, 0]), max_size=3).map(tuple)


def rows(n, layout, dim, rank):
    """The indices that a rank holds, worked out without `Layout.box`."""
    held = np.arange(n)
    for axis in layout.dims[dim]:
        step, at = math.ceil(len(held) / layout.mesh.shape[axis]), layout.mesh.coordinate(rank)[axis]
        held = held[at * step : (at + 1) * step]
    return held


def block(shape, layout, rank):
    return np.ix_(*(rows(n, layout, dim, rank) for dim, n in enumerate(shape)))


def term(layout, rank):
    return tuple(layout.mesh.coordinate(rank)[axis] for axis, _ in layout.pending)


def scatter(terms, layout):
    """`terms` has a leading dimension for each pending axis."""
    shape = terms.shape[len(layout.pending) :]
    return {rank: np.array(terms[term(layout, rank)][block(shape, layout, rank)]) for rank in layout.mesh.ids}


def value(terms, layout):
    for at, (_, kind) in reversed(list(enumerate(layout.pending))):
        terms = REDUCE[kind](terms, axis=at)
    return terms


def compile_reshards(moves, cost=FLAT):
    """A program that takes the input x{key} to the output y{key}, for each (tensor, source, target)."""
    inputs, reshards, outputs = [], [], []
    for key, (tensor, source, target) in moves.items():
        x, y = Value(tensor, source), Value(tensor, target)
        attrs = {"name": f"x{key}", "shape": tensor.shape, "dtype": Word(tensor.dtype)}
        inputs.append(Node(DATA, [], [x], attrs, source.mesh))
        reshards.append(Node(RESHARD, [x], [y], {}, target.mesh))
        outputs.append(Node(SHADOW_OUTPUT, [y], [], {"output_name": f"y{key}"}, target.mesh))
    program = Block(inputs + reshards + outputs)
    return Plan(program, program, cost, {})


def compile_reshard(tensor, source, target, cost=FLAT):
    return compile_reshards({"": (tensor, source, target)}, cost)


def run_reshard(tensor, source, target, pieces, cost=FLAT):
    """Each rank's new piece, and what it moved."""
    simulator = Simulator()
    session = Session(compile_reshard(tensor, source, target, cost), backend=simulator)
    shards = session.run_shards({rank: {"x": piece} for rank, piece in pieces.items()})
    return {rank: shards[rank]["y"] for rank in target.mesh.ids}, simulator.traffic


def check_reshard(tensor, source, target, cost=FLAT, shape=None):
    """Every rank gets the right values, and moves what was reported. `shape` fills in dynamic extents."""
    shape = tensor.shape if shape is None else shape
    full = (*(source.mesh.shape[axis] for axis, _ in source.pending), *shape)
    numbers = np.random.default_rng(0).permutation(math.prod(full)).reshape(full) - math.prod(full) // 3
    terms = np.asarray(numbers % 3 == 0 if tensor.dtype == "bool" else numbers, tensor.dtype)
    pieces, moved = run_reshard(tensor, source, target, scatter(terms, source), cost)

    found = np.zeros((*(target.mesh.shape[axis] for axis, _ in target.pending), *shape), tensor.dtype)
    for rank, piece in pieces.items():
        found[(*term(target, rank), *block(shape, target, rank))] = piece
    for rank, piece in scatter(found, target).items():  # replicas agree
        np.testing.assert_array_equal(pieces[rank], piece, strict=True)
    if tensor.is_float:
        np.testing.assert_allclose(value(found, target), value(terms, source), rtol=1e-9, atol=1e-9)
    else:
        np.testing.assert_array_equal(value(found, target), value(terms, source))

    plan = plan_reshard(tensor, source, target, cost)
    if shape == tensor.shape:
        for rank, *reported in zip(*total_traffic(plan.steps, tensor)):
            assert reported == [moved[rank].received_bytes, moved[rank].sent_bytes, moved[rank].collectives]
    return plan
