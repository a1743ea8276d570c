// What a rank does by itself, before its prim ops are legalized.
// RUN: distir-opt %s --split-input-file -p 'dist-box,dist-lower{rank=1 target=prim}' -t mlir | filecheck %s

// CHECK-LABEL: @chunk(
// CHECK-NEXT: "prim.chunk"(%x) {parts = #pir.value<[2]>, dims = #pir.value<[0]>, picks = #pir.value<[1]>}
#mesh = #pd_dist.mesh<[2]>
func.func @chunk(%x: !pd_dist.tensor<8x4xf32, #mesh, [R]>) -> !pd_dist.tensor<8x4xf32, #mesh, [S[0]]> {
  %r = dist_op.reshard %x : !pd_dist.tensor<8x4xf32, #mesh, [R]> -> !pd_dist.tensor<8x4xf32, #mesh, [S[0]]>
  func.return %r : !pd_dist.tensor<8x4xf32, #mesh, [S[0]]>
}

// -----
// CHECK-LABEL: @a_later_rank_holds_zeros(
// CHECK-NEXT: "prim.term"(%x) {keep = false, identity = #pir.value<0>}
#mesh = #pd_dist.mesh<[2]>
func.func @a_later_rank_holds_zeros(%x: !pd_dist.tensor<8xf32, #mesh, [R]>) -> !pd_dist.tensor<8xf32, #mesh, [P]> {
  %r = dist_op.reshard %x : !pd_dist.tensor<8xf32, #mesh, [R]> -> !pd_dist.tensor<8xf32, #mesh, [P]>
  func.return %r : !pd_dist.tensor<8xf32, #mesh, [P]>
}

// -----
// CHECK-LABEL: @a_later_rank_holds_ones(
// CHECK-NEXT: "prim.term"(%x) {keep = false, identity = #pir.value<1>}
#mesh = #pd_dist.mesh<[2]>
func.func @a_later_rank_holds_ones(%x: !pd_dist.tensor<8xf32, #mesh, [R]>) -> !pd_dist.tensor<8xf32, #mesh, [P(prod)]> {
  %r = dist_op.reshard %x : !pd_dist.tensor<8xf32, #mesh, [R]> -> !pd_dist.tensor<8xf32, #mesh, [P(prod)]>
  func.return %r : !pd_dist.tensor<8xf32, #mesh, [P(prod)]>
}

// -----
// CHECK-LABEL: @a_shard_is_padded(
// CHECK-NEXT: "prim.term"(%x) {keep = true{{.*}}starts = #pir.value<[-4]>
#mesh = #pd_dist.mesh<[2]>
func.func @a_shard_is_padded(%x: !pd_dist.tensor<8xf32, #mesh, [S[0]]>) -> !pd_dist.tensor<8xf32, #mesh, [P]> {
  %r = dist_op.reshard %x : !pd_dist.tensor<8xf32, #mesh, [S[0]]> -> !pd_dist.tensor<8xf32, #mesh, [P]>
  func.return %r : !pd_dist.tensor<8xf32, #mesh, [P]>
}

// -----
// CHECK-LABEL: @relabel(
// CHECK-NEXT: func.return %x
#mesh = #pd_dist.mesh<[4]>
#mesh1 = #pd_dist.mesh<[2, 2]>
func.func @relabel(%x: !pd_dist.tensor<8xf32, #mesh, [S[0]]>) -> !pd_dist.tensor<8xf32, #mesh1, [S[0], S[0]]> {
  %r = dist_op.reshard %x : !pd_dist.tensor<8xf32, #mesh, [S[0]]> -> !pd_dist.tensor<8xf32, #mesh1, [S[0], S[0]]>
  func.return %r : !pd_dist.tensor<8xf32, #mesh1, [S[0], S[0]]>
}

// -----
// CHECK-LABEL: @a_shape_operand_becomes_local(
// CHECK-NEXT: "pd_op.full_int_array"() {value = #pir.value<[4,2,3]>
// CHECK-NEXT: "pd_op.reshape"{{.*}}-> tensor<4x2x3xf32>
#mesh = #pd_dist.mesh<[2]>
func.func @a_shape_operand_becomes_local(%x: !pd_dist.tensor<8x6xf32, #mesh, [S[0]]>) -> !pd_dist.tensor<8x2x3xf32, #mesh, [S[0]]> {
  %c = "pd_op.full_int_array"() {value = [8, 2, 3], dtype = "int64"} : () -> !pd_dist.tensor<3xi64, #mesh, [R]>
  %r = "pd_op.reshape"(%x, %c) : (!pd_dist.tensor<8x6xf32, #mesh, [S[0]]>, !pd_dist.tensor<3xi64, #mesh, [R]>) -> !pd_dist.tensor<8x2x3xf32, #mesh, [S[0]]>
  func.return %r : !pd_dist.tensor<8x2x3xf32, #mesh, [S[0]]>
}

// -----
// CHECK-LABEL: @dynamic_sizes_that_must_agree_are_guarded(
// CHECK-NEXT: "prim.same_size"(%x, %y)
// CHECK-NEXT: "pd_op.add"
#mesh = #pd_dist.mesh<[2]>
func.func @dynamic_sizes_that_must_agree_are_guarded(%x: !pd_dist.tensor<?xf32, #mesh, [S[0]]>, %y: !pd_dist.tensor<?xf32, #mesh, [S[0]]>) -> !pd_dist.tensor<?xf32, #mesh, [S[0]]> {
  %r = "pd_op.add"(%x, %y) : (!pd_dist.tensor<?xf32, #mesh, [S[0]]>, !pd_dist.tensor<?xf32, #mesh, [S[0]]>) -> !pd_dist.tensor<?xf32, #mesh, [S[0]]>
  func.return %r : !pd_dist.tensor<?xf32, #mesh, [S[0]]>
}

// -----
// CHECK-LABEL: @sizes_that_provably_agree_are_not(
// CHECK-NOT: prim.same_size
#mesh = #pd_dist.mesh<[2]>
func.func @sizes_that_provably_agree_are_not(%x: !pd_dist.tensor<?xf32, #mesh, [S[0]]>) -> !pd_dist.tensor<?xf32, #mesh, [S[0]]> {
  %t = "pd_op.tanh"(%x) : (!pd_dist.tensor<?xf32, #mesh, [S[0]]>) -> !pd_dist.tensor<?xf32, #mesh, [S[0]]>
  %r = "pd_op.add"(%x, %t) : (!pd_dist.tensor<?xf32, #mesh, [S[0]]>, !pd_dist.tensor<?xf32, #mesh, [S[0]]>) -> !pd_dist.tensor<?xf32, #mesh, [S[0]]>
  func.return %r : !pd_dist.tensor<?xf32, #mesh, [S[0]]>
}

// -----
// CHECK-LABEL: @another_stage_is_left_out(
// CHECK-SAME: %x: tensor<8xf32>)
// CHECK-NEXT: "pd_op.tanh"
// CHECK-NEXT: func.return
#mesh = #pd_dist.mesh<[2]>
#mesh1 = #pd_dist.mesh<[2] of [2, 3]>
func.func @another_stage_is_left_out(%x: !pd_dist.tensor<8xf32, #mesh, [R]>, %y: !pd_dist.tensor<8xf32, #mesh1, [R]>) -> (!pd_dist.tensor<8xf32, #mesh, [R]>, !pd_dist.tensor<8xf32, #mesh1, [R]>) {
  %a = "pd_op.tanh"(%x) : (!pd_dist.tensor<8xf32, #mesh, [R]>) -> !pd_dist.tensor<8xf32, #mesh, [R]>
  %b = "pd_op.relu"(%y) : (!pd_dist.tensor<8xf32, #mesh1, [R]>) -> !pd_dist.tensor<8xf32, #mesh1, [R]>
  func.return %a, %b : !pd_dist.tensor<8xf32, #mesh, [R]>, !pd_dist.tensor<8xf32, #mesh1, [R]>
}
