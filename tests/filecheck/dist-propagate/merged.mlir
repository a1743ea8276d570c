// Ops on a merged dimension take it parted, and a rank's program has them between local reshapes.
// RUN: distir-opt %s -p dist-propagate,dist-propagate -t mlir | filecheck %s
// RUN: distir-opt %s -p dist-propagate,dist-box,dist-lower -t mlir | filecheck %s --check-prefix RANK

// CHECK-LABEL: @a_flattened_layer(
// CHECK-NEXT: %m = "prim.merged.pd_op.matmul"(%x, %w) {merged = "a_,->a_", parts = #pir.value<[{{\[8,6\]}}]>}
// CHECK-NEXT: %r = "prim.merged.pd_op.leaky_relu"(%m)
// CHECK-NEXT: func.return %r

// RANK: "pd_op.reshape"(%x, {{.*}} -> tensor<12x4xf32>
// RANK-NEXT: "pd_op.matmul"
// RANK-NEXT: "pd_op.leaky_relu"({{.*}}) {negative_slope = 5.000000e-01 : f32}
// RANK-NEXT: "pd_op.full_int_array"
// RANK-NEXT: "pd_op.reshape"{{.*}} -> tensor<4x3x4xf32>
// RANK-NEXT: func.return
#mesh = #pd_dist.mesh<[2, 2]>
!rows = !pd_dist.tensor<8x6x4xf32, #mesh, [S[0], S[1]]>
func.func @a_flattened_layer(%x: !rows, %w: tensor<4x4xf32>) -> !rows {
  %flat = "pd_op.flatten"(%x) {start_axis = 0, stop_axis = 1} : (!rows) -> tensor<48x4xf32>
  %m = "pd_op.matmul"(%flat, %w) : (tensor<48x4xf32>, tensor<4x4xf32>) -> tensor<48x4xf32>
  %r = "pd_op.leaky_relu"(%m) {negative_slope = 0.5 : f32} : (tensor<48x4xf32>) -> tensor<48x4xf32>
  %shape = "pd_op.full_int_array"() {value = [8, 6, 4], dtype = "int64"} : () -> tensor<3xi64>
  %p = "pd_op.reshape"(%r, %shape) : (tensor<48x4xf32>, tensor<3xi64>) -> tensor<8x6x4xf32>
  %y = dist_op.shard_tensor %p : tensor<8x6x4xf32> -> !rows
  func.return %y : !rows
}
