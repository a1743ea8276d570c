"""Builds a training step of a Llama in bfloat16: the loss, the gradients, clipping and AdamW.

python examples/training_step.py OUT.pir
"""

import math
import sys
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import distir

VOCABULARY, KEY_HEADS = 128256, 8


class Step:
    """A training step in the making. Each op goes on a tape, from which `finish` makes the gradients."""

    def __init__(self, dtype):
        self.b, self.dtype = distir.Builder(), dtype
        self.weights, self.tape, self.marks = {}, [], {}

    def weight(self, name, *shape):
        self.weights[name] = self.b.parameter(name, shape, self.dtype)
        return self.weights[name]

    @contextmanager
    def recomputed(self, region):
        """Marks the ops within as Paddle's `recompute` does, unless `region` is None."""
        outer = self.marks
        self.marks = outer if region is None else {"fwd_recompute_id": region}
        yield
        self.marks = outer

    def multi(self, name, *operands, **attrs):
        return self.b.multi(name, *operands, **attrs, **self.marks)

    def record(self, results, operands, name, *saved, after=(), **attrs):
        """Notes that the op `name` gives the operands' gradients, from `saved`, the results' and `after`."""
        self.tape.append(
            (results, operands, lambda *grads: self.b.multi(name, *saved, *grads, *after, **attrs))
        )
        return results[0]

    def apply(self, name, *operands, **attrs):
        """An op whose gradient reads its operands and nothing else."""
        return self.record(self.multi(name, *operands, **attrs), operands, f"{name}_grad", *operands, **attrs)

    def add(self, x, y):
        self.tape.append((total := self.multi("add", x, y), [x, y], lambda grad: [grad, grad]))
        return total[0]

    def reshape(self, x, *shape):
        return self.record(self.multi("reshape", x, shape), [x], "reshape_grad", x)

    def linear(self, name, x, width):
        return self.apply("matmul", x, self.weight(name, x.shape[-1], width))

    def embedding(self, ids, table):
        return self.record(self.multi("embedding", ids, table), [table], "embedding_grad", ids, table)

    def rms_norm(self, name, x):
        gain = self.weight(name, x.shape[-1])
        y, inverse = self.multi("rms_norm", x, gain)
        return self.record([y], [x, gain], "rms_norm_grad", x, gain, inverse)

    def rotary(self, q, k):
        turned = self.multi("fused_rotary_position_embedding", q, k, None, None, None, None)[:2]
        self.record(turned, [q, k], "fused_rotary_position_embedding_grad", None, None, None, after=[None])
        return turned

    def flash_attention(self, q, k, v):
        y, _, sums, key = self.multi("flash_attn", q, k, v, None, None, causal=True)
        return self.record([y], [q, k, v], "flash_attn_grad", q, k, v, y, sums, key, None, causal=True)

    def cast(self, x, dtype):
        return self.record(self.multi("cast", x, dtype=dtype), [x], "cast", dtype=x.dtype)

    def finish(self, logits):
        """The module, once it has the mean cross entropy, the gradients and the updates."""
        b, logits = self.b, self.cast(logits, "float32")
        labels = b.input("labels", [*logits.shape[:-1], 1], "int64")
        softmax, losses = b.multi("cross_entropy_with_softmax", logits, labels)
        self.record([losses], [logits], "cross_entropy_with_softmax_grad", labels, softmax)
        b.output("loss", b.op("mean", losses, [], keepdim=False))
        self.update(self.gradients(losses, b.op("full_like", losses, 1 / math.prod(losses.shape))))
        return b.module()

    def gradients(self, value, seed):
        terms = defaultdict(list, {value: [seed]})

        def total(value):
            return terms[value][0] if len(terms[value]) == 1 else self.b.op("add_n", terms[value])

        for results, operands, gradient in reversed(self.tape):
            for operand, term in zip(operands, gradient(*map(total, results))):
                terms[operand].append(term)
        return {name: total(weight) for name, weight in self.weights.items()}

    def update(self, gradients):
        """Clipping to a global norm of 1, and AdamW, on float32 copies of any narrower weights."""
        b = self.b
        squares = [b.op("squared_l2_norm", b.op("cast", g, dtype="float32")) for g in gradients.values()]
        one, rate = b.full([1], 1.0, "float32"), b.parameter("learning_rate", [])
        share = b.op("divide", one, b.op("maximum", b.op("sqrt", b.op("add_n", squares)), one))
        share = b.op("cast", share, dtype=self.dtype)
        constants = [b.full([1], each, "float32") for each in (0.9, 0.95, 1e-8)]
        for name, weight in self.weights.items():
            master = None if self.dtype == "float32" else b.parameter(f"{name}.master", weight.shape)
            moments = [b.parameter(f"{name}.{s}", weight.shape) for s in ("m1", "m2")]
            powers = [b.parameter(f"{name}.{s}", [1]) for s in ("beta1_pow", "beta2_pow")]
            clipped = b.op("multiply", gradients[name], share)
            state = [*moments, None, *powers, master, None]
            b.multi(
                "adamw_", weight, clipped, rate, *state, *constants, multi_precision=True, with_decay=True
            )


def attention(step, name, x, heads):
    size = x.shape[-1] // heads
    q, k, v = (
        step.reshape(step.linear(f"{name}.{role}", x, count * size), 0, 0, count, size)
        for role, count in zip("qkv", (heads, KEY_HEADS, KEY_HEADS))
    )
    mixed = step.reshape(step.flash_attention(*step.rotary(q, k), v), 0, 0, heads * size)
    return step.linear(f"{name}.o", mixed, heads * size)


def feed_forward(step, name, x, hidden):
    gate, up = (step.linear(f"{name}.{role}", x, hidden) for role in ("gate", "up"))
    return step.linear(f"{name}.down", step.apply("swiglu", gate, up), x.shape[-1])


def llama(step, layers=16, width=6144, hidden=20480, heads=48, batch=64, tokens=8192, recompute=False):
    """By default it has 9 billion weights."""
    x = step.embedding(step.b.input("ids", [batch, tokens], "int64"), step.weight("emb", VOCABULARY, width))
    for index in range(layers):
        name = f"l{index}"
        with step.recomputed(index if recompute else None):
            x = step.add(x, attention(step, name, step.rms_norm(f"{name}.norm1", x), heads))
            x = step.add(x, feed_forward(step, name, step.rms_norm(f"{name}.norm2", x), hidden))
    return step.finish(step.linear("head", step.rms_norm("norm", x), VOCABULARY))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    Path(sys.argv[1]).write_text(distir.to_pir(llama(Step("bfloat16"))), "utf-8")
