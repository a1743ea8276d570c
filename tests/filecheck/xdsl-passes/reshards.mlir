// xDSL's own passes remove needless reshards, but none that an in-place op makes needful.
// RUN: distir-opt %s --split-input-file -p canonicalize,cse,dce -t mlir | filecheck %s

// CHECK-LABEL: @identity(
// CHECK-NEXT: func.return %x
#mesh = #pd_dist.mesh<[2]>
func.func @identity(%x: !pd_dist.tensor<8xf32, #mesh, [S[0]]>) -> !pd_dist.tensor<8xf32, #mesh, [S[0]]> {
  %r = dist_op.reshard %x : !pd_dist.tensor<8xf32, #mesh, [S[0]]> -> !pd_dist.tensor<8xf32, #mesh, [S[0]]>
  func.return %r : !pd_dist.tensor<8xf32, #mesh, [S[0]]>
}

// -----
// CHECK-LABEL: @there_and_back(
// CHECK-NEXT: func.return %x
#mesh = #pd_dist.mesh<[2]>
func.func @there_and_back(%x: !pd_dist.tensor<8xf32, #mesh, [S[0]]>) -> !pd_dist.tensor<8xf32, #mesh, [S[0]]> {
  %a = dist_op.reshard %x : !pd_dist.tensor<8xf32, #mesh, [S[0]]> -> !pd_dist.tensor<8xf32, #mesh, [R]>
  %r = dist_op.reshard %a : !pd_dist.tensor<8xf32, #mesh, [R]> -> !pd_dist.tensor<8xf32, #mesh, [S[0]]>
  func.return %r : !pd_dist.tensor<8xf32, #mesh, [S[0]]>
}

// -----
// CHECK-LABEL: @terms_do_not_come_back(
// CHECK-NEXT: %a = dist_op.reshard %x
// CHECK-NEXT: %r = dist_op.reshard %a
#mesh = #pd_dist.mesh<[2]>
func.func @terms_do_not_come_back(%x: !pd_dist.tensor<8xf32, #mesh, [P]>) -> !pd_dist.tensor<8xf32, #mesh, [P]> {
  %a = dist_op.reshard %x : !pd_dist.tensor<8xf32, #mesh, [P]> -> !pd_dist.tensor<8xf32, #mesh, [R]>
  %r = dist_op.reshard %a : !pd_dist.tensor<8xf32, #mesh, [R]> -> !pd_dist.tensor<8xf32, #mesh, [P]>
  func.return %r : !pd_dist.tensor<8xf32, #mesh, [P]>
}

// -----
// CHECK-LABEL: @repeated(
// CHECK-NEXT: %a = dist_op.reshard %x
// CHECK-NEXT: func.return %a, %a
#mesh = #pd_dist.mesh<[2]>
func.func @repeated(%x: !pd_dist.tensor<8xf32, #mesh, [S[0]]>) -> (!pd_dist.tensor<8xf32, #mesh, [R]>, !pd_dist.tensor<8xf32, #mesh, [R]>) {
  %a = dist_op.reshard %x : !pd_dist.tensor<8xf32, #mesh, [S[0]]> -> !pd_dist.tensor<8xf32, #mesh, [R]>
  %b = dist_op.reshard %x : !pd_dist.tensor<8xf32, #mesh, [S[0]]> -> !pd_dist.tensor<8xf32, #mesh, [R]>
  func.return %a, %b : !pd_dist.tensor<8xf32, #mesh, [R]>, !pd_dist.tensor<8xf32, #mesh, [R]>
}

// -----
// CHECK-LABEL: @dead(
// CHECK-NEXT: func.return %x
#mesh = #pd_dist.mesh<[2]>
func.func @dead(%x: !pd_dist.tensor<8xf32, #mesh, [S[0]]>) -> !pd_dist.tensor<8xf32, #mesh, [S[0]]> {
  %a = dist_op.reshard %x : !pd_dist.tensor<8xf32, #mesh, [S[0]]> -> !pd_dist.tensor<8xf32, #mesh, [R]>
  %b = "pd_op.relu"(%a) : (!pd_dist.tensor<8xf32, #mesh, [R]>) -> !pd_dist.tensor<8xf32, #mesh, [R]>
  %c = dist_op.step %x {kind = "all_gather"} : (!pd_dist.tensor<8xf32, #mesh, [S[0]]>) -> !pd_dist.tensor<8xf32, #mesh, [R]>
  func.return %x : !pd_dist.tensor<8xf32, #mesh, [S[0]]>
}

// -----
// CHECK-LABEL: @overwritten_in_between(
// CHECK-NEXT: %a = dist_op.reshard %x
// CHECK-NEXT: "pd_op.relu_"(%x)
// CHECK-NEXT: %b = dist_op.reshard %x
#mesh = #pd_dist.mesh<[2]>
func.func @overwritten_in_between(%x: !pd_dist.tensor<8xf32, #mesh, [S[0]]>) -> (!pd_dist.tensor<8xf32, #mesh, [R]>, !pd_dist.tensor<8xf32, #mesh, [R]>) {
  %a = dist_op.reshard %x : !pd_dist.tensor<8xf32, #mesh, [S[0]]> -> !pd_dist.tensor<8xf32, #mesh, [R]>
  %y = "pd_op.relu_"(%x) : (!pd_dist.tensor<8xf32, #mesh, [S[0]]>) -> !pd_dist.tensor<8xf32, #mesh, [S[0]]>
  %b = dist_op.reshard %x : !pd_dist.tensor<8xf32, #mesh, [S[0]]> -> !pd_dist.tensor<8xf32, #mesh, [R]>
  func.return %a, %b : !pd_dist.tensor<8xf32, #mesh, [R]>, !pd_dist.tensor<8xf32, #mesh, [R]>
}

// -----
// CHECK-LABEL: @identity_that_is_overwritten(
// CHECK-NEXT: %a = dist_op.reshard %x
// CHECK-NEXT: "pd_op.relu_"(%a)
#mesh = #pd_dist.mesh<[2]>
func.func @identity_that_is_overwritten(%x: !pd_dist.tensor<8xf32, #mesh, [S[0]]>) -> !pd_dist.tensor<8xf32, #mesh, [S[0]]> {
  %a = dist_op.reshard %x : !pd_dist.tensor<8xf32, #mesh, [S[0]]> -> !pd_dist.tensor<8xf32, #mesh, [S[0]]>
  %y = "pd_op.relu_"(%a) : (!pd_dist.tensor<8xf32, #mesh, [S[0]]>) -> !pd_dist.tensor<8xf32, #mesh, [S[0]]>
  func.return %x : !pd_dist.tensor<8xf32, #mesh, [S[0]]>
}

// -----
// CHECK-LABEL: @unknown_ops_stay(
// CHECK-NEXT: "acme.log"
func.func @unknown_ops_stay(%x: tensor<8xf32>) -> tensor<8xf32> {
  %a = "acme.log"(%x) : (tensor<8xf32>) -> tensor<8xf32>
  func.return %x : tensor<8xf32>
}

// -----
// CHECK-LABEL: @draws_are_not_merged(
// CHECK: func.return %a, %b
func.func @draws_are_not_merged(%x: tensor<8xf32>) -> (tensor<8xf32>, tensor<8xf32>) {
  %a = "pd_op.bernoulli"(%x) : (tensor<8xf32>) -> tensor<8xf32>
  %b = "pd_op.bernoulli"(%x) : (tensor<8xf32>) -> tensor<8xf32>
  func.return %a, %b : tensor<8xf32>, tensor<8xf32>
}
