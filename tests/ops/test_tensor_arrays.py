import numpy as np
import pytest
from distir.tools.opt import main
from ops.harness import EXAMPLED, floats

import distir

# No example can spell a tensor array. These run here, or in the programs that Paddle builds.
NAMES = """
    create_array create_array_like array_write_ array_read array_length array_pop array_to_tensor
    tensor_to_array slice_array slice_array_dense assign_array add_n_array assert select_input
"""
EXAMPLED.update(f"pd_op.{name}" for name in NAMES.split())

PROGRAM = """{
    (%0) = "pd_op.data" () {dtype:float32,name:"x",shape:[5,2]} : () -> tensor<5x2xf32>
    (%1) = "pd_op.data" () {dtype:int64,name:"at",shape:[1]} : () -> tensor<1xi64>
    (%2) = "pd_op.full" () {dtype:int64,shape:[1],value:1} : () -> tensor<1xi64>
    (%3) = "pd_op.create_array" () {dtype:float32} : () -> ARRAY
    (%4) = "pd_op.array_write_" (%3, %0, %2) {} : (ARRAY, tensor<5x2xf32>, tensor<1xi64>) -> ARRAY
    (%5) = "pd_op.array_read" (%3, %1) {} : (ARRAY, tensor<1xi64>) -> tensor<-1x-1xf32>
    (%6) = "pd_op.array_length" (%3) {} : (ARRAY) -> tensor<1xi64>
    () = "builtin.shadow_output" (%5) {output_name:"y"} : (tensor<-1x-1xf32>) ->
    () = "builtin.shadow_output" (%6) {output_name:"length"} : (tensor<1xi64>) ->
}
""".replace("ARRAY", "pd_op.tensor_array<f32>")


@pytest.fixture(scope="module")
def plan():
    return distir.partition(distir.annotate(distir.parse(PROGRAM), distir.Mesh([2, 0, 1]), {"x": "S[0]"}))


def test_a_split_tensor_comes_back_whole(plan):
    x = floats(5, 2)
    outputs = distir.run(plan, {"x": x, "at": np.array([1])})
    assert (outputs["y"].tolist(), outputs["length"].tolist()) == (x.tolist(), [2])
    assert not plan.report.fallbacks


def test_a_printed_plan_says_where_its_array_is(tmp_path, capsys):
    annotated = distir.annotate(distir.parse(PROGRAM), distir.Mesh([2, 0, 1]), {"x": "S[0]"})
    (path := tmp_path / "model.pir").write_text(distir.to_pir(annotated))
    for passes in "dist-propagate", "dist-box", "dist-fuse", "dist-lower{rank=2}":
        assert main([str(path), "-p", passes]) == 0
        path.write_text(text := capsys.readouterr().out)
    assert text == distir.partition(annotated).text(2)


@pytest.mark.parametrize("at", [0, 2, -1])
def test_reading_what_was_never_written_is_an_error(plan, at):
    with pytest.raises(distir.DistirError, match=f"element {at} of the tensor array was never written"):
        distir.run(plan, {"x": floats(5, 2), "at": np.array([at])})


STEERED = """{
    (%0) = "pd_op.data" () {name:"x"} : () -> tensor<4xf32>
    (%1) = "pd_op.data" () {name:"at"} : () -> tensor<1xi32>
    (%2) = "pd_op.data" () {name:"holds"} : () -> tensor<1xb>
    (%3) = "pd_op.abs" (%0) {} : (tensor<4xf32>) -> tensor<4xf32>
    () = "pd_op.assert" (%2, <<NULL VALUE>>) {summarize:20} : (tensor<1xb>, <<NULL TYPE>>) ->
    (%4) = "pd_op.select_input" (%1, %0, %3) {} : (tensor<1xi32>, ROW, ROW) -> ROW
    () = "builtin.shadow_output" (%4) {output_name:"y"} : (tensor<4xf32>) ->
}
""".replace("ROW", "tensor<4xf32>")


def test_a_program_selects_and_asserts():
    plan = distir.partition(distir.annotate(distir.parse(STEERED), distir.Mesh([0, 1]), {"x": "S[0]"}))
    inputs = {"x": (x := floats(4)), "holds": np.array([True])}
    for at, want in enumerate([x, abs(x)]):
        np.testing.assert_array_equal(distir.run(plan, inputs | {"at": np.int32([at])})["y"], want)
    with pytest.raises(distir.DistirError, match="assertion does not hold"):
        distir.run(plan, inputs | {"at": np.int32([0]), "holds": np.array([False])})


def test_paddles_kernels_are_not_advised_for_an_array():
    module = distir.parse(PROGRAM.replace("array_length", "array_size"))
    with pytest.raises(distir.DistirError, match=r"has no kernel, so this program cannot be run(?!;)"):
        distir.run(module, {})


@pytest.mark.parametrize("placements", ["S[0], S[1]", "S[1], R", "S[0], S[0]"])
def test_an_array_holds_shards(placements):
    shards = {"x": placements, "y": placements}
    plan = distir.partition(distir.annotate(distir.parse(PROGRAM), distir.Mesh([[0, 1], [2, 3]]), shards))
    x = floats(5, 2)
    np.testing.assert_array_equal(distir.run(plan, {"x": x, "at": np.array([1])})["y"], x)
    assert not plan.report.collectives
