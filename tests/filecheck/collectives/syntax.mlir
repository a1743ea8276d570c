// Each op's custom syntax reads back, also through the generic one, which has builtin attributes alone.
// RUN: distir-opt %s -t mlir --print-op-generic | filecheck %s --check-prefix=GENERIC
// RUN: distir-opt %s -t mlir --print-op-generic | xdsl-opt | xdsl-opt | filecheck %s

// GENERIC-NOT: #pir
// CHECK-LABEL: @every_op(
func.func @every_op(%x: tensor<4x2xf32>) {
  // GENERIC: "comm.all_reduce"(%x, %x) {reduce = "sum", group = array<i64: 1, 0>}
  // CHECK-NEXT: comm.all_reduce "sum" %x, %x group [1, 0] :
  %0, %1 = comm.all_reduce "sum" %x, %x group [1, 0] : (tensor<4x2xf32>, tensor<4x2xf32>) -> (tensor<4x2xf32>, tensor<4x2xf32>)
  // CHECK-NEXT: comm.all_gather %x group [0, 1] parts [2] dims {{\[\[}}0]] :
  %2 = comm.all_gather %x group [0, 1] parts [2] dims [[0]] : (tensor<4x2xf32>) -> tensor<7x2xf32>
  // CHECK-NEXT: comm.reduce_scatter "max" %x group [0, 1] parts [2, 2] dims {{\[\[}}0, 1]] picks [-1, 1] :
  %3 = comm.reduce_scatter "max" %x group [0, 1] parts [2, 2] dims [[0, 1]] picks [-1, 1] : (tensor<4x2xf32>) -> tensor<2x1xf32>
  // CHECK-NEXT: comm.all_to_all %x group [0, 1] parts [2] gather_dims {{\[\[}}0]] dims {{\[\[}}1]] :
  %4 = comm.all_to_all %x group [0, 1] parts [2] gather_dims [[0]] dims [[1]] : (tensor<4x2xf32>) -> tensor<8x1xf32>
  // CHECK-NEXT: comm.exchange group [0, 1] shape [] pending [] from [1] of [0] dims [] to [1] of [1] dims [] {dtype = "float32"}
  %5 = comm.exchange group [0, 1] shape [] pending [] from [1] of [0] dims [] to [1] of [1] dims [] {dtype = "float32"} : () -> tensor<f32>
  // CHECK-NEXT: comm.broadcast %x group [0, 1] root 1 :
  %6 = comm.broadcast %x group [0, 1] root 1 : (tensor<4x2xf32>) -> tensor<4x2xf32>
  // CHECK-NEXT: comm.send %x to 1 : tensor<4x2xf32>
  comm.send %x to 1 : tensor<4x2xf32>
  // GENERIC: "comm.recv"() {peer = 1 : i64}
  // CHECK-NEXT: comm.recv from 1 : tensor<3xi64>
  %7 = comm.recv from 1 : tensor<3xi64>
  func.return
}
