// RUN: distir-opt %s --split-input-file --verify-diagnostics | filecheck %s

// CHECK: dist_op.shard_tensor: the result must be 4xfloat32, not 8xfloat32
{
    (%0) = "test.source" () {} : () -> tensor<4xf32>
    (%1) = "dist_op.shard_tensor" (%0) {} : (tensor<4xf32>) -> pd_dist.tensor<8xf32, mesh_shape:[2],process_ids:[0,1],dims_mappings:[0]>
}

// -----
// CHECK: dist_op.shard_tensor: the result must be a distributed tensor
{
    (%0) = "test.source" () {} : () -> tensor<4xf32>
    (%1) = "dist_op.shard_tensor" (%0) {} : (tensor<4xf32>) -> tensor<4xf32>
}

// -----
// CHECK: dist_op.reshard: the result must be 4xfloat32, not 4xfloat16
{
    (%0) = "test.source" () {} : () -> pd_dist.tensor<4xf32, mesh_shape:[2],process_ids:[0,1],dims_mappings:[-1]>
    (%1) = "dist_op.reshard" (%0) {} : (pd_dist.tensor<4xf32, mesh_shape:[2],process_ids:[0,1],dims_mappings:[-1]>) -> pd_dist.tensor<4xf16, mesh_shape:[2],process_ids:[0,1],dims_mappings:[0]>
}

// -----
// CHECK: dist_op.dtensor_from_local: the local operand must be 2xfloat32, not 4xfloat32
{
    (%0) = "test.source" () {} : () -> tensor<4xf32>
    (%1) = "dist_op.dtensor_from_local" (%0) {} : (tensor<4xf32>) -> pd_dist.tensor<4xf32, mesh_shape:[2],process_ids:[0,1],dims_mappings:[0]>
}

// -----
// CHECK: dist_op.dtensor_to_local: the local result must be 4xfloat32, not 2xfloat32
{
    (%0) = "test.source" () {} : () -> pd_dist.tensor<4xf32, mesh_shape:[2],process_ids:[0,1],dims_mappings:[-1]>
    (%1) = "dist_op.dtensor_to_local" (%0) {} : (pd_dist.tensor<4xf32, mesh_shape:[2],process_ids:[0,1],dims_mappings:[-1]>) -> tensor<2xf32>
}

// -----
// CHECK: dist_op.dist_reshape: cannot reshape 4xfloat32 to 2x3xfloat32
{
    (%0) = "test.source" () {} : () -> pd_dist.tensor<4xf32, mesh_shape:[2],process_ids:[0,1],dims_mappings:[-1]>
    (%1) = "dist_op.dist_reshape" (%0) {} : (pd_dist.tensor<4xf32, mesh_shape:[2],process_ids:[0,1],dims_mappings:[-1]>) -> pd_dist.tensor<2x3xf32, mesh_shape:[2],process_ids:[0,1],dims_mappings:[-1,-1]>
}

// -----
// CHECK: dist_op.dist_reshape: both meshes must hold the same ranks
{
    (%0) = "test.source" () {} : () -> pd_dist.tensor<4xf32, mesh_shape:[2],process_ids:[0,1],dims_mappings:[-1]>
    (%1) = "dist_op.dist_reshape" (%0) {} : (pd_dist.tensor<4xf32, mesh_shape:[2],process_ids:[0,1],dims_mappings:[-1]>) -> pd_dist.tensor<4xf32, mesh_shape:[1],process_ids:[0],dims_mappings:[-1]>
}

// -----
// CHECK: dist_op.moe_sub_mesh_tensors: the results must lie, in order, on the slices of
{
    (%0) = "test.source" () {} : () -> pd_dist.tensor<4xf32, mesh_shape:[2],process_ids:[0,1],dims_mappings:[0]>
    (%1, %2) = "dist_op.moe_sub_mesh_tensors" (%0) {} : (pd_dist.tensor<4xf32, mesh_shape:[2],process_ids:[0,1],dims_mappings:[0]>) -> pd_dist.tensor<2xf32, mesh_shape:[1],process_ids:[1],dims_mappings:[-1]>, pd_dist.tensor<2xf32, mesh_shape:[1],process_ids:[0],dims_mappings:[-1]>
}

// -----
// CHECK: dist_op.moe_global_mesh_tensor: the operand 1 must be 2xfloat32, not 3xfloat32
{
    (%0, %1) = "test.source" () {} : () -> pd_dist.tensor<2xf32, mesh_shape:[1],process_ids:[0],dims_mappings:[-1]>, pd_dist.tensor<3xf32, mesh_shape:[1],process_ids:[1],dims_mappings:[-1]>
    (%2) = "dist_op.moe_global_mesh_tensor" (%0, %1) {} : (pd_dist.tensor<2xf32, mesh_shape:[1],process_ids:[0],dims_mappings:[-1]>, pd_dist.tensor<3xf32, mesh_shape:[1],process_ids:[1],dims_mappings:[-1]>) -> pd_dist.tensor<4xf32, mesh_shape:[2],process_ids:[0,1],dims_mappings:[0]>
}

// -----
// CHECK: dist_op.step: attribute 'kind' expected
{
    (%0) = "test.source" () {} : () -> pd_dist.tensor<4xf32, mesh_shape:[2],process_ids:[0,1],dims_mappings:[-1]>
    (%1) = "dist_op.step" (%0) {} : (pd_dist.tensor<4xf32, mesh_shape:[2],process_ids:[0,1],dims_mappings:[-1]>) -> pd_dist.tensor<4xf32, mesh_shape:[2],process_ids:[0,1],dims_mappings:[-1]>
}

// -----
// CHECK: dist_op.step: needs one result for each operand
{
    (%0) = "test.source" () {} : () -> pd_dist.tensor<4xf32, mesh_shape:[2],process_ids:[0,1],dims_mappings:[-1]>
    () = "dist_op.step" (%0) {kind:"slice"} : (pd_dist.tensor<4xf32, mesh_shape:[2],process_ids:[0,1],dims_mappings:[-1]>) ->
}
