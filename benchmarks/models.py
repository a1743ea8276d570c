"""Annotated models, each written once over a few ops that distir, JAX and PyTorch all provide.

Forward passes in float32, on 8 ranks. Only the inputs and the output are annotated, with one word for
each mesh axis: "R" or "S<dim>".
"""

import math
import random
from collections.abc import Callable
from typing import NamedTuple

import distir

RANKS, WIDTH, HIDDEN, HEADS, ADAPTER = 8, 4096, 16384, 32, 16
MESHES = [(8,), (2, 4), (4, 2), (2, 2, 2)]
TOKENS = [(8, 8), (8, 128), (8, 512), (16, 1024), (64, 2048)]
"""Batch and sequence sizes."""

SHAPES = {
    **dict.fromkeys(["wq", "wk", "wv", "wo"], (WIDTH, WIDTH)),
    **dict.fromkeys(["gain1", "bias1", "gain2", "bias2"], (WIDTH,)),
    "up": (WIDTH, HIDDEN),
    "down": (HIDDEN, WIDTH),
    "up_a": (WIDTH, ADAPTER),
    "up_b": (ADAPTER, HIDDEN),
    "down_a": (HIDDEN, ADAPTER),
    "down_b": (ADAPTER, WIDTH),
}


class Model(NamedTuple):
    """`forward(ops, **inputs)` gives the output, which has the shape of the input x."""

    name: str
    forward: Callable
    mesh: tuple[int, ...]
    tokens: tuple[int, int]
    inputs: dict[str, str]
    output: str
    narrowing: int = 1
    """What the width and the hidden size are divided by."""

    def shape(self, name):
        if name in ("x", "target"):
            return (*self.tokens, WIDTH // self.narrowing)
        return tuple(n if n == ADAPTER else n // self.narrowing for n in SHAPES[name])

    def __str__(self):
        sharded = ", ".join(f"{name}={words}" for name, words in self.inputs.items() if "S" in words)
        return f"{self.name}: mesh {self.mesh}, tokens {self.tokens}, {sharded} -> {self.output}"


def mlp(ops, x, up, down):
    return ops.matmul(ops.gelu(ops.matmul(x, up)), down)


def attention(ops, x, wq, wk, wv, wo):
    return ops.matmul(ops.attend(*(ops.matmul(x, weight) for weight in (wq, wk, wv))), wo)


def gpt(ops, x, gain1, bias1, gain2, bias2, up, down, **projections):
    x = ops.add(x, attention(ops, ops.norm(x, gain1, bias1), **projections))
    return ops.add(x, mlp(ops, ops.norm(x, gain2, bias2), up, down))


def gptj(ops, x, gain1, bias1, up, down, **projections):
    normed = ops.norm(x, gain1, bias1)
    return ops.add(ops.add(x, attention(ops, normed, **projections)), mlp(ops, normed, up, down))


def lora(ops, x, up, up_a, up_b, down, down_a, down_b):
    def adapted(x, weight, a, b):
        return ops.add(ops.matmul(x, weight), ops.matmul(ops.matmul(x, a), b))

    return adapted(ops.gelu(adapted(x, up, up_a, up_b)), down, down_a, down_b)


ROLES = {
    mlp: {"column": "up", "row": "down"},
    gpt: {"column": "wq wk wv up", "row": "wo down", "whole": "gain1 bias1 gain2 bias2"},
    gptj: {"column": "wq wk wv up", "row": "wo down", "whole": "gain1 bias1"},
    lora: {"column": "up up_b", "row": "down down_a", "whole": "up_a down_b"},
}
"""Each model's weights, by how Megatron would split them."""


def annotated(name, forward, mesh, tokens, x, column, row, output=None):
    words = {"column": column, "row": row, "whole": " ".join("R" * len(mesh))}
    weights = {weight: words[role] for role, names in ROLES[forward].items() for weight in names.split()}
    return Model(name, forward, mesh, tokens, {"x": x, **weights}, output or x)


NAMED = [
    annotated("megatron_mlp", mlp, (8,), (8, 512), "R", "S1", "S0"),
    annotated("megatron_gpt", gpt, (2, 4), (8, 512), "S0 R", "R S1", "R S0"),
    annotated("sequence_parallel_gpt", gpt, (2, 4), (8, 512), "S0 S1", "R S1", "R S0"),
    annotated("fsdp_gpt_training", gpt, (8,), (64, 2048), "S0", "S0", "S0"),
    annotated("fsdp_gpt_64_tokens", gpt, (8,), (8, 8), "S0", "S0", "S0"),
    annotated("two_axis_weights_mlp", mlp, (2, 4), (8, 512), "S0 S2", "S0 S1", "S1 S0"),
    annotated("parallel_branches", gptj, (8,), (8, 512), "R", "S1", "S0"),
    annotated("lora", lora, (8,), (8, 512), "R", "S1", "S0"),
]


def drawn(seed):
    """An MLP or a GPT block. In half of them the weights of one role, and x and the output, lie alike."""
    rng = random.Random(seed)
    forward, mesh, tokens = rng.choice([mlp, gpt]), rng.choice(MESHES), rng.choice(TOKENS)

    def words(ndim):
        return " ".join(rng.choice(["R", *(f"S{dim}" for dim in range(ndim))]) for _ in mesh)

    model = annotated(f"{forward.__name__}_seed_{seed}", forward, mesh, tokens, words(3), words(2), words(2))
    if rng.random() < 0.5:
        return model
    matrices = {name: words(2) for name in model.inputs if len(model.shape(name)) == 2}
    return model._replace(inputs=model.inputs | matrices, output=words(3))


class DistirOps:
    def __init__(self, builder):
        self.op = builder.op

    def matmul(self, x, y):
        return self.op("matmul", x, y)

    def add(self, x, y):
        return self.op("add", x, y)

    def gelu(self, x):
        return self.op("gelu", x, approximate=True)

    def norm(self, x, gain, bias):
        return self.op("layer_norm", x, gain, bias, begin_norm_axis=2, epsilon=1e-5)

    def attend(self, *qkv):
        heads_first = [0, 2, 1, 3]
        split = (self.op("reshape", x, [0, 0, HEADS, WIDTH // HEADS]) for x in qkv)
        q, k, v = (self.op("transpose", x, perm=heads_first) for x in split)
        scores = self.op("scale", self.op("matmul", q, k, transpose_y=True), math.sqrt(HEADS / WIDTH))
        mixed = self.matmul(self.op("softmax", scores, axis=-1), v)
        return self.op("reshape", self.op("transpose", mixed, perm=heads_first), [0, 0, WIDTH])


class JaxOps:
    def __init__(self):
        import jax

        self.jax, self.matmul, self.add, self.gelu = jax, jax.numpy.matmul, jax.numpy.add, jax.nn.gelu

    def norm(self, x, gain, bias):
        x = x - x.mean(-1, keepdims=True)
        return x * self.jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5) * gain + bias

    def attend(self, *qkv):
        einsum = self.jax.numpy.einsum
        q, k, v = (x.reshape(*x.shape[:2], HEADS, -1) for x in qkv)
        weights = self.jax.nn.softmax(einsum("bshd,bthd->bhst", q, k) / math.sqrt(q.shape[3]))
        return einsum("bhst,bthd->bshd", weights, v).reshape(qkv[0].shape)


class TorchOps:
    def __init__(self):
        import torch

        self.torch, self.matmul, self.add, self.gelu = (
            torch,
            torch.matmul,
            torch.add,
            torch.nn.functional.gelu,
        )

    def norm(self, x, gain, bias):
        return self.torch.nn.functional.layer_norm(x, gain.shape, gain, bias)

    def attend(self, *qkv):
        """The fused op that a GPU would pick."""
        q, k, v = (x.reshape(*x.shape[:2], HEADS, -1).transpose(1, 2) for x in qkv)
        mixed = self.torch.ops.aten._scaled_dot_product_flash_attention(q, k, v)[0].transpose(1, 2)
        # Without the copy, reshape raises once DTensor has redistributed q, k and v.
        return mixed.clone(memory_format=self.torch.contiguous_format).view(qkv[0].shape)


def module_of(model):
    """The model as an annotated distir module."""
    b = distir.Builder()
    inputs = {name: b.input(name, model.shape(name)) for name in model.inputs}
    b.output("y", model.forward(DistirOps(b), **inputs))
    placements = {
        name: words.replace(" ", ",") for name, words in (model.inputs | {"y": model.output}).items()
    }
    return distir.annotate(b.module(), distir.Mesh.from_shape(model.mesh), placements)
