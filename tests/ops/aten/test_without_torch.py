"""What holds of the ATen entries where torch is no oracle: loading, random ops, and whole programs."""

import re
import subprocess
import sys

import numpy as np
import pytest
from ops import harness
from ops.harness import floats, integers

import distir
from distir.ops.registry import all_ops, load_aten

ATTENTION = "aten.scaled_dot_product_attention"
MESH = distir.Mesh([[0, 1], [2, 3]])


def test_the_entries_load_when_one_is_named_and_import_no_torch():
    script = """
import sys
from distir.ops.registry import lookup
assert lookup("pd_op.add") and not lookup("my.op") and "distir.ops.aten" not in sys.modules
assert lookup("prim.merged.aten.mm") and not lookup("aten.unheard_of") and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


_SIZE = (50, 40)
_ZEROS = np.zeros(_SIZE, "float32")
_UNIFORM = 0.5, 12**-0.5
DRAWS = {
    "rand": ([], {"size": _SIZE}, *_UNIFORM),
    "rand_like": ([_ZEROS], {"dtype": "float64"}, *_UNIFORM),
    "uniform": ([_ZEROS], {"from": -1.0, "to": 3.0}, 1, 4 * _UNIFORM[1]),
    "randn": ([], {"size": _SIZE}, 0, 1),
    "randn_like": ([_ZEROS], {}, 0, 1),
    "normal_functional": ([_ZEROS], {"mean": 2.0, "std": 3.0}, 2, 3),
    "normal.float_float": ([], {"size": _SIZE, "mean": 2.0, "std": 3.0}, 2, 3),
    "normal.Tensor_float": ([_ZEROS + 2], {"std": 3.0}, 2, 3),
    "normal.Tensor_Tensor": ([_ZEROS[0] + 2, _ZEROS + 3], {}, 2, 3),
    "exponential": ([_ZEROS], {"lambd": 2.0}, 0.5, 0.5),
    "randint": ([], {"size": _SIZE, "high": 2}, 0.5, 0.5),
    "randint.low": ([], {"size": _SIZE, "low": -2, "high": 0}, -1.5, 0.5),
    "randint_like": ([_ZEROS], {"high": 2}, 0.5, 0.5),
    "randint_like.low_dtype": ([_ZEROS], {"low": 3, "high": 5}, 3.5, 0.5),
    "bernoulli": ([_ZEROS + 0.2], {}, 0.2, 0.4),
    "bernoulli.p": ([_ZEROS], {"p": 0.8}, 0.8, 0.4),
    "bernoulli.Tensor": ([_ZEROS, _ZEROS[0] + 0.2], {}, 0.2, 0.4),
    "native_dropout": ([_ZEROS + 1], {"p": 0.2, "train": True}, 1, 0.5),
}


def test_every_random_op_has_an_example():
    load_aten()
    drawing = {name for name, entry in all_ops().items() if entry.always_expanded is True and "aten." in name}
    assert drawing == {f"aten.{name}" for name in DRAWS}


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_has_its_moments_and_is_the_same_under_every_split(name):
    operands, attrs, mean, deviation = DRAWS[name]
    drawn = harness.run(f"aten.{name}", *operands, **attrs)[0]
    assert drawn.shape == _SIZE
    assert abs(drawn.mean() - mean) < 0.1 * deviation and abs(drawn.std() - deviation) < 0.1 * deviation
    assert distir.check_op(f"aten.{name}", *operands, sample=2, **attrs) > 2


def _planned(b, shard):
    module = b.module()
    return module, distir.partition(
        distir.annotate(module, MESH, shard), cost=distir.CostModel(0.0, 1e9, 1e10)
    )


def test_no_rank_is_left_with_a_random_op_of_torch():
    b = distir.Builder()
    x = b.input("x", (5, 3))
    b.output("y", b.op("aten.bernoulli.p", x, p=0.5))
    b.output("z", b.op("aten.bernoulli.p", x, p=0.5))
    module, plan = _planned(b, {"x": "R, R"})
    assert "aten.bernoulli" not in distir.to_pir(plan.program(0, "prim"))
    inputs = {"x": floats(5, 3)}
    got, expected = distir.run(plan, inputs), distir.run(module, inputs)
    np.testing.assert_equal(got, expected)
    assert (got["y"] != got["z"]).any()


def test_attention_and_its_backward_op_drop_the_same_weights():
    attrs = {"dropout_p": 0.4, "is_causal": False, "enable_gqa": True, "salt": 7}
    shapes = (2, 4, 5, 3), (2, 2, 3, 3), (2, 2, 3, 2), (4, 5, 3)
    given = [floats(*shape, dtype="float64") for shape in shapes]
    out, log_sums = harness.run(ATTENTION, *given, **attrs)
    assert not np.allclose(out, harness.run(ATTENTION, *given, **attrs | {"dropout_p": 0.0})[0])
    operands = [grad := floats(*out.shape, dtype="float64"), *given[:3], out, log_sums, given[3]]
    for at, slopes in enumerate(harness.run(f"{ATTENTION}_backward", *operands, **attrs)):
        step = floats(*shapes[at], dtype="float64") * 1e-6
        moved = harness.run(ATTENTION, *given[:at], given[at] + step, *given[at + 1 :], **attrs)[0]
        np.testing.assert_allclose(np.sum(slopes * step), np.sum((moved - out) * grad), rtol=1e-3)
    distir.check_op(ATTENTION, *given, sample=3, **attrs)
    distir.check_op(f"{ATTENTION}_backward", *operands, sample=3, **attrs)


def test_grouped_products_are_those_of_each_rows_expert():
    x, weights, grad, ends = floats(5, 3), floats(3, 3, 2), floats(5, 2), np.array([2, 2, 5], "int32")
    chosen, name = np.eye(3)[[0, 0, 2, 2, 2]], "transformers.grouped_mm_fallback"
    out = np.einsum("re,rk,ekj->rj", chosen, x, weights)
    grads = np.einsum("re,rj,ekj->rk", chosen, grad, weights), np.einsum("re,rk,rj->ekj", chosen, x, grad)
    harness.check(harness.example(name, x, weights, ends, expect=out))
    harness.check(harness.example(f"{name}_backward", x, weights, ends, grad, expect=grads))


def test_an_uneven_batch_stays_split_through_a_head_with_a_split_vocabulary():
    b = distir.Builder()
    table, ids, labels = (
        b.parameter("table", (101, 64)),
        *(b.input(n, (5, 3), "int64") for n in ("ids", "labels")),
    )
    rows = b.op("aten.view", b.op("aten.embedding", table, ids), size=(15, 64))
    scores = b.op("aten._log_softmax", b.op("aten.mm", rows, b.op("aten.t", table)), dim=1)
    targets = b.op("aten.view", labels, size=(-1,))
    b.output("loss", b.op("aten.nll_loss_forward", scores, targets, None, reduction=1, ignore_index=0))
    b.output("scores", b.op("aten.view", scores, size=(5, 3, 101)))
    shard = {"table": "R, S[0]", "ids": "S[0], R", "labels": "S[0], R", "scores": "S[0], S[2]"}
    module, plan = _planned(b, shard)
    text = distir.to_pir(plan.program(0, "prim"))
    assert "-> tensor<9x51xf32>" in next(line for line in text.splitlines() if "aten.mm" in line)
    assert set(re.findall(r"comm\.(\w+)", text)) == {"all_reduce"}
    inputs = {
        "table": floats(101, 64),
        **{name: integers(5, 3, low=0, high=101) for name in ("ids", "labels")},
    }
    got, expected = distir.run(plan, inputs), distir.run(module, inputs)
    for name in expected:
        np.testing.assert_allclose(got[name], expected[name], rtol=1e-5, atol=1e-4)
