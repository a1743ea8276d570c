// RUN: distir-opt %s --split-input-file -p 'dist-micro-batch{count=4}' -t mlir | filecheck %s

// Rows are collected, and sums over the batch accumulated. What needs no row stays outside.
// CHECK-LABEL: @rows_and_sums(
// CHECK-NEXT: "pd_op.tanh"(%w)
// CHECK-NEXT: prim.micro_batches 4 {
// CHECK-NEXT:   "prim.micro_batch"(%x){{.*}}rows = #pir.value<8>, of = #pir.value<4>, first = #pir.value<0>{{.*}} -> tensor<2x3xf32>
// CHECK-NEXT:   "pd_op.matmul"{{.*}} -> tensor<2x5xf32>
// CHECK:        "prim.collect"{{.*}} -> tensor<8x5xf32>
// CHECK-NEXT:   "pd_op.matmul"{{.*}} -> tensor<3x5xf32>
// CHECK:        "prim.accumulate"{{.*}} {reduce = "sum"}
// CHECK:      }
// CHECK-NEXT: "pd_op.relu"
func.func @rows_and_sums(%x: tensor<8x3xf32>, %w: tensor<3x5xf32>) -> (tensor<8x5xf32>, tensor<3x5xf32>) {
  %t = "pd_op.tanh"(%w) : (tensor<3x5xf32>) -> tensor<3x5xf32>
  %y = "pd_op.matmul"(%x, %t) : (tensor<8x3xf32>, tensor<3x5xf32>) -> tensor<8x5xf32>
  %g = "pd_op.matmul"(%x, %y) {transpose_x = true} : (tensor<8x3xf32>, tensor<8x5xf32>) -> tensor<3x5xf32>
  %r = "pd_op.relu"(%g) : (tensor<3x5xf32>) -> tensor<3x5xf32>
  func.return %y, %r : tensor<8x5xf32>, tensor<3x5xf32>
}

// -----

// Six rows are two micro-batches of two and two of one.
// CHECK-LABEL: @uneven(
// CHECK:      prim.micro_batches 2 {
// CHECK:        "pd_op.tanh"{{.*}} -> tensor<2x3xf32>
// CHECK:      prim.micro_batches 2 {
// CHECK-NEXT:   first = #pir.value<2>
// CHECK-NEXT:   "pd_op.tanh"{{.*}} -> tensor<1x3xf32>
func.func @uneven(%x: tensor<6x3xf32>) -> tensor<6x3xf32> {
  %y = "pd_op.tanh"(%x) : (tensor<6x3xf32>) -> tensor<6x3xf32>
  func.return %y : tensor<6x3xf32>
}

// -----

// A softmax over the batch couples the rows.
// CHECK-LABEL: @coupled(
// CHECK-NEXT: "pd_op.softmax"{{.*}} -> tensor<8x3xf32>
// CHECK-NEXT: prim.micro_batches 4 {
// CHECK:        "pd_op.matmul"{{.*}} -> tensor<2x5xf32>
func.func @coupled(%x: tensor<8x3xf32>, %w: tensor<3x5xf32>) -> tensor<8x5xf32> {
  %s = "pd_op.softmax"(%x) {axis = 0} : (tensor<8x3xf32>) -> tensor<8x3xf32>
  %y = "pd_op.matmul"(%s, %w) : (tensor<8x3xf32>, tensor<3x5xf32>) -> tensor<8x5xf32>
  func.return %y : tensor<8x5xf32>
}
