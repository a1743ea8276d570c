"""What in-place ops overwrite, and what the other names of that memory then hold."""

import numpy as np
import pytest
from runtime.programs import numbers, planned

import distir
from distir.convert.from_xdsl import read
from distir.convert.to_xdsl import write
from distir.errors import CompileError
from distir.ops.registry import lookup

X, T, FLAT = numbers(4, 3), "tensor<4x3xf32>", "tensor<12xf32>"


def parsed(*lines, x=T, **outputs):
    """A program with the input x as %0. An output is given as its value and type."""
    ends = [
        f'() = "builtin.shadow_output" ({value}) {{output_name:"{name}"}} : ({type_}) -> '
        for name, (value, type_) in outputs.items()
    ]
    return distir.parse(
        "\n".join(["{", f'(%0) = "pd_op.data" () {{name:"x"}} : () -> {x}', *lines, *ends, "}\n"])
    )


def unary(result, name, operand, given=T, gives=None, attrs=""):
    return f'({result}) = "{name}" ({operand}) {{{attrs}}} : ({given}) -> {gives or given}'


def results(module, x=X):
    """The outputs and the state, which the ranks, and the graph written back, must give too."""
    want = distir.run(module, {"x": x}, state=True)
    for program in planned(module, [0, 1, 2], {"x": "S[0]"}), write(read(module)):
        np.testing.assert_equal(distir.run(program, {"x": x}, state=True), want)
    return want


def flatten(given=T, gives=FLAT):
    return unary("%1", "pd_op.flatten_", "%0", given, gives, "start_axis:0,stop_axis:1")


@pytest.mark.parametrize(("target", "type_"), [("%0", T), ("%1", FLAT)])
def test_a_view_and_its_base_change_together_and_keep_their_shapes(target, type_):
    module = parsed(flatten(), unary("%2", "pd_op.abs_", target, type_), base=("%0", T), view=("%1", FLAT))
    np.testing.assert_equal(results(module), {"base": abs(X), "view": abs(X).ravel(), "x": abs(X)})


def test_a_view_of_dynamic_sizes_gives_them_back():
    base, view = "tensor<-1x-1xf32>", "tensor<-1xf32>"
    module = parsed(flatten(base, view), unary("%2", "pd_op.abs_", "%1", view), x=base, y=("%0", base))
    np.testing.assert_equal(results(module), {"y": abs(X), "x": abs(X)})


@pytest.mark.parametrize("taken", [0, 1])
def test_a_branch_may_overwrite_an_outer_view(taken):
    lines = [
        flatten(),
        f'(%2) = "pd_op.full" () {{dtype:bool,shape:[1],value:{taken}}} : () -> tensor<1xb>',
        '() = "pd_op.if" (%2) {} -> {',
        unary("%3", "pd_op.abs_", "%1", FLAT),
        '() = "cf.yield" () {} : () -> ',
        "} else {",
        unary("%4", "pd_op.square_", "%0"),
        '() = "cf.yield" () {} : () -> ',
        "}",
    ]
    want = abs(X) if taken else X * X
    np.testing.assert_equal(results(parsed(*lines, y=("%1", FLAT))), {"y": want.ravel(), "x": want})


def test_shared_data_is_one_tensor():
    module = parsed(unary("%1", "pd_op.share_data", "%0"), unary("%2", "pd_op.abs_", "%1"), y=("%0", T))
    np.testing.assert_equal(results(module)["y"], abs(X))


def test_a_result_of_another_type_is_no_value_of_the_operand():
    wide, narrow = "tensor<4x3xf64>", "tensor<4x3xf16>"
    assert set(
        results(parsed(unary("%1", "pd_op.cast_", "%0", T, narrow, "dtype:float16"), y=("%1", narrow)))
    ) == {"y"}
    kept = results(parsed(unary("%1", "pd_op.cast_", "%0", T, wide, "dtype:float64"), y=("%0", T)))
    np.testing.assert_array_equal(kept["y"], X, strict=True)
    with pytest.raises(CompileError, match=r"pd_op\.cast_ has overwritten with another type") as raised:
        results(parsed(unary("%1", "pd_op.cast_", "%0", T, narrow, "dtype:float16"), y=("%0", T)))
    assert raised.value.location.line == 4


@pytest.mark.parametrize(("target", "type_"), [("%0", T), ("%1", "tensor<2x3xf32>")])
def test_memory_that_is_shared_in_part_cannot_be_overwritten(target, type_):
    view = unary("%1", "pd_op.view_slice", "%0", T, "tensor<2x3xf32>", "begin_idx:0,end_idx:2")
    planned(parsed(view, y=(target, type_)), [0, 1], {"x": "S[0]"})
    with pytest.raises(CompileError, match=r"memory that pd_op\.view_slice shares"):
        read(parsed(view, unary("%2", "pd_op.abs_", target, type_)))


@pytest.mark.parametrize("name", ["pd_op.mystery_", "pd_op.gelu_"])
def test_an_unknown_in_place_op_is_printed_but_not_compiled_or_run(name):
    module = parsed(unary("%1", name, "%0"), y=("%1", T))
    assert name in distir.to_pir(module)
    for use in lambda: distir.run(module, {"x": X}), lambda: planned(module, [0, 1], {"x": "S[0]"}):
        with pytest.raises(CompileError, match="what it overwrites is unknown") as raised:
            use()
        assert raised.value.location.line == 3


@pytest.mark.parametrize("name", ["aten.__and__", "my.op_"])
def test_the_name_of_another_dialects_op_says_nothing(name):
    plan = planned(parsed(unary("%1", name, "%0"), y=("%0", T)), [0, 1], {"x": "S[0]"})
    assert not plan.manifest.state and lookup(name) is None


def test_a_paddle_collective_is_still_known_for_one_in_its_in_place_form():
    module = parsed(unary("%1", "pd_op.all_reduce_", "%0", attrs="ring_id:1"), y=("%1", T))
    with pytest.raises(CompileError, match="already partitioned"):
        planned(module, [0, 1], {"x": "S[0]"})


def test_synchronised_batch_norm_leaves_its_input_alone():
    b, vectors = distir.Builder(), dict(zip("mvwb", abs(numbers(4, 3, seed=1))))
    x = b.input("x", X.shape)
    b.output("y", b.op("add", b.op("sync_batch_norm_", x, *(b.input(name, (3,)) for name in vectors)), x))
    plan = planned(b.module(), [0, 1, 2], {"x": "S[0]"}, cost=distir.CostModel(latency=0.0, flops=1.0))
    got = distir.run(plan, {"x": X, **vectors}, state=True)
    assert set(got) == {"y", "m", "v"} and "assign" not in plan.text(0)
    standard = (X - X.mean(0)) / np.sqrt(X.var(0) + 1e-5)
    np.testing.assert_allclose(got["y"], standard * vectors["w"] + vectors["b"] + X, atol=1e-5)
    np.testing.assert_allclose(got["m"], 0.9 * vectors["m"] + 0.1 * X.mean(0), atol=1e-6)


def test_one_value_that_an_op_overwrites_twice_is_copied():
    b, rate = distir.Builder(), np.float32([0.5])
    x, grad = b.input("x", X.shape), b.input("grad", X.shape)
    weight, velocity, _ = b.multi("momentum_", x, grad, x, b.input("rate", (1,)), None, mu=0.5)
    b.output("weight", weight)
    b.output("velocity", velocity)
    got = distir.run(b.module(), {"x": X, "grad": X, "rate": rate})
    np.testing.assert_allclose([got["weight"], got["velocity"]], [0.25 * X, 1.5 * X], atol=1e-6)


def test_a_step_and_its_state_stay_with_the_weight_when_the_gradient_comes_from_a_later_stage():
    b, first, second = distir.Builder(), distir.Mesh([0, 1]), distir.Mesh([2, 3])
    weight = b.shard(b.input("weight", X.shape), first, "S[1]")
    grad = b.reshard(b.op("tanh", weight), second, "S[0]")
    b.multi("adagrad_", weight, grad, b.input("squares", X.shape), b.input("rate", ()), None)
    state = distir.partition(b.module()).manifest.state
    assert state["squares"].layout == state["weight"].layout
