"""A legalized program has only its target's collectives, and gives on every rank what it gave before."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from random_programs import RandomProgram, assert_same
from resharding import compile_reshards, layout, layouts, meshes, scatter, shapes

import distir
from distir import Tensor
from distir.convert.comm_legalize import COMM_TARGETS, legalize_comm
from distir.convert.from_xdsl import read
from distir.convert.to_xdsl import write
from distir.dtypes import NARROW, dtype_named
from distir.graph.nodes import WAIT, Node, leaves
from distir.layout import DYNAMIC
from distir.runtime.program import Program
from distir.runtime.simulator import Simulator

TARGETS = list(COMM_TARGETS.values())
seeded = settings(derandomize=True, deadline=None, max_examples=40, database=None)
ELEMENTS = [
    ("int64", ("sum", "max", "prod", "avg")),
    ("int16", ("sum", "min", "any")),
    ("float32", ("sum", "avg", "max")),
    ("bfloat16", ("sum",)),
    ("bool", ("any", "all")),
]


def assert_legal(program, target):
    for node in program.walk():
        kind, attrs, values = (
            node.name.removeprefix("comm."),
            node.attrs,
            leaves([*node.operands, *node.results]),
        )
        if kind in (node.name, "wait"):
            continue
        assert len(node.operands) <= 1 and values[0].dtype != "int16"
        group = attrs.get("group", ())
        assert not target.sorts_groups or list(group) == sorted(group)
        if kind in ("all_gather", "reduce_scatter"):
            few, many = sorted(value.shape[0] for value in values)
            assert (attrs["parts"], attrs["dims"], few * len(group)) == ((len(group),), ((0,),), many)
        if "reduce" in attrs:
            assert attrs["reduce"] in ("sum", "prod") or not values[0].tensor.is_float
            assert values[0].dtype not in NARROW or len(group) == 2
        has = {
            "all_reduce": True,
            "all_gather": True,
            "broadcast": True,
            "send": target.send,
            "recv": target.send,
        }
        has |= {"reduce_scatter": target.reduce_scatter, "all_to_all_v": target.all_to_all}
        assert has[kind]
        if kind == "all_to_all_v" and not target.counts:
            assert len({*attrs["sent"], *attrs["received"]}) == 1


def legalized(plan, target, edit=lambda graph: graph):
    """Each rank's program goes through text, and so through the verifiers."""

    def graph(rank):
        legal = legalize_comm(edit(plan.graph(rank, "prim")), rank, target)
        assert_legal(legal, target)
        return read(distir.parse(distir.to_pir(write(legal))))

    return Program(plan.manifest, graph)


def check_reshards(moves, target, sizes=None, edit=lambda graph: graph):
    """The traffic before and after. Small whole numbers add up exactly, whatever their order."""
    plan, feeds, random = compile_reshards(moves), {}, np.random.default_rng(0)
    for key, (tensor, source, _) in moves.items():
        full = (*(source.mesh.shape[axis] for axis, _ in source.pending), *(sizes or tensor.shape))
        numbers = random.integers(-200, 200, full)
        terms = np.asarray(numbers % 3 == 0 if tensor.dtype == "bool" else numbers).astype(
            dtype_named(tensor.dtype)
        )
        if tensor.dtype == "float32" and terms.size:
            terms.flat[-1] = math.nan
        for rank, piece in scatter(terms, source).items():
            feeds.setdefault(rank, {})[f"x{key}"] = piece
    simulators = Simulator(), Simulator()
    want, got = (
        distir.Session(program, backend=simulator).run_shards(feeds)
        for program, simulator in zip((plan, legalized(plan, target, edit)), simulators)
    )
    for rank, pieces in want.items():
        for name, piece in pieces.items():
            np.testing.assert_array_equal(got[rank][name], piece, strict=True)
    return [simulator.traffic for simulator in simulators]


@st.composite
def reshards(draw, dynamic=False):
    (dtype, reductions), mesh, sizes = draw(st.sampled_from(ELEMENTS)), draw(meshes(8)), draw(shapes)
    other = draw(st.one_of(st.just(mesh), st.just(mesh), meshes(6)))
    source = draw(layouts(mesh, len(sizes), reductions))
    target = draw(layouts(other, len(sizes), draw(st.sampled_from([(), reductions]))))
    shape = tuple(draw(st.sampled_from([DYNAMIC, n])) for n in sizes) if dynamic else sizes
    try:
        distir.plan_reshard(Tensor(shape, dtype), source, target)
    except distir.errors.LayoutError:
        target = distir.Layout.replicated(other, len(shape))
    return Tensor(shape, dtype), source, target, sizes


@pytest.mark.parametrize("target", COMM_TARGETS)
@pytest.mark.parametrize("dynamic", [False, True])
@seeded
@given(data=st.data())
def test_random_reshards(target, dynamic, data):
    *move, sizes = data.draw(reshards(dynamic))
    check_reshards({"": move}, COMM_TARGETS[target], sizes)


MOVES = [
    ("P, P", "R, R"),
    ("P, P", "S[1]@1, S[1]@0"),
    ("R, P", "S[0], S[0]"),
    ("S[1], S[0]", "R, R"),
    ("S[0], S[0]", "S[1], S[1]"),
    ("S[0], S[1]", "S[1], S[0]"),
]


@pytest.mark.parametrize("target", COMM_TARGETS)
@pytest.mark.parametrize("ends", MOVES)
def test_fused_collectives(ends, target):
    source, goal = (layout(end, "2x3", 2) for end in ends)
    tensors = [
        Tensor((7, 5), "bfloat16"),
        Tensor((6, 12), "bfloat16"),
        Tensor((0, 3), "bfloat16"),
        Tensor((1, 9), "int64"),
    ]
    check_reshards({at: (tensor, source, goal) for at, tensor in enumerate(tensors)}, COMM_TARGETS[target])


@pytest.mark.parametrize("target", ["nccl", "gloo", "paddle-nccl"])
def test_a_large_bfloat16_sum_is_rounded_once_and_moves_what_a_ring_does(target):
    move = Tensor((96, 128), "bfloat16"), layout("P", "4", 2), layout("R", "4", 2)
    before, after = check_reshards({"": move}, COMM_TARGETS[target])
    assert after[0].received_bytes <= before[0].received_bytes and after[0].collectives == 2


@pytest.mark.parametrize("ends", [("P", "R"), ("P", "S[0]"), ("S[0]", "R")])
def test_a_legal_collective_gains_no_op(ends):
    graph = compile_reshards({"": (Tensor((8, 3)), *(layout(end, "4", 2) for end in ends))}).graph(1)
    assert [node.name for node in legalize_comm(graph, 1).nodes] == [node.name for node in graph.nodes]


def started_early(graph):
    """Every collective is `async`, and is waited for just before the next op."""
    nodes = []
    for node in graph.nodes:
        if node.name.startswith("comm."):
            pending = [replace(value) for value in leaves(node.results)]
            nodes.append(replace(node, results=pending, attrs={**node.attrs, "async": True}))
            nodes += [Node(WAIT, pending, node.results, {})] if pending else []
        else:
            nodes.append(node)
    return replace(graph, nodes=nodes)


@pytest.mark.parametrize("target", ["nccl", "gloo"])
@settings(seeded, max_examples=30)
@given(data=st.data())
def test_async_collectives(target, data):
    *move, sizes = data.draw(reshards(data.draw(st.booleans())))
    check_reshards({"": move}, COMM_TARGETS[target], sizes, started_early)


@pytest.mark.parametrize("seed", range(40))
def test_random_programs(seed):
    program = RandomProgram(seed)
    module = program.b.module()
    want = distir.run(module, program.inputs, state=True)
    legal = legalized(distir.partition(module), TARGETS[seed % len(TARGETS)])
    assert_same(distir.run(legal, program.inputs, state=True), want)


@pytest.mark.parametrize("target", COMM_TARGETS)
@pytest.mark.parametrize("batch", [2, DYNAMIC])
def test_halos_and_rolls(target, batch):
    b, mesh = distir.Builder(), distir.Mesh([2, 0, 3, 1])
    x, w = b.shard(b.input("x", (batch, 1, 70, 1)), mesh, "S[2]"), b.input("w", (1, 1, 5, 1))
    attrs = {"strides": (1, 1), "paddings": (2, 0), "dilations": (1, 1), "groups": 1}
    y = b.op("conv2d", x, w, **attrs, padding_algorithm="EXPLICIT", data_format="NCHW")
    b.output("y", b.reshard(b.op("roll", y, [5], axis=[2]), mesh, "S[2]"))
    random = np.random.default_rng(0)
    inputs = {"x": random.normal(size=(2, 1, 70, 1)), "w": random.normal(size=(1, 1, 5, 1))}
    inputs = {name: array.astype("float32") for name, array in inputs.items()}
    plan = distir.partition(b.module(), distir.CostModel(latency=0.0))
    assert any(node.name == "comm.splice" for node in plan.graph(0).nodes)
    np.testing.assert_array_equal(
        distir.run(legalized(plan, COMM_TARGETS[target]), inputs)["y"], distir.run(plan, inputs)["y"]
    )
