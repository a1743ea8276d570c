"""Optimizer steps."""

import numpy as np
from ops.harness import check, example, floats, on_each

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
]


test_every_split_matches_one_device = on_each(EXAMPLES, check)
