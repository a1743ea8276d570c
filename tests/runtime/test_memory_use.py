"""What the runtime spares: results that nothing reads, temporaries, and copies of the weights."""

import tracemalloc

import numpy as np
import pytest
from runtime.programs import numbers

import distir
from distir.errors import RunError
from distir.ops.registry import lookup
from distir.runtime.simulator import Simulator

SHAPE = (600, 500)
X, W = (np.random.default_rng(seed).standard_normal(SHAPE, np.float32) for seed in (0, 1))


class Final(Simulator):
    ends_on_fault = True


def peak_of(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def descent(early=None, late=None):
    """`early` gives an output from the weight before its update, and `late` one after it."""
    b = distir.Builder()
    x, w = b.input("x", SHAPE), b.parameter("w", SHAPE)
    seen = early and early(b, w)
    b.op("sgd_", w, b.full([1], 0.25, "float32"), x, None)
    b.output("y", late(b) if late else seen or b.full([], 0, "float32"))
    return b.module()


def warm(module, backend):
    session = distir.Session(module, {"w": W, "x": X}, backend=backend)
    session({})
    return session


def test_an_optimizer_overwrites_the_state_but_not_the_callers_weights():
    before, session = W.copy(), warm(descent(), Final())
    assert peak_of(lambda: session({})) < W.nbytes / 2
    np.testing.assert_allclose(session.weights()["w"], before - 0.5 * X, atol=1e-6)
    assert np.array_equal(W, before)


@pytest.mark.parametrize("view", [False, True])
def test_a_shard_that_the_caller_holds_is_left_alone(view):
    session = warm(descent(), Final())
    held = session.held[0]["w"][:] if view else session.held[0]["w"]
    session({})
    np.testing.assert_allclose(held, W - 0.25 * X, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "attrs"), [("assign", {}), ("transpose", {"perm": [0, 1]}), ("cast", {"dtype": "float32"})]
)
def test_a_view_of_the_old_weight_keeps_its_elements(name, attrs):
    session = warm(descent(early=lambda b, w: b.op(name, w, **attrs)), Final())
    np.testing.assert_allclose(session({})["y"], W - 0.25 * X, atol=1e-6)
    np.testing.assert_allclose(session.weights()["w"], W - 0.5 * X, atol=1e-6)


def test_a_simulated_call_that_fails_after_the_update_changes_nothing():
    module = descent(late=lambda b: b.op("gather", b.full([3], 1, "float32"), b.input("at", [1], "int64"), 0))
    session = distir.Session(module, {"w": W, "x": X})
    session({"at": [0]})
    with pytest.raises(RunError):
        session({"at": [7]})
    np.testing.assert_allclose(session.weights()["w"], W - 0.25 * X, atol=1e-6)


def test_a_gradient_that_nothing_reads_is_not_computed():
    b = distir.Builder()
    x, w, g = b.input("x", SHAPE), b.input("w", [500, 2]), b.input("g", [600, 2])
    b.output("dw", b.multi("matmul_grad", x, w, g)[1])
    session = distir.Session(b.module(), {"x": X, "w": W[0:2].T, "g": X[:, :2]})
    assert peak_of(lambda: session({})) < X.nbytes / 2
    np.testing.assert_allclose(session({})["dw"], X.T @ X[:, :2], atol=1e-3)


@pytest.mark.parametrize(
    ("name", "shapes", "attrs"),
    [
        ("matmul_grad", [(2, 3, 4), (4, 5), (2, 3, 5)], {}),
        ("linear_v2_grad", [(3, 4), (4, 5), (5,), (3, 5)], {}),
        ("addmm_grad", [(3, 5), (3, 4), (4, 5), (3, 5)], {}),
        ("multiply_grad", [(3, 4), (4,), (3, 4)], {}),
        ("conv2d_grad", [(1, 2, 4, 4), (3, 2, 1, 1), (1, 3, 4, 4)], {"strides": (1, 1), "paddings": (0, 0)}),
    ],
)
def test_a_result_is_the_same_without_the_others(name, shapes, attrs):
    kernel, operands = lookup(f"pd_op.{name}").kernel, [numbers(*shape) for shape in shapes]
    results = kernel(*operands, **attrs)
    for at, want in enumerate(results):
        got = kernel(*operands, **attrs, unused=set(range(len(results))) - {at})[at]
        assert np.array_equal(got, want)


@pytest.mark.parametrize(
    ("name", "count"), [("gelu", 1), ("gelu_grad", 2), ("swiglu", 2), ("swiglu_grad", 3)]
)
def test_a_long_activation_is_that_of_its_rows_and_holds_no_long_temporary(name, count):
    kernel, operands = lookup(f"pd_op.{name}").kernel, [X, W, X - W][:count]
    whole = np.array(kernel(*operands))
    np.testing.assert_array_equal(whole, np.stack([kernel(*rows) for rows in zip(*operands)], -2))
    assert peak_of(lambda: kernel(*operands)) < whole.nbytes + X.nbytes
