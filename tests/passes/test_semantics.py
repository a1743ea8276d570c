"""What the passes must keep true: in training steps, of in-place ops, in control flow, of odd programs."""

import numpy as np
import pytest
from models import SPLIT_ALL, assert_matches_one_device, collectives, matmul, random_inputs

import distir
from distir.convert.from_xdsl import read
from distir.errors import CompileError
from distir.runtime.program import Program

MESH = distir.Mesh([0, 1, 2, 3])
PLAIN = {"transpose_x": False, "transpose_y": False}


def training_step(batch, width, layers):
    """Momentum on a tanh network whose loss is the sum of its outputs."""
    b = distir.Builder()
    rate, activations, weights = b.input("rate", []), [b.input("x", [batch, width])], []
    for layer in range(layers):
        weights.append(b.parameter(f"w{layer}", [width, width]))
        activations.append(b.op("tanh", matmul(b, activations[-1], weights[-1])))
    gradient, gradients = b.op("full_like", activations[-1], 1.0, dtype="float32"), {}
    for layer in reversed(range(layers)):
        gradient = b.op("tanh_grad", activations[layer + 1], gradient)
        gradient, gradients[layer] = b.multi(
            "matmul_grad", activations[layer], weights[layer], gradient, **PLAIN
        )
    for layer, weight in enumerate(weights):
        velocity = b.input(f"velocity{layer}", [width, width])
        b.multi("momentum_", weight, gradients[layer], velocity, rate, None, mu=0.9, use_nesterov=False)
    return b.module()


def test_gradients_are_reduced_in_one_bucket():
    module = distir.annotate(training_step(65536, 64, 6), MESH, {"x": "S[0]", "w*": "R", "velocity*": "R"})
    assert collectives(distir.partition(module)) == ["all_reduce"]


def test_split_optimizer_state_gives_scatter_update_gather():
    module = distir.annotate(training_step(65536, 64, 6), MESH, {"x": "S[0]", "w*": "R", "velocity*": "S[0]"})
    plan = distir.partition(module)
    assert collectives(plan) == ["reduce_scatter", "all_gather"]
    assert {node.results[0].shape for node in plan.graph(1).nodes if node.name == "pd_op.momentum_"} == {
        (16, 64)
    }


@pytest.mark.parametrize("auto", [False, True])
def test_a_step_runs_again_on_its_own_state(auto):
    placements = {"x": "S[0]"} if auto else {"x": "S[0]", "w*": "R", "velocity*": "S[0]"}
    module = distir.annotate(training_step(10, 6, 2), MESH, placements)
    plan = distir.partition(module, SPLIT_ALL, auto=auto)
    assert {name: plan.manifest.inputs[name] for name in plan.manifest.state} == plan.manifest.state
    first = inputs = random_inputs(module)
    for _ in range(3):
        assert_matches_one_device(module, plan, inputs)
        inputs = inputs | distir.run(plan, inputs, state=True)
    assert not np.allclose(inputs["w0"], first["w0"])


def test_an_overwritten_value_changes_under_its_old_name_but_not_in_a_resharded_copy():
    text = """{
    (%0) = "pd_op.data" () {name:"x"} : () -> pd_dist.tensor<2xf32, PENDING>
    (%1) = "dist_op.reshard" (%0) {} : (pd_dist.tensor<2xf32, PENDING>) -> pd_dist.tensor<2xf32, WHOLE>
    (%2) = "pd_op.full" () {dtype:float32,shape:[1],value:-9} : () -> tensor<1xf32>
    (%3) = "pd_op.full" () {dtype:float32,shape:[1],value:2} : () -> tensor<1xf32>
    (%4) = "pd_op.clip_" (%0, %2, %3) {} : (pd_dist.tensor<2xf32, PENDING>, tensor<1xf32>, tensor<1xf32>) -> tensor<2xf32>
    (%5) = "pd_op.fetch" (%0) {name:"old_name"} : (pd_dist.tensor<2xf32, PENDING>) -> tensor<2xf32>
    (%6) = "pd_op.fetch" (%1) {name:"copy"} : (pd_dist.tensor<2xf32, WHOLE>) -> tensor<2xf32>
}"""  # noqa: E501
    whole = "mesh_shape:[2],process_ids:[0,1],dims_mappings:[-1]"
    plan = distir.partition(
        distir.parse(text.replace("PENDING", f"{whole}, partial(0,SUM)").replace("WHOLE", whole))
    )
    reread = Program(plan.manifest, lambda rank: read(plan.program(rank)))
    for program in (plan, reread):
        outputs = distir.run(program, {"x": np.array([7, -3], "float32")})
        assert (outputs["old_name"].tolist(), outputs["copy"].tolist()) == ([2, -3], [7, -3])


def test_a_loop_may_overwrite_an_outer_value():
    text = """{
    (%0) = "pd_op.data" () {name:"x"} : () -> tensor<5xf32>
    (%1) = "pd_op.data" () {name:"total"} : () -> tensor<5xf32>
    (%2) = "pd_op.full" () {dtype:int64,shape:[1],value:0} : () -> tensor<1xi64>
    (%3) = "pd_op.full" () {dtype:int64,shape:[1],value:3} : () -> tensor<1xi64>
    (%4) = "pd_op.less_than" (%2, %3) {} : (tensor<1xi64>, tensor<1xi64>) -> tensor<1xb>
    (%5) = "pd_op.while" (cond=%4, inputs=%0) {
    ^%arg_0 {}
        (%6) = "pd_op.add_" (%1, %arg_0) {} : (tensor<5xf32>, tensor<5xf32>) -> tensor<5xf32>
        (%7) = "pd_op.increment_" (%2) {value:1} : (tensor<1xi64>) -> tensor<1xi64>
        (%8) = "pd_op.less_than" (%2, %3) {} : (tensor<1xi64>, tensor<1xi64>) -> tensor<1xb>
        () = "cf.yield" (%8, %arg_0) {} : (tensor<1xb>, tensor<5xf32>) ->
    }
    (%9) = "pd_op.fetch" (%1) {name:"y"} : (tensor<5xf32>) -> tensor<5xf32>
}"""
    module = distir.annotate(distir.parse(text), MESH, {"x": "S[0]", "total": "R"})
    x, total = np.arange(-2, 3, dtype="float32"), np.full(5, 10, "float32")
    outputs = distir.run(distir.partition(module), {"x": x, "total": total}, state=True)
    assert outputs["y"].tolist() == outputs["total"].tolist() == [4, 7, 10, 13, 16]


def test_an_input_that_each_stage_declares_is_one_input():
    b, meshes = distir.Builder(), [distir.Mesh([0, 1]), distir.Mesh([2, 3])]
    for at, mesh in enumerate(meshes):
        rate = b.input(f"rate{at}", [])
        rate.layout = distir.Layout.replicated(mesh, 0)
        b.output(f"y{at}", b.op("multiply", b.shard(b.input(f"x{at}", [4]), mesh, "S[0]"), rate))
    module = distir.parse(distir.to_pir(b.module()).replace("rate1", "rate0"))
    plan = distir.partition(module)
    assert plan.report.collectives == 0
    assert_matches_one_device(module, plan)


def test_an_unknown_op_is_kept_and_runs_on_replicas():
    text = """{
    (%0) = "pd_op.data" () {name:"x"} : () -> tensor<8x3xf32>
    (%1) = "my.op" (%0) {how:[1,2.5],why:"so"} : (tensor<8x3xf32>) -> tensor<3xf32>
}"""
    plan = distir.partition(distir.annotate(distir.parse(text), MESH, {"x": "S[0]"}))
    assert plan.report.fallbacks == ("my.op",)
    assert '"my.op" (%1) {how:[1,2.5],why:"so"} : (tensor<8x3xf32>) -> tensor<3xf32>' in plan.text(2)


def test_unused_inputs_repeated_operands_constants_and_several_results_compile():
    b = distir.Builder()
    x, _ = b.input("x", [6, 4]), b.input("unused", [3])
    b.fetch("constant", b.full([2], 1.5, "float32"))
    b.output("same", x)
    for at, half in enumerate(b.multi("split_with_num", b.op("add", x, x), 1, num=2)[0]):
        b.output(f"half{at}", half)
    module = distir.annotate(b.module(), MESH, {"x": "S[0]"})
    assert_matches_one_device(module, distir.partition(module))


def test_the_interface_changes_no_argument():
    module = training_step(8, 4, 1)
    before = distir.to_pir(module)
    annotated = distir.annotate(module, MESH, {"x": "S[0]"})
    after = distir.to_pir(annotated)
    plan = distir.partition(annotated)
    assert plan.text(3) == distir.to_pir(plan.program(3))
    assert (distir.to_pir(module), distir.to_pir(annotated)) == (before, after)
    with pytest.raises(CompileError, match="rank 9"):
        plan.program(9)


def test_an_operand_wanted_only_for_its_shape_is_not_moved():
    b = distir.Builder()
    x, bias, gradient = b.input("x", [64, 8]), b.input("bias", [8]), b.input("gradient", [64, 8])
    b.output("dx", b.op("add_grad", x, bias, gradient, axis=-1))
    module = distir.annotate(b.module(), MESH, {"x": "P", "bias": "S[0]", "gradient": "S[0]", "dx": "S[0]"})
    plan = distir.partition(module)
    assert collectives(plan) == []
    assert_matches_one_device(module, plan)


def test_a_float16_mean_of_large_terms_does_not_overflow():
    b = distir.Builder()
    x = b.input("x", [4], "float16")
    for name in ("whole", "split", "pending"):
        b.output(name, x)
    module = distir.annotate(
        b.module(), MESH, {"x": "P(avg)", "whole": "R", "split": "S[0]", "pending": "P(avg)"}
    )
    x = np.array([30000, -29984, 1, 0.5], "float16")
    for got in distir.run(distir.partition(module), {"x": x}).values():
        np.testing.assert_allclose(got, x, rtol=4e-3)


def test_a_by_product_that_is_read_is_never_made_up():
    text = """{
    (%0) = "pd_op.data" () {name:"x"} : () -> tensor<2x3x4xf32>
    (%1, %2, %3) = "pd_op.instance_norm" (%0, <<NULL VALUE>>, <<NULL VALUE>>) {epsilon:1e-05} : (tensor<2x3x4xf32>, <<NULL TYPE>>, <<NULL TYPE>>) -> tensor<2x3x4xf32>, tensor<6xf32>, tensor<6xf32>
    (%4) = "pd_op.fetch" (%2) {name:"mean"} : (tensor<6xf32>) -> tensor<6xf32>
}"""  # noqa: E501
    module = distir.annotate(distir.parse(text), MESH, {"x": "S[2]"})
    with pytest.raises(distir.DistirError, match="distir does not compute it"):
        distir.run(distir.partition(module), random_inputs(module))


def test_ranks_that_view_a_new_sum_see_the_value_on_the_first_and_zeros_elsewhere():
    text = """{
    (%0) = "pd_op.data" () {name:"x"} : () -> pd_dist.tensor<4xf32, MESH[0]>
    (%1) = "dist_op.reshard" (%0) {} : (pd_dist.tensor<4xf32, MESH[0]>) -> pd_dist.tensor<4xf32, MESH[-1], partial(0,SUM)>
    (%2) = "dist_op.dtensor_to_local" (%1) {} : (pd_dist.tensor<4xf32, MESH[-1], partial(0,SUM)>) -> tensor<4xf32>
    (%3) = "dist_op.dtensor_from_local" (%2) {} : (tensor<4xf32>) -> pd_dist.tensor<8xf32, MESH[0]>
    (%4) = "pd_op.fetch" (%3) {name:"y"} : (pd_dist.tensor<8xf32, MESH[0]>) -> tensor<8xf32>
}"""  # noqa: E501
    module = distir.parse(text.replace("MESH", "mesh_shape:[2],process_ids:[0,1],dims_mappings:"))
    for program in (module, distir.partition(module)):
        assert distir.run(program, {"x": np.array([1, -2, 3, -4], "float32")})["y"].tolist() == [
            1,
            -2,
            3,
            -4,
            0,
            0,
            0,
            0,
        ]


def test_a_pending_condition_is_reduced_before_a_branch_around_a_pylayer():
    text = """{
    (%0) = "pd_op.data" () {name:"x"} : () -> tensor<5xf32>
    (%1) = "pd_op.data" () {name:"total"} : () -> tensor<f32>
    (%2) = "pd_op.full" () {dtype:float32,shape:[],value:3} : () -> tensor<f32>
    (%3) = "pd_op.equal" (%1, %2) {} : (tensor<f32>, tensor<f32>) -> tensor<b>
    (%4) = "pd_op.if" (%3) {} -> tensor<5xf32> {
        (%5) = "pd_op.pylayer" (%0) {} -> tensor<5xf32> {
            (%6) = "pd_op.square" (%0) {} : (tensor<5xf32>) -> tensor<5xf32>
            () = "cf.yield" (%6) {} : (tensor<5xf32>) ->
        }
        () = "cf.yield" (%5) {} : (tensor<5xf32>) ->
    } else {
        () = "cf.yield" (%0) {} : (tensor<5xf32>) ->
    }
    (%7) = "pd_op.fetch" (%4) {name:"y"} : (tensor<5xf32>) -> tensor<5xf32>
}"""
    plan = distir.partition(distir.annotate(distir.parse(text), MESH, {"x": "S[0]", "total": "P"}))
    x = np.array([1, -2, 3, -4, 5], "float32")
    for total, want in ((3, x * x), (6, x)):
        assert distir.run(plan, {"x": x, "total": np.float32(total)})["y"].tolist() == want.tolist()


def test_ops_that_differ_only_in_a_constant_get_layouts_of_their_own():
    b = distir.Builder()
    x = b.input("x", [4, 4])
    for dim in (0, 1):
        b.output(f"over{dim}", b.op("sum", x, [dim], keepdim=False))
    module = distir.annotate(b.module(), MESH, {"x": "S[0]", "over0": "P", "over1": "S[0]"})
    plan = distir.partition(module)
    assert collectives(plan) == []
    assert_matches_one_device(module, plan)
