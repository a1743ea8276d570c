"""Seeded random training steps under random schedules, and a check that they compute what one device does.

For a longer run: python tests/random_steps.py FIRST_SEED LAST_SEED
"""

import random
from dataclasses import astuple

import numpy as np
from random_programs import RandomProgram, assert_same, run_seeds

import distir
from distir.convert.from_xdsl import read
from distir.errors import CompileError
from distir.runtime.program import Program
from distir.runtime.simulator import simulate

IGNORED = -100


class Step:
    """Builds a training step: each layer notes its gradient, and `finish` adds those in reverse."""

    def __init__(self, rows, width, seed=0, dtype="float64", is_dynamic=False):
        self.b, self.numbers, self.dtype = distir.Builder(), np.random.default_rng(seed), dtype
        self.inputs, self.weights, self.tape = {}, [], []
        self.rows, self.declared, self.width = rows, -1 if is_dynamic else rows, width

    def data(self, name, array):
        self.inputs[name] = array
        return self.b.input(name, [self.declared, *array.shape[1:]], str(array.dtype))

    def weight(self, *shape):
        name = f"w{len(self.weights)}"
        self.inputs[name] = (self.numbers.standard_normal(shape) / shape[0] ** 0.5).astype(self.dtype)
        self.weights.append(self.b.parameter(name, shape, self.dtype))
        return self.weights[-1]

    def note(self, y, operands, gradient):
        self.tape.append((y, operands, gradient))
        return y

    def matmul(self, x, w, flipped=False, **marks):
        attrs = {"transpose_x": False, "transpose_y": flipped}
        y = self.b.op("matmul", x, w, **attrs, **marks)
        return self.note(y, [x, w], lambda g: self.b.multi("matmul_grad", x, w, g, **attrs))

    def add(self, x, y):
        return self.note(self.b.op("add", x, y), [x, y], lambda g: self.b.multi("add_grad", x, y, g, axis=-1))

    def tanh(self, x, **marks):
        y = self.b.op("tanh", x, **marks)
        return self.note(y, [x], lambda g: [self.b.op("tanh_grad", y, g)])

    def norm(self, x):
        gain, attrs = self.weight(x.shape[-1]), {"begin_norm_axis": x.ndim - 1, "epsilon": 0.1}
        y, mean, variance = self.b.multi("layer_norm", x, gain, None, **attrs)
        return self.note(
            y, [x, gain], lambda g: self.b.multi("layer_norm_grad", x, gain, None, mean, variance, g, **attrs)
        )

    def dropout(self, x):
        attrs = {"mode": "upscale_in_train", "is_test": False}
        y, mask = self.b.multi("dropout", x, None, 0.25, **attrs)
        return self.note(y, [x], lambda g: [self.b.op("dropout_grad", mask, g, 0.25, **attrs)])

    def centred(self, x):
        """Couples the rows, as a batch norm does."""

        def centre(value):
            return self.b.op("subtract", value, self.b.op("mean", value, [0], keepdim=True))

        return self.note(centre(x), [x], lambda g: [centre(g)])

    def embedded(self, ids, table):
        attrs = {"padding_idx": -1, "sparse": False}
        y = self.b.op("embedding", ids, table, **attrs)
        return self.note(y, [table], lambda g: [self.b.op("embedding_grad", ids, table, g, **attrs)])

    def squared_error(self, x):
        """The loss, and its gradient."""
        squares = self.b.op("multiply", x, x)
        loss = self.b.op("mean", squares, [], keepdim=False)
        spread = self.b.op(
            "mean_grad", squares, self.b.op("full_like", loss, 2.0, dtype=self.dtype), [], keepdim=False
        )
        return loss, self.b.op("multiply", spread, x)

    def cross_entropy(self, x):
        """The same for a mean over the labels that are not ignored."""
        b, drawn = self.b, self.numbers.integers(x.shape[-1], size=(self.rows, *x.shape[1:-1], 1))
        drawn[1:][self.numbers.random(drawn[1:].shape) < 0.4] = IGNORED
        labels = self.data("labels", drawn)
        attrs = {
            "soft_label": False,
            "use_softmax": True,
            "numeric_stable_mode": True,
            "ignore_index": IGNORED,
            "axis": -1,
        }
        softmax, losses = b.multi("cross_entropy_with_softmax", x, labels, **attrs)
        counted = b.op("cast", b.op("not_equal", labels, b.full([], IGNORED, "int64")), dtype=self.dtype)
        total, count = (b.op("sum", each, [], keepdim=False) for each in (losses, counted))
        loss = b.op("divide", total, count)
        each = b.op(
            "divide_grad", total, count, loss, b.op("full_like", loss, 1.0, dtype=self.dtype), axis=-1
        )
        spread = b.op("sum_grad", losses, each, [], keepdim=False)
        return loss, b.op("cross_entropy_with_softmax_grad", labels, softmax, spread, **attrs)

    def finish(self, y, criterion, clips=False):
        b, (loss, seed) = self.b, criterion(y)
        terms = {y: [seed]}

        def total(value):
            return terms[value][0] if len(terms[value]) == 1 else b.op("add_n", terms[value])

        for result, operands, gradient in reversed(self.tape):
            for operand, term in zip(operands, gradient(total(result))) if result in terms else ():
                terms.setdefault(operand, []).append(term)
        gradients = {weight: total(weight) for weight in self.weights if weight in terms}
        if clips:
            norm = b.op("sqrt", b.op("add_n", [b.op("squared_l2_norm", each) for each in gradients.values()]))
            limit = b.full([1], 0.05, self.dtype)
            scale = b.op("divide", limit, b.op("maximum", norm, limit))
            gradients = {weight: b.op("multiply", each, scale) for weight, each in gradients.items()}
        for weight, each in gradients.items():
            b.op("sgd_", weight, b.full([1], 0.5, self.dtype), each, None)
        b.output("loss", loss)
        return b.module()


def perceptron(layers=4, rows=8, width=6, dtype="float64", marked=()):
    """A plain step, and its inputs."""
    step = Step(rows, width, dtype=dtype)
    x = step.data("x", step.numbers.standard_normal((rows, width)).astype(dtype))
    for layer in range(layers):
        marks = {"fwd_recompute_id": layer // 2} if layer in marked else {}
        x = step.tanh(step.matmul(x, step.weight(width, width), **marks), **marks)
    return step.finish(x, step.squared_error), step.inputs


def random_step(seed):
    draw = random.Random(seed)
    rows, width, length = (
        draw.choice([4, 6, 7, 8, 12, 16]),
        draw.choice([4, 5, 8]),
        draw.choice([(), (), (3,), (4,)]),
    )
    step = Step(rows, width, seed, is_dynamic=draw.random() < 0.15)
    table = step.weight(7, width) if draw.random() < 0.5 else None
    if table:
        x = step.embedded(step.data("ids", step.numbers.integers(7, size=(rows, *length))), table)
    else:
        x = step.data("x", step.numbers.standard_normal((rows, *length, width)))
    earlier = []
    for _ in range(draw.randint(4, 8)):
        x = step.matmul(step.norm(x) if draw.random() < 0.3 else x, step.weight(width, width))
        x = step.tanh(step.add(x, step.weight(width)) if draw.random() < 0.3 else x)
        x = step.dropout(x) if draw.random() < 0.25 else step.centred(x) if draw.random() < 0.04 else x
        x = step.add(x, draw.choice(earlier)) if earlier and draw.random() < 0.3 else x
        earlier.append(x)
    if draw.random() < 0.2:
        step.b.output("features", draw.choice(earlier))
    x = step.matmul(x, table, flipped=True) if table and draw.random() < 0.7 else x
    return step.finish(
        x, draw.choice([step.squared_error, step.cross_entropy]), draw.random() < 0.5
    ), step.inputs


def random_plan(module, seed, meshes=("2", "4", "2x2", "2x3", "3", "4x2")):
    """A plan under slow links and, often, the least memory that will do. Gives the options too."""
    draw = random.Random(-seed)
    options = {
        "cost": distir.CostModel(
            draw.choice([0.0, 1e-7, 1e-5]), draw.choice([1e6, 1e8]), 1e7, overlap=draw.random() < 0.6
        ),
        "micro_batches": draw.choice([None, 1, 2, 3, 4, 5]),
        "recompute": draw.choice(["auto", "auto", "auto", "all", "none"]),
    }
    if meshes:
        mesh = distir.Mesh(draw.choice(meshes))
        options["auto"], rest = draw.random() < 0.3, ", R" * (mesh.ndim - 1)
        names = read(module).inputs()
        placements = {
            name: draw.choice(["R", "S[0]", "S[0]"]) + rest for name in names if not options["auto"]
        }
        module = distir.annotate(module, mesh, placements)
        options["stages"] = draw.choice([n for n in (1, 2, 2, 3, 4) if mesh.shape[0] % n == 0])
        if draw.random() < 0.3:
            options["cluster"] = (
                f"machines={mesh.shape[0]},devices={mesh.size // mesh.shape[0]},intra=1e8,inter=1e6,flops=1e7"
            )
    chunked = ["interleaved", "zero-bubble:2"] * (options.get("stages", 1) <= 2)
    options["schedule"] = draw.choice([None, "1f1b", "zero-bubble", "interleaved:1", *chunked])
    plan = distir.partition(module, **options)
    for share in draw.choice([[], [0.9], [0.6, 0.8, 0.95]]):
        try:
            bound = int(plan.least_peak_bytes * share)
            tight = distir.partition(module, memory=bound, **options)
        except CompileError as error:
            assert "no plan was found that fits" in error.cause
        else:
            assert tight.least_peak_bytes <= bound
            return tight, module, options | {"memory": bound}
    return plan, module, options


def check(seed):
    """Two seeds in three are training steps; the others are any program, with its own annotations."""
    if seed % 3:
        module, inputs = random_step(seed)
        plan, _, _ = random_plan(module, seed)
    else:
        program = RandomProgram(seed)
        module, inputs = distir.parse(distir.to_pir(program.b.module())), program.inputs
        plan, _, _ = random_plan(module, seed, meshes=())
    want = distir.run(module, inputs, state=True)
    assert_same(distir.run(plan, inputs, state=True), want)
    reread = Program(plan.manifest, lambda rank: read(distir.parse(plan.text(rank))))
    assert_same(distir.run(reread, inputs, state=True), want)
    is_static = not any(-1 in each.tensor.shape for each in plan.manifest.inputs.values())
    if is_static and not any(node.blocks for node in plan.source.nodes):
        moved = {rank: astuple(each) for rank, each in simulate(plan, inputs).traffic.items()}
        assert {rank: astuple(load)[:3] for rank, load in plan.loads.items()} == moved


if __name__ == "__main__":
    run_seeds(check)
