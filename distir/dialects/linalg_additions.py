"""What upstream MLIR's `linalg` has and exporters use, but xDSL's lacks."""

from collections.abc import Sequence
from typing import ClassVar

from xdsl.builder import ImplicitBuilder
from xdsl.dialects import arith
from xdsl.dialects.builtin import AnyFloat, ArrayAttr
from xdsl.dialects.linalg.abstract_ops import ConvOperation, NamedOperation
from xdsl.dialects.linalg.attrs import IteratorTypeAttr
from xdsl.dialects.linalg.ops import MatmulOp, YieldOp
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.ir.affine import AffineDimExpr, AffineMap
from xdsl.irdl import irdl_op_definition


@irdl_op_definition
class BatchMatmulOp(NamedOperation):
    """A matrix product for each index of a leading dimension."""

    name = "linalg.batch_matmul"
    PRINT_ATTRS_IN_FRONT: ClassVar[bool] = True

    @classmethod
    def get_hidden_region(cls, inputs: Sequence[SSAValue], outputs: Sequence[SSAValue]) -> Region:
        return MatmulOp.get_hidden_region(inputs, outputs)

    def get_default_indexing_maps(self) -> Sequence[AffineMap]:
        b, i, j, k = map(AffineDimExpr, range(4))
        return [AffineMap(4, 0, results) for results in ((b, i, k), (b, k, j), (b, i, j))]

    def get_iterator_types(self) -> ArrayAttr[IteratorTypeAttr]:
        return ArrayAttr([*[IteratorTypeAttr.parallel()] * 3, IteratorTypeAttr.reduction()])


def extend_factors(op: Operation) -> None:
    """Add the casts that xDSL leaves out of a contraction whose inputs are narrower than its result."""
    if not isinstance(op, MatmulOp | BatchMatmulOp | ConvOperation) or len(op.body.block.args) != 3:
        return
    *narrow, wide = types = op.body.block.arg_types
    if all(type == wide for type in narrow):
        return
    is_float = isinstance(wide, AnyFloat)
    extend, multiply, add = (
        (arith.ExtFOp, arith.MulfOp, arith.AddfOp)
        if is_float
        else (arith.ExtSIOp, arith.MuliOp, arith.AddiOp)
    )
    block = Block(arg_types=types)
    with ImplicitBuilder(block) as (left, right, total):
        left_factor, right_factor = [
            x if x.type == wide else extend.create(operands=[x], result_types=[wide]).results[0]
            for x in (left, right)
        ]
        YieldOp(add(multiply(left_factor, right_factor), total))
    op.body.detach_block(0)
    op.body.add_block(block)
