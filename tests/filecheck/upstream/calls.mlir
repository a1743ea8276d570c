// Calls are inlined, and what is still used stays in the module.
// RUN: distir-opt %s --split-input-file --verify-diagnostics -p 'dist-annotate{mesh=2 shard="x=S[0]"},dist-propagate,dist-box,dist-lower' -t mlir | filecheck %s

// CHECK-NOT:   @twice
// CHECK-LABEL: @inlined(%x: tensor<4xf32>)
// CHECK-NEXT:  %a = arith.addf %x, %x : tensor<4xf32>
// CHECK-NEXT:  %b = arith.addf %a, %a : tensor<4xf32>
func.func private @twice(%y: tensor<8xf32>) -> tensor<8xf32> {
  %s = arith.addf %y, %y : tensor<8xf32>
  func.return %s : tensor<8xf32>
}
func.func @inlined(%x: tensor<8xf32>) -> tensor<8xf32> {
  %a = func.call @twice(%x) : (tensor<8xf32>) -> tensor<8xf32>
  %b = func.call @twice(%a) : (tensor<8xf32>) -> tensor<8xf32>
  func.return %b : tensor<8xf32>
}

// -----
// CHECK:       func.func private @library(tensor<8xf32>) -> tensor<8xf32>
// CHECK-LABEL: @a_declared_function_gets_whole_operands(
// CHECK-NEXT:  comm.all_gather
// CHECK-NEXT:  func.call @library
func.func private @library(tensor<8xf32>) -> tensor<8xf32>
func.func @a_declared_function_gets_whole_operands(%x: tensor<8xf32>) -> tensor<8xf32> {
  %r = func.call @library(%x) : (tensor<8xf32>) -> tensor<8xf32>
  func.return %r : tensor<8xf32>
}

// -----
// CHECK-LABEL: @another_public_function_stays(%y: tensor<8xf32>)
// CHECK:       @main(%x: tensor<4xf32>)
func.func @another_public_function_stays(%y: tensor<8xf32>) {
  func.return
}
func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  func.return %x : tensor<8xf32>
}

// -----
// CHECK-LABEL: @arguments_keep_their_numbers(
// CHECK-SAME:  input_names = ["x", "w_2", "w_1"]
func.func @arguments_keep_their_numbers(%x: tensor<8xf32>, %w_2: tensor<2xf32>, %w_1: tensor<1xf32>) {
  func.return
}

// -----
// CHECK: calls.mlir:{{.*}}: @again calls itself, so it cannot be inlined
func.func @again(%x: tensor<8xf32>) {
  func.call @again(%x) : (tensor<8xf32>) -> ()
  func.return
}

// -----
// CHECK: several functions could be partitioned: name one of them @main
func.func @first(%x: tensor<8xf32>) {
  func.return
}
func.func @second(%x: tensor<8xf32>) {
  func.return
}

// -----
// CHECK: the attribute input_names must give 2 distinct names
func.func @main(%x: tensor<8xf32>, %y: tensor<8xf32>) attributes {input_names = ["x", "x"]} {
  func.return
}
