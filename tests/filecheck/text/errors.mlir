// RUN: distir-opt %s --split-input-file --verify-diagnostics | filecheck %s

%0 = "a.b"() : () -> tensor<4xf32>
%1 = "dist_op.reshard"(%0) : (tensor<4xf32>) -> !pd_dist.tensor<5xf32, mesh[2], [R]>
// CHECK: errors.mlir:4:1: dist_op.reshard: the result must be 4xfloat32, not 5xfloat32
// CHECK-NOT: "a.b"
// -----
%0 = "a.b"() : () -> !pd_dist.tensor<4xf32, mesh[a=2, a=2], [R, R]>
// CHECK: errors.mlir:8:37: a mesh of 2 axes needs as many distinct names
// -----
%0 = "a.b"() : () -> !pd_dist.tensor<4xf32, mesh[2], [R, R]>
// CHECK: 2 placements for a mesh of 1 axes
// -----
"a.b"() {a = #pd_dist.mesh<3>} : () -> ()
// CHECK: #pd_dist.mesh cannot hold 3
// -----
"a.c"(%0) : (i32) -> ()
%0 = "a.b"() : () -> i32
// CHECK: errors.mlir:17:1: a.c uses a value before its definition
// -----
func.func @f(%x: i32) -> f32 {
  return %x : i32
}
// CHECK: errors.mlir:22:3: func.return:
// -----
func.func @f(%x: i32) -> i32 {
  return %x : i32
}
// CHECK: pir text cannot hold the blocks of func.func: print it as MLIR
