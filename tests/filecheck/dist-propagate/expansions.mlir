// An op that needs a split dimension whole becomes prim ops with small collectives.
// RUN: distir-opt %s --split-input-file -p dist-propagate -t mlir | filecheck %s

// CHECK-LABEL: @softmax(
// CHECK-NOT: pd_op
// CHECK: "prim.max"{{.*}}[P(max)]>
// CHECK: "prim.exp"{{.*}}[S[1]]>
// CHECK: "prim.sum"{{.*}}[P]>
// CHECK-NOT: pd_op
// CHECK: func.return
#mesh = #pd_dist.mesh<[2]>
func.func @softmax(%x: !pd_dist.tensor<64x65536xf32, #mesh, [S[1]]>) -> tensor<64x65536xf32> {
  %r = "pd_op.softmax"(%x) {axis = 1} : (!pd_dist.tensor<64x65536xf32, #mesh, [S[1]]>) -> tensor<64x65536xf32>
  func.return %r : tensor<64x65536xf32>
}

// -----
// CHECK-LABEL: @softmax_by_rows_needs_none(
// CHECK-NEXT: "pd_op.softmax"
// CHECK-NEXT: func.return
#mesh = #pd_dist.mesh<[2]>
func.func @softmax_by_rows_needs_none(%x: !pd_dist.tensor<64x65536xf32, #mesh, [S[0]]>) -> tensor<64x65536xf32> {
  %r = "pd_op.softmax"(%x) {axis = 1} : (!pd_dist.tensor<64x65536xf32, #mesh, [S[0]]>) -> tensor<64x65536xf32>
  func.return %r : tensor<64x65536xf32>
}

// -----
// CHECK-LABEL: @mean(
// CHECK: "prim.sum"{{.*}}[P]>
// CHECK: "prim.divide"
#mesh = #pd_dist.mesh<[2]>
func.func @mean(%x: !pd_dist.tensor<64x65536xf32, #mesh, [S[1]]>) -> tensor<64xf32> {
  %c1 = "pd_op.full_int_array"() {value = [1], dtype = "int64"} : () -> tensor<1xi64>
  %r = "pd_op.mean"(%x, %c1) : (!pd_dist.tensor<64x65536xf32, #mesh, [S[1]]>, tensor<1xi64>) -> tensor<64xf32>
  func.return %r : tensor<64xf32>
}

// -----
// CHECK-LABEL: @mean_over_a_dynamic_size(
// CHECK: "prim.extent"{{.*}}[P]>
#mesh = #pd_dist.mesh<[2]>
func.func @mean_over_a_dynamic_size(%x: !pd_dist.tensor<?x1024xf32, #mesh, [S[0]]>) -> tensor<1024xf32> {
  %c1 = "pd_op.full_int_array"() {value = [0], dtype = "int64"} : () -> tensor<1xi64>
  %r = "pd_op.mean"(%x, %c1) : (!pd_dist.tensor<?x1024xf32, #mesh, [S[0]]>, tensor<1xi64>) -> tensor<1024xf32>
  func.return %r : tensor<1024xf32>
}

// -----
// CHECK-LABEL: @layer_norm(
// CHECK: "prim.power_sums"{{.*}}f64, #mesh, [P]>
// CHECK-NEXT: dist_op.reshard
#mesh = #pd_dist.mesh<[2]>
func.func @layer_norm(%x: !pd_dist.tensor<64x65536xf32, #mesh, [S[1]]>, %s: !pd_dist.tensor<65536xf32, #mesh, [S[0]]>) -> tensor<64x65536xf32> {
  %none = "pir.null"() : () -> !pir.null
  %r, %m, %v = "pd_op.layer_norm"(%x, %s, %none) {begin_norm_axis = 1, epsilon = 0.1} : (!pd_dist.tensor<64x65536xf32, #mesh, [S[1]]>, !pd_dist.tensor<65536xf32, #mesh, [S[0]]>, !pir.null) -> (tensor<64x65536xf32>, tensor<64xf32>, tensor<64xf32>)
  func.return %r : tensor<64x65536xf32>
}

// -----
// CHECK-LABEL: @argmax(
// CHECK: "prim.max"{{.*}}[P(max)]>
// CHECK: "prim.min"{{.*}}[P(min)]>
#mesh = #pd_dist.mesh<[2]>
func.func @argmax(%x: !pd_dist.tensor<64x65536xf32, #mesh, [S[1]]>) -> tensor<64xi64> {
  %c1 = "pd_op.full"() {shape = [1], value = 1, dtype = "int64"} : () -> tensor<1xi64>
  %r = "pd_op.argmax"(%x, %c1) : (!pd_dist.tensor<64x65536xf32, #mesh, [S[1]]>, tensor<1xi64>) -> tensor<64xi64>
  func.return %r : tensor<64xi64>
}

// -----
// CHECK-LABEL: @dropout_draws_by_position(
// CHECK: "prim.random_key"
// CHECK: "prim.random"{{.*}}[S[0]]>
#mesh = #pd_dist.mesh<[2]>
func.func @dropout_draws_by_position(%x: !pd_dist.tensor<1024x1024xf32, #mesh, [S[0]]>) -> tensor<1024x1024xf32> {
  %none = "pir.null"() : () -> !pir.null
  %c1 = "pd_op.full"() {shape = [1], value = 0.5, dtype = "float32"} : () -> tensor<1xf32>
  %r, %mask = "pd_op.dropout"(%x, %none, %c1) {mode = "upscale_in_train"} : (!pd_dist.tensor<1024x1024xf32, #mesh, [S[0]]>, !pir.null, tensor<1xf32>) -> (tensor<1024x1024xf32>, tensor<1024x1024xui8>)
  func.return %r : tensor<1024x1024xf32>
}
