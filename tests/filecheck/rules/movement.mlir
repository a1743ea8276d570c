// The rules of ops that only move or pick elements.
// RUN: distir-opt %s --split-input-file -p dist-print-rules -t mlir | filecheck %s

// CHECK-LABEL: @any_reduction_passes_a_transpose(
// CHECK: "([j, i]) -> ([i, j]) {i=6, j=4} linear={0:sum|avg|max|min|prod}"
func.func @any_reduction_passes_a_transpose(%x: tensor<4x6xf32>) -> tensor<6x4xf32> {
  %r = "pd_op.transpose"(%x) {perm = [1, 0]} : (tensor<4x6xf32>) -> tensor<6x4xf32>
  func.return %r : tensor<6x4xf32>
}

// -----
// CHECK-LABEL: @a_parted_dimension_is_several_factors(
// CHECK: "([i, jk], [*]) -> ([i, j, k]) {i=4, j=6, k=4} divides={j:6}
func.func @a_parted_dimension_is_several_factors(%x: tensor<4x24xf32>) -> tensor<4x6x4xf32> {
  %c1 = "pd_op.full_int_array"() {value = [4, 6, 4], dtype = "int64"} : () -> tensor<3xi64>
  %r = "pd_op.reshape"(%x, %c1) : (tensor<4x24xf32>, tensor<3xi64>) -> tensor<4x6x4xf32>
  func.return %r : tensor<4x6x4xf32>
}

// -----
// CHECK-LABEL: @a_dynamic_size_that_stays_can_be_split(
// CHECK: "([i, j, k], [*]) -> ([i, jk]) {i=?, j=6, k=4}
func.func @a_dynamic_size_that_stays_can_be_split(%x: tensor<?x6x4xf32>) -> tensor<?x24xf32> {
  %c1 = "pd_op.full_int_array"() {value = [0, 24], dtype = "int64"} : () -> tensor<2xi64>
  %r = "pd_op.reshape"(%x, %c1) : (tensor<?x6x4xf32>, tensor<2xi64>) -> tensor<?x24xf32>
  func.return %r : tensor<?x24xf32>
}

// -----
// CHECK-LABEL: @concat_splits_its_axis_by_its_expansion(
// CHECK: "([i, j], [i, j], [*]) -> ([i, j]) {i=4, j=2} expanded={j}
func.func @concat_splits_its_axis_by_its_expansion(%x: tensor<4x6xf32>, %y: tensor<4x2xf32>) -> tensor<4x8xf32> {
  %list1 = "pir.builtin.combine"(%x, %y) : (tensor<4x6xf32>, tensor<4x2xf32>) -> !pir.vec<[tensor<4x6xf32>, tensor<4x2xf32>]>
  %c2 = "pd_op.full"() {shape = [1], value = 1, dtype = "int64"} : () -> tensor<1xi64>
  %r = "pd_op.concat"(%list1, %c2) : (!pir.vec<[tensor<4x6xf32>, tensor<4x2xf32>]>, tensor<1xi64>) -> tensor<4x8xf32>
  func.return %r : tensor<4x8xf32>
}

// -----
// CHECK-LABEL: @a_slice_splits_its_axis_by_its_expansion(
// CHECK: "([i, j], [*], [*]) -> ([i, j]) {i=4, j=2} expanded={j}
func.func @a_slice_splits_its_axis_by_its_expansion(%x: tensor<4x6xf32>) -> tensor<4x2xf32> {
  %c1 = "pd_op.full_int_array"() {value = [1], dtype = "int64"} : () -> tensor<1xi64>
  %c2 = "pd_op.full_int_array"() {value = [3], dtype = "int64"} : () -> tensor<1xi64>
  %r = "pd_op.slice"(%x, %c1, %c2) {axes = [1]} : (tensor<4x6xf32>, tensor<1xi64>, tensor<1xi64>) -> tensor<4x2xf32>
  func.return %r : tensor<4x2xf32>
}

// -----
// CHECK-LABEL: @a_split_table_leaves_a_sum(
// CHECK: "([i], [k, j]) -> ([i, j]) {i=4, j=6, k=10} sum={k} expanded={k}
func.func @a_split_table_leaves_a_sum(%ids: tensor<4xi64>, %table: tensor<10x6xf32>) -> tensor<4x6xf32> {
  %r = "pd_op.embedding"(%ids, %table) : (tensor<4xi64>, tensor<10x6xf32>) -> tensor<4x6xf32>
  func.return %r : tensor<4x6xf32>
}

// -----
// CHECK-LABEL: @a_triangle_needs_positions(
// CHECK: expanded={i, j}
func.func @a_triangle_needs_positions(%x: tensor<4x4xf32>) -> tensor<4x4xf32> {
  %r = "pd_op.tril"(%x) {diagonal = 0} : (tensor<4x4xf32>) -> tensor<4x4xf32>
  func.return %r : tensor<4x4xf32>
}

// -----
// CHECK-LABEL: @an_optimizer_splits_with_its_weight(
// CHECK: "([i, j], [*], [i, j]) -> ([i, j])
func.func @an_optimizer_splits_with_its_weight(%w: tensor<4x6xf32>, %rate: tensor<1xf32>, %g: tensor<4x6xf32>) -> tensor<4x6xf32> {
  %none = "pir.null"() : () -> !pir.null
  %r, %master = "pd_op.sgd_"(%w, %rate, %g, %none) : (tensor<4x6xf32>, tensor<1xf32>, tensor<4x6xf32>, !pir.null) -> (tensor<4x6xf32>, !pir.null)
  func.return %r : tensor<4x6xf32>
}
