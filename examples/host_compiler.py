"""A compiler with an xDSL dialect of its own has distir partition a `func.func` that uses it."""

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import Builtin, Float32Type, FloatAttr, TensorType
from xdsl.dialects.func import Func
from xdsl.ir import Dialect
from xdsl.irdl import IRDLOperation, irdl_op_definition, operand_def, prop_def, result_def
from xdsl.parser import Parser

import distir


@irdl_op_definition
class DenseOp(IRDLOperation):
    """Rows times a weight."""

    name = "host.dense"
    rows = operand_def(TensorType)
    weight = operand_def(TensorType)
    result = result_def(TensorType)
    assembly_format = "$rows `,` $weight attr-dict `:` functional-type(operands, results)"


@irdl_op_definition
class LeakyReluOp(IRDLOperation):
    name = "host.leaky_relu"
    x = operand_def(TensorType)
    slope = prop_def(FloatAttr[Float32Type])
    result = result_def(TensorType)
    assembly_format = "$x `slope` $slope attr-dict `:` functional-type(operands, results)"


HOST = Dialect("host", [DenseOp, LeakyReluOp])

SOURCE = """
func.func @mlp(%x: tensor<64x256xf32>, %up: tensor<256x1024xf32>, %down: tensor<1024x256xf32>)
    -> tensor<64x256xf32> {
  %wide = host.dense %x, %up : (tensor<64x256xf32>, tensor<256x1024xf32>) -> tensor<64x1024xf32>
  %active = host.leaky_relu %wide slope 0.125 : (tensor<64x1024xf32>) -> tensor<64x1024xf32>
  %y = host.dense %active, %down : (tensor<64x1024xf32>, tensor<1024x256xf32>) -> tensor<64x256xf32>
  func.return %y : tensor<64x256xf32>
}
"""


def dense_rule(call):
    """A split of k leaves a pending sum, and a pending sum in either operand passes through."""
    rows, weight = call.tensor(0), call.tensor(1)
    return distir.Rule(
        [("i", "k"), ("k", "j")],
        [("i", "j")],
        linear=[("sum", {0}), ("sum", {1})],
        flops=2 * rows.size * weight.shape[1],
    )


def elementwise_rule(call):
    dims = tuple(f"d{dim}" for dim in range(call.tensor(0).ndim))
    return distir.Rule([dims], [dims])


def leaky_relu(x, *, slope):
    return np.where(x > 0, x, slope * x)


def main():
    # Partitioning needs only the rules. The kernels let distir test them, and run the result.
    distir.register_op(DenseOp.name, np.matmul, dense_rule)
    distir.register_op(LeakyReluOp.name, leaky_relu, elementwise_rule)
    normal = np.random.default_rng(0).standard_normal
    distir.check_op(DenseOp.name, normal((3, 5)), normal((5, 2)))
    distir.check_op(LeakyReluOp.name, normal((3, 5)), slope=0.125)

    context = Context()
    for dialect in (Builtin, Func, HOST):
        context.load_dialect(dialect)
    module = Parser(context, SOURCE).parse_module()

    mesh = distir.parse_mesh("dp=2,tp=2")
    placements = {"x": "S[0], R", "up": "R, S[1]", "result0": "S[0], R"}
    plan = distir.partition(distir.annotate(module, mesh, placements))

    # A rank's program is the same function on local shapes, made of the host's ops and of comm ops.
    program = plan.program(0)
    program.verify()
    print(program)
    print(plan.report)

    shapes = {"x": (64, 256), "up": (256, 1024), "down": (1024, 256)}
    inputs = {name: normal(shape, np.float32) / 4 for name, shape in shapes.items()}
    wanted = leaky_relu(inputs["x"] @ inputs["up"], slope=0.125) @ inputs["down"]
    np.testing.assert_allclose(distir.run(plan, inputs)["result0"], wanted, atol=1e-3)
    print("four ranks compute what one device does")


if __name__ == "__main__":
    main()
