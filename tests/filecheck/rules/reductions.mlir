// The rules of reductions, and of the ops that normalise.
// RUN: distir-opt %s --split-input-file -p dist-print-rules -t mlir | filecheck %s

// CHECK-LABEL: @a_sum_stays_pending(
// CHECK: "([i, j], [*]) -> ([i]) {i=4, j=6} sum={j} linear={0:sum|avg}"
func.func @a_sum_stays_pending(%x: tensor<4x6xf32>) -> tensor<4xf32> {
  %c1 = "pd_op.full_int_array"() {value = [1], dtype = "int64"} : () -> tensor<1xi64>
  %r = "pd_op.sum"(%x, %c1) : (tensor<4x6xf32>, tensor<1xi64>) -> tensor<4xf32>
  func.return %r : tensor<4xf32>
}

// -----
// CHECK-LABEL: @a_maximum_stays_pending(
// CHECK: "([j, i], [*]) -> ([*, i]) {i=6, j=4} max={j}
func.func @a_maximum_stays_pending(%x: tensor<4x6xf32>) -> tensor<1x6xf32> {
  %c1 = "pd_op.full_int_array"() {value = [0], dtype = "int64"} : () -> tensor<1xi64>
  %r = "pd_op.max"(%x, %c1) {keepdim = true} : (tensor<4x6xf32>, tensor<1xi64>) -> tensor<1x6xf32>
  func.return %r : tensor<1x6xf32>
}

// -----
// CHECK-LABEL: @a_mean_needs_the_global_count(
// CHECK: sum={j} expanded={j}
func.func @a_mean_needs_the_global_count(%x: tensor<4x6xf32>) -> tensor<4xf32> {
  %c1 = "pd_op.full_int_array"() {value = [1], dtype = "int64"} : () -> tensor<1xi64>
  %r = "pd_op.mean"(%x, %c1) : (tensor<4x6xf32>, tensor<1xi64>) -> tensor<4xf32>
  func.return %r : tensor<4xf32>
}

// -----
// CHECK-LABEL: @argmax_needs_positions(
// CHECK: min={j} expanded={j}
func.func @argmax_needs_positions(%x: tensor<4x6xf32>) -> tensor<4xi64> {
  %c1 = "pd_op.full"() {shape = [1], value = 1, dtype = "int64"} : () -> tensor<1xi64>
  %r = "pd_op.argmax"(%x, %c1) : (tensor<4x6xf32>, tensor<1xi64>) -> tensor<4xi64>
  func.return %r : tensor<4xi64>
}

// -----
// CHECK-LABEL: @softmax_expands_along_its_axis(
// CHECK: "([i, j]) -> ([i, j]) {i=4, j=6} expanded={j}"
func.func @softmax_expands_along_its_axis(%x: tensor<4x6xf32>) -> tensor<4x6xf32> {
  %r = "pd_op.softmax"(%x) {axis = -1} : (tensor<4x6xf32>) -> tensor<4x6xf32>
  func.return %r : tensor<4x6xf32>
}

// -----
// CHECK-LABEL: @a_norm_expands_along_its_features(
// CHECK: "([i, j], [j]) -> ([i, j], [i], [i]) {i=4, j=6} expanded={j}"
func.func @a_norm_expands_along_its_features(%x: tensor<4x6xf32>, %s: tensor<6xf32>) -> tensor<4x6xf32> {
  %none = "pir.null"() : () -> !pir.null
  %r, %m, %v = "pd_op.layer_norm"(%x, %s, %none) {begin_norm_axis = 1, epsilon = 0.1} : (tensor<4x6xf32>, tensor<6xf32>, !pir.null) -> (tensor<4x6xf32>, tensor<4xf32>, tensor<4xf32>)
  func.return %r : tensor<4x6xf32>
}

// -----
// CHECK-LABEL: @a_scan_splits_its_axis_by_its_expansion(
// CHECK: "([i, j], [*]) -> ([i, j]) {i=4, j=6} expanded={j}
func.func @a_scan_splits_its_axis_by_its_expansion(%x: tensor<4x6xf32>) -> tensor<4x6xf32> {
  %c1 = "pd_op.full"() {shape = [1], value = 1, dtype = "int64"} : () -> tensor<1xi64>
  %r = "pd_op.cumsum"(%x, %c1) {flatten = false, exclusive = false, reverse = false} : (tensor<4x6xf32>, tensor<1xi64>) -> tensor<4x6xf32>
  func.return %r : tensor<4x6xf32>
}
