// RUN: distir-opt %s --split-input-file --parsing-diagnostics | filecheck %s

{
    (%0) = "a.b" (%7) {} : (tensor<f32>) -> tensor<f32>
}
// CHECK: errors.pir:4:19: %7 is not defined here
// CHECK-NEXT: (%0) = "a.b" (%7)
// CHECK-NEXT: ^
// -----
{
    (%0) = "a.b" () {} : () -> tensor<f32>
    (%0) = "a.b" () {} : () -> tensor<f32>
}
// CHECK: errors.pir:12:6: %0 is already defined on line 11
// -----
{
    (%0) = "a.b" () {} : () -> tensor<4xf32>
    () = "a.c" (%0) {} : (tensor<5xf32>) ->
}
// CHECK: errors.pir:18:17: %0 is used as tensor<5xf32>, but is defined on line 17 as tensor<4xf32>
// -----
{
    () = "a.b" () {} -> {
        (%0) = "a.b" () {} : () -> tensor<f32>
    }
    () = "a.c" (%0) {} : (tensor<f32>) ->
}
// CHECK: errors.pir:26:17: %0 is not defined here
// -----
{
    (%0) = "a.b" () {} : () -> pd_dist.tensor<4xf32, mesh_shape:[2],process_ids:[1,1],dims_mappings:[0]>
}
// CHECK: errors.pir:31:54: process id 1 appears twice in the mesh
// -----
{
    (%0) = "a.b" () {} : () -> pd_dist.tensor<4xf32, mesh_shape:[2],process_ids:[0,1],dims_mappings:[0], placements:[Shard(dim=2)]>
}
// CHECK: cannot split dimension 2 of a tensor that has 1
// -----
{
    (%0) = "a.b" () {} : () -> pd_dist.tensor<4x4xf32, mesh_shape:[2],process_ids:[0,1],dims_mappings:[0]>
}
// CHECK: a layout of 1 dimensions does not fit a tensor that has 2
// -----
{
    (%0) = "a.b" () {a:1,a:2} : () -> tensor<f32>
}
// CHECK: the attribute a is given twice
// -----
{
    (%0) = "a.b" () {a:[1,2} : () -> tensor<f32>
}
// CHECK: expected ',' or ']'
// -----
{
    (%0) = "a.b" () {} : () -> tensor<4xfloat>
}
// CHECK: expected a shape and one of b, i8
// -----
{
    (%0, %1) = "a.b" () {} : () -> tensor<f32>
}
// CHECK: 2 results have 1 types
// -----
{
    (%0) = "pd_op.data" () {} : () -> tensor<f32>
}
// CHECK: pd_op.data: attribute 'name' expected
// -----
{
    (%0) = "a.b" () {} : () -> tensor<b>
    (%1) = "pd_op.if" (%0) {} -> tensor<f32> {
    } else {
    }
}
// CHECK: pd_op.if: needs 1 yielded values, not 0
// -----
{
    (%0) = "pd_op.full" () {dtype:(pd_op.DataType)float32,value:(Float)1} : () -> builtin.tensor<1xf32>
}
// CHECK: this is the syntax of Paddle's 2024 development builds
// -----
builtin.module {
  %0 = "a.b"() : () -> tensor<f32>
}
// CHECK: this looks like MLIR, not pir
// -----
{
}
{
    () = "a.b" () {} : () ->
}
{
    () = "a.b" () {} : () ->
}
// CHECK: an op follows the program's last '}'
