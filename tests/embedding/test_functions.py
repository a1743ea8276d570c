"""A host's `func.func` as the program."""

import pytest

import distir
from distir.formats.mlir import parse_mlir

MESH = distir.Mesh([0, 1])
SQUARE = """
func.func private @square(%x: tensor<8x6xf32>) -> tensor<8x6xf32> attributes {host.entry = 7 : i16} {
  %y = "host.square"(%x) : (tensor<8x6xf32>) -> tensor<8x6xf32>
  func.return %y : tensor<8x6xf32>
}
"""


def test_a_function_keeps_its_traits_and_an_op_without_a_rule_gets_whole_operands():
    plan = distir.partition(distir.annotate(parse_mlir(SQUARE), MESH, {"x": "S[0]", "result0": "S[1]"}))
    program = plan.program(1)
    program.verify()
    (func,) = program.ops
    assert str(func).startswith("func.func private @square(%x: tensor<4x6xf32>) -> tensor<8x3xf32>")
    assert str(func.attributes["host.entry"]) == "7 : i16" and "default_mesh" not in func.attributes
    assert [op.name for op in func.body.ops] == [
        "comm.all_gather",
        "host.square",
        "tensor.extract_slice",
        "func.return",
    ]
    assert plan.report.fallbacks == ("host.square",)


def test_a_module_of_several_functions_is_refused():
    module = parse_mlir(SQUARE + SQUARE.replace("@square", "@again"), "host.mlir")
    with pytest.raises(distir.DistirError, match=r"host\.mlir:7:1: several functions could be partitioned"):
        distir.annotate(module, MESH)
