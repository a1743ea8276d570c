"""Ops on lists of tensors: optimizer steps and loss scaling."""

import numpy as np
import pytest
from ops.harness import check, each, example, floats, on_each, run

import distir
from distir.graph.nodes import leaves

RATE, BETAS = np.float32([0.1]), {"beta1": 0.9, "beta2": 0.99, "epsilon": 1e-3}


def tensors(**options):
    return [floats(2, 5, **options), floats(4, **options)]


def scalars(*values):
    return [np.float32([value]) for value in values]


def adam_state(peak):
    moments = tensors(), tensors(low=0), tensors(low=0) if peak else None
    return *moments, scalars(0.81, 0.9), scalars(0.9801, 0.99), None


def momentum(name, rates, **attrs):
    return example(name, tensors(), tensors(), tensors(), scalars(*rates), None, mu=0.9, **attrs)


def spoiled(at, value, dtype="float32"):
    grads = [*tensors(dtype=dtype), floats(3, dtype=dtype)]
    grads[at].flat[-1] = value
    return grads


def scaling(found, scale, good, bad, stop=False, expect=None):
    state = np.float32([scale]), np.int32([good]), np.int32([bad])
    grads = spoiled(0, np.inf) if found else tensors()
    attrs = {"incr_every_n_steps": 3, "decr_every_n_nan_or_inf": 2, "incr_ratio": 4.0, "decr_ratio": 0.25}
    expect = None, *([value] for value in expect)
    return example(
        "update_loss_scaling_", grads, np.array([found]), *state, np.array([stop]), expect=expect, **attrs
    )


EXAMPLES = [
    example("merged_adam_", tensors(), tensors(), scalars(0.1, 0.2), *adam_state(False), *BETAS.values()),
    example("merged_adam_", tensors(), tensors(), [RATE] * 2, *adam_state(True), 0.9, 0.9, 0.1, amsgrad=True),
    example("fused_adam_", tensors(), tensors(), RATE, *adam_state(False), None, weight_decay=0.2, **BETAS),
    example(
        "fused_adam_", tensors(), tensors(), RATE, *adam_state(False), np.array([False]),
        use_adamw=True, weight_decay=0.2, **BETAS,
    ),
    momentum("merged_momentum_", [0.1], rescale_grad=0.5),
    momentum(
        "merged_momentum_", [0.1, 0.2], rescale_grad=0.5,
        use_nesterov=True, regularization_method=("l2_decay", ""), regularization_coeff=(0.1, 0.3),
    ),
    momentum("lars_momentum_", [0.1, 0.2], lars_weight_decay=(0.1, 0.0), lars_coeff=0.5, rescale_grad=0.5),
    example("check_finite_and_unscale_", tensors(), np.float32([8]), expect=(None, [False])),
    example("check_finite_and_unscale_", spoiled(1, np.inf), np.float32([8]), expect=(None, [True])),
    example("check_finite_and_unscale_", spoiled(0, np.nan), np.float32([8]), expect=(None, [True])),
    example("check_finite_and_unscale_", spoiled(2, 6e4, "float16"), np.float32([2**17])),
    scaling(False, 8, 0, 1, expect=(8, 1, 0)),
    scaling(False, 8, 2, 0, expect=(32, 0, 0)),
    scaling(False, 2**127, 2, 0, expect=(2.0**127, 0, 0)),
    scaling(True, 8, 2, 0, expect=(8, 0, 1)),
    scaling(True, 8, 0, 1, expect=(2, 0, 0)),
    scaling(True, 2, 0, 1, expect=(1, 0, 0)),
    scaling(True, 8, 2, 1, stop=True, expect=(8, 2, 1)),
]  # fmt: skip
COPY = example("memcpy", floats(2, 5), dst_place_type=0, expect=lambda x: x)

test_every_split_matches_one_device = on_each([*EXAMPLES, COPY], check)


@each(EXAMPLES)
def test_each_tensor_of_a_list_is_split_in_its_own_way(case):
    b, inputs = distir.Builder(), {}

    def declared(operand):
        if not isinstance(operand, np.ndarray):
            return list(map(declared, operand)) if isinstance(operand, list) else operand
        inputs[name := f"x{len(inputs)}"] = operand
        return b.input(name, operand.shape, operand.dtype.name)

    for at, result in enumerate(leaves(b.multi(case.name, *map(declared, case.operands), **case.attrs))):
        b.output(f"y{at}", result)
    placements = {name: f"S[{x.ndim - 1}]" for name, x in inputs.items() if x.size > 1}
    plan = distir.partition(distir.annotate(b.module(), distir.Mesh([0, 1, 2]), placements))
    assert {node.name for node in plan.graph(0).nodes if node.name.startswith("comm.")} <= {"comm.all_reduce"}
    got = distir.run(plan, inputs)
    for at, want in enumerate(leaves(run(case.name, *case.operands, **case.attrs))):
        np.testing.assert_allclose(got[f"y{at}"], want, rtol=1e-5, atol=1e-6, strict=True)


def test_lists_that_do_not_match_are_refused():
    with pytest.raises(distir.DistirError, match="operand 1 do not have the shapes of those of operand 0"):
        run("merged_momentum_", tensors(), tensors()[::-1], tensors(), [RATE], None, mu=0.9)
