import numpy as np
import pytest
from ops.harness import bools, check, check_gradient, example, floats, gradient, integers, on_each, run
from scipy.special import logsumexp

X, CUBE = floats(5, 2), floats(2, 3, 5)
TIES = np.float32([[1, 7], [9, 7], [np.nan, 2], [9, np.nan], [-4, 2]])
INF = float("inf")


def norm(order, **attrs):
    expect = np.linalg.norm(X, order, 0)
    return example("p_norm", X, porder=order, axis=0, keepdim=False, asvector=False, expect=expect, **attrs)


GRADIENTS = [
    gradient(example("sum", CUBE, (0, -1), keepdim=True, expect=CUBE.sum((0, 2), keepdims=True)), "x0 g0 x1"),
    *[
        gradient(example("mean", X, (0,), keepdim=False, expect=X.mean(0), dynamic=dynamic), "x0 g0 x1")
        for dynamic in ((), (5,))
    ],
    gradient(example("mean_all", X, expect=X.mean()), "x0 g0"),
    gradient(example("max", X, (), keepdim=False, expect=X.max()), "x0 y0 g0 x1"),
    gradient(example("min", X, (-1,), keepdim=False, expect=X.min(1)), "x0 y0 g0 x1"),
    gradient(example("amax", X, axis=(0,), keepdim=True, expect=X.max(0)[None]), "x0 y0 g0"),
    gradient(example("amin", X, axis=(), keepdim=False, expect=X.min()), "x0 y0 g0"),
    gradient(example("prod", X, (0,), keepdim=False, reduce_all=False, expect=X.prod(0)), "x0 y0 g0 x1"),
    gradient(example("logsumexp", X, axis=(1,), keepdim=False, expect=logsumexp(X, 1)), "x0 y0 g0"),
    *[
        gradient(
            example("var", X, axis=(0,), correction=1, expect=X.var(0, ddof=1), dynamic=dynamic), "x0 g0"
        )
        for dynamic in ((), (5,))
    ],
    *[gradient(norm(order), "x0 y0 g0") for order in (0, 1, 2, 3, -1.5, INF, -INF)],
    gradient(example("frobenius_norm", X, (0,), reduce_all=True, expect=np.linalg.norm(X)), "x0 y0 g0 x1"),
    gradient(example("squared_l2_norm", X, expect=[(X * X).sum()]), "x0 g0"),
]

EXAMPLES = [
    *[case.forward for case in GRADIENTS],
    example("sum", bools(5, 2), (0,), keepdim=False, expect=lambda x, _: x.sum(0)),
    example("sum", np.float32([1.6, 1.6]), (), dtype="int32", expect=2),
    example("sum", np.array([1, -1, 0]), (), dtype="bool", expect=True),
    example("sum", floats(), (-1,), keepdim=True, expect=lambda x, _: x),
    example("mean", np.array([1, 2, -8]), (), expect=-1),
    example("mean", np.array([False, True, False]), (), expect=True),
    example("mean", np.full(50, 2e3, "float16"), (), expect=2e3),
    example("mean", floats(5, dtype="complex64") * 1j, (), expect=lambda x, _: x.mean()),
    example("max", np.array([-1, -2]), (), expect=-1),
    example("min", TIES, (0,), expect=[np.nan, np.nan]),
    example("prod", integers(5, dtype="int32"), (), expect=lambda x, _: x.prod()),
    example("all", np.array([[1, 1], [0, 1]], bool), axis=(0,), expect=[0, 1]),
    example("any", np.float32([[0, 0], [0, -1]]), axis=(0,), expect=[0, 1]),
    example("logsumexp", np.float32([-INF, 1000, 1000]), axis=(), expect=1000 + np.log(2)),
    example("var", floats(5, dtype="bfloat16"), axis=(), correction=0),
    example("var", np.float32([1e4, 1e4 + 1, 1e4 + 2]), axis=(), correction=1, expect=1),
    example("argmax", TIES, 0, dtype="int64", keepdims=False, flatten=False, expect=[1, 0]),
    example("argmin", TIES, 0, dtype="int32", keepdims=True, flatten=False, expect=[[4, 2]], dynamic=(5,)),
    example("argmax", TIES, 0, dtype="int64", keepdims=True, flatten=True, expect=[[2]], dynamic=(2,)),
    example("argmax", np.float32([-INF, -INF, -INF]), 0, dtype="int64", expect=0),
    example("argmin", np.array([3, 1, 1]), -1, dtype="int64", expect=1),
    example("amax_grad", np.float32([3, 1, 3]), np.float32(3), np.float32(8), axis=(), expect=[4, 0, 4]),
]


test_every_split_matches_one_device = on_each(EXAMPLES, check)
test_gradients = on_each(GRADIENTS, check_gradient)


@pytest.mark.parametrize(
    ("dtype", "summed"), [("bool", "int64"), ("int32", "int64"), ("int16", "int16"), ("float16", "float16")]
)
def test_a_sum_has_the_type_that_paddle_gives_it(dtype, summed):
    assert run("sum", np.ones(3, dtype), (), dtype="Undefined")[0].dtype == summed
