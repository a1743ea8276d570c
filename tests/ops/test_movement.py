import numpy as np
from ops.harness import bools, check, check_gradient, example, floats, gradient, on_each

X, COLUMN = floats(5, 2), floats(5, 1)
SMALL = np.float32([[1, 2, 3], [4, 5, 6]])

GRADIENTS = [
    gradient(
        example("transpose", floats(5, 2, 3), perm=(-1, 0, 1), expect=lambda x: np.einsum("abc->cab", x)),
        "g0",
    ),
    gradient(example("roll", SMALL, (-4,), axis=(1,), expect=[[2, 3, 1], [5, 6, 4]]), "x0 g0 x1"),
    gradient(
        example("expand", COLUMN, (3, -1, 2), expect=COLUMN + np.zeros((3, 5, 2)), dynamic=(5,)), "x0 g0 x1"
    ),
    gradient(example("expand_as", COLUMN, X, target_shape=(5, 2), expect=np.hstack([COLUMN] * 2)), "x0 g0"),
    gradient(example("tile", X, (2, 1, 6), expect=np.stack([np.hstack([X] * 6)] * 2)), "x0 g0 x1"),
    gradient(example("tile", X, (2, 1), expect=np.vstack([X, X]), dynamic=(5,)), "x0 g0 x1"),
    gradient(
        example("repeat_interleave", X, repeats=3, axis=-1, output_size=6, expect=X[:, [0, 0, 0, 1, 1, 1]]),
        "x0 g0",
    ),
]
EXAMPLES = [
    *[case.forward for case in GRADIENTS],
    example("transpose", bools(5, 2), perm=(1, 0), expect=np.transpose),
    example("flip", X, axis=(-1,), expect=X[:, ::-1]),
    example("roll", SMALL, (1,), axis=(), expect=[[6, 1, 2], [3, 4, 5]]),
    example("expand", floats(), (2, 3), expect=lambda x, _: np.full((2, 3), x)),
    example("expand_as", COLUMN, None, target_shape=(5, 2), expect=np.hstack([COLUMN] * 2)),
    example("repeat_interleave", X, repeats=2, axis=0, dynamic=(5,), expect=X[np.arange(10) // 2]),
]


test_every_split_matches_one_device = on_each(EXAMPLES, check)
test_gradients = on_each(GRADIENTS, check_gradient)
