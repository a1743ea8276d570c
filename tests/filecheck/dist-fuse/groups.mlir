// Which collectives travel together.
// RUN: distir-opt %s --split-input-file -p 'dist-fuse{bucket="1MiB"}' -t mlir | filecheck %s

// CHECK-LABEL: @all_reduces(
// CHECK-NEXT: dist_op.step %x, %y
// CHECK-NEXT: func.return
#mesh = #pd_dist.mesh<[2]>
func.func @all_reduces(%x: !pd_dist.tensor<8xf32, #mesh, [P]>, %y: !pd_dist.tensor<4x4xf32, #mesh, [P]>) -> (!pd_dist.tensor<8xf32, #mesh, [R]>, !pd_dist.tensor<4x4xf32, #mesh, [R]>) {
  %r = dist_op.step %x {kind = "all_reduce"} : (!pd_dist.tensor<8xf32, #mesh, [P]>) -> !pd_dist.tensor<8xf32, #mesh, [R]>
  %s = dist_op.step %y {kind = "all_reduce"} : (!pd_dist.tensor<4x4xf32, #mesh, [P]>) -> !pd_dist.tensor<4x4xf32, #mesh, [R]>
  func.return %r, %s : !pd_dist.tensor<8xf32, #mesh, [R]>, !pd_dist.tensor<4x4xf32, #mesh, [R]>
}

// -----
// CHECK-LABEL: @reduce_scatters(
// CHECK-NEXT: dist_op.step %x, %y
// CHECK-NEXT: func.return
#mesh = #pd_dist.mesh<[2]>
func.func @reduce_scatters(%x: !pd_dist.tensor<8xf32, #mesh, [P]>, %y: !pd_dist.tensor<4x4xf32, #mesh, [P]>) -> (!pd_dist.tensor<8xf32, #mesh, [S[0]]>, !pd_dist.tensor<4x4xf32, #mesh, [S[1]]>) {
  %r = dist_op.step %x {kind = "reduce_scatter"} : (!pd_dist.tensor<8xf32, #mesh, [P]>) -> !pd_dist.tensor<8xf32, #mesh, [S[0]]>
  %s = dist_op.step %y {kind = "reduce_scatter"} : (!pd_dist.tensor<4x4xf32, #mesh, [P]>) -> !pd_dist.tensor<4x4xf32, #mesh, [S[1]]>
  func.return %r, %s : !pd_dist.tensor<8xf32, #mesh, [S[0]]>, !pd_dist.tensor<4x4xf32, #mesh, [S[1]]>
}

// -----
// CHECK-LABEL: @all_gathers(
// CHECK-NEXT: dist_op.step %x, %y
// CHECK-NEXT: func.return
#mesh = #pd_dist.mesh<[2]>
func.func @all_gathers(%x: !pd_dist.tensor<8xf32, #mesh, [S[0]]>, %y: !pd_dist.tensor<4x4xf32, #mesh, [S[1]]>) -> (!pd_dist.tensor<8xf32, #mesh, [R]>, !pd_dist.tensor<4x4xf32, #mesh, [R]>) {
  %r = dist_op.step %x {kind = "all_gather"} : (!pd_dist.tensor<8xf32, #mesh, [S[0]]>) -> !pd_dist.tensor<8xf32, #mesh, [R]>
  %s = dist_op.step %y {kind = "all_gather"} : (!pd_dist.tensor<4x4xf32, #mesh, [S[1]]>) -> !pd_dist.tensor<4x4xf32, #mesh, [R]>
  func.return %r, %s : !pd_dist.tensor<8xf32, #mesh, [R]>, !pd_dist.tensor<4x4xf32, #mesh, [R]>
}

// -----
// CHECK-LABEL: @all_to_alls(
// CHECK-NEXT: dist_op.step %x, %y
// CHECK-NEXT: func.return
#mesh = #pd_dist.mesh<[2]>
func.func @all_to_alls(%x: !pd_dist.tensor<8x8xf32, #mesh, [S[0]]>, %y: !pd_dist.tensor<4x4xf32, #mesh, [S[1]]>) -> (!pd_dist.tensor<8x8xf32, #mesh, [S[1]]>, !pd_dist.tensor<4x4xf32, #mesh, [S[0]]>) {
  %r = dist_op.step %x {kind = "all_to_all"} : (!pd_dist.tensor<8x8xf32, #mesh, [S[0]]>) -> !pd_dist.tensor<8x8xf32, #mesh, [S[1]]>
  %s = dist_op.step %y {kind = "all_to_all"} : (!pd_dist.tensor<4x4xf32, #mesh, [S[1]]>) -> !pd_dist.tensor<4x4xf32, #mesh, [S[0]]>
  func.return %r, %s : !pd_dist.tensor<8x8xf32, #mesh, [S[1]]>, !pd_dist.tensor<4x4xf32, #mesh, [S[0]]>
}

// -----
// CHECK-LABEL: @not_of_two_dtypes(
// CHECK-NEXT: dist_op.step %x {
// CHECK-NEXT: dist_op.step %y {
#mesh = #pd_dist.mesh<[2]>
func.func @not_of_two_dtypes(%x: !pd_dist.tensor<8xf32, #mesh, [P]>, %y: !pd_dist.tensor<8xf64, #mesh, [P]>) -> (!pd_dist.tensor<8xf32, #mesh, [R]>, !pd_dist.tensor<8xf64, #mesh, [R]>) {
  %r = dist_op.step %x {kind = "all_reduce"} : (!pd_dist.tensor<8xf32, #mesh, [P]>) -> !pd_dist.tensor<8xf32, #mesh, [R]>
  %s = dist_op.step %y {kind = "all_reduce"} : (!pd_dist.tensor<8xf64, #mesh, [P]>) -> !pd_dist.tensor<8xf64, #mesh, [R]>
  func.return %r, %s : !pd_dist.tensor<8xf32, #mesh, [R]>, !pd_dist.tensor<8xf64, #mesh, [R]>
}

// -----
// CHECK-LABEL: @not_of_two_reductions(
// CHECK-NEXT: dist_op.step %x {
// CHECK-NEXT: dist_op.step %y {
#mesh = #pd_dist.mesh<[2]>
func.func @not_of_two_reductions(%x: !pd_dist.tensor<8xf32, #mesh, [P]>, %y: !pd_dist.tensor<8xf32, #mesh, [P(max)]>) -> (!pd_dist.tensor<8xf32, #mesh, [R]>, !pd_dist.tensor<8xf32, #mesh, [R]>) {
  %r = dist_op.step %x {kind = "all_reduce"} : (!pd_dist.tensor<8xf32, #mesh, [P]>) -> !pd_dist.tensor<8xf32, #mesh, [R]>
  %s = dist_op.step %y {kind = "all_reduce"} : (!pd_dist.tensor<8xf32, #mesh, [P(max)]>) -> !pd_dist.tensor<8xf32, #mesh, [R]>
  func.return %r, %s : !pd_dist.tensor<8xf32, #mesh, [R]>, !pd_dist.tensor<8xf32, #mesh, [R]>
}

// -----
// CHECK-LABEL: @not_of_two_groups(
// CHECK-NEXT: dist_op.step %x {
// CHECK-NEXT: dist_op.step %y {
#mesh = #pd_dist.mesh<[2, 2]>
func.func @not_of_two_groups(%x: !pd_dist.tensor<8xf32, #mesh, [P, R]>, %y: !pd_dist.tensor<8xf32, #mesh, [R, P]>) -> (!pd_dist.tensor<8xf32, #mesh, [R, R]>, !pd_dist.tensor<8xf32, #mesh, [R, R]>) {
  %r = dist_op.step %x {kind = "all_reduce"} : (!pd_dist.tensor<8xf32, #mesh, [P, R]>) -> !pd_dist.tensor<8xf32, #mesh, [R, R]>
  %s = dist_op.step %y {kind = "all_reduce"} : (!pd_dist.tensor<8xf32, #mesh, [R, P]>) -> !pd_dist.tensor<8xf32, #mesh, [R, R]>
  func.return %r, %s : !pd_dist.tensor<8xf32, #mesh, [R, R]>, !pd_dist.tensor<8xf32, #mesh, [R, R]>
}

// -----
// CHECK-LABEL: @not_past_the_bucket(
// CHECK-NEXT: dist_op.step %x {
// CHECK-NEXT: dist_op.step %y {
#mesh = #pd_dist.mesh<[2]>
func.func @not_past_the_bucket(%x: !pd_dist.tensor<200000xf32, #mesh, [P]>, %y: !pd_dist.tensor<200000xf32, #mesh, [P]>) -> (!pd_dist.tensor<200000xf32, #mesh, [R]>, !pd_dist.tensor<200000xf32, #mesh, [R]>) {
  %r = dist_op.step %x {kind = "all_reduce"} : (!pd_dist.tensor<200000xf32, #mesh, [P]>) -> !pd_dist.tensor<200000xf32, #mesh, [R]>
  %s = dist_op.step %y {kind = "all_reduce"} : (!pd_dist.tensor<200000xf32, #mesh, [P]>) -> !pd_dist.tensor<200000xf32, #mesh, [R]>
  func.return %r, %s : !pd_dist.tensor<200000xf32, #mesh, [R]>, !pd_dist.tensor<200000xf32, #mesh, [R]>
}

// -----
// CHECK-LABEL: @not_sends(
// CHECK-NEXT: dist_op.step %x {
// CHECK-NEXT: dist_op.step %y {
#mesh = #pd_dist.mesh<[2]>
#mesh1 = #pd_dist.mesh<[2] of [2, 3]>
func.func @not_sends(%x: !pd_dist.tensor<8xf32, #mesh, [R]>, %y: !pd_dist.tensor<8xf32, #mesh, [R]>) -> (!pd_dist.tensor<8xf32, #mesh1, [R]>, !pd_dist.tensor<8xf32, #mesh1, [R]>) {
  %r = dist_op.step %x {kind = "send"} : (!pd_dist.tensor<8xf32, #mesh, [R]>) -> !pd_dist.tensor<8xf32, #mesh1, [R]>
  %s = dist_op.step %y {kind = "send"} : (!pd_dist.tensor<8xf32, #mesh, [R]>) -> !pd_dist.tensor<8xf32, #mesh1, [R]>
  func.return %r, %s : !pd_dist.tensor<8xf32, #mesh1, [R]>, !pd_dist.tensor<8xf32, #mesh1, [R]>
}

// -----
// CHECK-LABEL: @what_a_later_one_needs_moves_up(
// CHECK-NEXT: "pd_op.add"
// CHECK-NEXT: dist_op.step %x, %t
#mesh = #pd_dist.mesh<[2]>
func.func @what_a_later_one_needs_moves_up(%x: !pd_dist.tensor<8xf32, #mesh, [P]>, %y: !pd_dist.tensor<8xf32, #mesh, [P]>) -> (!pd_dist.tensor<8xf32, #mesh, [R]>, !pd_dist.tensor<8xf32, #mesh, [R]>) {
  %r = dist_op.step %x {kind = "all_reduce"} : (!pd_dist.tensor<8xf32, #mesh, [P]>) -> !pd_dist.tensor<8xf32, #mesh, [R]>
  %t = "pd_op.add"(%y, %y) : (!pd_dist.tensor<8xf32, #mesh, [P]>, !pd_dist.tensor<8xf32, #mesh, [P]>) -> !pd_dist.tensor<8xf32, #mesh, [P]>
  %s = dist_op.step %t {kind = "all_reduce"} : (!pd_dist.tensor<8xf32, #mesh, [P]>) -> !pd_dist.tensor<8xf32, #mesh, [R]>
  func.return %r, %s : !pd_dist.tensor<8xf32, #mesh, [R]>, !pd_dist.tensor<8xf32, #mesh, [R]>
}

// -----
// CHECK-LABEL: @not_one_that_needs_the_first(
// CHECK-NEXT: dist_op.step %x {
// CHECK: dist_op.step %t {
#mesh = #pd_dist.mesh<[2]>
func.func @not_one_that_needs_the_first(%x: !pd_dist.tensor<8x8xf32, #mesh, [P]>, %w: !pd_dist.tensor<8x8xf32, #mesh, [S[1]]>) -> !pd_dist.tensor<8x8xf32, #mesh, [R]> {
  %r = dist_op.step %x {kind = "all_reduce"} : (!pd_dist.tensor<8x8xf32, #mesh, [P]>) -> !pd_dist.tensor<8x8xf32, #mesh, [R]>
  %c = dist_op.step %r {kind = "slice"} : (!pd_dist.tensor<8x8xf32, #mesh, [R]>) -> !pd_dist.tensor<8x8xf32, #mesh, [S[1]]>
  %t = "pd_op.matmul"(%c, %w) {transpose_y = true} : (!pd_dist.tensor<8x8xf32, #mesh, [S[1]]>, !pd_dist.tensor<8x8xf32, #mesh, [S[1]]>) -> !pd_dist.tensor<8x8xf32, #mesh, [P]>
  %s = dist_op.step %t {kind = "all_reduce"} : (!pd_dist.tensor<8x8xf32, #mesh, [P]>) -> !pd_dist.tensor<8x8xf32, #mesh, [R]>
  func.return %s : !pd_dist.tensor<8x8xf32, #mesh, [R]>
}
