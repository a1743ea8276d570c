"""Runs under `mpiexec -n 4`: `mpi_cases.py NAME ARG...` calls the function of that name in every process."""

import gc
import os
import signal
import sys
import weakref

import numpy as np
import pytest
from mpi4py import MPI
from random_programs import assert_same
from random_steps import perceptron, random_plan, random_step
from resharding import compile_reshard
from runtime.programs import by_hand, comm, like, mlp, mlp_inputs, mlp_output, nested_flow, numbers, planned
from runtime.schedules import Boxed, one_f_one_b, overlapped, pipeline, pipeline_inputs, resharded
from threadpoolctl import threadpool_info

import distir
from distir import Mesh, Tensor, parse_layout
from distir.dtypes import dtype_named
from distir.errors import RunError
from distir.graph.nodes import Block, Node

PROCESS = MPI.COMM_WORLD.rank
LINE, GRID = Mesh([2, 0, 3, 1]), Mesh([[3, 1], [0, 2]])
RESHARDS = [
    *((LINE, old, LINE, new) for old in ("S[0]", "P", "P(max)", "P(avg)") for new in ("R", "S[0]", "S[1]")),
    (GRID, "S[0], S[1]", GRID, "S[1], S[0]"),
    (GRID, "P, R", GRID, "R, S[0]"),
    (GRID, "P, S[1]", GRID, "P, R"),
    (Mesh([4, 6]), "S[0]", Mesh([9, 7]), "S[0]"),
    (Mesh([0]), "R", LINE, "R"),
    (Mesh([0, 1, 2]), "S[1]", Mesh([3, 2]), "S[0]"),
]


def same_as_simulated(program, inputs):
    want, got = distir.run(program, inputs), distir.run(program, inputs, backend="mpi", everywhere=True)
    assert got.keys() == want.keys()
    for name in want:
        assert got[name].dtype == want[name].dtype
        assert (got[name].shape, got[name].tobytes()) == (want[name].shape, want[name].tobytes())


def halos():
    """A strided convolution, its gradients and a scan, all split unevenly by rows."""
    b, attrs = distir.Builder(), {"strides": (2, 1), "paddings": (1, 1)}
    x, w = b.input("x", (1, 2, 13, 3)), b.parameter("w", (2, 2, 3, 3))
    y = b.op("cumsum", b.op("conv2d", x, w, **attrs), 2, flatten=False, exclusive=False, reverse=False)
    for name, gradient in zip(("dx", "dw"), b.multi("conv2d_grad", x, w, y, **attrs)):
        b.output(name, gradient)
    module = distir.annotate(b.module(), LINE, {"x": "S[2]", "w": "R", "dx": "S[2]"})
    plan = distir.partition(module, distir.CostModel(latency=0.0, flops=1e6))
    assert "comm.splice" in plan.text(0)
    same_as_simulated(plan, {"x": numbers(1, 2, 13, 3), "w": numbers(2, 2, 3, 3)})


def long_reductions():
    """Pairs swap their terms, or past a size reduce in shares, as larger groups do. Shares may be uneven."""
    for mesh, old, new in (GRID, "P, R", "R, R"), (GRID, "P(max), P", "S[0], R"), (LINE, "P(avg)", "R"):
        source, target = parse_layout(old, mesh, 1), parse_layout(new, mesh, 1)
        for size, dtype in (40_001, "bfloat16"), (600_000, "float32"), (600_001, "int32"):
            x = np.random.default_rng(size).uniform(-99, 99, size).astype(dtype_named(dtype))
            program = resharded(Tensor((size,), dtype), source, target)
            for each in program, overlapped(program):
                same_as_simulated(Boxed(each), {"x0": x, "x1": x[::-1]})


def right_results():
    halos()
    long_reductions()
    for at, (old_mesh, old, new_mesh, new) in enumerate(RESHARDS):
        source, target = parse_layout(old, old_mesh, 2), parse_layout(new, new_mesh, 2)
        for shape, dtype in ((5, 3), "float32"), ((-1, 3), ("bfloat16", "int64", "float16")[at % 3]):
            x = numbers(5, 3, dtype="int64").astype(dtype_named(dtype))
            same_as_simulated(compile_reshard(Tensor(shape, dtype), source, target), {"x": x})
    rows, whole = parse_layout("S[0]", LINE, 2), parse_layout("R", LINE, 2)
    for shape in (8, 3), (7, 9000):  # even pieces, and long uneven ones, each take another call
        same_as_simulated(compile_reshard(Tensor(shape), rows, whole), {"x": numbers(*shape)})
    for reduction, x in [
        ("max", np.float32([np.nan, 1, 2, np.nan, 3, 4, 5, 6])),
        ("min", numbers(8, dtype="int8")),
        ("prod", numbers(8).astype(np.complex64) + 1j),
        ("any", np.arange(8) == 5),
        ("all", np.arange(8) != 5),
        ("sum", np.repeat(np.float16([4e4, 4e4, -4e4, -4e4]), 2)),
        ("sum", np.int8([100, -100, 100, -100, -100, 100, -90, 90])),
        ("avg", np.full(8, 2**63 - 1)),
        ("sum", np.full(8, -0.0, np.float32)),
    ]:
        ranks = dict.fromkeys(range(4), (comm("all_reduce", group=LINE.ids, reduce=reduction),))
        same_as_simulated(by_hand(ranks, dtype=x.dtype.name), {"x": x})
    for dtype in "float32", "bfloat16":  # long enough to be reduced in shares, which are uneven
        b = distir.Builder()
        b.fetch("y", b.op("sum", b.input("x", [4, 30001], dtype), (0,)))
        x = np.random.default_rng(0).standard_normal((4, 30001))
        same_as_simulated(planned(b.module(), LINE.grid, {"x": "S[0]"}), {"x": x})
    flow = planned(nested_flow(), GRID.grid, {"x": "S[0], R", "w": "R, S[0]"})
    same_as_simulated(flow, {"x": numbers(5, 4), "w": numbers(4, 4)})
    reusable_session()
    state_on_one_stage()
    dropped_sessions()


def reusable_session():
    plan, before = planned(mlp(-1), GRID.grid, {"x": "S[0], R", "w1": "R, S[1]"}), threadpool_info()
    with distir.Session(plan, mlp_inputs(), backend="mpi") as session:
        assert all(pool["num_threads"] <= max(1, os.cpu_count() // 4) for pool in threadpool_info())
        for batch in 1, 6:
            inputs = mlp_inputs(batch)
            outputs = session({"x": inputs["x"]})
            assert list(outputs) == ([] if PROCESS else ["y"])
            for y in outputs.values():
                np.testing.assert_allclose(y, mlp_output(**inputs), atol=1e-5)
            with pytest.raises(RunError, match=r"has shape \[1, 2\]"):  # in every process
                session({"x": numbers(1, 2 if PROCESS == 2 else 4)})
        shards = session.run_shards(session.scatter({"x": inputs["x"]}))
    assert threadpool_info() == before
    for method, argument in (session, {}), (session.gather, shards), (session.save, "never"):
        with pytest.raises(RunError, match="the session is closed"):
            method(argument)
    with pytest.raises(RunError, match=r"a shard of '\w+' is missing"):
        session.gather({})
    stuck = by_hand({0: [comm("send", gives=False, peer=3)], 1: [], 2: [], 3: []})
    with pytest.raises(RunError, match="deadlock"):
        distir.Session(stuck, backend="mpi")


def state_on_one_stage():
    b = distir.Builder()
    total = b.op("add_", b.shard(b.input("total", [3]), Mesh([2, 3]), "S[0]"), b.full([], 1, "float32"))
    b.fetch("y", b.reshard(total, Mesh([0, 1]), "R"))
    with distir.Session(distir.partition(b.module()), {"total": np.arange(3)}, backend="mpi") as session:
        assert [session({}, everywhere=True)["y"].tolist() for _ in range(2)] == [[1, 2, 3], [2, 3, 4]]


def dropped_sessions():
    """MPICH has room for only about 2,000 communicators."""
    plan = planned(mlp(), GRID.grid, {"x": "S[0], S[1]", "w1": "R, S[0]", "y": "R, R"})
    gc.disable()
    session = distir.Session(plan, backend="mpi")
    communicators = list(session._backend._groups.values())
    del session
    assert len(communicators) > 1 and all(each == MPI.COMM_NULL for each in communicators)


def schedules():
    """The long messages are not buffered, and their all-reduce takes two rounds."""
    for batch, rows, width in (12, 12, 3), (-1, 7, 3), (12, 12, 20001), (-1, 2, 20001):
        same_as_simulated(Boxed(pipeline(batch, 3, one_f_one_b(3), width)), pipeline_inputs(rows, width))
    for old_mesh, old, new_mesh, new in RESHARDS:
        source, target = parse_layout(old, old_mesh, 2), parse_layout(new, new_mesh, 2)
        for shape in (5, 9000), (-1, 3):
            inputs = {f"x{at}": numbers(5, shape[1], seed=at) for at in (0, 1)}
            same_as_simulated(Boxed(overlapped(resharded(Tensor(shape), source, target))), inputs)
    second_round_while_blocked()
    sender_goes_on()


def second_round_while_blocked():
    """Rank 1 can send only after its wait, for which rank 0 must reduce its share while it is receiving."""
    total = comm("all_reduce", group=(0, 1), reduce="sum", **{"async": True})
    ranks = {1: [total, comm("wait"), comm("send", gives=False, peer=0)], 2: [], 3: []}
    program = by_hand({0: [total, comm("wait")], **ranks}, shape=(50_000,))
    graphs = {rank: program.graph(rank) for rank in range(4)}
    graphs[0].nodes.insert(2, Node("comm.recv", [], [like(graphs[0].nodes[0].results[0])], {"peer": 1}))
    same_as_simulated(program._replace(graph=graphs.get), {"x": numbers(200_000)})


def sender_goes_on():
    """The receiver starts only when the sender is past its send, whose buffer then goes once it is read."""
    world, sent = MPI.COMM_WORLD, []
    send, receive = comm("send", gives=False, peer=1, **{"async": True}), comm("recv", takes=False, peer=0)
    program = by_hand({0: [send], 1: [receive], 2: [], 3: []}, shape=(1 << 20,))
    nodes = program.graph(PROCESS).nodes

    def fresh():
        sent.append(weakref.ref(array := np.ones(1 << 20, np.float32)))
        return array

    def step(kernel, *results):
        return Node("test.step", [], results, {"kernel": kernel})

    if PROCESS == 0:
        nodes[1].operands = [made := like(nodes[0].results[0])]
        nodes[1:2] = [step(fresh, made), nodes[1], step(lambda: world.send(sent[0]() is not None, 1))]
        nodes[4:4] = [step(lambda: world.recv(source=1)), *[step(lambda: None)] * 9]
        nodes.insert(-1, step(lambda: sent.append(sent[0]() is None)))
    elif PROCESS == 1:
        nodes[1:2] = [
            step(lambda: sent.append(world.recv(source=0))),
            nodes[1],
            step(lambda: world.send(0, 0)),
        ]
    program = program._replace(graph=lambda _: Block(nodes))
    y = distir.run(program, {"x": np.zeros(4 << 20)}, backend="mpi", everywhere=True)["y"]
    assert y.reshape(4, -1).min(1).tolist() == [0, 1, 0, 0] and (PROCESS > 1 or sent[-1] is True)


def random_schedules(*seeds):
    """Two steps, since the second starts from the state that the ranks kept. This runs on two ranks too."""
    meshes = {2: ["2"], 4: ["4", "2x2"]}[MPI.COMM_WORLD.size]
    for seed in map(int, seeds):
        module, inputs = random_step(seed)
        same_training(module, random_plan(module, seed, meshes)[0], inputs, steps=2)


def updates_in_place():
    module, inputs = perceptron(layers=4, rows=8, width=400)
    for placement, stages in ("R", 1), ("S[0]", 1), ("S[0]", 2):
        annotated = distir.annotate(module, Mesh("4"), {"x": "S[0]", "w*": placement})
        # With so little latency, no plan gains by resharding the weights, which would give them new memory.
        cost = distir.CostModel(latency=1e-7, overlap=stages > 1)
        places = same_training(module, distir.partition(annotated, cost, stages=stages), inputs, steps=3)
        assert places[-1] and places[-1] == places[-2]


def same_training(module, plan, inputs, steps):
    """Holds a plan to one device. Gives the addresses of this rank's weights after each step."""
    batch, places = {name: x for name, x in inputs.items() if name not in plan.manifest.state}, []
    with distir.Session(module, inputs) as alone, distir.Session(plan, inputs, backend="mpi") as session:
        for _ in range(steps):
            assert_same(session(batch, state=True, everywhere=True), alone(batch, state=True))
            places.append([x.ctypes.data for name, x in session.held[PROCESS].items() if name not in batch])
    return places


def killed_rank():
    program = by_hand(dict.fromkeys(range(4), (comm("all_reduce", group=(0, 1, 2, 3), reduce="sum"),)))
    nodes = program.graph(PROCESS).nodes
    if PROCESS == 2:
        nodes.insert(1, Node("test.die", [], [], {"kernel": lambda: os.kill(os.getpid(), signal.SIGKILL)}))
    distir.run(program._replace(graph=lambda _: Block(nodes)), {"x": numbers(8)}, backend="mpi")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
    print("done")
