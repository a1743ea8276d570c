import math

import numpy as np
import pytest
from ops.harness import bools, check, check_gradient, example, floats, gradient, integers, on_each, run

X, UNIT, LARGE = floats(5, low=-4, high=7), floats(5, low=0.05, high=0.95), floats(5, low=1.1, high=3)


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


def clamp(x, low, high):
    return min(max(x, low), high)


def gelu_tanh(x):
    return x / 2 * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def bessel(order, x):
    return sum((x / 2) ** (2 * k + order) / math.factorial(k) / math.factorial(k + order) for k in range(30))


def inverse(function):
    grid = np.linspace(0, 2, 20001)
    return lambda y: np.interp(y, [function(x) for x in grid], grid)


# The op, its operand, its definition on one number, what its gradient op reads, and its attributes.
TABLE = [
    *[
        (name, X, getattr(math, name), "x0", {})
        for name in ("asinh", "atan", "cos", "cosh", "erf", "sin", "sinh")
    ],
    *[(name, UNIT, getattr(math, name), "x0", {}) for name in ("acos", "asin", "atanh", "tan", "lgamma")],
    *[(name, LARGE, getattr(math, name), "x0", {}) for name in ("acosh", "log", "log10", "log1p", "log2")],
    *[(name, UNIT, getattr(math, name), "y0", {}) for name in ("exp", "expm1", "sqrt", "tanh")],
    *[(name, X, getattr(math, name), "", {}) for name in ("ceil", "floor", "trunc")],
    ("rint", X, round, "", {}),
    ("round", X, lambda x: round(x, 1), "", {"decimals": 1}),
    ("abs", X, abs, "x0", {}),
    ("digamma", LARGE, lambda x: (math.lgamma(x + 1e-6) - math.lgamma(x - 1e-6)) / 2e-6, "x0", {}),
    ("erfinv", UNIT, inverse(math.erf), "y0", {}),
    ("i0", X, lambda x: bessel(0, x), "x0", {}),
    ("i1", X, lambda x: bessel(1, x), None, {}),
    ("i0e", X, lambda x: bessel(0, x) * math.exp(-abs(x)), None, {}),
    ("i1e", X, lambda x: bessel(1, x) * math.exp(-abs(x)), None, {}),
    ("logit", UNIT, lambda x: math.log(clamp(x, 0.2, 0.8) / (1 - clamp(x, 0.2, 0.8))), "x0", {"eps": 0.2}),
    ("pow", X, lambda x: x**3, "x0", {"y": 3}),
    ("pow", LARGE, lambda x: x**-0.5, "x0", {"y": -0.5}),
    ("reciprocal", LARGE, lambda x: 1 / x, "y0", {}),
    ("rsqrt", LARGE, lambda x: x**-0.5, "y0", {}),
    ("sign", X, lambda x: math.copysign(1, x), None, {}),
    ("square", X, lambda x: x * x, "x0", {}),
    ("celu", X, lambda x: max(x, 0) + min(0, 2 * math.expm1(x / 2)), "x0", {"alpha": 2.0}),
    ("elu", X, lambda x: max(x, 0) + min(0, 2 * math.expm1(x)), "x0 y0", {"alpha": 2.0}),
    ("gelu", X, lambda x: x / 2 * (1 + math.erf(x / math.sqrt(2))), "x0", {"approximate": False}),
    ("gelu", X, gelu_tanh, "x0", {"approximate": True}),
    ("hardshrink", X, lambda x: x * (abs(x) > 2), "x0", {"threshold": 2.0}),
    ("hardsigmoid", X, lambda x: clamp(x / 5 + 0.4, 0, 1), "y0", {"slope": 0.2, "offset": 0.4}),
    ("hardswish", X, lambda x: x * clamp(x / 6 + 0.5, 0, 1), "x0", {}),
    ("hardtanh", X, lambda x: clamp(x, -1, 2), "x0", {"t_min": -1.0, "t_max": 2.0}),
    ("leaky_relu", X, lambda x: max(x, x / 10), "x0", {"negative_slope": 0.1}),
    ("logsigmoid", X, lambda x: math.log(sigmoid(x)), "x0", {}),
    ("mish", X, lambda x: x * math.tanh(math.log1p(math.exp(x))), "x0", {"lambda": 20.0}),
    ("relu", X, lambda x: max(x, 0), "y0", {}),
    ("relu6", X * 2, lambda x: clamp(x, 0, 6), "y0", {}),
    ("selu", X, lambda x: 2 * max(x, 0) + min(0, math.expm1(x)), "y0", {"scale": 2.0, "alpha": 0.5}),
    ("sigmoid", X, sigmoid, "y0", {}),
    ("silu", X, lambda x: x * sigmoid(x), "x0 y0", {}),
    ("swish", X, lambda x: x * sigmoid(x), "x0", {}),
    (
        "softplus",
        X,
        lambda x: x if x > 2 else 2 * math.log1p(math.exp(x / 2)),
        "x0",
        {"beta": 0.5, "threshold": 1},
    ),
    ("softshrink", X, lambda x: math.copysign(max(abs(x) - 2, 0), x), "x0", {"threshold": 2.0}),
    ("softsign", X, lambda x: x / (1 + abs(x)), "x0", {}),
    ("stanh", X, lambda x: 2 * math.tanh(x / 2), "x0", {"scale_a": 0.5, "scale_b": 2.0}),
    ("tanh_shrink", X, lambda x: x - math.tanh(x), "x0", {}),
    ("thresholded_relu", X, lambda x: x if x > 1 else -3, "x0", {"threshold": 1.0, "value": -3.0}),
]
REAL = [example(name, x, expect=list(map(f, x.tolist())), **attrs) for name, x, f, _, attrs in TABLE]
GRADIENTS = [gradient(case, f"{row[3]} g0") for case, row in zip(REAL, TABLE) if row[3] is not None]

Z, ODD = np.complex64([3 + 4j, -1j]), np.float32([np.nan, -np.inf, 1])
EXAMPLES = [
    *REAL,
    example("abs", Z, expect=[5, 1]),
    example("angle", Z, expect=[math.atan2(4, 3), -math.pi / 2]),
    example("conj", Z, expect=[3 - 4j, 1j]),
    example("real", Z, expect=[3, 0]),
    example("imag", Z, expect=[4, -1]),
    example("isnan", ODD, expect=[1, 0, 0]),
    example("isinf", ODD, expect=[0, 1, 0]),
    example("isfinite", ODD, expect=[0, 0, 1]),
    example("logical_not", bools(5), expect=lambda x: 1 - x),
    example("bitwise_not", integers(5), expect=lambda x: -x - 1),
    example("pow", np.array([2, 1, -1]), y=-1, expect=[0, 1, -1]),
    example("sqrt", np.array([4, 2]), expect=[2, math.sqrt(2)]),
    example("gelu", floats(5, 2, dtype="bfloat16"), approximate=True),
    example("gelu", floats(), approximate=True),
]


test_every_split_matches_one_device = on_each(EXAMPLES, check)
test_gradients = on_each(GRADIENTS, check_gradient)


@pytest.mark.parametrize("name", ["floor", "ceil", "trunc", "round", "abs"])
def test_large_integers_stay_exact(name):
    assert run(name, np.array([2**62 + 1]))[0].tolist() == [2**62 + 1]


@pytest.mark.parametrize(
    ("name", "expected"),
    [("sigmoid", [0, 1]), ("silu", [0, 1e4]), ("softplus", [0, 1e4]), ("logsigmoid", [-1e4, 0])],
)
def test_activations_do_not_overflow(name, expected):
    assert run(name, np.float32([-1e4, 1e4]))[0].tolist() == expected


def test_float32_gelu_is_as_exact_as_its_type():
    x = np.concatenate([np.linspace(-12, 12, 100_001), [-1e30, -1e4, 1e4, 1e30, np.inf]]).astype("float32")
    (narrow,), (wide,) = (run("gelu", each, approximate=False) for each in (x, x.astype("float64")))
    np.testing.assert_allclose(narrow, wide, rtol=2e-7, atol=4e-7)
