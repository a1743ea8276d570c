// RUN: distir-opt %s | filecheck %s --check-prefix=PIR
// RUN: distir-opt %s -t mlir | xdsl-opt | filecheck %s

!rows = !pd_dist.tensor<8x?xf32, mesh[dp=2, tp=2], [S[0], R]>
!nested = !pd_dist.tensor<8x?xf32, mesh[2, 2] of [3, 2, 1, 0], [S[0]@1, S[0]@0]>
!pending = !pd_dist.tensor<4x?xf32, mesh[2, 2], [R, P(max)]>
!first = !pd_dist.tensor<4x?xf32, mesh[1, 2], [R, R]>
!second = !pd_dist.tensor<4x?xf32, mesh[1, 2] of [2, 3], [R, R]>

%x = "pd_op.data"() {name = "x"} : () -> tensor<8x?xf32>
%t = "pd_op.tanh"(%x) : (tensor<8x?xf32>) -> tensor<8x?xf32>

// CHECK: dist_op.shard_tensor %t : tensor<8x?xf32> -> !pd_dist.tensor<8x?xf32, mesh[dp=2, tp=2], [S[0], R]>
// PIR: "dist_op.shard_tensor" (%1) {} : (tensor<8x-1xf32>) -> pd_dist.tensor<8x-1xf32, mesh_shape:[2,2],process_ids:[0,1,2,3],dims_mappings:[0,-1], placements:[Shard(dim=0), Replicate()]>
%rows = "dist_op.shard_tensor"(%t) : (tensor<8x?xf32>) -> !rows

// CHECK: -> !pd_dist.tensor<8x?xf32, mesh[2, 2] of [3, 2, 1, 0], [S[0]@1, S[0]@0]>
// PIR: process_ids:[3,2,1,0],dims_mappings:[1,-1], placements:[Shard(dim=0, shard_order=1), Shard(dim=0, shard_order=0)]>
%nested = "dist_op.reshard"(%rows) : (!rows) -> !nested

// CHECK: dist_op.dtensor_from_local %local {{.*}} mesh[2, 2], [R, P(max)]>
// PIR: "dist_op.dtensor_from_local" {{.*}} partial(1,MAX), placements:[Replicate(), Partial(reduce_type=MAX)]>
%local = "dist_op.dtensor_to_local"(%rows) : (!rows) -> tensor<4x?xf32>
%pending = "dist_op.dtensor_from_local"(%local) : (tensor<4x?xf32>) -> !pending

// CHECK: dist_op.moe_global_mesh_tensor %a, %b
// PIR: "dist_op.moe_global_mesh_tensor" (%6, %7)
%a, %b = "dist_op.moe_sub_mesh_tensors"(%rows) : (!rows) -> (!first, !second)
%whole = "dist_op.moe_global_mesh_tensor"(%a, %b) : (!first, !second) -> !rows

// CHECK: {x_placements = [#pd_dist.placement<Shard(dim=0)>, #pd_dist.placement<Replicate()>]}
// PIR: {x_placements:[Shard(dim=0), Replicate()]}
%flat = "dist_op.dist_reshape"(%whole) {x_placements = [#pd_dist.placement<Shard(dim=0)>, #pd_dist.placement<Replicate()>]} : (!rows) -> !pd_dist.tensor<?xf32, mesh[4], [S[0]]>
