"""Seeded random programs, meshes and placements, and a check that the ranks compute what one device does.

For a longer run: python tests/random_programs.py FIRST_SEED LAST_SEED
"""

import random
import sys
import traceback
from dataclasses import astuple

import numpy as np

import distir
from distir.convert.from_xdsl import read
from distir.graph.nodes import Block, Node, Value, leaves
from distir.runtime.program import Program
from distir.runtime.simulator import simulate

MESHES = [
    [0, 1], [2, 0, 1], [0, 1, 2, 3], [[0, 1], [2, 3]], [[3, 1], [0, 2]], [[0, 1, 2], [3, 4, 5]], [[0, 1]],
    [[[0, 1], [2, 3]], [[4, 5], [6, 7]]], [4, 5], [1], [5, 1, 6],
]  # fmt: skip
COSTS = [distir.CostModel(), distir.CostModel(latency=0.0), distir.CostModel(latency=0.0, flops=1.0)]


class RandomProgram:
    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.meshes = [distir.Mesh(ids) for ids in self.random.sample(MESHES, self.random.choice([1, 1, 2]))]
        self.batch = self.random.choice([1, 2, 5, 8]) if self.random.random() < 0.25 else None
        self.b, self.inputs, self.values = distir.Builder(), {}, []
        self.top = self.b.nodes
        shape = [self.size() for _ in range(self.random.randint(1, 3))]
        self.values.append(self.input([-1, *shape[1:]] if self.batch else shape, always_sharded=True))
        self.grow(self.random.randint(3, 10), depth=0)
        for at, value in enumerate([self.values[-1], *self.random.sample(self.values, 2)]):
            finish = self.random.choice([self.b.fetch, self.b.output])
            finish(
                f"y{at}", value if self.random.random() < 0.7 else self.b.shard(value, *self.layout(value))
            )

    def size(self):
        return self.random.choice([1, 2, 3, 4, 5, 6, 8, 12])

    def layout(self, value):
        mesh = self.random.choice(self.meshes)
        words = ["R", "R", "P", *[f"S[{dim}]" for dim in range(value.ndim)] * 2]
        return mesh, ", ".join(self.random.choice(words) for _ in mesh.shape)

    def input(self, shape, always_sharded=False):
        name, inside = f"x{len(self.inputs)}", self.b.nodes
        self.inputs[name] = self.numbers.standard_normal([self.batch if n < 0 else n for n in shape])
        self.b.nodes = self.top
        value = self.b.input(name, shape, "float64")
        if always_sharded or self.random.random() < 0.7:
            value = self.b.shard(value, *self.layout(value))
        self.b.nodes = inside
        return value

    def like(self, x):
        """A tensor that broadcasts against x: an earlier one, or a new input."""
        same = [value for value in self.values if value.shape == x.shape]
        if self.random.random() < 0.6:
            return self.random.choice(same or [x])
        shape = [n if self.random.random() < 0.8 else 1 for n in x.shape]
        return self.input(shape[self.random.randint(0, x.ndim) :])

    def grow(self, count, depth):
        for _ in range(count):
            x = self.random.choice(self.values[-3:])
            moves = [self.pointwise, self.pointwise, self.reshard, self.overwrite, self.drop]
            shaped = [
                self.contract,
                self.contract,
                self.reduce,
                self.rearrange,
                self.along,
                self.differentiate,
            ]
            moves += shaped * bool(x.ndim)
            moves += [self.branch, self.loop] * (depth < 2 and self.random.random() < 0.5)
            move = self.random.choice(moves)
            made = move(x, depth) if move in (self.branch, self.loop) else move(x)
            self.values.append(made)

    def pointwise(self, x):
        name = self.random.choice(["add", "add", "subtract", "multiply", "maximum", "tanh", "relu", "scale"])
        if name == "scale":
            return self.b.op(name, x, -0.5, bias=self.random.choice([0.0, 1.5]), bias_after_scale=True)
        return self.b.op(name, x) if name in ("tanh", "relu") else self.b.op(name, x, self.like(x))

    def reshard(self, x):
        return self.b.reshard(x, *self.layout(x))

    def overwrite(self, x):
        return self.b.op("tanh_", x) if self.random.random() < 0.5 else self.b.op("add_", x, self.like(x))

    def drop(self, x):
        return self.b.op("dropout", x, None, 0.25, mode="upscale_in_train")

    def differentiate(self, x):
        if self.random.random() < 0.5:
            return self.random.choice(
                self.b.multi("add_grad", x, self.like(x), self.b.op("tanh", x), axis=-1)
            )
        weight = self.input([x.shape[-1], self.size()])
        seed = self.b.op("tanh", self.b.op("matmul", x, weight))
        return self.random.choice(self.b.multi("matmul_grad", x, weight, seed))

    def contract(self, x):
        flipped = self.random.random() < 0.3
        weight = self.input([x.shape[-1], self.size()][:: -1 if flipped else 1])
        return self.b.op("matmul", x, weight, transpose_x=False, transpose_y=flipped)

    def reduce(self, x):
        name, keepdim = self.random.choice(["sum", "mean", "max", "min"]), self.random.random() < 0.5
        dims = self.random.sample(range(x.ndim), self.random.randint(1, x.ndim))
        return self.b.op(name, x, dims, keepdim=keepdim)

    def rearrange(self, x):
        dim, choice = self.random.randrange(x.ndim), self.random.randrange(4)
        if choice == 0 and x.ndim > 1 and -1 not in x.shape[-2:]:
            return self.b.op("reshape", x, [*x.shape[:-2], x.shape[-2] * x.shape[-1]])
        if choice == 1 and x.ndim < 4 and x.shape[-1] % 2 == 0:
            return self.b.op("reshape", x, [*x.shape[:-1], x.shape[-1] // 2, 2])
        if choice == 2 and x.shape[dim] > 0:
            return self.b.op("concat", [x, self.b.op("tanh", x)], dim)
        return self.b.op("transpose", x, perm=self.random.sample(range(x.ndim), x.ndim))

    def along(self, x):
        if self.random.random() < 0.5 or -1 in x.shape[-1:]:
            return self.b.op("softmax", x, axis=self.random.randrange(x.ndim))
        return self.b.op(
            "layer_norm", x, self.input(x.shape[-1:]), None, begin_norm_axis=x.ndim - 1, epsilon=0.1
        )

    def body(self, x, depth, args=()):
        """A block that makes some tensors, and yields one of x's shape that depends on them."""
        outside, known = self.b.nodes, self.values
        self.b.nodes = []
        self.values = [*known, x]
        self.grow(self.random.randint(1, 3), depth + 1)
        mixed = self.b.op("add", x, self.b.op("mean", self.values[-1], [], keepdim=False))
        block = Block(self.b.nodes, list(args), [self.b.op("tanh", mixed)])
        self.b.nodes, self.values = outside, known
        return block

    def branch(self, x, depth):
        # The threshold keeps rounding from deciding, where the sum is exactly 0 or 1.
        condition = self.b.op(
            "greater_than", self.b.op("sum", x, [], keepdim=False), self.b.full([], 0.137, "float64")
        )
        blocks = [self.body(x, depth), self.body(x, depth)]
        self.b.nodes.append(Node("pd_op.if", [condition], [result := Value(x.tensor)], {}, blocks=blocks))
        return result

    def loop(self, x, depth):
        start, stop = self.b.full([], 0, "int64"), self.b.full([], self.random.randint(0, 3), "int64")
        count, carried = Value(distir.Tensor((), "int64")), Value(x.tensor)
        block = self.body(carried, depth, [count, carried])
        outside, self.b.nodes = self.b.nodes, block.nodes
        following = self.b.op("add", count, self.b.full([], 1, "int64"))
        block.yields[:0] = [self.b.op("less_than", following, stop), following]
        self.b.nodes = outside
        operands, results = (
            [self.b.op("less_than", start, stop), start, x],
            [Value(count.tensor), Value(x.tensor)],
        )
        self.b.nodes.append(Node("pd_op.while", operands, results, {}, blocks=[block]))
        return leaves(results)[1]


def assert_same(got, want):
    assert got.keys() == want.keys()
    for name, expected in want.items():
        assert (got[name].shape, got[name].dtype) == (expected.shape, expected.dtype), name
        np.testing.assert_allclose(got[name], expected, rtol=1e-7, atol=1e-7, err_msg=name)


def check(seed):
    program = RandomProgram(seed)
    module = distir.parse(distir.to_pir(program.b.module()))
    want = distir.run(module, program.inputs, state=True)
    plan = distir.partition(module, COSTS[seed % 3], auto=seed % 5 == 0, keep=seed % 7 == 0)
    assert_same(distir.run(plan, program.inputs, state=True), want)
    reread = Program(plan.manifest, lambda rank: read(distir.parse(plan.text(rank))))
    assert_same(distir.run(reread, program.inputs, state=True), want)
    if not program.batch and not any(node.blocks for node in plan.source.nodes):
        traffic = simulate(plan, program.inputs).traffic
        assert {rank: astuple(load)[:3] for rank, load in plan.loads.items()} == {
            r: astuple(t) for r, t in traffic.items()
        }


def run_seeds(check):
    """Check the range of seeds on the command line, and print a line for each that fails."""
    for seed in range(int(sys.argv[1]), int(sys.argv[2]) + 1):
        try:
            check(seed)
        except Exception as error:
            where = traceback.extract_tb(error.__traceback__)[-1]
            cause = " ".join(str(error).split())[:200]
            print(seed, type(error).__name__, where.name, where.lineno, cause, flush=True)


if __name__ == "__main__":
    run_seeds(check)
