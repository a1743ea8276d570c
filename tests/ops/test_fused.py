"""Fused ops, against their definitions in plain NumPy."""

from functools import partial

import numpy as np
from ops.harness import check, check_gradient, example, floats, gradient, integers, on_each
from scipy.special import expit, softmax


def attention(q, k, v, _, mask, causal=False):
    k, v = (np.repeat(x, q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = np.einsum("bshd,bthd->bhst", q, k) / np.sqrt(q.shape[3]) + (0 if mask is None else mask)
    if causal:
        scores = np.where(np.tri(q.shape[1], k.shape[1], k.shape[1] - q.shape[1]), scores, -np.inf)
    return np.einsum("bhst,bthd->bshd", np.nan_to_num(softmax(scores, -1)), v)


def flash(queries, keys, heads, shared, mask=None, **attrs):
    operands = (
        floats(2, queries, heads, 3),
        floats(2, keys, shared, 3),
        floats(2, keys, shared, 3),
        None,
        mask,
    )
    expect = None if "dropout" in attrs else partial(attention, causal=attrs.get("causal", False))
    return example("flash_attn", *operands, expect=expect, **attrs)


def rotated(x, steps, adjacent):
    """Each pair as a complex number, turned by its position times its frequency."""
    first, second = (np.s_[..., ::2], np.s_[..., 1::2]) if adjacent else (np.s_[..., :2], np.s_[..., 2:])
    turned = (x[first] + 1j * x[second]) * np.exp(1j * steps[..., None, None] * np.array([1, 0.01]))
    result = np.empty_like(x)
    result[first], result[second] = turned.real, turned.imag
    return result


def rotary(adjacent, length=0, ids=None, time_major=False, shape=(-1, 4), **attrs):
    """Five steps in a batch of two, with tables of `length` rows if that is not 0."""
    angles = np.arange(length)[:, None] * np.array([1, 1, 0.01, 0.01] if adjacent else [1, 0.01, 1, 0.01])
    tables = [wave(angles).astype("float32").reshape(shape) if length else None for wave in (np.sin, np.cos)]
    steps = np.arange(5)[None] if ids is None else ids
    lead, steps = ((5, 2), steps.T) if time_major else ((2, 5), steps)
    return example(
        "fused_rotary_position_embedding",
        floats(*lead, 4, 4),
        floats(*lead, 1 if length else 2, 4),
        None,
        *tables,
        ids,
        use_neox_rotary_style=adjacent,
        time_major=time_major,
        **attrs,
        expect=lambda q, k, *_: (rotated(q, steps, adjacent), rotated(k, steps, adjacent)),
    )


SWIGLUS = [
    example("swiglu", floats(2, 5), floats(2, 5), expect=lambda x, y: x * expit(x) * y),
    example("swiglu", floats(5, 6), None, expect=lambda x, _: x[:, :3] * expit(x[:, :3]) * x[:, 3:]),
]
ATTENTIONS = [
    flash(4, 5, 2, 2, floats(2, 1, 4, 5)),
    flash(4, 5, 4, 2, causal=True, dynamic=(5,)),
    flash(5, 4, 2, 1, causal=True),
    flash(4, 5, 2, 2, dropout=0.3),
]
ROTARIES = [
    rotary(True),
    rotary(False, time_major=True),
    rotary(True, 5, shape=(1, -1, 1, 4)),
    rotary(False, 5, time_major=True),
    rotary(False, 7, dynamic=(5,)),
    rotary(True, 7, integers(2, 5, low=0, high=7), time_major=True),
]
GEMMS = [
    example(
        "fused_gemm_epilogue", floats(2, 3, 5), floats(5, 4), floats(4), expect=lambda x, y, b: x @ y + b
    ),
    example(
        "fused_gemm_epilogue",
        floats(5, 2),
        floats(4, 5),
        floats(4),
        trans_x=True,
        trans_y=True,
        expect=lambda x, y, b: x.T @ y.T + b,
    ),
]
GATES = np.float32([[0.5, 0.3, 0.2], [0.6, 0.1, 0.3], [0.7, 0.2, 0.1]])

EXAMPLES = [
    *SWIGLUS,
    *ATTENTIONS,
    *ROTARIES,
    *GEMMS,
    example(
        "fused_gemm_epilogue",
        floats(2, 5),
        floats(5, 4),
        floats(4),
        activation="relu",
        expect=lambda x, y, b: np.maximum(x @ y + b, 0),
    ),
    example("fused_gemm_epilogue", floats(2, 5), floats(5, 4), floats(4), activation="gelu"),
    example(
        "fused_linear_param_grad_add",
        floats(2, 3, 5),
        floats(2, 3, 4),
        floats(5, 4),
        floats(4),
        expect=lambda x, g, w, b: (np.einsum("abk,abn->kn", x, g) + w, g.sum((0, 1)) + b),
    ),
    example(
        "fused_linear_param_grad_add",
        floats(2, 5),
        floats(2, 4),
        None,
        None,
        has_bias=False,
        expect=lambda x, g, *_: x.T @ g,
    ),
    example(
        "moe_gate_dispatch",
        floats(3, 5),
        GATES,
        None,
        k=2,
        capacity=2,
        use_pad=True,
        expect=lambda x, *_: (
            [x[0], x[1], x[0], x[2], x[1], 0 * x[0]],
            [[0.5, 0.3], [0.6, 0.3], [0, 0.2]],
            [[0, 1, 0], [2, 4, 3]],
            [3, 5, 6],
            [[0, 1], [0, 2], [0, 1]],
        ),
    ),
    example(
        "moe_gate_dispatch",
        floats(3, 5),
        GATES,
        np.float32([0, 0, 0.35]),
        k=1,
        capacity=2,
        use_pad=False,
        expect=lambda x, *_: (x[[2, 0, 1]], [[0.2], [0.3], [0.7]], [[1, 2, 0]]),
    ),
    example(
        "moe_combine",
        floats(5, 3),
        floats(4, 2),
        integers(4, 2, low=0, high=5, dtype="int32"),
        expect=lambda x, w, rows: np.einsum("skh,sk->sh", x[rows], w),
    ),
]
GRADIENTS = [
    *(gradient(case, "x0 x1 g0", "x0 x1") for case in SWIGLUS),
    *(gradient(case, "x0 x1 x2 y0 y2 y3 x4 g0", "x0 x1 x2") for case in ATTENTIONS),
    *(gradient(case, "x3 x4 x5 g0 g1 g2", "x0 x1") for case in ROTARIES),
    *(gradient(case, "x0 x1 y1 g0", "x0 x1 x2") for case in GEMMS),
]


test_every_split_matches_one_device = on_each(EXAMPLES, check)
test_gradient = on_each(GRADIENTS, check_gradient)
