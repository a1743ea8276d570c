"""The `dist_op` dialect. The target mesh and layout of each op are in its result type."""

from collections.abc import Sequence

from xdsl.ir import Operation, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    operand_def,
    result_def,
    var_operand_def,
    var_result_def,
)

from distir.dialects.attributes import OpDist, value_of
from distir.dialects.checks import (
    described,
    layout_of,
    pairs,
    require,
    require_tensor,
    string,
    tensors,
)
from distir.layout import DYNAMIC, Layout, Shard, Tensor, chunk
from distir.layout.tensor import shapes_agree


class _UnaryOp(IRDLOperation):
    input = operand_def()
    result = result_def()


class _RelayoutOp(_UnaryOp):
    def verify_(self) -> None:
        layout_of(self.result, "result")
        ((source, target),) = pairs(self)
        require_tensor(target, source.shape, source.dtype, "result")


@irdl_op_definition
class ShardTensorOp(_RelayoutOp):
    """Gives a value, an input or a computed one, its first layout."""

    name = "dist_op.shard_tensor"


@irdl_op_definition
class ReshardOp(_RelayoutOp):
    """The same value in another layout, maybe on another mesh."""

    name = "dist_op.reshard"


@irdl_op_definition
class DtensorFromLocalOp(_UnaryOp):
    """Takes each rank's tensor as its shard of a global one."""

    name = "dist_op.dtensor_from_local"

    def verify_(self) -> None:
        ((local, whole),) = pairs(self)
        shape = layout_of(self.result, "result").local_shape(whole.shape)
        require_tensor(local, shape, whole.dtype, "local operand")


@irdl_op_definition
class DtensorToLocalOp(_UnaryOp):
    """Each rank's shard as a tensor of its own."""

    name = "dist_op.dtensor_to_local"

    def verify_(self) -> None:
        ((whole, local),) = pairs(self)
        shape = layout_of(self.input, "operand").local_shape(whole.shape)
        require_tensor(local, shape, whole.dtype, "local result")


@irdl_op_definition
class DistReshapeOp(_UnaryOp):
    """Reshapes each shard in place. Paddle leaves it, with plain types, in per-rank programs."""

    name = "dist_op.dist_reshape"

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

    def verify_(self) -> None:
        string(self, "kind")
        for source, target in pairs(self):
            require_tensor(target, source.shape, source.dtype, "result")
        for operand, result in zip(self.inputs, self.outputs):
            layout_of(operand, "operand")
            layout_of(result, "result")


OPS: tuple[type[Operation], ...] = (
    ShardTensorOp, ReshardOp, DtensorFromLocalOp, DtensorToLocalOp, DistReshapeOp,
    MoeSubMeshTensorsOp, MoeGlobalMeshTensorOp, StepOp,
)  # fmt: skip
