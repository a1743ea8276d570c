// Other dialects, and ops that nobody knows, are kept.
// RUN: distir-opt -f mlir -t mlir < %s | filecheck %s

func.func @main(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  // CHECK: %a = arith.addf %x, %x : tensor<4x8xf32>
  %a = arith.addf %x, %x : tensor<4x8xf32>
  // CHECK-NEXT: %b = "acme.blend"(%a) {alpha = 5.000000e-01 : f32}
  %b = "acme.blend"(%a) {alpha = 0.5 : f32} : (tensor<4x8xf32>) -> tensor<4x8xf32>
  // CHECK-NEXT: %c = "pd_op.softmax"(%b) {axis = -1 : i32}
  %c = "pd_op.softmax"(%b) {axis = -1 : i32} : (tensor<4x8xf32>) -> tensor<4x8xf32>
  return %c : tensor<4x8xf32>
}
