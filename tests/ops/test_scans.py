import numpy as np
from ops.harness import check, check_gradient, example, floats, gradient, on_each

X = np.float32([[1, 2, 3], [-1, 0, 2]])
PLAIN = {"flatten": False, "exclusive": False, "reverse": False}
BACKWARDS = {"flatten": False, "exclusive": True, "reverse": True}

GRADIENTS = [
    gradient(example("cumsum", X, 1, **PLAIN, expect=[[1, 3, 6], [-1, -1, 1]]), "x0 g0 x1"),
    gradient(example("cumsum", X, -1, **BACKWARDS, expect=[[5, 3, 0], [2, 2, 0]]), "x0 g0 x1"),
    gradient(example("cumsum", X, -1, **PLAIN | {"flatten": True}, expect=[1, 3, 6, 5, 5, 7]), "x0 g0 x1"),
    gradient(example("cumprod", X, dim=1, expect=[[1, 2, 6], [-1, 0, 0]]), "x0 y0 g0"),
    gradient(
        example("cumprod", X, dim=1, exclusive=True, reverse=True, expect=[[6, 3, 1], [0, 2, 1]]), "x0 y0 g0"
    ),
    gradient(example("logcumsumexp", X, axis=0, **PLAIN, expect=np.log(np.exp(X).cumsum(0))), "x0 y0 g0"),
    gradient(example("cummax", floats(2, 5), axis=1, dtype="int64"), "x0 y1 g0"),
    gradient(example("cummin", floats(2, 5), axis=0, dtype="int32"), "x0 y1 g0"),
]

EXAMPLES = [
    *[case.forward for case in GRADIENTS],
    example("cumsum", floats(), 0, **PLAIN, expect=lambda x, _: x),
    example("logcumsumexp", X, axis=1, **BACKWARDS),
    example("cummin", np.array([1, 1, 0, 2]), axis=0, dtype="int32", expect=([1, 1, 0, 0], [0, 1, 2, 2])),
    example(
        "cummax", np.float32([1, np.nan, 2]), axis=0, dtype="int64", expect=([1, np.nan, np.nan], [0, 1, 1])
    ),
]


test_every_split_matches_one_device = on_each(EXAMPLES, check)
test_gradients = on_each(GRADIENTS, check_gradient)
