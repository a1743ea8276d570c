import math
import operator

import numpy as np
import pytest
from ops.harness import bools, check, check_gradient, example, floats, gradient, integers, on_each, run

X, Y, POSITIVE = floats(5, 1), floats(2, low=0.3, high=1.5) * np.float32([1, -1]), floats(5, 1, low=0.5)
WHOLE, DIVISORS, MASK = integers(5, 1), np.array([4, -3]), bools(5, 2)


def pairwise(name, function, x=X, y=Y):
    """An example whose expected result comes from Python's own numbers."""
    return example(name, x, y, expect=[[function(a, b) for b in y.tolist()] for (a,) in x.tolist()])


ARITHMETIC = [
    pairwise("add", operator.add),
    pairwise("subtract", operator.sub),
    pairwise("multiply", operator.mul),
    pairwise("remainder", operator.mod),
    pairwise("elementwise_pow", operator.pow, POSITIVE),
    pairwise("maximum", max),
    pairwise("minimum", min),
    pairwise("fmax", max),
    pairwise("fmin", min),
    pairwise("atan2", math.atan2),
    pairwise("heaviside", lambda x, y: x > 0),
]
DIVIDE = pairwise("divide", operator.truediv)
WHERE = example("where", MASK, floats(5, 2), floats(5, 2), expect=lambda m, x, y: m * x + ~m * y)
FILL = example("masked_fill", X, MASK, floats(), expect=lambda x, m, value: m * value + ~m * x)
LERP = example("lerp", X, Y, floats(5, 2), expect=lambda x, y, w: (1 - w) * x + w * y)
CLIP = example("clip", X, -0.5, 1.0, expect=np.minimum(np.maximum(X, -0.5), 1))
PRELUS = [
    example(
        "prelu", x, slopes, data_format=order, mode=mode, expect=np.maximum(x, 0) + np.minimum(x, 0) * spread
    )
    for x in [floats(2, 3, 3)]
    for slopes, order, mode, spread in (
        (np.float32([2, 3, -1]), "NCHW", "channel", [[2], [3], [-1]]),
        (np.float32([2, 3, -1]), "NHWC", "channel", [2, 3, -1]),
        (np.float32([[[2], [3], [-1]]]), "NCHW", "channel", [[2], [3], [-1]]),
        (np.float32([2]), "NCHW", "all", 2),
        (x[:1] + 1, "NCHW", "element", x[:1] + 1),
    )
]
COMPARISONS = {"equal": "eq", "not_equal": "ne", "less_than": "lt", "less_equal": "le"}
COMPARISONS |= {"greater_than": "gt", "greater_equal": "ge"}
NEAR = [[1, 1.2, np.nan], [1.05, 1, np.nan]]
LOGIC = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}

EXAMPLES = [
    *ARITHMETIC, DIVIDE, WHERE, FILL, LERP, CLIP, *PRELUS,
    *[pairwise(name, getattr(operator, op), WHOLE, WHOLE[:2, 0]) for name, op in COMPARISONS.items()],
    *[pairwise(f"bitwise_{name}", op, WHOLE, DIVISORS) for name, op in LOGIC.items()],
    *[pairwise(f"logical_{name}", op, bools(5, 1), np.array([True, False])) for name, op in LOGIC.items()],
    pairwise("floor_divide", operator.floordiv, WHOLE, DIVISORS),
    pairwise("trunc_divide", lambda x, y: math.trunc(x / y), WHOLE, DIVISORS),
    pairwise("trunc_divide", lambda x, y: math.trunc(x / y)),
    pairwise("copysign", math.copysign),
    pairwise("complex", complex),
    pairwise("nextafter", math.nextafter),
    example("isclose", *np.float32(NEAR), 0.1, 0.0, equal_nan=True, expect=[1, 0, 1]),
    example("add", floats(5, 2), floats(5, 1), dynamic=(5,), expect=operator.add),
    example("divide", floats(5, dtype="float64"), 4.0, expect=lambda x, y: x / y),
    example("masked_fill", X, MASK, 0.0, expect=X * ~MASK),
    example("add_n", [X, POSITIVE, X], expect=2 * X + POSITIVE),
    example("scale", X, 2.5, bias=0.0, bias_after_scale=True, expect=2.5 * X),
    example("scale", X, 2.5, bias=1.0, bias_after_scale=False, expect=2.5 * (X + 1)),
    example("scale", WHOLE, 2.5, bias=1.5, bias_after_scale=True, expect=2 * WHOLE + 1),
    example("cast", np.float32([-1.7, 0.6, 2]), dtype="int32", expect=[-1, 0, 2]),
    example("cast", np.complex64([1j, 0, 2]), dtype="bool", expect=[1, 0, 1]),
    example("cast", floats(5, dtype="float16"), dtype="float32"),
    example("clip", np.int32([-9, 2**31 - 1]), -4.0, 3.4e38, expect=[-4, 2**31 - 1]),
]  # fmt: skip

GRADIENTS = [
    *[gradient(case, "x0 x1 g0", "x0 x1") for case in ARITHMETIC + PRELUS],
    gradient(DIVIDE, "x0 x1 y0 g0", "x0 x1"),
    gradient(WHERE, "x0 x1 x2 g0", "x1 x2"),
    gradient(FILL, "x0 x1 x2 g0", "x0 x2"),
    gradient(LERP, "x0 x1 x2 y0 g0", "x0 x1"),
    gradient(CLIP, "x0 g0 x1 x2"),
]


test_every_split_matches_one_device = on_each(EXAMPLES, check)
test_gradients = on_each(GRADIENTS, check_gradient)


@pytest.mark.parametrize(
    ("name", "y", "expected"),
    [
        ("trunc_divide", np.array([-2]), -(2**61 + 1)),
        ("scale", -1.0, -(2**62 + 3)),
        ("add", np.array([1]), 2**62 + 4),
    ],
)
def test_large_integers_stay_exact(name, y, expected):
    assert run(name, np.array([2**62 + 3]), y)[0].tolist() == [expected]


def test_a_tie_shares_the_gradient_of_a_maximum():
    dx, dy = run("maximum_grad", np.float32([1, 3]), np.float32([1, 2]), np.float32([4, 4]))
    assert (dx.tolist(), dy.tolist()) == ([2, 4], [2, 0])
