// What the search is spared.
// RUN: distir-opt %s --split-input-file -p dist-canonicalize,dist-canonicalize -t mlir | filecheck %s

// CHECK-LABEL: @an_operand_read_for_its_shape(
// CHECK-NEXT: %0 = "prim.empty"()
// CHECK-NEXT: "pd_op.reshape_grad"(%0, %g)
func.func @an_operand_read_for_its_shape(%x: tensor<4x6xf32>, %g: tensor<24xf32>) -> tensor<4x6xf32> {
  %r = "pd_op.reshape_grad"(%x, %g) : (tensor<4x6xf32>, tensor<24xf32>) -> tensor<4x6xf32>
  func.return %r : tensor<4x6xf32>
}

// -----
// CHECK-LABEL: @a_dynamic_one_is_kept(
// CHECK-NEXT: "pd_op.reshape_grad"(%x, %g)
func.func @a_dynamic_one_is_kept(%x: tensor<?x6xf32>, %g: tensor<?xf32>) -> tensor<?x6xf32> {
  %r = "pd_op.reshape_grad"(%x, %g) : (tensor<?x6xf32>, tensor<?xf32>) -> tensor<?x6xf32>
  func.return %r : tensor<?x6xf32>
}

// -----
// CHECK-LABEL: @a_measured_shape_becomes_a_constant(
// CHECK-NOT: pd_op.shape64
// CHECK: "pd_op.full_int_array"() {value = #pir.value<[-1,6]>
func.func @a_measured_shape_becomes_a_constant(%x: tensor<?x6xf32>, %y: tensor<?x2x3xf32>) -> tensor<?x6xf32> {
  %s = "pd_op.shape64"(%x) : (tensor<?x6xf32>) -> tensor<2xi64>
  %r = "pd_op.reshape"(%y, %s) : (tensor<?x2x3xf32>, tensor<2xi64>) -> tensor<?x6xf32>
  func.return %r : tensor<?x6xf32>
}

// -----
// CHECK-LABEL: @each_user_gets_its_own_fill(
// CHECK: %a = arith.addf %x, %f :
// CHECK-NEXT: tensor.empty
// CHECK-NEXT: %f_1 = linalg.fill
// CHECK-NEXT: arith.mulf %a, %f_1
func.func @each_user_gets_its_own_fill(%x: tensor<4xf32>, %z: f32) -> tensor<4xf32> {
  %e = tensor.empty() : tensor<4xf32>
  %f = linalg.fill ins(%z : f32) outs(%e : tensor<4xf32>) -> tensor<4xf32>
  %a = arith.addf %x, %f : tensor<4xf32>
  %r = arith.mulf %a, %f : tensor<4xf32>
  func.return %r : tensor<4xf32>
}

// -----
// CHECK-LABEL: @an_output_that_is_never_read(
// CHECK-NEXT: %0 = "prim.empty"()
// CHECK-NEXT: linalg.exp ins(%x : tensor<4xf32>) outs(%0 :
func.func @an_output_that_is_never_read(%x: tensor<4xf32>, %y: tensor<4xf32>) -> tensor<4xf32> {
  %r = linalg.exp ins(%x : tensor<4xf32>) outs(%y : tensor<4xf32>) -> tensor<4xf32>
  func.return %r : tensor<4xf32>
}

// -----
// CHECK-LABEL: @an_input_takes_its_first_layout(
// CHECK-SAME: [S[0]]>)
// CHECK-NEXT: "pd_op.relu"
#mesh = #pd_dist.mesh<[2]>
func.func @an_input_takes_its_first_layout(%x: tensor<4xf32>) -> !pd_dist.tensor<4xf32, #mesh, [S[0]]> {
  %s = dist_op.shard_tensor %x : tensor<4xf32> -> !pd_dist.tensor<4xf32, #mesh, [S[0]]>
  %r = "pd_op.relu"(%s) : (!pd_dist.tensor<4xf32, #mesh, [S[0]]>) -> !pd_dist.tensor<4xf32, #mesh, [S[0]]>
  func.return %r : !pd_dist.tensor<4xf32, #mesh, [S[0]]>
}

// -----
// CHECK-LABEL: @one_size_is_measured_alone(
// CHECK-NOT: pd_op.shape64
// CHECK: "prim.extent"(%x) {dim = {{.*}}1
func.func @one_size_is_measured_alone(%x: tensor<?x?xf32>) -> tensor<i64> {
  %s = "pd_op.shape64"(%x) : (tensor<?x?xf32>) -> tensor<2xi64>
  %b, %t = "pd_op.unbind"(%s) {axis = 0} : (tensor<2xi64>) -> (tensor<i64>, tensor<i64>)
  func.return %t : tensor<i64>
}

// -----
// CHECK-LABEL: @a_fill_is_stretched_to_the_batch(
// CHECK-NEXT: %[[RULER:.*]] = "prim.ruler"(%x)
// CHECK: %[[ROW:.*]] = "pd_op.full_with_tensor"{{.*}} -> tensor<1x6xf32>
// CHECK-NEXT: "prim.stretch"(%[[ROW]], %[[RULER]])
func.func @a_fill_is_stretched_to_the_batch(%x: tensor<?x6xf32>, %v: tensor<1xf32>) -> tensor<?x?xf32> {
  %s = "pd_op.shape64"(%x) : (tensor<?x6xf32>) -> tensor<2xi64>
  %r = "pd_op.full_with_tensor"(%v, %s) {dtype = "float32"} : (tensor<1xf32>, tensor<2xi64>) -> tensor<?x?xf32>
  func.return %r : tensor<?x?xf32>
}
