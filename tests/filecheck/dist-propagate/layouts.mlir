// Which layouts are chosen, and where reshards go.
// RUN: distir-opt %s --split-input-file -p dist-propagate -t mlir | filecheck %s

// CHECK-LABEL: @rows_stay_split(
// CHECK-SAME: %w: !pd_dist.tensor<1024x1024xf32, #mesh, [R]>
// CHECK-NEXT: "pd_op.matmul"{{.*}}[S[0]]>
// CHECK-NEXT: func.return
#mesh = #pd_dist.mesh<[2]>
func.func @rows_stay_split(%x: !pd_dist.tensor<512x1024xf32, #mesh, [S[0]]>, %w: tensor<1024x1024xf32>) -> tensor<512x1024xf32> {
  %r = "pd_op.matmul"(%x, %w) : (!pd_dist.tensor<512x1024xf32, #mesh, [S[0]]>, tensor<1024x1024xf32>) -> tensor<512x1024xf32>
  func.return %r : tensor<512x1024xf32>
}

// -----
// CHECK-LABEL: @an_input_follows_a_shared_dimension(
// CHECK-SAME: %w: !pd_dist.tensor<1024x1024xf32, #mesh, [S[0]]>
// CHECK-NEXT: "pd_op.matmul"{{.*}}[P]>
#mesh = #pd_dist.mesh<[2]>
func.func @an_input_follows_a_shared_dimension(%x: !pd_dist.tensor<512x1024xf32, #mesh, [S[1]]>, %w: tensor<1024x1024xf32>) -> tensor<512x1024xf32> {
  %r = "pd_op.matmul"(%x, %w) : (!pd_dist.tensor<512x1024xf32, #mesh, [S[1]]>, tensor<1024x1024xf32>) -> tensor<512x1024xf32>
  func.return %r : tensor<512x1024xf32>
}

// -----
// CHECK-LABEL: @a_layout_spreads_backwards(
// CHECK-SAME: %x: !pd_dist.tensor<512x1024xf32, #mesh, [S[1]]>
// CHECK-NOT: dist_op.reshard
#mesh = #pd_dist.mesh<[2]>
func.func @a_layout_spreads_backwards(%x: tensor<512x1024xf32>) -> !pd_dist.tensor<512x1024xf32, #mesh, [S[1]]> {
  %t = "pd_op.tanh"(%x) : (tensor<512x1024xf32>) -> tensor<512x1024xf32>
  %r = dist_op.shard_tensor %t : tensor<512x1024xf32> -> !pd_dist.tensor<512x1024xf32, #mesh, [S[1]]>
  func.return %r : !pd_dist.tensor<512x1024xf32, #mesh, [S[1]]>
}

// -----
// CHECK-LABEL: @the_smaller_operand_moves(
// CHECK-NEXT: dist_op.reshard %x{{.*}}[R]>
// CHECK-NEXT: "pd_op.matmul"(%x_1, %w)
#mesh = #pd_dist.mesh<[2]>
func.func @the_smaller_operand_moves(%x: !pd_dist.tensor<8x4096xf32, #mesh, [S[0]]>, %w: !pd_dist.tensor<4096x4096xf32, #mesh, [S[1]]>) -> tensor<8x4096xf32> {
  %r = "pd_op.matmul"(%x, %w) : (!pd_dist.tensor<8x4096xf32, #mesh, [S[0]]>, !pd_dist.tensor<4096x4096xf32, #mesh, [S[1]]>) -> tensor<8x4096xf32>
  func.return %r : tensor<8x4096xf32>
}

// -----
// CHECK-LABEL: @two_sums_are_added_before_they_are_reduced(
// CHECK-NEXT: "pd_op.add"(%x, %y){{.*}}[P]>
// CHECK-NEXT: dist_op.reshard %s
// CHECK-NEXT: "pd_op.tanh"
#mesh = #pd_dist.mesh<[2]>
func.func @two_sums_are_added_before_they_are_reduced(%x: !pd_dist.tensor<1024xf32, #mesh, [P]>, %y: !pd_dist.tensor<1024xf32, #mesh, [P]>) -> tensor<1024xf32> {
  %s = "pd_op.add"(%x, %y) : (!pd_dist.tensor<1024xf32, #mesh, [P]>, !pd_dist.tensor<1024xf32, #mesh, [P]>) -> tensor<1024xf32>
  %r = "pd_op.tanh"(%s) : (tensor<1024xf32>) -> tensor<1024xf32>
  func.return %r : tensor<1024xf32>
}

// -----
// CHECK-LABEL: @a_sum_is_not_multiplied_by_what_may_be_infinite(
// CHECK-NEXT: dist_op.reshard %x
// CHECK: "pd_op.multiply"
#mesh = #pd_dist.mesh<[2]>
func.func @a_sum_is_not_multiplied_by_what_may_be_infinite(%x: !pd_dist.tensor<1024xf32, #mesh, [P]>, %mask: !pd_dist.tensor<1024xf32, #mesh, [R]>) -> tensor<f32> {
  %s = "pd_op.multiply"(%x, %mask) : (!pd_dist.tensor<1024xf32, #mesh, [P]>, !pd_dist.tensor<1024xf32, #mesh, [R]>) -> tensor<1024xf32>
  %c1 = "pd_op.full_int_array"() {value = [0], dtype = "int64"} : () -> tensor<1xi64>
  %r = "pd_op.sum"(%s, %c1) : (tensor<1024xf32>, tensor<1xi64>) -> tensor<f32>
  func.return %r : tensor<f32>
}

// -----
// CHECK-LABEL: @a_sum_passes_a_bounded_factor(
// CHECK: "pd_op.multiply"(%x, %t){{.*}}[P]>
#mesh = #pd_dist.mesh<[2]>
func.func @a_sum_passes_a_bounded_factor(%x: !pd_dist.tensor<1048576xf32, #mesh, [P]>, %y: !pd_dist.tensor<1048576xf32, #mesh, [R]>) -> tensor<f32> {
  %t = "pd_op.tanh"(%y) : (!pd_dist.tensor<1048576xf32, #mesh, [R]>) -> tensor<1048576xf32>
  %s = "pd_op.multiply"(%x, %t) : (!pd_dist.tensor<1048576xf32, #mesh, [P]>, tensor<1048576xf32>) -> tensor<1048576xf32>
  %c1 = "pd_op.full_int_array"() {value = [0], dtype = "int64"} : () -> tensor<1xi64>
  %r = "pd_op.sum"(%s, %c1) : (tensor<1048576xf32>, tensor<1xi64>) -> tensor<f32>
  func.return %r : tensor<f32>
}

// -----
// CHECK-LABEL: @float16_terms_are_kept_in_float32(
// CHECK: "pd_op.matmul"{{.*}}-> !pd_dist.tensor<512x8xf32, #mesh, [P]>
// CHECK-NEXT: dist_op.reshard
// CHECK-NEXT: "prim.cast"
#mesh = #pd_dist.mesh<[2]>
func.func @float16_terms_are_kept_in_float32(%x: !pd_dist.tensor<512x1024xf16, #mesh, [S[1]]>, %w: !pd_dist.tensor<1024x8xf16, #mesh, [S[0]]>) -> tensor<512x8xf16> {
  %r = "pd_op.matmul"(%x, %w) : (!pd_dist.tensor<512x1024xf16, #mesh, [S[1]]>, !pd_dist.tensor<1024x8xf16, #mesh, [S[0]]>) -> tensor<512x8xf16>
  func.return %r : tensor<512x8xf16>
}

// -----
// CHECK-LABEL: @a_shared_reshard_is_made_once(
// CHECK-NEXT: dist_op.reshard %x{{.*}}[R]>
// CHECK-NEXT: "acme.first"(%x_1)
// CHECK-NEXT: "acme.second"(%x_1)
#mesh = #pd_dist.mesh<[2]>
func.func @a_shared_reshard_is_made_once(%x: !pd_dist.tensor<1024x1024xf32, #mesh, [S[0]]>) -> (tensor<1024x1024xf32>, tensor<1024x1024xf32>) {
  %a = "acme.first"(%x) : (!pd_dist.tensor<1024x1024xf32, #mesh, [S[0]]>) -> tensor<1024x1024xf32>
  %b = "acme.second"(%x) : (!pd_dist.tensor<1024x1024xf32, #mesh, [S[0]]>) -> tensor<1024x1024xf32>
  func.return %a, %b : tensor<1024x1024xf32>, tensor<1024x1024xf32>
}

// -----
// CHECK-LABEL: @a_reshape_keeps_the_outer_split(
// CHECK: "pd_op.reshape"{{.*}}-> !pd_dist.tensor<8x16x64xf32, #mesh, [S[1]]>
// CHECK-NEXT: func.return
#mesh = #pd_dist.mesh<[2]>
func.func @a_reshape_keeps_the_outer_split(%x: !pd_dist.tensor<8x1024xf32, #mesh, [S[1]]>) -> tensor<8x16x64xf32> {
  %c1 = "pd_op.full_int_array"() {value = [8, 16, 64], dtype = "int64"} : () -> tensor<3xi64>
  %r = "pd_op.reshape"(%x, %c1) : (!pd_dist.tensor<8x1024xf32, #mesh, [S[1]]>, tensor<3xi64>) -> tensor<8x16x64xf32>
  func.return %r : tensor<8x16x64xf32>
}

// -----
// CHECK-LABEL: @a_dynamic_batch_stays_split(
// CHECK-NEXT: "pd_op.matmul"{{.*}}-> !pd_dist.tensor<?x64xf32, #mesh, [S[0]]>
#mesh = #pd_dist.mesh<[2]>
func.func @a_dynamic_batch_stays_split(%x: !pd_dist.tensor<?x64xf32, #mesh, [S[0]]>, %w: tensor<64x64xf32>) -> tensor<?x64xf32> {
  %r = "pd_op.matmul"(%x, %w) : (!pd_dist.tensor<?x64xf32, #mesh, [S[0]]>, tensor<64x64xf32>) -> tensor<?x64xf32>
  func.return %r : tensor<?x64xf32>
}

// -----
// CHECK-LABEL: @two_axes(
// CHECK-NEXT: "pd_op.matmul"{{.*}}[S[0], S[1]]>
#mesh = #pd_dist.mesh<[dp=2, tp=4]>
func.func @two_axes(%x: !pd_dist.tensor<512x1024xf32, #mesh, [S[0], R]>, %w: !pd_dist.tensor<1024x4096xf32, #mesh, [R, S[1]]>) -> tensor<512x4096xf32> {
  %r = "pd_op.matmul"(%x, %w) : (!pd_dist.tensor<512x1024xf32, #mesh, [S[0], R]>, !pd_dist.tensor<1024x4096xf32, #mesh, [R, S[1]]>) -> tensor<512x4096xf32>
  func.return %r : tensor<512x4096xf32>
}

// -----
// CHECK-LABEL: @an_op_follows_its_operand_to_the_next_stage(
// CHECK-SAME: %y: !pd_dist.tensor<64xf32, #mesh1, [R]>
// CHECK: "pd_op.add"{{.*}}#mesh1
#mesh = #pd_dist.mesh<[2]>
#mesh1 = #pd_dist.mesh<[2] of [2, 3]>
func.func @an_op_follows_its_operand_to_the_next_stage(%x: !pd_dist.tensor<64xf32, #mesh, [R]>, %y: tensor<64xf32>) -> tensor<64xf32> {
  %s = dist_op.reshard %x : !pd_dist.tensor<64xf32, #mesh, [R]> -> !pd_dist.tensor<64xf32, #mesh1, [R]>
  %r = "pd_op.add"(%s, %y) : (!pd_dist.tensor<64xf32, #mesh1, [R]>, tensor<64xf32>) -> tensor<64xf32>
  func.return %r : tensor<64xf32>
}

// -----
// CHECK-LABEL: @a_local_view_stays_plain(
// CHECK: "pd_op.tanh"(%v) {dist_mesh = #mesh} : (tensor<4x4xf32>)
#mesh = #pd_dist.mesh<[2]>
func.func @a_local_view_stays_plain(%x: !pd_dist.tensor<8x4xf32, #mesh, [S[0]]>) -> !pd_dist.tensor<8x4xf32, #mesh, [S[0]]> {
  %v = dist_op.dtensor_to_local %x : !pd_dist.tensor<8x4xf32, #mesh, [S[0]]> -> tensor<4x4xf32>
  %t = "pd_op.tanh"(%v) : (tensor<4x4xf32>) -> tensor<4x4xf32>
  %r = dist_op.dtensor_from_local %t : tensor<4x4xf32> -> !pd_dist.tensor<8x4xf32, #mesh, [S[0]]>
  func.return %r : !pd_dist.tensor<8x4xf32, #mesh, [S[0]]>
}

// -----
// CHECK-LABEL: @an_old_value_is_spared_from_an_in_place_op(
// CHECK: %a = "pd_op.tanh"
// CHECK-NEXT: "pd_op.assign"(%a) {spares_operand = true}
// CHECK-NEXT: "pd_op.add_"
#mesh = #pd_dist.mesh<[2]>
func.func @an_old_value_is_spared_from_an_in_place_op(%x: !pd_dist.tensor<64xf32, #mesh, [S[0]]>, %y: !pd_dist.tensor<64xf32, #mesh, [S[0]]>) -> (tensor<64xf32>, tensor<64xf32>) {
  %a = "pd_op.tanh"(%x) : (!pd_dist.tensor<64xf32, #mesh, [S[0]]>) -> tensor<64xf32>
  %b = dist_op.reshard %a : tensor<64xf32> -> !pd_dist.tensor<64xf32, #mesh, [S[0]]>
  %c = "pd_op.add_"(%b, %y) : (!pd_dist.tensor<64xf32, #mesh, [S[0]]>, !pd_dist.tensor<64xf32, #mesh, [S[0]]>) -> tensor<64xf32>
  func.return %a, %c : tensor<64xf32>, tensor<64xf32>
}

// -----
// CHECK-LABEL: @both_branches_leave_one_layout(
// CHECK: "pd_op.if"
// CHECK: dist_op.reshard
// CHECK-NOT: dist_op.reshard
// CHECK: func.return
#mesh = #pd_dist.mesh<[2]>
func.func @both_branches_leave_one_layout(%c: !pd_dist.tensor<i1, #mesh, [R]>, %x: !pd_dist.tensor<64x64xf32, #mesh, [S[0]]>, %y: !pd_dist.tensor<64x64xf32, #mesh, [S[1]]>) -> tensor<64x64xf32> {
  %r = "pd_op.if"(%c) ({
    "pir.cf.yield"(%x) : (!pd_dist.tensor<64x64xf32, #mesh, [S[0]]>) -> ()
  }, {
    "pir.cf.yield"(%y) : (!pd_dist.tensor<64x64xf32, #mesh, [S[1]]>) -> ()
  }) : (!pd_dist.tensor<i1, #mesh, [R]>) -> tensor<64x64xf32>
  func.return %r : tensor<64x64xf32>
}
