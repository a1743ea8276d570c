// The rules of ops that work element by element.
// RUN: distir-opt %s --split-input-file -p dist-print-rules -t mlir | filecheck %s

// CHECK-LABEL: @sums_pass_an_addition(
// CHECK: "([i, j], [i, j]) -> ([i, j]) {i=4, j=6} linear={0+1:sum|avg}"
func.func @sums_pass_an_addition(%x: tensor<4x6xf32>, %y: tensor<4x6xf32>) -> tensor<4x6xf32> {
  %r = "pd_op.add"(%x, %y) : (tensor<4x6xf32>, tensor<4x6xf32>) -> tensor<4x6xf32>
  func.return %r : tensor<4x6xf32>
}

// -----
// CHECK-LABEL: @a_broadcast_dimension_is_not_split(
// CHECK: "([i, *], [j]) -> ([i, j])
func.func @a_broadcast_dimension_is_not_split(%x: tensor<4x1xf32>, %y: tensor<6xf32>) -> tensor<4x6xf32> {
  %r = "pd_op.subtract"(%x, %y) : (tensor<4x1xf32>, tensor<6xf32>) -> tensor<4x6xf32>
  func.return %r : tensor<4x6xf32>
}

// -----
// CHECK-LABEL: @a_product_is_linear_in_each_factor(
// CHECK: linear={0:sum|avg, 1:sum|avg}
func.func @a_product_is_linear_in_each_factor(%x: tensor<4xf32>, %y: tensor<4xf32>) -> tensor<4xf32> {
  %r = "pd_op.multiply"(%x, %y) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  func.return %r : tensor<4xf32>
}

// -----
// CHECK-LABEL: @a_maximum_passes_a_maximum(
// CHECK: linear={0+1:max}
func.func @a_maximum_passes_a_maximum(%x: tensor<4xf32>, %y: tensor<4xf32>) -> tensor<4xf32> {
  %r = "pd_op.maximum"(%x, %y) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  func.return %r : tensor<4xf32>
}

// -----
// CHECK-LABEL: @nothing_passes_an_activation(
// CHECK: "([i, j]) -> ([i, j]) {i=4, j=6}"
func.func @nothing_passes_an_activation(%x: tensor<4x6xf32>) -> tensor<4x6xf32> {
  %r = "pd_op.tanh"(%x) : (tensor<4x6xf32>) -> tensor<4x6xf32>
  func.return %r : tensor<4x6xf32>
}

// -----
// CHECK-LABEL: @a_dynamic_size_is_a_factor(
// CHECK: {i=?, j=6}
func.func @a_dynamic_size_is_a_factor(%x: tensor<?x6xf32>) -> tensor<?x6xf32> {
  %r = "pd_op.relu"(%x) : (tensor<?x6xf32>) -> tensor<?x6xf32>
  func.return %r : tensor<?x6xf32>
}

// -----
// CHECK-LABEL: @a_gradient_sums_over_what_was_broadcast(
// CHECK: -> ([i, j], [j]) {i=4, j=6} sum={i}
func.func @a_gradient_sums_over_what_was_broadcast(%x: tensor<4x6xf32>, %b: tensor<6xf32>, %g: tensor<4x6xf32>) -> tensor<4x6xf32> {
  %dx, %db = "pd_op.add_grad"(%x, %b, %g) : (tensor<4x6xf32>, tensor<6xf32>, tensor<4x6xf32>) -> (tensor<4x6xf32>, tensor<6xf32>)
  func.return %dx : tensor<4x6xf32>
}

// -----
// CHECK-LABEL: @an_unknown_op_has_none(
// CHECK: sharding_rule = "none"
func.func @an_unknown_op_has_none(%x: tensor<4xf32>) -> tensor<4xf32> {
  %r = "acme.blend"(%x) : (tensor<4xf32>) -> tensor<4xf32>
  func.return %r : tensor<4xf32>
}
