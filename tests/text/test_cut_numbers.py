"""pir text keeps six digits of a number, which is too few for an integer."""

import numpy as np
import pytest

import distir
from distir.errors import CompileError

X, SCALAR = "tensor<4xi64>", "tensor<1xf32>"


def program(op, number, dtype="int64"):
    """An op on the input %0, the number %1 and the constant 0, %2."""
    tensor = {"int64": X, "float32": "tensor<4xf32>"}[dtype]
    name, operands, attrs = op
    types = ", ".join(tensor if operand == "%0" else SCALAR for operand in operands.split(", "))
    return distir.parse(f"""{{
    (%0) = "pd_op.data" () {{name:"x"}} : () -> {tensor}
    (%1) = "pd_op.full" () {{dtype:float32,shape:[1],value:{number}}} : () -> {SCALAR}
    (%2) = "pd_op.full" () {{dtype:float32,shape:[1],value:0}} : () -> {SCALAR}
    (%3) = "pd_op.scale" (%1, %2) {{bias:0}} : ({SCALAR}, {SCALAR}) -> {SCALAR}
    (%4) = "pd_op.{name}" ({operands}) {{{attrs}}} : ({types}) -> {tensor}
    () = "builtin.shadow_output" (%4) {{output_name:"y"}} : ({tensor}) -> \n}}\n""")


CLIP = ("clip", "%0, %2, %1", "")
OPS = [
    ("scale", "%0, %1", "bias:0"),
    ("scale", "%0, %3", "bias:0"),
    ("full_like", "%0, %1", ""),
    ("pad", "%0, %1", "paddings:[0,0]"),
    CLIP,
]


@pytest.mark.parametrize("op", OPS, ids=lambda op: op[0])
def test_a_cut_number_is_refused_for_integers_alone(op):
    inputs = {"x": np.array([1, -2, 3, 4])}
    with pytest.raises(CompileError, match=r"six digits, 1\.23457e\+06") as caught:
        distir.run(program(op, "1.23457e+06"), inputs)
    assert caught.value.location.line == 6
    exact, rounded = (
        distir.run(program(op, "1234570"), inputs),
        distir.run(program(op, "1.23457e+06", "float32"), inputs),
    )
    assert np.array_equal(exact["y"], rounded["y"])


def test_the_bound_that_paddle_fills_in_is_no_bound():
    x = np.array([2**63 - 1, -2, 3, 2**62])
    assert np.array_equal(distir.run(program(CLIP, "9.22337e+18"), {"x": x})["y"], np.maximum(x, 0))
    with pytest.raises(CompileError, match="six digits"):
        distir.run(program(("full_like", "%0, %1", ""), "9.22337e+18"), {"x": x})
