// The rules of matrix products and convolutions.
// RUN: distir-opt %s --split-input-file -p dist-print-rules -t mlir | filecheck %s

// CHECK-LABEL: @matmul(
// CHECK: "([i, k], [k, j]) -> ([i, j]) {i=8, j=6, k=4} sum={k} linear={0:sum|avg, 1:sum|avg}"
func.func @matmul(%x: tensor<8x4xf32>, %w: tensor<4x6xf32>) -> tensor<8x6xf32> {
  %r = "pd_op.matmul"(%x, %w) : (tensor<8x4xf32>, tensor<4x6xf32>) -> tensor<8x6xf32>
  func.return %r : tensor<8x6xf32>
}

// -----
// CHECK-LABEL: @transposed_operands(
// CHECK: "([k, i], [j, k]) -> ([i, j])
func.func @transposed_operands(%x: tensor<4x8xf32>, %w: tensor<6x4xf32>) -> tensor<8x6xf32> {
  %r = "pd_op.matmul"(%x, %w) {transpose_x = true, transpose_y = true} : (tensor<4x8xf32>, tensor<6x4xf32>) -> tensor<8x6xf32>
  func.return %r : tensor<8x6xf32>
}

// -----
// CHECK-LABEL: @a_weight_is_shared_by_the_batch(
// CHECK: "([i, j, l], [l, k]) -> ([i, j, k])
func.func @a_weight_is_shared_by_the_batch(%x: tensor<2x8x4xf32>, %w: tensor<4x6xf32>) -> tensor<2x8x6xf32> {
  %r = "pd_op.matmul"(%x, %w) : (tensor<2x8x4xf32>, tensor<4x6xf32>) -> tensor<2x8x6xf32>
  func.return %r : tensor<2x8x6xf32>
}

// -----
// CHECK-LABEL: @the_gradient_of_a_weight_sums_over_rows(
// CHECK: "([i, j], [j, k], [i, k]) -> ([i, j], [j, k]) {i=8, j=4, k=6} sum={i, k}
func.func @the_gradient_of_a_weight_sums_over_rows(%x: tensor<8x4xf32>, %w: tensor<4x6xf32>, %g: tensor<8x6xf32>) -> tensor<8x4xf32> {
  %dx, %dw = "pd_op.matmul_grad"(%x, %w, %g) : (tensor<8x4xf32>, tensor<4x6xf32>, tensor<8x6xf32>) -> (tensor<8x4xf32>, tensor<4x6xf32>)
  func.return %dx : tensor<8x4xf32>
}

// -----
// CHECK-LABEL: @a_bias_must_be_pending_too(
// CHECK: sum={k} addends={0}
func.func @a_bias_must_be_pending_too(%b: tensor<6xf32>, %x: tensor<8x4xf32>, %w: tensor<4x6xf32>) -> tensor<8x6xf32> {
  %r = "pd_op.addmm"(%b, %x, %w) {alpha = 1.0, beta = 1.0} : (tensor<6xf32>, tensor<8x4xf32>, tensor<4x6xf32>) -> tensor<8x6xf32>
  func.return %r : tensor<8x6xf32>
}

// -----
// CHECK-LABEL: @a_window_splits_by_its_expansion(
// CHECK: "([i, m, k, l], [j, m, *, *]) -> ([i, j, k, l]) {i=2, j=6, k=3, l=3, m=4} sum={m} expanded={k, l}
func.func @a_window_splits_by_its_expansion(%x: tensor<2x4x5x5xf32>, %w: tensor<6x4x3x3xf32>) -> tensor<2x6x3x3xf32> {
  %r = "pd_op.conv2d"(%x, %w) {strides = [1, 1], paddings = [0, 0]} : (tensor<2x4x5x5xf32>, tensor<6x4x3x3xf32>) -> tensor<2x6x3x3xf32>
  func.return %r : tensor<2x6x3x3xf32>
}
