"""Masks, narrow floats, integers and zeros come out of pending sums as they do on one device."""

import numpy as np
import pytest
from resharding import compile_reshard

import distir
from distir import Mesh, Tensor, parse_layout
from distir.dtypes import dtype_named
from distir.errors import CompileError

PAIR, GRID = Mesh([0, 1]), Mesh([[0, 1], [2, 3]])
SPLIT_ALL = distir.CostModel(latency=0.0, flops=1.0)
CONTRACTED = {"x": "S[1]", "w": "S[0]"}


def product(finish, dtype="float32", mesh=PAIR, placements=CONTRACTED, shapes=((4, 2), (2, 3)), **options):
    """A plan in which `finish` is given a pending sum."""
    b = distir.Builder()
    b.output("y", finish(b, b.op("matmul", b.input("x", shapes[0], dtype), b.input("w", shapes[1], dtype))))
    return distir.partition(distir.annotate(b.module(), mesh, placements), **options)


def masked_total(factor):
    return lambda b, y: b.op("sum", b.op("multiply", y, factor(b, b.input("mask", y.shape))), (0, 1))


def test_a_sum_is_reduced_before_it_meets_a_mask():
    plan = product(masked_total(lambda b, mask: mask), placements=CONTRACTED | {"mask": "R"})
    mask = np.where(np.eye(4, 3), -np.inf, 1)
    inputs = {"x": np.tile([3.0, -1.0], (4, 1)), "w": np.ones((2, 3)), "mask": mask}
    assert distir.run(plan, inputs)["y"] == -np.inf


@pytest.mark.parametrize(
    "factor",
    [
        lambda b, mask: b.op("tanh", mask),
        lambda b, mask: b.op("transpose", b.op("transpose", b.op("sigmoid", mask), perm=(1, 0)), perm=(1, 0)),
        lambda b, mask: b.op("cast", b.op("isnan", mask), dtype="float32"),
        lambda b, mask: b.full((), 0.5, "float32"),
        lambda b, mask: b.full(mask.shape, 0.5, "float32"),
    ],
)
def test_a_sum_stays_pending_through_a_bounded_factor(factor):
    plan = product(masked_total(factor), placements=CONTRACTED | {"mask": "R"}, shapes=((400, 2), (2, 300)))
    assert (plan.report.collectives, plan.report.received_bytes) == (1, 4)


@pytest.mark.parametrize(
    ("dtype", "large"), [("float16", 256.0), ("float8_e4m3fn", 32.0), ("float8_e5m2", 256.0)]
)
@pytest.mark.parametrize("output", ["R", "S[0]", "P"])
def test_terms_may_be_larger_than_their_type_holds(dtype, large, output):
    plan = product(lambda b, y: y, dtype, placements=CONTRACTED | {"y": output}, cost=SPLIT_ALL)
    y = distir.run(plan, {"x": np.full((4, 2), large), "w": np.array([[2.0] * 3, [-1.75] * 3]) * large})["y"]
    assert y.dtype == dtype_named(dtype) and np.all(y.astype("f4") == large * large / 4)


def test_a_scaled_loss_is_rounded_once():
    plan = product(lambda b, y: b.op("sum", b.op("scale", y, 1024.0), (0,), dtype="float16"), "float16")
    y = distir.run(plan, {"x": np.full((4, 2), 8.0), "w": np.array([[8.0] * 3, [-7.875] * 3])})["y"]
    assert y.tolist() == [4096] * 3


def test_float16_terms_are_counted_as_float32_and_bfloat16_ones_as_they_are():
    for dtype, item_size in ("float16", 4), ("bfloat16", 2):
        plan = product(lambda b, y: y, dtype, placements=CONTRACTED | {"y": "R"}, shapes=((4, 512), (512, 3)))
        assert plan.report.received_bytes == 12 * item_size


def test_a_table_is_not_converted_for_the_rows_taken_from_it():
    b = distir.Builder()
    b.fetch("y", b.op("embedding", b.input("ids", [3], "int64"), b.input("table", [4096, 8], "float16")))
    plan = distir.partition(distir.annotate(b.module(), PAIR, {"table": "S[0]"}))
    assert "2048x8xf32" not in plan.text(0) and "3x8xf32" in plan.text(0)


def test_strict_refuses_the_sum_that_narrow_terms_need_before_they_are_shown():
    with pytest.raises(CompileError, match="summed before they are rounded"):
        product(lambda b, y: y, "float16", placements=CONTRACTED | {"y": "P"}, strict=True)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "int64"])
@pytest.mark.parametrize("pending", ["P, P", "P(avg), P(avg)", "P(prod), R", "P(max), P(avg)"])
def test_integers_at_their_limits_stay_exact(dtype, pending):
    limits = np.iinfo(dtype)
    x = np.array([limits.min, limits.max, limits.max - 1, 0, 3, limits.max // 2 + 1], dtype)
    plan = compile_reshard(
        Tensor(x.shape, dtype), parse_layout(pending, GRID, 1), parse_layout("R, S[0]", GRID, 1)
    )
    assert np.array_equal(distir.run(plan, {"x": x})["y"], x)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "complex64"])
@pytest.mark.parametrize(
    ("source", "target"), [("R, R", "P, P"), ("S[0], R", "P, P"), ("P, P", "R, S[0]"), ("P(avg), P", "R, R")]
)
def test_zeros_keep_their_sign(dtype, source, target):
    x = np.array([-0.0, 0.0, 1.5, -0.0, -2.0], dtype_named(dtype))
    plan = compile_reshard(
        Tensor(x.shape, dtype), parse_layout(source, GRID, 1), parse_layout(target, GRID, 1)
    )
    assert distir.run(plan, {"x": x})["y"].tobytes() == x.tobytes()


def cross_entropy(x, label):
    """The loss and its gradient, with the classes split."""
    b, soft = distir.Builder(), label.dtype.kind == "f"
    labels = b.input("label", label.shape, label.dtype.name)
    softmax, loss = b.multi("cross_entropy_with_softmax", b.input("x", x.shape), labels, soft_label=soft)
    ones = b.full(loss.shape, 1, "float32")
    b.output("loss", loss)
    b.output("grad", b.op("cross_entropy_with_softmax_grad", labels, softmax, ones, soft_label=soft))
    plan = distir.partition(distir.annotate(b.module(), PAIR, {"x": "S[1]"}), SPLIT_ALL)
    return distir.run(plan, {"x": x, "label": label})


def test_cross_entropy_takes_masked_logits():
    """The expected values are those of Paddle's CPU kernels."""
    x = np.float32([[-np.inf, -np.inf, 0, 1], [-np.inf] * 4])
    hard, soft = (
        cross_entropy(x, np.array([[2], [-100]])),
        cross_entropy(x[:1], np.float32([[0, 0, 0.5, 0.5]])),
    )
    np.testing.assert_allclose(hard["loss"], [[1.3132616], [0]], rtol=1e-6)
    np.testing.assert_allclose(hard["grad"], [[0, 0, -0.7310586, 0.7310586], [0] * 4], rtol=1e-6)
    np.testing.assert_allclose(soft["loss"], [[0.8132616]], rtol=1e-6)
    np.testing.assert_allclose(soft["grad"], [[0, 0, -0.2310586, 0.2310586]], rtol=1e-6)
