"""Small programs, and ways to run them, that the runtime's tests share."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

import distir
from distir import Builder, Layout, Mesh, Tensor
from distir.graph.nodes import DATA, IF, SHADOW_OUTPUT, WHILE, Block, Node, Value
from distir.ops.builder import NodeBuilder
from distir.runtime.manifest import Manifest, Port
from distir.runtime.program import Program

MEGATRON = {"x": "R", "w1": "S[1]", "w2": "S[0]"}
SCRIPTS = Path(sys.executable).parent
MPIEXEC = shutil.which("mpiexec", path=f"{SCRIPTS}{os.pathsep}{os.environ.get('PATH', '')}")


def numbers(*shape, seed=0, dtype="float32"):
    """Distinct values of mixed sign."""
    size = int(np.prod(shape))
    values = np.random.default_rng(seed).permutation(size) - size // 2
    return (values / max(size, 1) * 4 if "float" in dtype else values).astype(dtype).reshape(shape)


def mlp(batch=5):
    b = Builder()
    x, w1, w2 = b.input("x", (batch, 4)), b.parameter("w1", (4, 6)), b.parameter("w2", (6, 3))
    b.fetch("y", matmul(b, b.op("relu", matmul(b, x, w1)), w2))
    return b.module()


def matmul(b, x, y):
    return b.op("matmul", x, y, transpose_x=False, transpose_y=False)


def mlp_inputs(batch=5):
    return {"x": numbers(batch, 4), "w1": numbers(4, 6, seed=1), "w2": numbers(6, 3, seed=2)}


def mlp_output(x, w1, w2):
    return np.maximum(x @ w1, 0) @ w2


def planned(module, mesh, placements, **options):
    return distir.partition(distir.annotate(module, Mesh(mesh), placements), **options)


def like(value):
    return Value(Tensor(value.shape, value.dtype))


def loop(b, carried, turns, body):
    """Append `for turn in range(turns): carried = body(b, turn, carried)`, in which `turn` is a tensor."""
    start, stop = b.full((1,), 0, "int64"), b.full((1,), turns, "int64")
    inner, args = NodeBuilder(), [like(start), like(carried)]
    after = body(inner, *args)
    count = inner.op("add", args[0], inner.full((1,), 1, "int64"))
    block = Block(inner.nodes, args, [inner.op("less_than", count, stop), count, after])
    operands, results = [b.op("less_than", start, stop), start, carried], [like(start), like(carried)]
    b.nodes.append(Node(WHILE, operands, results, {}, blocks=[block]))
    return results[1]


def branch(b, condition, then, otherwise):
    blocks = []
    for make in then, otherwise:
        inner = NodeBuilder()
        blocks.append(Block(inner.nodes, [], [make(inner)]))
    b.nodes.append(Node(IF, [condition], [result := like(blocks[0].yields[0])], {}, blocks=blocks))
    return result


def nested_flow():
    """Four turns: the first two multiply by w, the others double."""
    b = Builder()
    x, w = b.input("x", (5, 4)), b.parameter("w", (4, 4))

    def body(inner, turn, h):
        early = inner.op("less_than", turn, inner.full((1,), 2, "int64"))
        return branch(inner, early, lambda c: c.op("tanh", matmul(c, h, w)), lambda c: c.op("add", h, h))

    b.fetch("y", loop(b, x, 4, body))
    return b.module()


def comm(name, takes=True, gives=True, **attrs):
    """One op of a rank's program, for `by_hand`."""
    return f"comm.{name}", takes, gives, attrs


def by_hand(ranks, shape=(2,), dtype="float32"):
    """Each rank passes its piece of x through its list of comm ops. Its last result is its piece of y."""

    def graph(rank):
        value = Value(Tensor(shape, dtype))
        nodes = [Node(DATA, [], [value], {"name": "x"})]
        for name, takes, gives, attrs in ranks[rank]:
            nodes.append(Node(name, [value] * takes, [like(value)] * gives, attrs))
            value = nodes[-1].results[0] if gives else value
        return Block([*nodes, Node(SHADOW_OUTPUT, [value], [], {"output_name": "y"})])

    whole = (shape[0] if shape[0] < 0 else shape[0] * len(ranks), *shape[1:])
    port = Port(Tensor(whole, dtype), Layout(Mesh(list(ranks)), ((0,),) + ((),) * (len(shape) - 1)))
    return Program(Manifest(tuple(ranks), {"x": port}, {"y": port}), graph)


def launch(processes, *command):
    """Start an MPI job on this machine's loopback."""
    launcher = [MPIEXEC, "-launcher", "fork", "-iface", "lo", "-hosts", "127.0.0.1", "-n", processes]
    return subprocess.run(
        [str(word) for word in (*launcher, *command)],
        capture_output=True,
        text=True,
        timeout=120,
        env={**os.environ, "UCX_TLS": "self,sm", "PYTHONPATH": str(Path(__file__).parents[1])},
    )
