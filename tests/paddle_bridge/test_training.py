"""Optimizers and loss scaling over several steps, against Paddle's Executor."""

import numpy as np
import pytest

import distir
from distir.runtime.check.checking import check
from distir.runtime.check.seeding import seeded_inputs

paddle = pytest.importorskip("paddle")

from paddle_training import Oracle, normal, parameter, partitioned  # noqa: E402

nn, ops, optimizers = paddle.nn, paddle._C_ops, paddle.optimizer
MESH = [[0, 1], [2, 3]]
# The three elements of b leave one rank with none, and the five columns of up are split unevenly.
PLACEMENTS = {"x": "S[0], R", "up": "R, S[1]", "down": "S[1], S[0]", "b": "S[0], S[0]"}
WEIGHTS = {"up": normal(4, 5), "down": normal(5, 3), "b": normal(3)}
BATCHES = [{"x": normal(6, 4, seed=step)} for step in range(7)]  # RAdam adapts from its sixth step


def forward(dtype="float32"):
    up, down, b = weights = [parameter(name, array.astype(dtype)) for name, array in WEIGHTS.items()]
    y = paddle.tanh(paddle.static.data("x", [6, 4]).astype(dtype) @ up) @ down + b
    return (y * y).mean(), weights


def minimizing(make, dtype="float32"):
    def build():
        loss, _ = forward(dtype)
        make().minimize(loss)
        return {"loss": loss}

    return Oracle(build)


def follow(oracle, batches=BATCHES):
    """Compare every output and all the state at every step: alone and sharded, on both kinds of kernels."""
    plan, start = partitioned(oracle.module, MESH, PLACEMENTS), oracle.state()
    assert not plan.report.fallbacks
    wanted = [oracle.step(batch) | oracle.state() for batch in batches]
    for program in oracle.module, plan:
        for kernels in "numpy", "paddle":
            with distir.Session(program, start, kernels=kernels) as session:
                for batch, want in zip(batches, wanted):
                    for name, got in (start | session(batch, state=True)).items():
                        np.testing.assert_allclose(got, want[name], 2e-4, 2e-6, err_msg=name, strict=True)
    for name, (tensor, layout) in plan.manifest.inputs.items():
        if (
            weight := WEIGHTS.get(owner := name.partition("_")[0])
        ) is not None and tensor.shape == weight.shape:
            assert layout == plan.manifest.inputs[owner].layout, name
    return plan


STEPS = {
    "SGD": {"weight_decay": paddle.regularizer.L1Decay(0.1)},
    "Momentum": {"use_nesterov": True, "weight_decay": 0.1, "grad_clip": nn.ClipGradByNorm(0.5)},
    "Adam": {"amsgrad": True, "weight_decay": 0.1, "use_multi_tensor": True},
    "AdamW": {"weight_decay": 0.1, "grad_clip": nn.ClipGradByGlobalNorm(0.5)},
    "Adamax": {"beta2": 0.9, "epsilon": 1e-3},
    "Adagrad": {"initial_accumulator_value": 0.1, "epsilon": 1e-3},
    "Adadelta": {"epsilon": 1e-3, "rho": 0.8},
    "RMSProp": {},
    "RMSProp centered": {"centered": True, "momentum": 0.5, "epsilon": 1e-3},
    "Lamb": {"lamb_weight_decay": 0.1, "exclude_from_weight_decay_fn": lambda weight: weight.name == "b"},
    "Lamb always": {"lamb_weight_decay": 0.0, "always_adapt": True},
    "NAdam": {"momentum_decay": 0.5},
    "RAdam": {},
    "ASGD": {},
    "ASGD batches": {"batch_num": 3},
    "Rprop": {"learning_rate_range": (0.02, 0.07)},
}


def optimizer(case):
    return getattr(optimizers, case.split()[0])(learning_rate=0.05, **STEPS[case])


def test_every_optimizer_that_builds_a_static_step_is_covered():
    assert set(optimizers.__all__) - {case.split()[0] for case in STEPS} == {"Optimizer", "LBFGS"}


@pytest.mark.parametrize("case", STEPS)
def test_an_optimizer_follows_paddle_and_passes_check(case):
    plan = follow(minimizing(lambda: optimizer(case)))
    for kernels in "numpy", "paddle":
        assert all(np.isfinite(each.array).all() for each in check(plan, kernels=kernels))


@pytest.mark.parametrize("case", ["AdamW", "Lamb", "RAdam", "RMSProp centered"])
def test_an_optimizer_follows_paddle_in_float64(case):
    follow(minimizing(lambda: optimizer(case), "float64"))


def test_lars_follows_paddle():
    follow(minimizing(lambda: paddle.incubate.optimizer.LarsMomentumOptimizer(0.5, 0.9, 0.1, 0.05)))


def test_state_lies_as_its_weight_does_although_the_gradient_is_split():
    module = minimizing(lambda: optimizers.RMSProp(0.1)).module
    plan = partitioned(module, [0, 1], {"x": "S[1]", "up": "R"})
    assert all(port.layout.is_replicated for name, port in plan.manifest.inputs.items() if name[:2] == "up")


def accumulators(weights, kind, value=0.0, shape=None):
    return [parameter(f"{w.name}_{kind}", np.full(shape or w.shape, value, "float32")) for w in weights]


def test_a_step_on_lists_follows_paddle_and_gathers_no_weight():
    def build():
        loss, weights = forward()
        given = weights, paddle.static.gradients(loss, weights), [paddle.full([1], 0.05)] * 3
        moments = [accumulators(weights, kind) for kind in ("first", "second")]
        powers = [accumulators(weights, f"power{beta}", beta, [1]) for beta in (0.9, 0.99)]
        ops.merged_adam_(*given, *moments, None, *powers, None, 0.9, 0.99, 1e-3, False, False, False)
        return {"loss": loss}

    steps = [node for node in follow(Oracle(build)).graph(0).nodes if node.name == "pd_op.adam_"]
    assert sorted(node.operands[0].tensor.size for node in steps) == [1, 5, 5]  # each follows its gradient


@pytest.mark.parametrize("case", ["AdamW", "Lamb", "RMSProp"])
def test_loss_scaling_follows_paddle_through_overflows(case):
    def build():
        loss, weights = forward()
        # An infinite gain spoils one element of one gradient, which only some ranks hold.
        loss += (weights[1] * paddle.static.data("gain", [5, 3])).sum()
        _, decorated = paddle.amp.decorate(nn.Layer(), optimizer(case), level="O1")
        scaler = paddle.amp.GradScaler(True, 1024.0, incr_every_n_steps=2, decr_every_n_nan_or_inf=2)
        with paddle.amp.auto_cast():
            scaled = scaler.scale(loss)
        scaler.minimize(decorated, scaled)
        return {"scaled": scaled}

    batches = [batch | {"gain": normal(5, 3)} for batch in BATCHES]
    for step, fault in (2, np.inf), (3, np.nan), (5, -np.inf):
        batches[step]["gain"][4, 2] = fault
    oracle = Oracle(build)
    plan = follow(oracle, batches)
    assert oracle.state()["loss_scaling_0"] == 1024.0 * 2 / 2 and "loss_scaling_0" in plan.manifest.state
    assert all(np.isfinite(each.array).all() for each in check(plan))


def test_seeded_inputs_do_not_call_a_step_off():
    b = distir.Builder()
    weight, grad, first, second = (b.input(name, (4, 3)) for name in ("w", "g", "m", "v"))
    rate, *powers = (b.input(name, (1,)) for name in ("rate", "p1", "p2"))
    b.multi("lamb_", weight, grad, rate, first, second, *powers, None, b.input("skip", (1,), "bool"))
    source = partitioned(b.module(), [0, 1], {"w": "S[0]"}).source
    assert not any(seeded_inputs(source, ["skip"], seed, 1)["skip"] for seed in range(8))
