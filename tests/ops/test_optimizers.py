"""Optimizer steps."""

import numpy as np
import pytest
from ops.harness import check, each, example, floats, on_each, run

from distir.ops.registry import lookup

RATE = np.float32([0.1])
SHAPE = (2, 5)


def adam(name, peak=False, master=False, skip=None, **attrs):
    narrow = "bfloat16" if master else "float32"
    state = floats(*SHAPE), floats(*SHAPE, low=0), floats(*SHAPE, low=0) if peak else None
    powers = np.float32([0.81]), np.float32([0.9801])
    return example(
        name,
        floats(*SHAPE, dtype=narrow),
        floats(*SHAPE, dtype=narrow),
        RATE,
        *state,
        *powers,
        floats(*SHAPE) if master else None,
        skip,
        0.9,
        0.99,
        1e-3,
        amsgrad=peak,
        multi_precision=master,
        **attrs,
    )


def adam_step(param, grad, rate, first, second, *_):
    first, second = 0.9 * first + 0.1 * grad, 0.99 * second + 0.01 * grad**2
    moved = param - rate * (first / 0.19) / (np.sqrt(second / 0.0199) + 1e-3)
    return moved, first, second, None, [0.729], [0.970299]


def like(*ranges):
    """A weight, its gradient, and a tensor of state for each pair of bounds."""
    return [floats(*SHAPE, low=low, high=high) for low, high in ((-2, 2), (-2, 2), *ranges)]


def with_rate(name, *state, **attrs):
    """A step whose rate follows the gradient. A number in `state` fills a tensor like the weight."""
    filled = [np.full(SHAPE, x, "float32") if isinstance(x, float) else x for x in state]
    return example(name, *like(), RATE, *filled, **attrs)


def moments():
    return floats(*SHAPE), floats(*SHAPE, low=0)


def lamb(skip=None, **attrs):
    return with_rate("lamb_", *moments(), np.float32([0.81]), np.float32([0.9801]), None, skip, **attrs)


def rmsprop(**attrs):
    param, grad, squares, velocity, mean = like((1, 2), (-2, 2), (-1, 1))
    return example("rmsprop_", param, squares, grad, velocity, RATE, mean, None, momentum=0.5, **attrs)


MOMENTUM = floats(*SHAPE), floats(*SHAPE), floats(*SHAPE), RATE, None
EXAMPLES = [
    example("sgd_", floats(*SHAPE), RATE, floats(*SHAPE), None, expect=lambda p, r, g, _: p - r * g),
    example(
        "sgd_",
        floats(*SHAPE, dtype="float16"),
        RATE,
        floats(*SHAPE),
        floats(*SHAPE),
        multi_precision=True,
        expect=lambda _, r, g, master: (None, master - r * g),
    ),
    example(
        "momentum_",
        *MOMENTUM,
        mu=0.9,
        expect=lambda p, g, v, r, _: (p - r * (0.9 * v + g), 0.9 * v + g),
    ),
    example(
        "momentum_",
        *MOMENTUM,
        mu=0.9,
        use_nesterov=True,
        regularization_method="l2_decay",
        regularization_coeff=0.1,
        rescale_grad=0.5,
    ),
    adam("adam_", expect=adam_step),
    adam("adam_", peak=True, use_global_beta_pow=True),
    adam("adam_", skip=np.array([True]), expect=lambda param, *_: param),
    adam("adamw_", with_decay=True, coeff=0.2, lr_ratio=0.5),
    adam("adamw_", with_decay=False, lr_ratio=0.5),
    adam("adamw_", master=True, with_decay=True),
    with_rate("adamax_", *moments(), np.float32([0.81]), None, epsilon=0.01),
    example("adagrad_", *like((0, 2)), RATE, None, epsilon=0.01),
    example("adadelta_", *like((0, 2), (0, 1)), RATE, None, epsilon=0.01),
    rmsprop(),
    rmsprop(centered=True, epsilon=0.01),
    with_rate("nadam_", 0.9, 0.8, 0.2, *moments(), None, momentum_decay=0.5),
    with_rate("nadam_", *like(*[(0, 1)] * 3)[2:], *moments(), None),
    with_rate("radam_", 0.81, 0.98, 97.0, *moments(), None, beta2=0.99),
    with_rate("radam_", 0.35, 0.9, 90.0, *moments(), None, beta2=0.99),
    with_rate("asgd_", floats(*SHAPE), floats(*SHAPE, low=-1), np.float32([3]), None),
    example("rprop_", *like((-1, 1), (0, 1)), None, np.float32([0.1, 0.9]), np.float32([0.5, 1.2])),
    lamb(weight_decay=0.1),
    lamb(weight_decay=0.0),
    lamb(weight_decay=0.0, always_adapt=True, dynamic=(5,)),
    lamb(np.array([False]), weight_decay=0.1),
    lamb(np.array([True]), weight_decay=0.1, expect=lambda p, _, __, m, v, *powers: (p, m, v, *powers[:2])),
    example(
        "lamb_", np.zeros(SHAPE, "float32"), *lamb().operands[1:], weight_decay=0.1
    ),  # a norm of zero leaves the rate as it is
]


def master_of(case):
    """The index of the operand that is the master weight."""
    return list(lookup(f"pd_op.{case.name}").overwritten({}).values())[-1]


PLAIN = [case for case in EXAMPLES if case.operands[master_of(case)] is None]


@each(PLAIN)
def test_a_master_weight_takes_the_step_and_the_weight_is_its_rounding(case):
    operands, attrs = list(case.operands), case.attrs | {"multi_precision": True}
    operands[0], operands[master_of(case)] = operands[0].astype("float16"), operands[0]
    weight, *state, master = run(case.name, *operands, **attrs)
    np.testing.assert_equal([master, *state], run(case.name, *case.operands, **case.attrs)[:-1])
    np.testing.assert_array_equal(weight, master.astype("float16"), strict=True)
    check(example(case.name, *operands, **attrs))


@each(PLAIN)
@pytest.mark.parametrize("copies", [0, 7001])
def test_an_empty_weight_and_one_of_several_batches_take_the_same_step(case, copies):
    def tiled(x):
        return np.tile(x, (copies, 1)) if np.shape(x) == SHAPE else x

    results = run(case.name, *map(tiled, case.operands), **case.attrs)
    for got, want in zip(results, map(tiled, run(case.name, *case.operands, **case.attrs))):
        if want is not None:
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5, strict=True)


test_every_split_matches_one_device = on_each(EXAMPLES, check)
