// prim ops become Paddle's, whose axes and shapes are constant operands.
// RUN: distir-opt %s --split-input-file -p 'dist-legalize{target=paddle}' -t mlir | filecheck %s

// CHECK-LABEL: @elementwise(
// CHECK-NEXT: "pd_op.elementwise_pow"(%x, %y)
func.func @elementwise(%x: tensor<4xf32>, %y: tensor<4xf32>) -> tensor<4xf32> {
  %r = "prim.power"(%x, %y) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  func.return %r : tensor<4xf32>
}

// -----
// CHECK-LABEL: @reductions_share_their_axes(
// CHECK-NEXT: %0 = "pd_op.full_int_array"
// CHECK-NEXT: "pd_op.max"(%x, %0) {keepdim = true}
// CHECK-NEXT: "pd_op.sum"(%x, %0) {keepdim = false
func.func @reductions_share_their_axes(%x: tensor<4x6xf32>) -> (tensor<4x1xf32>, tensor<4xf32>) {
  %a = "prim.max"(%x) {axes = [1], keepdims = true} : (tensor<4x6xf32>) -> tensor<4x1xf32>
  %b = "prim.sum"(%x) {axes = [1], keepdims = false} : (tensor<4x6xf32>) -> tensor<4xf32>
  func.return %a, %b : tensor<4x1xf32>, tensor<4xf32>
}

// -----
// CHECK-LABEL: @a_kept_size_is_zero(
// CHECK-NEXT: value = #pir.value<[0,0,2,3]>
// CHECK-NEXT: "pd_op.reshape"
func.func @a_kept_size_is_zero(%x: tensor<?x?x6xf32>) -> tensor<?x?x2x3xf32> {
  %r = "prim.reshape"(%x) {shape = [-1, -1, 2, 3], kept = [0, 1]} : (tensor<?x?x6xf32>) -> tensor<?x?x2x3xf32>
  func.return %r : tensor<?x?x2x3xf32>
}

// -----
// CHECK-LABEL: @iota(
// CHECK: "pd_op.arange"(%0, %n, %1)
func.func @iota(%n: tensor<i64>) -> tensor<?xi64> {
  %r = "prim.iota"(%n) : (tensor<i64>) -> tensor<?xi64>
  func.return %r : tensor<?xi64>
}

// -----
// CHECK-LABEL: @an_op_that_paddle_lacks_stays(
// CHECK-NEXT: "prim.extent"
func.func @an_op_that_paddle_lacks_stays(%x: tensor<?x6xf32>) -> tensor<i64> {
  %r = "prim.extent"(%x) {dim = 0} : (tensor<?x6xf32>) -> tensor<i64>
  func.return %r : tensor<i64>
}
