"""The table of in-place ops, held to Paddle's headers, its op registry, its kernels and its Executor."""

import re
from pathlib import Path

import numpy as np
import pytest
from ops import test_multi_tensor, test_set_value
from ops.harness import each, run

import distir
from distir.graph.nodes import Value, leaves
from distir.layout import Tensor
from distir.ops.paddle.in_place import ALIASING, OVERWRITES
from distir.ops.registry import all_ops, lookup
from distir.runtime.paddle import executor as paddle_executor

paddle = pytest.importorskip("paddle")

from paddle_training import Oracle, normal, parameter, partitioned  # noqa: E402

ops = paddle._C_ops
INCLUDE = Path(paddle.sysconfig.get_include(), "paddle")
UNDECLARED = {"pd_op.share_data", "pd_op.view_shape", "pd_op.fused_linear_param_grad_add"}
"""Their kernels give a result its operand's memory, although Paddle declares nothing."""


def headers(pattern):
    return "".join(path.read_text() for path in INCLUDE.glob(pattern))


@pytest.fixture(scope="module")
def bare_ops():
    """A use of each op of Paddle's headers, with no operands and more results than any op overwrites."""
    names = set(
        re.findall(r'name\(\) \{\s*return "(pd_op\.\w+)"', headers("fluid/pir/dialect/operator/ir/*.h"))
    )
    writer = paddle_executor._Writer()
    for name in sorted(names):
        if info := paddle_executor.op_info(name):
            writer.add(name, [], [Value(Tensor((), "float32"))] * info.results)
    program = paddle_executor.load_program(paddle_executor._document(writer.ops))
    yield names, {op.name(): op for op in program.global_block().ops}


def test_the_table_is_what_paddle_declares(bare_ops):
    names, uses = bare_ops
    declared = {name: paddle.core.pir.get_op_inplace_info(op) for name, op in uses.items()}
    declared["pd_op.assign_array_"] = {0: 0}  # it lacks the trait that Paddle's query asks for
    declared = {name: pairs for name, pairs in declared.items() if pairs or name.endswith("_")}
    assert declared == {name: pairs for name, pairs in OVERWRITES.items() if name not in UNDECLARED}
    assert {name for name in names if name.endswith("_")} <= set(OVERWRITES)
    assert {*OVERWRITES, *ALIASING} <= names


def test_the_table_has_the_mutable_arguments_of_paddles_api(bare_ops):
    _, uses = bare_ops
    api, checked = headers("phi/api/include/api.h") + headers("phi/api/include/fused_api.h"), 0
    for name, parameters in re.findall(r"PADDLE_API .* (\w+)\((.*)\);", api):
        mutable = set(re.findall(r"(?:^|, )(?!const)[\w:<>]*Tensor>*& (\w+)", parameters))
        if mutable and (op := uses.get(f"pd_op.{name}")):
            written = {op.get_input_names()[at] for at in OVERWRITES[op.name()].values()}
            assert len(written) == len(mutable) and (written == mutable or len(op.get_input_names()) == 1), (
                name
            )
            checked += 1
    assert checked > 130


def test_every_entry_has_the_facts_of_the_table():
    training = {"centered": True}
    for name, pairs in OVERWRITES.items():
        assert lookup(name).overwritten(training) == pairs, name
    assert {name for name, entry in all_ops().items() if entry.overwrites and "pd_op" in name} <= set(
        OVERWRITES
    )


def test_the_executor_leaves_the_result_of_each_simple_op_in_its_first_operand():
    x, y = np.random.default_rng(0).uniform(0.1, 0.9, (2, 4, 3)).astype("float32")
    counts = {}
    for name, pairs in OVERWRITES.items():
        entry, info = lookup(name), paddle_executor.op_info(name)
        if pairs == {0: 0} and entry.kernel and not (entry.gradient or entry.aliasing or info.attributes):
            counts[name.removeprefix("pd_op.")] = info.operands
    simple = [
        name
        for name, count in counts.items()
        if count <= 2 and not re.match("array|assign_array|bit|check|fill|share", name)
    ]

    def build():
        operands = {name: [parameter(f"{name}x", x), parameter(f"{name}y", y)] for name in simple}
        return {name: paddle.assign(getattr(ops, name)(*operands[name][: counts[name]])) for name in simple}

    oracle = Oracle(build)
    got = distir.run(oracle.module, start := oracle.state(), state=True)
    assert len(simple) > 35
    for name, want in (oracle.step({}) | oracle.state()).items():
        np.testing.assert_allclose((start | got)[name], want, 1e-5, 1e-6, err_msg=name)


def test_a_transpose_in_place_is_right_on_paddles_kernels():
    oracle = Oracle(lambda: {"y": paddle.assign(ops.transpose_(state("x", 4, 3), [1, 0]))})
    x = oracle.state()["x"]
    got = distir.run(oracle.module, {"x": x}, state=True, kernels="paddle")
    np.testing.assert_equal(got, {"y": x.T, "x": x.T.reshape(4, 3)})


def state(name, *shape):
    return parameter(name, normal(*shape, seed=len(name)))


def counter(name):
    initializer = paddle.nn.initializer.Constant(2)
    return paddle.create_parameter([1], "int64", name=name, default_initializer=initializer)


def assigned(index, value):
    def assign(x):
        x[index] = value() if callable(value) else value
        return x

    return assign


def averages(x):
    sums, counters = (state(name, 4, 3) for name in ("s", "su", "sum")), map(counter, ("c", "co", "cou"))
    return ops.average_accumulates_(x, *sums, *counters, 0.5, 3, 1)[0]


def quantized(x):
    return ops.fake_quantize_dequantize_moving_average_abs_max_(
        x, parameter("scale", np.float32([2])), None, None, 0.9, 8, True, 1
    )[0]


STEPS = {
    "where_": lambda x: ops.where_(state("c", 4, 3) > 0, x, state("other", 4, 3)),
    "lerp_": lambda x: ops.lerp_(x, state("end", 4, 3), state("weight", 1)),
    "assign_out_": lambda x: ops.assign_out_(state("source", 4, 3), x),
    "reshape_": lambda x: ops.reshape_(x, [2, 6]),
    "reshape": lambda x: ops.reshape(x, [2, 6]),
    "unsqueeze_": lambda x: ops.unsqueeze_(x, [1]),
    "cast_": lambda x: ops.cast_(x, paddle.float64),
    "share_data": ops.share_data,
    "share_data_": lambda x: x.detach(),
    "set_value_": assigned(np.s_[1::2], 1.5),
    "set_value_with_tensor_": assigned(np.s_[:, None, -1], lambda: state("column", 4, 1)),
    # distir has no kernels for the rest.
    "fill_diagonal_": lambda x: ops.fill_diagonal_(x, 1.5, 0, False),
    "renorm_": lambda x: ops.renorm_(x, 2.0, 0, 0.5),
    "average_accumulates_": averages,
    "fake_quantize_dequantize_moving_average_abs_max_": quantized,
}


@pytest.mark.parametrize("then", ["operand", "result"])
@pytest.mark.parametrize("name", STEPS)
def test_both_names_and_the_state_hold_what_the_executor_leaves(name, then):
    def build():
        values = {"operand": (x := state("x", 4, 3)), "result": STEPS[name](x)}
        ops.scale_(values[then], -0.5, 0.25, True)
        return {key: paddle.assign(value) for key, value in values.items()}

    oracle = Oracle(build)
    assert f'"pd_op.{name}"' in distir.to_pir(oracle.module)
    start, plan = oracle.state(), partitioned(oracle.module, [0, 1, 2], {"x": "S[0]"})
    wanted = [oracle.step({}) | oracle.state() for _ in range(2)]
    for program in oracle.module, plan:
        for kernels in ["paddle", "numpy"] if lookup(f"pd_op.{name}").kernel else ["paddle"]:
            with distir.Session(program, start, kernels=kernels) as session:
                for want in wanted:
                    for key, got in (start | session({}, state=True)).items():
                        np.testing.assert_allclose(got, want[key], 1e-5, 1e-6, err_msg=key, strict=True)


ARGUMENTS = {
    "merged_adam_": "multi_precision use_global_beta_pow amsgrad",
    "fused_adam_": """
        beta1 beta2 epsilon chunk_size weight_decay use_adamw multi_precision use_global_beta_pow amsgrad
    """,
    "merged_momentum_": """
        mu use_nesterov regularization_method regularization_coeff multi_precision rescale_grad
    """,
    "check_finite_and_unscale_": "",
    "update_loss_scaling_": "incr_every_n_steps decr_every_n_nan_or_inf incr_ratio decr_ratio",
    "set_value": "axes decrease_axes none_axes shape values",
    "set_value_with_tensor": "axes decrease_axes none_axes",
}


def argument(given):
    if isinstance(given, list | tuple):
        return list(map(argument, given))
    return paddle.to_tensor(given) if isinstance(given, np.ndarray) else given


@each(
    [
        case
        for case in test_multi_tensor.EXAMPLES + test_set_value.EXAMPLES
        if case.name in ARGUMENTS and case.operands[0][0].dtype == np.float32
    ]
)
def test_an_example_gives_what_paddles_kernel_does(case):
    """The Executor cannot run `merged_momentum_`, and no static program has `fused_adam_`."""
    attrs = {"chunk_size": 32} | (lookup(f"pd_op.{case.name}").kernel.__kwdefaults__ or {}) | case.attrs
    given = argument([*case.operands, *(attrs[key] for key in ARGUMENTS[case.name].split())])
    if case.name == "update_loss_scaling_":
        given.append(bool(given.pop(5)))
    theirs = getattr(ops, case.name)(*given)
    for ours, slot in zip(
        run(case.name, *case.operands, **case.attrs), theirs if isinstance(theirs, tuple) else [theirs]
    ):
        for got, want in zip(leaves([ours]), leaves([slot])):
            np.testing.assert_allclose(got, want.numpy(), rtol=1e-4, atol=1e-5, strict=True)
