"""Random ops: the same under every layout, and of the right distribution."""

import numpy as np
import pytest
from ops.harness import check, check_gradient, example, floats, gradient, on_each, run
from scipy import stats

from distir.ops.registry import lookup

UPSCALE, DOWNGRADE = "upscale_in_train", "downgrade_in_infer"
MANY = (100, 200)

DROPOUTS = [
    example("dropout", floats(2, 5), None, 0.4, mode=UPSCALE, dynamic=(2,)),
    example("dropout", floats(2, 5), np.int32([7]), 0.4, mode=DOWNGRADE, salt=3),
    example("dropout", floats(2, 5), None, 1.0, mode=UPSCALE, expect=np.zeros((2, 5))),
    example("dropout", floats(2, 5), None, 0.4, mode=UPSCALE, is_test=True, expect=lambda x, *_: x),
    example("dropout", floats(2, 5), None, 0.4, mode=DOWNGRADE, is_test=True, expect=lambda x, *_: 0.6 * x),
]
FUSED = [
    example("fused_dropout_add", floats(2, 5), floats(2, 5), None, p=0.4, mode=UPSCALE),
    example(
        "fused_dropout_add",
        floats(2, 5),
        floats(2, 5),
        None,
        p=0.4,
        mode=DOWNGRADE,
        is_test=True,
        expect=lambda x, y, _: 0.6 * x + y,
    ),
]
EXAMPLES = [
    *DROPOUTS,
    *FUSED,
    example("dropout", floats(2, 5, dtype="float16"), None, 0.4, mode=UPSCALE),
    example("dropout", floats(), None, 0.4, mode=UPSCALE),
    example("uniform", (2, 5), -1.0, 3.0, dtype="float32", seed=4),
    example("uniform", (5,), -1.0, 3.0, dtype="bfloat16"),
    example("gaussian", (2, 5), mean=1.0, std=2.0, dtype="float64"),
    example("randint", (2, 5), low=-3, high=2**40, dtype="int64"),
    example("bernoulli", floats(2, 5, low=0, high=1)),
    example("randperm", n=7, dtype="int32"),
    example("seed", seed=42, expect=[42]),
    example("poisson", floats(2, 5, low=0, high=9)),
]
GRADIENTS = [
    *(gradient(case, "y1 g0 x2") for case in DROPOUTS),
    *(gradient(case, "y1 g0", "x0 x1") for case in FUSED),
]


test_every_split_matches_one_device = on_each(EXAMPLES, check)
test_gradient = on_each(GRADIENTS, check_gradient)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_continuous_distributions(dtype):
    (uniform,) = run("uniform", MANY, -1.0, 3.0, dtype=dtype)
    (normal,) = run("gaussian", MANY, mean=1.0, std=2.0, dtype=dtype)
    assert stats.kstest(uniform.ravel(), stats.uniform(-1, 4).cdf).pvalue > 0.001
    assert stats.kstest(normal.ravel(), stats.norm(1, 2).cdf).pvalue > 0.001


@pytest.mark.parametrize(
    ("draw", "law"),
    [
        (lambda: run("randint", MANY, low=0, high=5, dtype="int32"), stats.randint(0, 5)),
        (lambda: run("bernoulli", np.full(MANY, 0.3)), stats.bernoulli(0.3)),
        (lambda: run("poisson", np.full(MANY, 2.5)), stats.poisson(2.5)),
        (lambda: run("dropout", np.ones(MANY), None, 0.3, mode=DOWNGRADE), stats.bernoulli(0.7)),
    ],
)
def test_discrete_distributions(draw, law):
    counts = np.bincount(draw()[0].astype(int).ravel())
    np.testing.assert_allclose(counts / counts.sum(), law.pmf(np.arange(len(counts))), atol=0.012)


def test_neighbours_are_uncorrelated():
    (x,) = run("uniform", MANY, 0.0, 1.0, dtype="float32")
    for a, b in [(x[1:], x[:-1]), (x[:, 1:], x[:, :-1]), (np.triu(x[:, :100], 1), np.triu(x[:, :100].T, 1))]:
        assert abs(np.corrcoef(a[a > 0], b[a > 0])[0, 1]) < 0.05


@pytest.mark.parametrize("number", ["seed", "salt", "run_seed", "call_index"])
def test_each_part_of_the_key_changes_the_draw(number):
    def draw(**key):
        return lookup("pd_op.gaussian").kernel(np.array([8]), dtype="float32", **key)

    assert np.array_equal(draw(**{number: 1}), draw(**{number: 1}))
    assert not np.any(draw(**{number: 1}) == draw())
