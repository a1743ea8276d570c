"""Assignment to a slice."""

import numpy as np
from ops.harness import check, check_gradient, example, floats, gradient, on_each


def assigned(index, value=None):
    def expect(x, *operands):
        x = x.copy()
        x[index] = operands[0] if value is None else value
        return x

    return expect


def with_tensor(shape, bounds, index, **attrs):
    operands = floats(2, 5, 4), floats(*shape), *bounds
    return example("set_value_with_tensor", *operands, expect=assigned(index), **attrs)


def with_constant(value, bounds, index, **attrs):
    attrs |= {"shape": np.shape(value) or (1,), "values": tuple(np.ravel(value).tolist())}
    return example("set_value", floats(2, 5, 4), *bounds, expect=assigned(index, value), **attrs)


EXAMPLES = [
    with_tensor((2, 5, 4), [(), (), ()], ..., axes=()),
    with_tensor((2, 2, 4), [(1,), (5,), (2,)], np.s_[:, 1::2], axes=(1,)),
    with_tensor((5, 1), [(-1,), (2**31 - 1,), (1,)], np.s_[-1], axes=(0,), decrease_axes=(0,)),
    with_tensor(
        (2, 1, 4), [(3,), (4,), (1,)], np.s_[:, None, 3], axes=(1,), decrease_axes=(1,), none_axes=(1,)
    ),
    with_tensor((1, 1, 2, 5), [(2,), (3,), (1,)], np.s_[..., 2], axes=(2,), decrease_axes=(2,)),
    with_constant(1.5, [(3, 0), (0, 2), (-1, 1)], np.s_[:, 3:0:-1, :2], axes=(1, 2)),
    with_constant([1.0, -2.0, 3.0, -4.0], [(1,), (2,), (1,)], np.s_[1], axes=(0,), decrease_axes=(0,)),
    example("set_value_grad", floats(2, 5), expect=lambda dout: dout),
]

test_every_split_matches_one_device = on_each(EXAMPLES, check)
test_gradients_match_central_differences = on_each(
    [gradient(case, "x1 g0 x2 x3 x4", "x0 x1") for case in EXAMPLES if case.name == "set_value_with_tensor"],
    check_gradient,
)
