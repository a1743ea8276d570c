// With strict=true, only what is written may travel.
// RUN: distir-opt %s --split-input-file --verify-diagnostics -p 'dist-propagate{strict=true}' -t mlir | filecheck %s

// CHECK: pd_op.tanh needs communication that is not written as a reshard
#mesh = #pd_dist.mesh<[2]>
func.func @unwritten_collective(%x: !pd_dist.tensor<8xf32, #mesh, [P]>) -> tensor<8xf32> {
  %r = "pd_op.tanh"(%x) : (!pd_dist.tensor<8xf32, #mesh, [P]>) -> tensor<8xf32>
  func.return %r : tensor<8xf32>
}

// -----
// CHECK: acme.blend has no sharding rule
#mesh = #pd_dist.mesh<[2]>
func.func @op_without_a_rule(%x: !pd_dist.tensor<8xf32, #mesh, [R]>) -> tensor<8xf32> {
  %r = "acme.blend"(%x) : (!pd_dist.tensor<8xf32, #mesh, [R]>) -> tensor<8xf32>
  func.return %r : tensor<8xf32>
}

// -----
// CHECK: dist_op.step belongs to a program that is already partitioned
#mesh = #pd_dist.mesh<[2]>
func.func @already_boxed(%x: !pd_dist.tensor<8xf32, #mesh, [P]>) -> !pd_dist.tensor<8xf32, #mesh, [R]> {
  %r = dist_op.step %x {kind = "all_reduce"} : (!pd_dist.tensor<8xf32, #mesh, [P]>) -> !pd_dist.tensor<8xf32, #mesh, [R]>
  func.return %r : !pd_dist.tensor<8xf32, #mesh, [R]>
}
