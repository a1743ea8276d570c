"""The checker itself: it fails wrong plans at any scale and in any type, and passes rounding noise."""

import numpy as np
import pytest
from runtime.programs import numbers

import distir
from distir import Rule
from distir.dtypes import dtype_named
from distir.errors import RunError
from distir.ops import registry
from distir.runtime.check.checking import check
from distir.runtime.comparison import TOLERANCES, differing

MESH, SPLIT_ALL = distir.Mesh([0, 1]), distir.CostModel(latency=0.0, flops=1.0)
SMALLEST = {"float8_e4m3fn": 2.0**-4, "float8_e5m2": 2.0**-10, "float16": 2.0**-10}


@pytest.fixture(autouse=True)
def wrong_ops():
    """Both depend on the length of a row, and yet let it split: on two ranks they are 2x off, either way."""
    rule = Rule([("i", "k")], [("i", "k")])
    distir.register_op("test.doubled", lambda x: x * 8 / x.shape[1], lambda call: rule)
    distir.register_op("test.halved", lambda x: x * x.shape[1] / 8, lambda call: rule)
    yield
    del registry._OPS["test.doubled"], registry._OPS["test.halved"]


@pytest.mark.parametrize("name", ["test.doubled", "test.halved"])
@pytest.mark.parametrize("dtype", [*TOLERANCES, "int32", "int64"])
@pytest.mark.parametrize("is_small", [False, True])
@pytest.mark.parametrize("is_constant", [False, True])
def test_a_wrong_plan_fails(name, dtype, is_small, is_constant):
    scale = 8 if "int" in dtype else SMALLEST.get(dtype, 1e-20) if is_small else 1.1
    x = (scale * (np.ones((3, 8)) if is_constant else np.linspace(-3, 3, 24).reshape(3, 8))).astype(
        dtype_named(dtype)
    )
    b = distir.Builder()
    b.output("y", b.op(name, b.input("x", x.shape, dtype)))
    with pytest.raises(RunError, match=f"first value that differs is result 0 of {name}"):
        check(distir.partition(distir.annotate(b.module(), MESH, {"x": "S[1]"}), SPLIT_ALL), {"x": x})
    with pytest.raises(RunError, match="where one device has"):
        distir.check_op(name, x, meshes=[MESH])


def test_a_mask_does_not_hide_the_elements_beside_it():
    want = np.where(np.arange(64) < 60, np.float32(-1e9), numbers(64))
    assert differing(np.where(want < -1e8, want, 2 * want), want).sum() == 4


def test_infinities_must_match():
    assert differing(np.float32([np.inf, 1, -np.inf]), np.float32([-np.inf, np.inf, 1])).all()


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_a_result_that_is_all_rounding_noise_passes(dtype):
    b = distir.Builder()
    x = b.input("x", [6, 50], dtype)
    b.output("y", b.op("sum", b.op("subtract", x, b.op("mean", x, (1,), keepdim=True)), (1,)))
    plan = distir.partition(distir.annotate(b.module(), distir.Mesh([0, 1, 2]), {"x": "S[1]"}), SPLIT_ALL)
    (agreement,) = check(plan)
    assert np.abs(agreement.array.astype(float)).max() < 50 * TOLERANCES[dtype]
    if agreement.error:
        with pytest.raises(RunError, match="differs"):
            check(plan, tolerance=0)
