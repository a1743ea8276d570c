"""Where Paddle's text and Paddle's kernels disagree, distir follows the kernels."""

import numpy as np
import pytest
from ops.harness import floats

import distir


def program(inputs, op):
    lines = [f'(%{at}) = "pd_op.data" () {{name:"x{at}"}} : () -> tensor<{t}>' for at, t in enumerate(inputs)]
    result = op.partition("-> ")[2].split(", ")[0]
    return distir.parse(
        "\n".join(["{", *lines, op, f'(%9) = "pd_op.fetch" (%8) {{name:"y"}} : ({result}) -> {result}', "}"])
    )


def on_one_rank_and_on_two(module, inputs):
    plan = distir.partition(distir.annotate(module, distir.Mesh([0, 1]), {"x0": "S[0]"}))
    return [distir.run(each, inputs)["y"] for each in (module, plan)]


@pytest.mark.parametrize("name", ["all", "any"])
def test_a_logical_reduction_of_numbers_gives_bool(name):
    op = f'(%8) = "pd_op.{name}" (%0) {{axis:[0]}} : (tensor<2x3xi32>) -> tensor<3xi32>'
    x = np.array([[0, 2, 3], [0, 0, -1]], "int32")
    for y in on_one_rank_and_on_two(program(["2x3xi32"], op), {"x0": x}):
        np.testing.assert_array_equal(y, getattr(x, name)(0), strict=True)


def test_momentum_keeps_a_parameter_in_float64():
    op = (
        '(%8, %6, %7) = "pd_op.momentum_" (%0, %1, %2, %3, <<NULL VALUE>>) {mu:0.5} : '
        "(tensor<4xf64>, tensor<4xf64>, tensor<4xf64>, tensor<1xf64>, <<NULL TYPE>>) "
        "-> tensor<4xf32>, tensor<4xf64>, <<NULL TYPE>>"
    )
    param, grad, velocity, rate = arrays = [floats(n, dtype="float64") for n in (4, 4, 4, 1)]
    inputs = {f"x{at}": array for at, array in enumerate(arrays)}
    for y in on_one_rank_and_on_two(program(["4xf64"] * 3 + ["1xf64"], op), inputs):
        np.testing.assert_array_equal(y, param - rate * (0.5 * velocity + grad), strict=True)
