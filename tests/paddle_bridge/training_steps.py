"""Seeded random training steps, whose oracle is Paddle's Executor over several steps of state.

Paddle builds and runs each dense step. distir gets it with random layouts, on one mesh or as a pipeline over
several, and runs it in the simulator and on four MPI ranks. For a longer run:

    PYTHONPATH=tests python tests/paddle_bridge/training_steps.py FIRST_SEED LAST_SEED
"""

import random
import sys
import tempfile
from pathlib import Path

import numpy as np
import paddle
from paddle_bridge.replay import STEPS, replay
from runtime.programs import launch

import distir
from distir.convert.from_xdsl import read
from distir.convert.to_xdsl import write
from distir.graph.nodes import INPUT_NAMES, RESHARD, Node, Value, Word, leaves, port, regroup
from distir.runtime.folder.files import write_folder

F, OPS = paddle.nn.functional, paddle._C_ops
IN_ORDER = "FLAGS_new_executor_sequential_run"
"""Without it, Paddle's Executor may update a weight while another op still reads it."""
STAGES = [
    [[[0, 1], [2, 3]]], [[[3, 1], [0, 2]]], [[2, 0, 3, 1]], [[0, 1], [2, 3]], [[0], [1, 2, 3]],
    [[0, 1, 2], [2, 3]], [[0], [1], [3, 2]], [[[0, 1], [2, 3]], [1, 3]],
]  # fmt: skip
COSTS = [distir.CostModel(), distir.CostModel(latency=0.0), distir.CostModel(latency=0.0, flops=1.0)]
# A large epsilon keeps a gradient that is only rounding noise from being scaled up to a whole step.
OPTIMIZERS = {
    "SGD": {},
    "Momentum": {"use_nesterov": True},
    "Adam": {"epsilon": 0.01, "amsgrad": True},
    "AdamW": {"epsilon": 0.01},
    "Adamax": {"epsilon": 0.01},
    "Adagrad": {"epsilon": 0.01},
    "Adadelta": {"epsilon": 0.01},
    "RMSProp": {"epsilon": 0.01, "momentum": 0.5, "centered": True},
    "Lamb": {"epsilon": 0.01},
    "NAdam": {"epsilon": 0.01},
    "RAdam": {"epsilon": 0.01},
    "ASGD": {"batch_num": 2},
    "Rprop": {},
}


class TrainingStep:
    """A Paddle program and its feeds.

    Paddle's CPU build runs no narrow matmul, so the `oracle` rounds a wide one. It cannot even build one in
    float16, so distir's copy is built in bfloat16 and then retyped.
    """

    def __init__(self, seed, oracle):
        self.random, self.numbers, self.oracle = random.Random(seed), np.random.default_rng(seed), oracle
        self.dtype = self.random.choice(["float32", "float64"])
        self.narrow = self.random.choice(["float16", "bfloat16"])
        self.built_as = self.narrow if oracle else "bfloat16"
        self.optimizer = list(OPTIMIZERS)[seed % len(OPTIMIZERS)]
        # Norms and masks leave gradients of zero, to which rounding gives a sign.
        self.steps_by_sign = self.optimizer == "Rprop"
        is_dynamic = self.random.random() < 0.4
        self.batches = [self.random.choice([3, 5, 8]) for _ in range(STEPS)] if is_dynamic else [6] * STEPS
        self.batch = -1 if is_dynamic else 6
        self.feeds, self.outputs = [{} for _ in range(STEPS)], {}
        self.main, self.startup = paddle.static.Program(), paddle.static.Program()
        with paddle.static.program_guard(self.main, self.startup), paddle.utils.unique_name.guard():
            self.build()

    def build(self):
        if self.random.random() < 0.5:
            x = self.input([self.batch, self.width()])
        else:
            x = F.embedding(self.ids([self.batch], 7), self.parameter([7, self.width()]))
        layers = [self.linear, self.linear, self.gated, self.round_trip, self.probe, self.probe]
        if not self.steps_by_sign:
            layers += [self.attention, self.layer_norm, self.batch_norm]
        for _ in range(self.random.randint(2, 5)):
            x = self.random.choice(layers)(x)
        for extra in self.random.sample([self.narrow_product, self.small_integers, self.counter], 2):
            extra()
        self.output(loss := self.loss(self.linear(x)))
        clip = paddle.nn.ClipGradByGlobalNorm(0.5) if self.random.random() < 0.4 else None
        getattr(paddle.optimizer, self.optimizer)(
            0.05, grad_clip=clip, **OPTIMIZERS[self.optimizer]
        ).minimize(loss)

    def width(self):
        return self.random.choice([3, 4, 5, 6, 8])

    def input(self, shape, draw=None, dtype=None):
        name, dtype = f"x{len(self.feeds[0])}", dtype or self.dtype
        for feed, batch in zip(self.feeds, self.batches):
            sizes = [batch if n < 0 else n for n in shape]
            feed[name] = np.asarray((draw or self.numbers.standard_normal)(sizes), dtype)
        return paddle.static.data(name, shape, dtype)

    def ids(self, shape, count):
        return self.input(shape, lambda sizes: self.numbers.integers(0, count, sizes), "int64")

    def mask(self, shape, otherwise):
        """Minus infinity in some places, but never in the first column."""

        def draw(sizes):
            return np.where(
                (self.numbers.random(sizes) < 0.3) & (np.arange(sizes[-1]) > 0), -np.inf, otherwise
            )

        return self.input(shape, draw)

    def parameter(self, shape):
        start = paddle.nn.initializer.Assign(self.numbers.standard_normal(shape).astype(self.dtype) / 2)
        return paddle.create_parameter(shape, self.dtype, default_initializer=start)

    def output(self, value):
        self.outputs[name := f"y{len(self.outputs)}"] = value
        OPS.set_persistable_value(value, name)

    def linear(self, x):
        width = self.width()
        return x @ self.parameter([x.shape[1], width]) + self.parameter([width])

    def gated(self, x):
        act = self.random.choice([F.silu, F.gelu, paddle.tanh, F.sigmoid])
        return act(x) * (x @ self.parameter([x.shape[1]] * 2)) + x

    def attention(self, x):
        width = self.width()
        scores = x @ self.parameter([x.shape[1], width]) + self.mask([1, width], 0)
        return F.softmax(scores) @ self.parameter([width, x.shape[1]]) + x

    def layer_norm(self, x):
        width = x.shape[1]
        return F.layer_norm(x, [width], self.parameter([width]), self.parameter([width]), 1e-3)

    def batch_norm(self, x):
        mean, variance = (self.state([x.shape[1]], start, self.dtype) for start in (0.0, 1.0))
        weights = self.parameter([x.shape[1]]), self.parameter([x.shape[1]])
        return F.batch_norm(x, mean, variance, *weights, training=True, epsilon=0.1, data_format="NC") + x

    def round_trip(self, x):
        noise = self.input(x.shape).astype(self.built_as)
        return x + noise.astype(self.dtype)

    def state(self, shape, start, dtype):
        value = paddle.create_parameter(
            shape, dtype, default_initializer=paddle.nn.initializer.Constant(start)
        )
        value.stop_gradient, value.trainable = True, False
        return value

    def probe(self, x):
        """An output beside the loss: a product, overwritten in place, times a mask."""
        y = x.detach() @ self.input([x.shape[1], self.width()])
        for name in self.random.sample(["tanh_", "add_", "scale_", "relu_"], self.random.randint(0, 2)):
            operands = (
                [self.input(y.shape)] if name == "add_" else [-2.0, 0.0, True] if name == "scale_" else []
            )
            y = getattr(OPS, name)(y, *operands)
        self.output((y * self.mask(y.shape, 1.5)).sum(self.random.choice([0, 1])))
        return x

    def narrow_product(self):
        """Terms of ±2**16, infinite in float16, that cancel. The result is scaled as a loss is, and exact."""
        dtype = self.built_as
        x = self.input([self.batch, 4], lambda sizes: np.full(sizes, 256), "float32")
        cancelling = np.float32([[256], [0], [0], [-256]] if self.narrow == "float16" else [[0]] * 4)
        small = np.float32([[0], [1], [1], [0]]) / 256
        w = self.input(
            [4, 3], lambda sizes: cancelling + small * self.numbers.integers(-8, 8, sizes), "float32"
        )
        y = (x @ w * 64).astype(dtype) if self.oracle else x.astype(dtype) @ w.astype(dtype) * 64
        self.output(y.astype("float32"))

    def small_integers(self):
        """Rows of a table of 8-bit integers, and a sum of 64-bit ones that no float holds."""
        table = self.input([7, 3], lambda sizes: self.numbers.integers(-128, 128, sizes), "int8")
        self.output(paddle.gather(table, self.ids([self.batch], 7)))
        self.output(self.ids([self.batch, 4], 2**59).sum(self.random.choice([0, 1])))

    def counter(self):
        total = self.state([5], 0, "int64")
        OPS.add_(total, self.ids([self.batch, 5], 100).sum(0))

    def loss(self, logits):
        if self.random.random() < 0.4 or self.steps_by_sign:
            return ((logits - self.input(logits.shape)) ** 2).mean()
        labels = self.input([self.batch, 1], lambda sizes: self.numbers.choice([0, 0, -100], sizes), "int64")
        # Paddle's CPU kernel is wrong for a logit that is over 64 below the largest.
        masked = logits.clip(-30, 30) + self.mask(logits.shape, 0)
        return OPS.cross_entropy_with_softmax(masked, labels, False, True, True, -100, -1)[1].mean()


def paddle_run(seed, names):
    """The first state, and for each step its feeds, its outputs and the state after it."""
    step, scope, executor = TrainingStep(seed, oracle=True), paddle.static.Scope(), paddle.static.Executor()
    own_names = read(
        distir.from_paddle(step.main)
    ).inputs()  # Paddle numbers some by a counter of the process
    held = {name: own for name, own in zip(names, own_names, strict=True) if name not in step.feeds[0]}

    def state(prefix):
        return {f"{prefix}/{name}": np.array(scope.find_var(own).get_tensor()) for name, own in held.items()}

    with paddle.static.scope_guard(scope):
        executor.run(step.startup)
        arrays = state("start")
        for turn, feed in enumerate(step.feeds):
            results = executor.run(step.main, feed, list(step.outputs.values()))
            arrays |= {f"feed{turn}/{name}": array for name, array in feed.items()} | state(f"want{turn}")
            arrays |= {f"want{turn}/{name}": np.array(array) for name, array in zip(step.outputs, results)}
    return arrays


def distributed(step, seed):
    """The step's module with layouts on some inputs, and reshards that take it from stage to stage."""
    draws, program = random.Random(seed), read(distir.from_paddle(step.main))
    for node in program.nodes:
        if node.attrs.get("dtype") == "bfloat16":
            node.attrs = {**node.attrs, "dtype": Word(step.narrow)}
        for value in leaves(node.results):
            value.tensor = value.tensor._replace(dtype=value.dtype.replace("bfloat16", step.narrow))
    meshes = [distir.Mesh(ids) for ids in draws.choice(STAGES)]

    def layout(value, mesh):
        words = ["R", "R", *[f"S[{dim}]" for dim in range(value.ndim)] * 2] + ["P"] * (value.dtype != "bool")
        return distir.parse_layout(", ".join(draws.choice(words) for _ in mesh.shape), mesh, value.ndim)

    for at, node in enumerate(draws.sample(inputs := list(program.inputs().values()), len(inputs))):
        if at < len(meshes) or draws.random() < 0.4:
            port(node).layout = layout(port(node), meshes[at % len(meshes)])
    nodes, program.mesh = [], meshes[0]
    for at, node in enumerate(program.nodes):
        operands = leaves(node.operands)
        if (
            node.name not in INPUT_NAMES
            and operands
            and operands[0].tensor.value is None
            and draws.random() < 0.15
        ):
            value = operands[0]
            moved = Value(
                value.tensor, layout(value, meshes[at * 2 * len(meshes) // len(program.nodes) % len(meshes)])
            )
            if "state" not in node.attrs:
                nodes.append(Node(RESHARD, [value], [moved], {}))
                node.operands = regroup(node.operands, [moved, *operands[1:]])
        nodes.append(node)
    program.nodes = nodes
    return write(program)


def check_simulated(seed, folder):
    """Hold the simulator to Paddle, and leave in `folder` what MPI needs to do the same."""
    paddle.enable_static()
    paddle.set_flags({IN_ORDER: True})
    try:
        plan = distir.partition(
            distributed(TrainingStep(seed, oracle=False), seed), COSTS[seed % 3], auto=seed % 5 == 0
        )
        arrays = paddle_run(seed, plan.manifest.inputs)
    finally:
        paddle.set_flags({IN_ORDER: False})
        paddle.disable_static()
    assert not plan.report.fallbacks
    replay(plan, arrays, "sim")
    write_folder(plan, folder / str(seed))
    np.savez(folder / f"{seed}.npz", **arrays)


def check_on_mpi(folder):
    done = launch(4, sys.executable, "-m", "mpi4py", Path(__file__).with_name("replay.py"), folder)
    assert done.returncode == 0, done.stderr[-2000:]
    assert done.stdout.split() == sorted(path.stem for path in folder.glob("*.npz"))


if __name__ == "__main__":
    first, last = map(int, sys.argv[1:])
    for start in range(first, last + 1, 25):
        with tempfile.TemporaryDirectory() as scratch:
            for seed in range(start, min(start + 25, last + 1)):
                try:
                    check_simulated(seed, Path(scratch))
                except Exception as error:
                    print(seed, type(error).__name__, " ".join(str(error).split())[:300], flush=True)
            check_on_mpi(Path(scratch))
