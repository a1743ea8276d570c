import numpy as np
import pytest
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


@pytest.mark.parametrize("at", [0, 2, -1])
def test_reading_what_was_never_written_is_an_error(plan, at):
    with pytest.raises(distir.DistirError, match=f"element {at} of the tensor array was never written"):
        distir.run(plan, {"x": floats(5, 2), "at": np.array([at])})
