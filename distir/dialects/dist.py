"""The `dist_op` dialect. The target mesh and layout of each op are in its result type."""

from collections.abc import Sequence

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    attr_def,
    irdl_op_definition,
    operand_def,
    opt_attr_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern
from xdsl.traits import HasCanonicalizationPatternsTrait, is_side_effect_free
from xdsl.utils.exceptions import VerifyException

from distir.dialects.attributes import OpDist, value_of
from distir.dialects.checks import (
    described,
    is_async,
    layout_of,
    pairs,
    require,
    require_tensor,
    require_waits,
    tensors,
)
from distir.dialects.declared import FUNCTIONAL
from distir.dialects.effects import PureUnlessOverwritten
from distir.dialects.types import tensor_type
from distir.layout import DYNAMIC, Layout, Shard, Tensor, chunk
from distir.layout.tensor import shapes_agree
from distir.planning.step import LOCAL_KINDS, Step, fusion_key


class _UnaryOp(IRDLOperation):
    input = operand_def()
    result = result_def()
    assembly_format = "$input attr-dict `:` type($input) `->` type($result)"

    def __init__(self, input: SSAValue, result_type: Attribute) -> None:
        super().__init__(operands=[input], result_types=[result_type])


class _RelayoutOp(_UnaryOp):
    def __init__(self, input: SSAValue, layout: Layout) -> None:
        super().__init__(input, _laid_out(input, layout))

    def verify_(self) -> None:
        layout_of(self.result, "result")
        ((source, target),) = pairs(self)
        require_tensor(target, source.shape, source.dtype, "result")


def _laid_out(value: SSAValue, layout: Layout) -> Attribute:
    tensor = described(value)[0]
    return tensor_type(tensor.shape, tensor.dtype, layout)


@irdl_op_definition
class ShardTensorOp(_RelayoutOp):
    """Gives a value, an input or a computed one, its first layout."""

    name = "dist_op.shard_tensor"
    traits = traits_def(PureUnlessOverwritten())


class _ReshardPatterns(HasCanonicalizationPatternsTrait):
    @classmethod
    def get_canonicalization_patterns(cls) -> tuple[RewritePattern, ...]:
        return (RemoveNeedlessReshard(),)


@irdl_op_definition
class ReshardOp(_RelayoutOp):
    """The same value in another layout, maybe on another mesh."""

    name = "dist_op.reshard"
    traits = traits_def(PureUnlessOverwritten(), _ReshardPatterns())


class RemoveNeedlessReshard(RewritePattern):
    """Removes a reshard that changes nothing, or that undoes the reshard before it."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: ReshardOp, rewriter: PatternRewriter, /) -> None:
        source, involved = op.input, [op]
        if source.type != op.result.type and isinstance(earlier := source.owner, ReshardOp):
            # The terms of a pending reduction would not come back as they were.
            if layout_of(op.result, "result").pending:
                return
            source, involved = earlier.input, [op, earlier]
        if source.type == op.result.type and all(map(is_side_effect_free, involved)):
            rewriter.replace(op, [], [source])


@irdl_op_definition
class DtensorFromLocalOp(_UnaryOp):
    """Takes each rank's tensor as its shard of a global one."""

    name = "dist_op.dtensor_from_local"
    traits = traits_def(PureUnlessOverwritten())

    def verify_(self) -> None:
        ((local, whole),) = pairs(self)
        shape = layout_of(self.result, "result").local_shape(whole.shape)
        require_tensor(local, shape, whole.dtype, "local operand")


@irdl_op_definition
class DtensorToLocalOp(_UnaryOp):
    """Each rank's shard as a tensor of its own."""

    name = "dist_op.dtensor_to_local"
    traits = traits_def(PureUnlessOverwritten())

    def verify_(self) -> None:
        ((whole, local),) = pairs(self)
        shape = layout_of(self.input, "operand").local_shape(whole.shape)
        require_tensor(local, shape, whole.dtype, "local result")


@irdl_op_definition
class DistReshapeOp(_UnaryOp):
    """Reshapes each shard in place. Paddle leaves it, with plain types, in per-rank programs."""

    name = "dist_op.dist_reshape"
    x_placements = opt_attr_def()
    out_placements = opt_attr_def()
    traits = traits_def(PureUnlessOverwritten())

    def verify_(self) -> None:
        (source, before), (target, after) = described(self.input), described(self.result)
        known = DYNAMIC not in source.shape + target.shape
        same = source.dtype == target.dtype and not (known and source.size != target.size)
        require(same, f"cannot reshape {source} to {target}")
        if before and after:
            require(set(before.mesh.ids) == set(after.mesh.ids), "both meshes must hold the same ranks")
        for name, layout in ("x_placements", before), ("out_placements", after):
            if layout and name in self.attributes:
                placements = value_of(self.attributes[name])
                fits = isinstance(placements, tuple) and len(placements) == layout.mesh.ndim
                require(fits, f"{name} must have a placement for each of {layout.mesh.ndim} mesh axes")


@irdl_op_definition
class MoeSubMeshTensorsOp(IRDLOperation):
    """Cuts the mesh along one axis, and gives what each sub-mesh holds."""

    name = "dist_op.moe_sub_mesh_tensors"
    input = operand_def()
    outputs = var_result_def()
    traits = traits_def(PureUnlessOverwritten())
    assembly_format = f"$input {FUNCTIONAL}"

    def __init__(self, input: SSAValue, result_types: Sequence[Attribute]) -> None:
        super().__init__(operands=[input], result_types=[result_types])

    def verify_(self) -> None:
        # As with any op, the layout that this one wants may differ from its operand's.
        dist = value_of(self.attributes["op_dist_attr"]) if "op_dist_attr" in self.attributes else None
        wanted = dist.operands[0] if isinstance(dist, OpDist) and dist.operands else None
        layout = wanted if isinstance(wanted, Layout) else layout_of(self.input, "operand")
        _require_parts(described(self.input)[0], layout, self.outputs, "result")


@irdl_op_definition
class MoeGlobalMeshTensorOp(IRDLOperation):
    """Joins one tensor from each sub-mesh into a tensor on the whole mesh."""

    name = "dist_op.moe_global_mesh_tensor"
    inputs = var_operand_def()
    result = result_def()
    traits = traits_def(PureUnlessOverwritten())
    assembly_format = f"$inputs {FUNCTIONAL}"

    def __init__(self, inputs: Sequence[SSAValue], result_type: Attribute) -> None:
        super().__init__(operands=[inputs], result_types=[result_type])

    def verify_(self) -> None:
        _require_parts(described(self.result)[0], layout_of(self.result, "result"), self.inputs, "operand")


def _require_parts(whole: Tensor, layout: Layout, parts: Sequence[SSAValue], role: str) -> None:
    """The parts must lie on the slices of the mesh along one axis, and have their shards' shapes."""
    require(len(layout.dims) == whole.ndim, f"the layout {layout} does not fit {whole}")
    mesh, layouts = layout.mesh, [layout_of(part, role) for part in parts]
    found = [part.mesh.ids for part in layouts]
    axes = [
        axis
        for axis, size in enumerate(mesh.shape)
        if size == len(parts) and found == [tuple(mesh.grid.take(i, axis).ravel()) for i in range(size)]
    ]
    require(axes, f"the {role}s must lie, in order, on the slices of {mesh!r:.200} along one axis")
    placement = layout.placements[axes[0]]
    for index, (part, own) in enumerate(zip(tensors(parts), layouts)):
        shape = list(whole.shape)
        if isinstance(placement, Shard) and (extent := shape[placement.dim]) != DYNAMIC:
            shape[placement.dim] = -(-extent // len(parts))  # Paddle gives short parts this too
            if not shapes_agree(part.shape, tuple(shape)):
                start, stop = chunk(0, extent, len(parts), index)
                shape[placement.dim] = stop - start
        require_tensor(part, tuple(shape), whole.dtype, f"{role} {index}")
        if role == "result" and len(axes) == 1 and own.mesh.ndim == mesh.ndim:
            others = [
                (a, b) for i, (a, b) in enumerate(zip(own.placements, layout.placements)) if i != axes[0]
            ]
            require(
                all(a == b for a, b in others), f"result {index} is placed [{own}], the operand [{layout}]"
            )


@irdl_op_definition
class StepOp(IRDLOperation):
    """One primitive step of a reshard, for one tensor or for several that travel together."""

    name = "dist_op.step"
    inputs = var_operand_def()
    outputs = var_result_def()
    kind = attr_def(StringAttr)
    traits = traits_def(PureUnlessOverwritten())
    assembly_format = f"$inputs {FUNCTIONAL}"

    def __init__(self, kind: str, inputs: Sequence[SSAValue], layouts: Sequence[Layout]) -> None:
        types = list(map(_laid_out, inputs, layouts))
        super().__init__(operands=[inputs], result_types=[types], attributes={"kind": StringAttr(kind)})

    def verify_(self) -> None:
        from distir.planning.step_rules import step_fault  # late, as it loads NumPy

        keys = []
        for (source, target), operand, result in zip(pairs(self), self.inputs, self.outputs):
            require_tensor(target, source.shape, source.dtype, "result")
            step = Step(self.kind.data, layout_of(operand, "operand"), layout_of(result, "result"))
            if fault := step_fault(step, target):
                raise VerifyException(fault)
            keys.append(fusion_key(step, target))
        can_share = keys[0] is not None and len(set(keys)) == 1
        require(
            len(keys) == 1 or can_share, "only collectives of one group, reduction and dtype can share a step"
        )
        require(not is_async(self) or self.kind.data not in LOCAL_KINDS, "a local step cannot be async")
        require_waits(self)


OPS: tuple[type[Operation], ...] = (
    ShardTensorOp, ReshardOp, DtensorFromLocalOp, DtensorToLocalOp, DistReshapeOp,
    MoeSubMeshTensorsOp, MoeGlobalMeshTensorOp, StepOp,
)  # fmt: skip
