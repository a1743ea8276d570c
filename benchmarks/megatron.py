"""A training step of a GPT, kernel for kernel and collective for collective as Megatron runs it."""

import sys
from pathlib import Path

import numpy as np

import distir
from distir import Rule

sys.path.append(str(Path(__file__).parent.parent / "examples"))
from training_step import Step

TOKENS, VOCABULARY, DROPOUT = 2048, 51200, 0.1
WHOLE, BY_SEQUENCE, TERMS = "R, R", "R, S[1]", "R, P"
WEIGHTS = {
    "*.gain": WHOLE,
    "*.bias": WHOLE,
    "positions": WHOLE,
    "emb": "R, S[0]",
    **dict.fromkeys(["*.qkv", "*.up"], "R, S[1]"),
    **dict.fromkeys(["*.qkv.bias", "*.up.bias", "*.o", "*.down"], "R, S[0]"),
}


def dropout(x, residual):
    """Dropout and a residual sum in one kernel. distir's own dropout is several once it is split, since it
    draws what one device would."""
    mask = np.random.default_rng().random(x.shape) >= DROPOUT
    return x * mask / (1 - DROPOUT) + (0 if residual is None else residual), mask


def dropout_rule(call):
    dims = tuple("ijkl"[: call.tensor(0).ndim])
    return Rule([dims, dims], [dims, dims], dtypes=[call.tensor(0).dtype, "uint8"])


distir.register_op("megatron.dropout", dropout, dropout_rule)


class Gpt(Step):
    """`stream` is the layout between the layers. If `selective`, it is split by sequence, and only the
    attention scores are recomputed; otherwise every layer is."""

    def __init__(self, mesh, selective):
        super().__init__("bfloat16")  # distir would sum the terms of float16 in float32, at twice the traffic
        self.mesh, self.selective, self.stream = mesh, selective, BY_SEQUENCE if selective else WHOLE

    def laid_out(self, x, layout, grad_layout=None):
        """`x` in a layout, with its gradient in the same or another. The search would find other plans."""
        y = self.b.reshard(x, self.mesh, layout)
        self.tape.append(([y], [x], lambda grad: [self.b.reshard(grad, self.mesh, grad_layout or layout)]))
        return y

    def linear(self, name, x, width):
        weight, bias = self.weight(name, x.shape[-1], width), self.weight(f"{name}.bias", width)
        return self.apply("linear_v2", x, weight, bias)

    def norm(self, name, x):
        """A layer norm, whose result every rank gets whole."""
        x = self.laid_out(x, self.stream)
        operands = [x, *(self.weight(f"{name}.{role}", x.shape[-1]) for role in ("gain", "bias"))]
        y, *statistics = self.multi("layer_norm", *operands, begin_norm_axis=2)
        self.record([y], operands, "layer_norm_grad", *operands, *statistics, begin_norm_axis=2)
        return self.laid_out(self.laid_out(y, self.stream), WHOLE, TERMS)

    def dropout(self, x, residual=None):
        y, mask = self.multi("megatron.dropout", x, residual)

        def gradient(grad):
            return self.b.op("dropout_grad", mask, grad, DROPOUT, mode="upscale_in_train"), grad

        self.tape.append(([y], [x, residual] if residual else [x], gradient))
        return y

    def summed(self, x):
        """The terms that the ranks hold of `x`, summed into the stream."""
        return self.laid_out(self.laid_out(x, TERMS, WHOLE), self.stream)

    def joined(self, terms, residual):
        return self.laid_out(self.dropout(self.summed(terms), residual), self.stream)

    def heads_swapped(self, x):
        return self.record(self.multi("transpose", x, perm=[0, 2, 1, 3]), [x], "transpose", perm=[0, 2, 1, 3])

    def thirds(self, x):
        (parts,) = self.multi("split_with_num", x, 3, num=3)
        self.tape.append((parts, [x], lambda *grads: [self.b.op("concat", grads, 3)]))
        return parts

    def attention(self, name, x, heads, region):
        """The scale and the mask are part of Megatron's softmax kernel, and add no traffic."""
        width = x.shape[-1]
        qkv = self.reshape(self.linear(f"{name}.qkv", x, 3 * width), 0, 0, heads, 3 * width // heads)
        q, k, v = self.thirds(self.heads_swapped(qkv))
        with self.recomputed(region):
            scores = self.apply("matmul", q, k, transpose_y=True)
            (chances,) = self.multi("softmax", scores)
            self.record([chances], [scores], "softmax_grad", chances)
            mixed = self.apply("matmul", self.dropout(chances), v)
        return self.linear(f"{name}.o", self.reshape(self.heads_swapped(mixed), 0, 0, width), width)

    def layer(self, index, x, heads):
        name, width = f"l{index}", x.shape[-1]
        with self.recomputed(None if self.selective else index):
            x = self.joined(self.attention(name, self.norm(f"{name}.norm1", x), heads, index), x)
            inner = self.apply("gelu", self.linear(f"{name}.up", self.norm(f"{name}.norm2", x), 4 * width))
            return self.joined(self.linear(f"{name}.down", inner, width), x)

    def module(self, layers, width, heads, batch):
        """The whole step, annotated."""
        table = self.weight("emb", VOCABULARY, width)
        x = self.summed(self.embedding(self.b.input("ids", [batch, TOKENS], "int64"), table))
        x = self.dropout(self.apply("add", x, self.weight("positions", TOKENS, width)))
        for index in range(layers):
            x = self.layer(index, x, heads)
        step = self.finish(self.apply("matmul", self.norm("norm", x), table, transpose_y=True))
        return distir.annotate(step, self.mesh, {"ids": WHOLE, "labels": WHOLE, **WEIGHTS})
