// An op must be able to run on each rank's shards alone.
// RUN: distir-opt %s --split-input-file --verify-diagnostics -p dist-verify -t mlir | filecheck %s

// CHECK: faults.mlir:{{.*}}: pd_op.matmul gives [P] for [S[1]] and [S[0]], not [R]
#mesh = #pd_dist.mesh<[2]>
func.func @sum_left_out(%x: !pd_dist.tensor<4x8xf32, #mesh, [S[1]]>, %w: !pd_dist.tensor<8x4xf32, #mesh, [S[0]]>) -> !pd_dist.tensor<4x4xf32, #mesh, [R]> {
  %r = "pd_op.matmul"(%x, %w) : (!pd_dist.tensor<4x8xf32, #mesh, [S[1]]>, !pd_dist.tensor<8x4xf32, #mesh, [S[0]]>) -> !pd_dist.tensor<4x4xf32, #mesh, [R]>
  func.return %r : !pd_dist.tensor<4x4xf32, #mesh, [R]>
}

// -----
// CHECK: pd_op.add cannot run on each rank alone with [S[0]] and [S[1]], but can with [S[0]] and [S[0]]
#mesh = #pd_dist.mesh<[2]>
func.func @operands_split_unalike(%x: !pd_dist.tensor<4x8xf32, #mesh, [S[0]]>, %y: !pd_dist.tensor<4x8xf32, #mesh, [S[1]]>) -> !pd_dist.tensor<4x8xf32, #mesh, [S[0]]> {
  %r = "pd_op.add"(%x, %y) : (!pd_dist.tensor<4x8xf32, #mesh, [S[0]]>, !pd_dist.tensor<4x8xf32, #mesh, [S[1]]>) -> !pd_dist.tensor<4x8xf32, #mesh, [S[0]]>
  func.return %r : !pd_dist.tensor<4x8xf32, #mesh, [S[0]]>
}

// -----
// CHECK: pd_op.tanh cannot run on each rank alone with [P], but can with [R]
#mesh = #pd_dist.mesh<[2]>
func.func @sum_through_an_activation(%x: !pd_dist.tensor<4xf32, #mesh, [P]>) -> !pd_dist.tensor<4xf32, #mesh, [P]> {
  %r = "pd_op.tanh"(%x) : (!pd_dist.tensor<4xf32, #mesh, [P]>) -> !pd_dist.tensor<4xf32, #mesh, [P]>
  func.return %r : !pd_dist.tensor<4xf32, #mesh, [P]>
}

// -----
// CHECK: pd_op.softmax cannot run on each rank alone with [S[1]], as it needs an expansion
#mesh = #pd_dist.mesh<[2]>
func.func @split_that_needs_an_expansion(%x: !pd_dist.tensor<4x8xf32, #mesh, [S[1]]>) -> !pd_dist.tensor<4x8xf32, #mesh, [S[1]]> {
  %r = "pd_op.softmax"(%x) {axis = 1} : (!pd_dist.tensor<4x8xf32, #mesh, [S[1]]>) -> !pd_dist.tensor<4x8xf32, #mesh, [S[1]]>
  func.return %r : !pd_dist.tensor<4x8xf32, #mesh, [S[1]]>
}

// -----
// CHECK: acme.blend has no sharding rule, so it cannot take [S[0]] to [S[0]]
#mesh = #pd_dist.mesh<[2]>
func.func @split_of_an_unknown_op(%x: !pd_dist.tensor<4xf32, #mesh, [S[0]]>) -> !pd_dist.tensor<4xf32, #mesh, [S[0]]> {
  %r = "acme.blend"(%x) : (!pd_dist.tensor<4xf32, #mesh, [S[0]]>) -> !pd_dist.tensor<4xf32, #mesh, [S[0]]>
  func.return %r : !pd_dist.tensor<4xf32, #mesh, [S[0]]>
}

// -----
// CHECK: pd_op.tanh has an operand on another mesh
#mesh = #pd_dist.mesh<[2]>
#mesh1 = #pd_dist.mesh<[2] of [2, 3]>
func.func @operand_elsewhere(%x: !pd_dist.tensor<4xf32, #mesh, [R]>) -> !pd_dist.tensor<4xf32, #mesh1, [R]> {
  %r = "pd_op.tanh"(%x) : (!pd_dist.tensor<4xf32, #mesh, [R]>) -> !pd_dist.tensor<4xf32, #mesh1, [R]>
  func.return %r : !pd_dist.tensor<4xf32, #mesh1, [R]>
}

// -----
// CHECK: pd_op.matmul gives 4x4xfloat32, but its result is declared as 3x3xfloat32
#mesh = #pd_dist.mesh<[2]>
func.func @wrong_shape(%x: !pd_dist.tensor<4x8xf32, #mesh, [R]>, %w: !pd_dist.tensor<8x4xf32, #mesh, [R]>) -> !pd_dist.tensor<3x3xf32, #mesh, [R]> {
  %r = "pd_op.matmul"(%x, %w) : (!pd_dist.tensor<4x8xf32, #mesh, [R]>, !pd_dist.tensor<8x4xf32, #mesh, [R]>) -> !pd_dist.tensor<3x3xf32, #mesh, [R]>
  func.return %r : !pd_dist.tensor<3x3xf32, #mesh, [R]>
}

// -----
// CHECK: pd_op.if needs one layout for result 0
#mesh = #pd_dist.mesh<[2]>
func.func @branches_disagree(%c: !pd_dist.tensor<i1, #mesh, [R]>, %x: !pd_dist.tensor<4xf32, #mesh, [S[0]]>, %y: !pd_dist.tensor<4xf32, #mesh, [R]>) -> !pd_dist.tensor<4xf32, #mesh, [R]> {
  %r = "pd_op.if"(%c) ({
    "pir.cf.yield"(%x) : (!pd_dist.tensor<4xf32, #mesh, [S[0]]>) -> ()
  }, {
    "pir.cf.yield"(%y) : (!pd_dist.tensor<4xf32, #mesh, [R]>) -> ()
  }) : (!pd_dist.tensor<i1, #mesh, [R]>) -> !pd_dist.tensor<4xf32, #mesh, [R]>
  func.return %r : !pd_dist.tensor<4xf32, #mesh, [R]>
}

// -----
// CHECK: pd_op.if is steered by a value that is [P(any)], not replicated
#mesh = #pd_dist.mesh<[2]>
func.func @condition_is_pending(%c: !pd_dist.tensor<i1, #mesh, [P(any)]>, %x: !pd_dist.tensor<4xf32, #mesh, [R]>) -> !pd_dist.tensor<4xf32, #mesh, [R]> {
  %r = "pd_op.if"(%c) ({
    "pir.cf.yield"(%x) : (!pd_dist.tensor<4xf32, #mesh, [R]>) -> ()
  }, {
    "pir.cf.yield"(%x) : (!pd_dist.tensor<4xf32, #mesh, [R]>) -> ()
  }) : (!pd_dist.tensor<i1, #mesh, [P(any)]>) -> !pd_dist.tensor<4xf32, #mesh, [R]>
  func.return %r : !pd_dist.tensor<4xf32, #mesh, [R]>
}
