// A step must do what its kind says.
// RUN: distir-opt %s --split-input-file --verify-diagnostics -t mlir | filecheck %s

// CHECK: dist_op.step: the kind must be one of relabel, slice, {{.*}}not 'banana'
#mesh = #pd_dist.mesh<[2]>
func.func @unknown_kind(%x: !pd_dist.tensor<8xf32, #mesh, [P]>) -> !pd_dist.tensor<8xf32, #mesh, [R]> {
  %r = dist_op.step %x {kind = "banana"} : (!pd_dist.tensor<8xf32, #mesh, [P]>) -> !pd_dist.tensor<8xf32, #mesh, [R]>
  func.return %r : !pd_dist.tensor<8xf32, #mesh, [R]>
}

// -----
// CHECK: relabel does not lead from [P] to [R]: it leaves every rank with the data that it has
#mesh = #pd_dist.mesh<[2]>
func.func @relabel_hides_a_sum(%x: !pd_dist.tensor<8xf32, #mesh, [P]>) -> !pd_dist.tensor<8xf32, #mesh, [R]> {
  %r = dist_op.step %x {kind = "relabel"} : (!pd_dist.tensor<8xf32, #mesh, [P]>) -> !pd_dist.tensor<8xf32, #mesh, [R]>
  func.return %r : !pd_dist.tensor<8xf32, #mesh, [R]>
}

// -----
// CHECK: relabel does not lead from [S[0], R] to [R, S[0]]
#mesh = #pd_dist.mesh<[2, 2]>
func.func @relabel_moves_a_dynamic_split(%x: !pd_dist.tensor<?xf32, #mesh, [S[0], R]>) -> !pd_dist.tensor<?xf32, #mesh, [R, S[0]]> {
  %r = dist_op.step %x {kind = "relabel"} : (!pd_dist.tensor<?xf32, #mesh, [S[0], R]>) -> !pd_dist.tensor<?xf32, #mesh, [R, S[0]]>
  func.return %r : !pd_dist.tensor<?xf32, #mesh, [R, S[0]]>
}

// -----
// CHECK: slice does not lead from [S[0]] to [S[1]]
#mesh = #pd_dist.mesh<[2]>
func.func @slice_lacks_data(%x: !pd_dist.tensor<8x8xf32, #mesh, [S[0]]>) -> !pd_dist.tensor<8x8xf32, #mesh, [S[1]]> {
  %r = dist_op.step %x {kind = "slice"} : (!pd_dist.tensor<8x8xf32, #mesh, [S[0]]>) -> !pd_dist.tensor<8x8xf32, #mesh, [S[1]]>
  func.return %r : !pd_dist.tensor<8x8xf32, #mesh, [S[1]]>
}

// -----
// CHECK: partial does not lead from [P] to [P(max)]
#mesh = #pd_dist.mesh<[2]>
func.func @partial_changes_the_reduction(%x: !pd_dist.tensor<8xf32, #mesh, [P]>) -> !pd_dist.tensor<8xf32, #mesh, [P(max)]> {
  %r = dist_op.step %x {kind = "partial"} : (!pd_dist.tensor<8xf32, #mesh, [P]>) -> !pd_dist.tensor<8xf32, #mesh, [P(max)]>
  func.return %r : !pd_dist.tensor<8xf32, #mesh, [P(max)]>
}

// -----
// CHECK: partial does not lead from [S[0]] to [P(max)]
#mesh = #pd_dist.mesh<[2]>
func.func @partial_pads_a_maximum(%x: !pd_dist.tensor<8xf32, #mesh, [S[0]]>) -> !pd_dist.tensor<8xf32, #mesh, [P(max)]> {
  %r = dist_op.step %x {kind = "partial"} : (!pd_dist.tensor<8xf32, #mesh, [S[0]]>) -> !pd_dist.tensor<8xf32, #mesh, [P(max)]>
  func.return %r : !pd_dist.tensor<8xf32, #mesh, [P(max)]>
}

// -----
// CHECK: all_reduce does not lead from [R] to [R]
#mesh = #pd_dist.mesh<[2]>
func.func @all_reduce_of_nothing(%x: !pd_dist.tensor<8xf32, #mesh, [R]>) -> !pd_dist.tensor<8xf32, #mesh, [R]> {
  %r = dist_op.step %x {kind = "all_reduce"} : (!pd_dist.tensor<8xf32, #mesh, [R]>) -> !pd_dist.tensor<8xf32, #mesh, [R]>
  func.return %r : !pd_dist.tensor<8xf32, #mesh, [R]>
}

// -----
// CHECK: all_reduce does not lead from [P] to [S[0]]
#mesh = #pd_dist.mesh<[2]>
func.func @all_reduce_splits(%x: !pd_dist.tensor<8xf32, #mesh, [P]>) -> !pd_dist.tensor<8xf32, #mesh, [S[0]]> {
  %r = dist_op.step %x {kind = "all_reduce"} : (!pd_dist.tensor<8xf32, #mesh, [P]>) -> !pd_dist.tensor<8xf32, #mesh, [S[0]]>
  func.return %r : !pd_dist.tensor<8xf32, #mesh, [S[0]]>
}

// -----
// CHECK: all_reduce does not lead from [P, P(max)] to [R, P(max)]
#mesh = #pd_dist.mesh<[2, 2]>
func.func @all_reduce_out_of_turn(%x: !pd_dist.tensor<8xf32, #mesh, [P, P(max)]>) -> !pd_dist.tensor<8xf32, #mesh, [R, P(max)]> {
  %r = dist_op.step %x {kind = "all_reduce"} : (!pd_dist.tensor<8xf32, #mesh, [P, P(max)]>) -> !pd_dist.tensor<8xf32, #mesh, [R, P(max)]>
  func.return %r : !pd_dist.tensor<8xf32, #mesh, [R, P(max)]>
}

// -----
// CHECK: all_reduce stays on one mesh
#mesh = #pd_dist.mesh<[2]>
#mesh1 = #pd_dist.mesh<[2] of [2, 3]>
func.func @all_reduce_between_meshes(%x: !pd_dist.tensor<8xf32, #mesh, [P]>) -> !pd_dist.tensor<8xf32, #mesh1, [R]> {
  %r = dist_op.step %x {kind = "all_reduce"} : (!pd_dist.tensor<8xf32, #mesh, [P]>) -> !pd_dist.tensor<8xf32, #mesh1, [R]>
  func.return %r : !pd_dist.tensor<8xf32, #mesh1, [R]>
}

// -----
// CHECK: reduce_scatter does not lead from [P, R] to [R, S[0]]
#mesh = #pd_dist.mesh<[2, 2]>
func.func @reduce_scatter_along_another_axis(%x: !pd_dist.tensor<8xf32, #mesh, [P, R]>) -> !pd_dist.tensor<8xf32, #mesh, [R, S[0]]> {
  %r = dist_op.step %x {kind = "reduce_scatter"} : (!pd_dist.tensor<8xf32, #mesh, [P, R]>) -> !pd_dist.tensor<8xf32, #mesh, [R, S[0]]>
  func.return %r : !pd_dist.tensor<8xf32, #mesh, [R, S[0]]>
}

// -----
// CHECK: all_gather does not lead from [S[0], S[0]] to [R, S[0]]
#mesh = #pd_dist.mesh<[2, 2]>
func.func @all_gather_of_an_outer_split(%x: !pd_dist.tensor<8xf32, #mesh, [S[0], S[0]]>) -> !pd_dist.tensor<8xf32, #mesh, [R, S[0]]> {
  %r = dist_op.step %x {kind = "all_gather"} : (!pd_dist.tensor<8xf32, #mesh, [S[0], S[0]]>) -> !pd_dist.tensor<8xf32, #mesh, [R, S[0]]>
  func.return %r : !pd_dist.tensor<8xf32, #mesh, [R, S[0]]>
}

// -----
// CHECK: all_to_all does not lead from [S[0]] to [R]
#mesh = #pd_dist.mesh<[2]>
func.func @all_to_all_that_gathers(%x: !pd_dist.tensor<8x8xf32, #mesh, [S[0]]>) -> !pd_dist.tensor<8x8xf32, #mesh, [R]> {
  %r = dist_op.step %x {kind = "all_to_all"} : (!pd_dist.tensor<8x8xf32, #mesh, [S[0]]>) -> !pd_dist.tensor<8x8xf32, #mesh, [R]>
  func.return %r : !pd_dist.tensor<8x8xf32, #mesh, [R]>
}

// -----
// CHECK: broadcast does not lead from [R] to [R]
#mesh = #pd_dist.mesh<[2]>
#mesh1 = #pd_dist.mesh<[2] of [2, 3]>
func.func @broadcast_from_two_ranks(%x: !pd_dist.tensor<8xf32, #mesh, [R]>) -> !pd_dist.tensor<8xf32, #mesh1, [R]> {
  %r = dist_op.step %x {kind = "broadcast"} : (!pd_dist.tensor<8xf32, #mesh, [R]>) -> !pd_dist.tensor<8xf32, #mesh1, [R]>
  func.return %r : !pd_dist.tensor<8xf32, #mesh1, [R]>
}

// -----
// CHECK: send does not lead from [S[0]] to [S[1]]
#mesh = #pd_dist.mesh<[2]>
#mesh1 = #pd_dist.mesh<[2] of [2, 3]>
func.func @send_of_other_shards(%x: !pd_dist.tensor<8x8xf32, #mesh, [S[0]]>) -> !pd_dist.tensor<8x8xf32, #mesh1, [S[1]]> {
  %r = dist_op.step %x {kind = "send"} : (!pd_dist.tensor<8x8xf32, #mesh, [S[0]]>) -> !pd_dist.tensor<8x8xf32, #mesh1, [S[1]]>
  func.return %r : !pd_dist.tensor<8x8xf32, #mesh1, [S[1]]>
}

// -----
// CHECK: exchange does not lead from [P] to [R]
#mesh = #pd_dist.mesh<[2]>
#mesh1 = #pd_dist.mesh<[2] of [2, 3]>
func.func @exchange_drops_a_sum(%x: !pd_dist.tensor<8xf32, #mesh, [P]>) -> !pd_dist.tensor<8xf32, #mesh1, [R]> {
  %r = dist_op.step %x {kind = "exchange"} : (!pd_dist.tensor<8xf32, #mesh, [P]>) -> !pd_dist.tensor<8xf32, #mesh1, [R]>
  func.return %r : !pd_dist.tensor<8xf32, #mesh1, [R]>
}

// -----
// CHECK: the operand must be a distributed tensor
#mesh = #pd_dist.mesh<[2]>
func.func @plain_operand(%x: tensor<8xf32>) -> !pd_dist.tensor<8xf32, #mesh, [S[0]]> {
  %r = dist_op.step %x {kind = "slice"} : (tensor<8xf32>) -> !pd_dist.tensor<8xf32, #mesh, [S[0]]>
  func.return %r : !pd_dist.tensor<8xf32, #mesh, [S[0]]>
}

// -----
// CHECK: only collectives of one group, reduction and dtype can share a step
#mesh = #pd_dist.mesh<[2, 2]>
func.func @fused_steps_of_two_groups(%x: !pd_dist.tensor<8xf32, #mesh, [P, R]>, %y: !pd_dist.tensor<8xf32, #mesh, [R, P]>) -> !pd_dist.tensor<8xf32, #mesh, [R, R]> {
  %r, %s = dist_op.step %x, %y {kind = "all_reduce"} : (!pd_dist.tensor<8xf32, #mesh, [P, R]>, !pd_dist.tensor<8xf32, #mesh, [R, P]>) -> (!pd_dist.tensor<8xf32, #mesh, [R, R]>, !pd_dist.tensor<8xf32, #mesh, [R, R]>)
  func.return %r : !pd_dist.tensor<8xf32, #mesh, [R, R]>
}
