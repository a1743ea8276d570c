// Faults in distributed types and in layouts as encodings.
// RUN: distir-opt %s --split-input-file --verify-diagnostics -t mlir | filecheck %s

// CHECK: #grid is not the name of a mesh
func.func @undefined_mesh(%x: !pd_dist.tensor<4xf32,#grid,[R]>) {
  func.return
}

// -----
// CHECK: 1 placements for a mesh of 2 axes
#mesh = #pd_dist.mesh<[2, 2]>
func.func @too_few_placements(%x: !pd_dist.tensor<4xf32, #mesh, [R]>) {
  func.return
}

// -----
// CHECK: cannot split dimension 1 of a tensor that has 1
#mesh = #pd_dist.mesh<[2]>
func.func @missing_dimension(%x: !pd_dist.tensor<4xf32, #mesh, [S[1]]>) {
  func.return
}

// -----
// CHECK: cannot split dimension 2 of a tensor that has 1
#mesh = #pd_dist.mesh<[2]>
func.func @encoding_with_a_missing_dimension(%x: tensor<4xf32,#pd_dist.layout<#mesh,[S[2]]>>) {
  func.return
}

// -----
// CHECK: types.mlir:{{.*}}twice
#mesh = #pd_dist.mesh<[2] of [1, 1]>
func.func @repeated_rank(%x: !pd_dist.tensor<4xf32, #mesh, [R]>) {
  func.return
}
