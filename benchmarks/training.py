"""Training steps of the models in models.py: forward, loss, gradients and update.

The loss is the mean squared distance from a target that lies as the model's output does, and every rank
gets it. The update is plain gradient descent on every weight, and each new weight lies as the old one.

A *coarse* step is what each framework's own differentiation gives: for distir Paddle's fused ops and `*_grad`
ops, and for XLA `jax.value_and_grad`. A *fine* step is what PyTorch's decompositions give: norms, softmax and
all gradients are elementwise ops and reductions, and each linear layer flattens the batch with the sequence.
distir and XLA get the same fine step, op for op.
"""

import math

import numpy as np
from models import HEADS, JaxOps

import distir

GRAINS = ("coarse", "fine")
RATE, EPSILON = 0.5, 1e-5
HEADS_FIRST = [0, 2, 1, 3]
GELU_SCALE, GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


class Tape:
    """The ops of models.py, with reverse differentiation. `op` applies the Paddle op of a name."""

    def __init__(self, op, data):
        self.op, self.data, self.records = op, data, []

    def record(self, result, operands, backward):
        """`backward` gives the gradients of the operands from that of the result."""
        self.records.append((result, operands, backward))
        return result

    def gradients(self, result, seed, weights):
        grads = {id(result): seed}
        for made, operands, backward in reversed(self.records):
            for operand, grad in zip(operands, backward(grads[id(made)])):
                if operand is not self.data:
                    earlier = grads.get(id(operand))
                    grads[id(operand)] = grad if earlier is None else self.op("add", earlier, grad)
        return {name: grads[id(weight)] for name, weight in weights.items()}

    def scale(self, x, factor):
        return self.record(self.op("scale", x, factor), [x], lambda g: [self.op("scale", g, factor)])

    def attend(self, *qkv):
        batch, length, width = qkv[0].shape
        q, k, v = (self.swap(self.reshape(x, [batch, length, HEADS, width // HEADS])) for x in qkv)
        scores = self.scale(self.product(q, k, transposed=True), math.sqrt(HEADS / width))
        return self.reshape(self.swap(self.product(self.softmax(scores), v)), [batch, length, width])


class Coarse(Tape):
    """Each op is one of Paddle's, and so is its gradient."""

    def __init__(self, builder, data):
        super().__init__(builder.op, data)
        self.builder = builder

    def grad_op(self, name, *operands, **attrs):
        """As in Paddle's programs, the op omits the gradient of the data."""
        grads = self.builder.multi(f"{name}_grad", *operands, **attrs)
        if operands[0] is self.data:
            self.builder.nodes[-1].results = [None, *grads[1:]]
        return grads

    def fused(self, name, *operands, by_products=(), **attrs):
        return self.record(
            self.op(name, *operands, **attrs),
            operands,
            lambda g: self.grad_op(name, *operands, *by_products, g, **attrs),
        )

    def product(self, x, y, transposed=False):
        return self.fused("matmul", x, y, transpose_y=transposed)

    matmul = product

    def add(self, x, y):
        return self.fused("add", x, y)

    def gelu(self, x):
        return self.fused("gelu", x, approximate=True)

    def norm(self, x, gain, bias):
        attrs = {"begin_norm_axis": 2, "epsilon": EPSILON}
        y, *statistics = self.builder.multi("layer_norm", x, gain, bias, **attrs)
        operands = [x, gain, bias]
        return self.record(
            y, operands, lambda g: self.grad_op("layer_norm", *operands, *statistics, g, **attrs)
        )

    def softmax(self, x):
        y = self.op("softmax", x, axis=-1)
        return self.record(y, [x], lambda g: self.grad_op("softmax", y, g, axis=-1))

    def reshape(self, x, shape):
        return self.record(self.op("reshape", x, shape), [x], lambda g: self.grad_op("reshape", x, g))

    def swap(self, x):
        y = self.op("transpose", x, perm=HEADS_FIRST)
        return self.record(y, [x], lambda g: self.grad_op("transpose", g, perm=HEADS_FIRST))

    def loss(self, errors):
        """The mean square, and its gradient."""
        squares = self.op("square", errors)
        spread = self.op("mean_all_grad", squares, self.builder.full((), 1.0, "float32"))
        return self.op("mean_all", squares), self.op("square_grad", errors, spread)

    def updated(self, weight, grad):
        return self.op("sgd_", weight, self.builder.full((1,), RATE, "float32"), grad, None)


class Fine(Tape):
    """Each op, and each gradient, is spelled in the ops that `jax_op` lists."""

    def times(self, x, y):
        return self.op("multiply", x, y)

    def row_sum(self, x):
        return self.op("sum", x, [-1], keepdim=True)

    def row_mean(self, x):
        return self.op("scale", self.row_sum(x), 1 / x.shape[-1])

    def product(self, x, y, transposed=False):
        def backward(g):
            left, right = (g, x) if transposed else (x, g)
            x_grad = None if x is self.data else self.op("matmul", g, y, transpose_y=not transposed)
            return x_grad, self.op("matmul", left, right, transpose_x=True)

        return self.record(self.op("matmul", x, y, transpose_y=transposed), [x, y], backward)

    def matmul(self, x, weight):
        rows, columns = [math.prod(x.shape[:2]), x.shape[2]], weight.shape[1]

        def backward(g):
            g = self.op("reshape", g, [rows[0], columns])
            weight_grad = self.op("matmul", flat, g, transpose_x=True)
            if x is self.data:
                return None, weight_grad
            return self.op("reshape", self.op("matmul", g, weight, transpose_y=True), x.shape), weight_grad

        flat = self.op("reshape", x, rows)
        y = self.op("reshape", self.op("matmul", flat, weight), [*x.shape[:2], columns])
        return self.record(y, [x, weight], backward)

    def add(self, x, y):
        return self.record(self.op("add", x, y), [x, y], lambda g: [g, g])

    def gelu(self, x):
        def backward(g):
            inner = self.op("scale", square, 3 * GELU_CUBIC * GELU_SCALE, bias=GELU_SCALE)
            outer = self.op("scale", self.times(tanh, tanh), -0.5, bias=0.5)
            return [self.times(g, self.op("add", gate, self.times(x, self.times(outer, inner))))]

        square = self.times(x, x)
        tanh = self.op(
            "tanh", self.times(x, self.op("scale", square, GELU_CUBIC * GELU_SCALE, bias=GELU_SCALE))
        )
        gate = self.op("scale", tanh, 0.5, bias=0.5)
        return self.record(self.times(x, gate), [x], backward)

    def norm(self, x, gain, bias):
        def backward(g):
            weight_grads = [self.op("sum", term, [0, 1]) for term in (self.times(g, standard), g)]
            if x is self.data:
                return None, *weight_grads
            g = self.times(g, gain)
            slope = self.times(standard, self.row_mean(self.times(g, standard)))
            rest = self.op("subtract", self.op("subtract", g, self.row_mean(g)), slope)
            return self.times(rest, inverse), *weight_grads

        centred = self.op("subtract", x, self.row_mean(x))
        variance = self.row_mean(self.times(centred, centred))
        inverse = self.op("rsqrt", self.op("scale", variance, 1.0, bias=EPSILON))
        standard = self.times(centred, inverse)
        return self.record(self.op("add", self.times(standard, gain), bias), [x, gain, bias], backward)

    def softmax(self, x):
        def backward(g):
            weighted = self.times(g, y)
            return [self.op("subtract", weighted, self.times(y, self.row_sum(weighted)))]

        powers = self.op("exp", self.op("subtract", x, self.op("max", x, [-1], keepdim=True)))
        y = self.op("divide", powers, self.row_sum(powers))
        return self.record(y, [x], backward)

    def reshape(self, x, shape):
        return self.record(self.op("reshape", x, shape), [x], lambda g: [self.op("reshape", g, x.shape)])

    def swap(self, x):
        y = self.op("transpose", x, perm=HEADS_FIRST)
        return self.record(y, [x], lambda g: [self.op("transpose", g, perm=HEADS_FIRST)])

    def loss(self, errors):
        """The mean square, and its gradient."""
        total, share = self.op("sum", self.times(errors, errors), [0, 1, 2]), 1 / math.prod(errors.shape)
        return self.op("scale", total, share), self.op("scale", errors, 2 * share)

    def updated(self, weight, grad):
        return self.op("subtract", weight, self.op("scale", grad, RATE))


def jax_op(name, *operands, **attrs):
    """JAX's counterpart of a Paddle op of the fine steps."""
    import jax
    import jax.numpy as jnp

    def matmul(x, y, transpose_x=False, transpose_y=False):
        return (x.mT if transpose_x else x) @ (y.mT if transpose_y else y)

    def reduction(function):
        return lambda x, axes, keepdim=False: function(x, tuple(axes), keepdims=keepdim)

    alike = ("add", "subtract", "multiply", "divide", "exp", "tanh", "reshape")
    table = {
        **{each: getattr(jnp, each) for each in alike},
        "rsqrt": jax.lax.rsqrt,
        "scale": lambda x, factor, bias=0.0: x * factor + bias,
        "transpose": lambda x, perm: x.transpose(perm),
        "matmul": matmul,
        "sum": reduction(jnp.sum),
        "max": reduction(jnp.max),
    }
    return table[name](*operands, **attrs)


def inputs_of(model):
    """The layout of each input of a step."""
    return model.inputs | {"target": model.output}


def outputs_of(model):
    """The layout of each output of a step."""
    weights = {f"new_{name}": words for name, words in model.inputs.items() if name != "x"}
    return weights | {"loss": " ".join("R" * len(model.mesh))}


def taped_step(model, tape, x, target, **weights):
    y = model.forward(tape, x=x, **weights)
    loss, seed = tape.loss(tape.op("subtract", y, target))
    grads = tape.gradients(y, seed, weights)
    return {"loss": loss} | {f"new_{name}": tape.updated(weights[name], grads[name]) for name in weights}


def jax_step(model, grain, x, target, **weights):
    """The outputs of a step, from JAX's arrays."""
    import jax

    if grain == "fine":
        return taped_step(model, Fine(jax_op, x), x, target, **weights)

    def loss_of(weights):
        return ((model.forward(JaxOps(), x=x, **weights) - target) ** 2).mean()

    loss, grads = jax.value_and_grad(loss_of)(weights)
    return {"loss": loss} | {f"new_{name}": weights[name] - RATE * grads[name] for name in weights}


def step_module(model, grain):
    """A step as an annotated distir module."""
    b = distir.Builder()
    inputs = {name: b.input(name, model.shape(name)) for name in inputs_of(model)}
    tape = Fine(b.op, inputs["x"]) if grain == "fine" else Coarse(b, inputs["x"])
    for name, value in taped_step(model, tape, **inputs).items():
        b.output(name, value)
    layouts = {
        name: words.replace(" ", ",") for name, words in (inputs_of(model) | outputs_of(model)).items()
    }
    return distir.annotate(b.module(), distir.Mesh.from_shape(model.mesh), layouts)


def check_agreement(model):
    """Raise unless distir's plans and JAX, in both grains, give one loss and one update at a small size."""
    model, rng = model._replace(tokens=(8, 8), narrowing=64), np.random.default_rng(0)
    arrays = {name: rng.standard_normal(model.shape(name), "float32") for name in inputs_of(model)}
    arrays |= {name: x / math.sqrt(len(x)) for name, x in arrays.items() if x.ndim == 2}

    def changes(outputs):
        return {name: np.asarray(x) - arrays.get(name.removeprefix("new_"), 0) for name, x in outputs.items()}

    expected = changes(jax_step(model, "coarse", **arrays))
    others = {f"distir's {grain}": distir.partition(step_module(model, grain)) for grain in GRAINS}
    others = {who: distir.run(plan, arrays) for who, plan in others.items()}
    for who, outputs in (others | {"JAX's fine": jax_step(model, "fine", **arrays)}).items():
        for name, change in changes(outputs).items():
            tolerance = 1e-3 * np.abs(expected[name]).max()
            message = f"{name} in {who} step of {model.name}"
            np.testing.assert_allclose(change, expected[name], rtol=0, atol=tolerance, err_msg=message)
