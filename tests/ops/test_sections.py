import numpy as np
from ops.harness import check, check_gradient, example, floats, gradient, on_each, run

X, Y, WIDE, END = floats(5, 2), floats(5, 2), floats(5, 6), 2**31 - 1
ROW = np.float32([[1, 2, 3], [4, 5, 6]]).reshape(2, 1, 1, 1, 3)
MODES = {
    "constant": [9, 9, 1, 2, 3, 9],
    "reflect": [3, 2, 1, 2, 3, 2],
    "replicate": [1, 1, 1, 2, 3, 3],
    "circular": [2, 3, 1, 2, 3, 1],
}


def padded(mode):
    first = np.array(MODES[mode])
    expect = np.reshape([first, np.where(first == 9, 9, first + 3)], (2, 1, 1, 1, 6))
    return example(
        "pad3d", ROW, (2, 1, 0, 0, 0, 0), mode=mode, pad_value=9.0, data_format="NCDHW", expect=expect
    )


GRADIENTS = [
    gradient(example("slice", WIDE, (-4,), (99,), axes=(1,), expect=WIDE[:, 2:]), "x0 g0 x1 x2"),
    gradient(
        example("slice", X, (0, 1), (END, 2), axes=(0, 1), decrease_axis=(1,), expect=X[:, 1], dynamic=(5,)),
        "x0 g0 x1 x2",
    ),
    gradient(
        example("strided_slice", WIDE, (1,), (END,), (2,), axes=(1,), expect=WIDE[:, 1::2]), "x0 g0 x1 x2 x3"
    ),
    gradient(
        example("strided_slice", WIDE, (END,), (-END,), (-2,), axes=(0,), expect=WIDE[::-2]), "x0 g0 x1 x2 x3"
    ),
    gradient(example("pad", X, 7.0, paddings=(0, 0, 1, 0), expect=np.c_[np.full(5, 7), X]), "x0 g0 x1"),
    gradient(example("pad", WIDE, 0.0, paddings=(0, 0, -2, -1), expect=WIDE[:, 2:-1]), "x0 g0 x1"),
    *[gradient(padded(mode), "x0 g0 x1") for mode in MODES],
]
EXAMPLES = [
    *[case.forward for case in GRADIENTS],
    example("slice", X, np.array([-1]), np.array([0]), axes=(1,), decrease_axis=(1,), expect=X[:, -1]),
    example("slice", X, (-5,), (5,), axes=(0,), expect=X),
    example("pad", X, 0.0, paddings=(0, 1, 0, 0), expect=np.r_[X, np.zeros((1, 2))]),
    example("concat", [X, WIDE], -1, expect=np.c_[X, WIDE], dynamic=(5,)),
    example("concat_grad", [X, X], np.r_[X, Y], 0, expect=[X, Y]),
    example("stack", [X, Y], axis=-1, expect=np.dstack([X, Y])),
    example("stack_grad", [X, X], np.dstack([X, Y]), axis=-1, expect=[X, Y]),
    example("unbind", X, axis=1, expect=X.T),
    example("unstack", X, axis=-1, num=2, expect=X.T, dynamic=(2,)),
    example("unstack_grad", [X, Y], axis=0, expect=[X, Y]),
    example("split", WIDE, (2, -1, 2), 1, expect=[WIDE[:, :2], WIDE[:, 2:4], WIDE[:, 4:]]),
    example("split", WIDE, np.array([3, 3]), 1, expect=[WIDE[:, :3], WIDE[:, 3:]]),
    example("split_with_num", WIDE, -1, num=2, expect=[WIDE[:, :3], WIDE[:, 3:]]),
    example("split_with_num", WIDE, 1, num=2, dynamic=(6,)),
]


test_every_split_matches_one_device = on_each(EXAMPLES, check)
test_gradients = on_each(GRADIENTS, check_gradient)


def test_sections_may_be_uneven_or_empty():
    (parts,) = run("split", np.arange(4), (1, 0, -1), 0)
    assert [part.tolist() for part in parts] == [[0], [], [1, 2, 3]]
