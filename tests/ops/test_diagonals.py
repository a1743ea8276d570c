import numpy as np
from ops.harness import bools, check, check_gradient, example, floats, gradient, on_each

X, CUBE = np.float32([[1, 2, 3], [4, 5, 6]]), floats(5, 3, 2)

GRADIENTS = [
    gradient(example("tril", X, diagonal=0, expect=[[1, 0, 0], [4, 5, 0]]), "g0"),
    gradient(example("triu", X, diagonal=1, expect=[[0, 2, 3], [0, 0, 6]], dynamic=(2, 3)), "g0"),
    gradient(example("trace", X, offset=1, axis1=0, axis2=1, expect=8), "x0 g0"),
    gradient(example("trace", CUBE, offset=-1, axis1=-1, axis2=0, expect=CUBE[0, :, 1]), "x0 g0"),
    gradient(example("diagonal", X, offset=1, axis1=0, axis2=1, expect=[2, 6]), "x0 g0"),
    gradient(
        example("diagonal", CUBE, offset=2, axis1=1, axis2=0, expect=CUBE[[2, 3, 4], [0, 1, 2]].T), "x0 g0"
    ),
    gradient(
        example("diagonal", CUBE, offset=0, axis1=0, axis2=2, expect=CUBE[[0, 1], :, [0, 1]].T), "x0 g0"
    ),
]
EXAMPLES = [
    *[case.forward for case in GRADIENTS],
    example("tril", bools(2, 5, 3), diagonal=-1),
    example("triu", np.float32([[1, 2], [np.nan, 4]]), diagonal=0, expect=[[1, 2], [0, 4]]),
    example("trace", X.astype("int32"), offset=0, axis1=0, axis2=1, expect=6),
]


test_every_split_matches_one_device = on_each(EXAMPLES, check)
test_gradients = on_each(GRADIENTS, check_gradient)
