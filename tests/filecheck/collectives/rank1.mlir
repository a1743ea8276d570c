// Each comm op, as rank 1 runs it.
// RUN: distir-opt %s --split-input-file -p 'dist-box,dist-lower{rank=1}' -t mlir | filecheck %s

// CHECK-LABEL: @all_reduce(
// CHECK-NEXT: comm.all_reduce "sum" %x group [0, 1] : (tensor<8xf32>) -> tensor<8xf32>
#mesh = #pd_dist.mesh<[2]>
func.func @all_reduce(%x: !pd_dist.tensor<8xf32, #mesh, [P]>) -> !pd_dist.tensor<8xf32, #mesh, [R]> {
  %r = dist_op.reshard %x : !pd_dist.tensor<8xf32, #mesh, [P]> -> !pd_dist.tensor<8xf32, #mesh, [R]>
  func.return %r : !pd_dist.tensor<8xf32, #mesh, [R]>
}

// -----
// CHECK-LABEL: @all_reduce_of_a_maximum_along_one_axis(
// CHECK: comm.all_reduce "max" %x group [1, 3]
#mesh = #pd_dist.mesh<[2, 2]>
func.func @all_reduce_of_a_maximum_along_one_axis(%x: !pd_dist.tensor<8xf32, #mesh, [P(max), R]>) -> !pd_dist.tensor<8xf32, #mesh, [R, R]> {
  %r = dist_op.reshard %x : !pd_dist.tensor<8xf32, #mesh, [P(max), R]> -> !pd_dist.tensor<8xf32, #mesh, [R, R]>
  func.return %r : !pd_dist.tensor<8xf32, #mesh, [R, R]>
}

// -----
// CHECK-LABEL: @all_gather(
// CHECK-NEXT: comm.all_gather %x group [0, 1] parts [2] dims {{\[\[}}1]] : (tensor<8x2xf32>) -> tensor<8x4xf32>
#mesh = #pd_dist.mesh<[2]>
func.func @all_gather(%x: !pd_dist.tensor<8x4xf32, #mesh, [S[1]]>) -> !pd_dist.tensor<8x4xf32, #mesh, [R]> {
  %r = dist_op.reshard %x : !pd_dist.tensor<8x4xf32, #mesh, [S[1]]> -> !pd_dist.tensor<8x4xf32, #mesh, [R]>
  func.return %r : !pd_dist.tensor<8x4xf32, #mesh, [R]>
}

// -----
// CHECK-LABEL: @all_gather_of_a_short_shard(
// CHECK: (tensor<2xf32>) -> tensor<5xf32>
#mesh = #pd_dist.mesh<[2]>
func.func @all_gather_of_a_short_shard(%x: !pd_dist.tensor<5xf32, #mesh, [S[0]]>) -> !pd_dist.tensor<5xf32, #mesh, [R]> {
  %r = dist_op.reshard %x : !pd_dist.tensor<5xf32, #mesh, [S[0]]> -> !pd_dist.tensor<5xf32, #mesh, [R]>
  func.return %r : !pd_dist.tensor<5xf32, #mesh, [R]>
}

// -----
// CHECK-LABEL: @all_gather_along_two_axes(
// CHECK-NEXT: comm.all_gather %x group [0, 1, 2, 3] parts [2, 2] dims {{\[\[}}0, 1]]
#mesh = #pd_dist.mesh<[2, 2]>
func.func @all_gather_along_two_axes(%x: !pd_dist.tensor<8x4xf32, #mesh, [S[0], S[1]]>) -> !pd_dist.tensor<8x4xf32, #mesh, [R, R]> {
  %r = dist_op.reshard %x : !pd_dist.tensor<8x4xf32, #mesh, [S[0], S[1]]> -> !pd_dist.tensor<8x4xf32, #mesh, [R, R]>
  func.return %r : !pd_dist.tensor<8x4xf32, #mesh, [R, R]>
}

// -----
// CHECK-LABEL: @all_gather_keeps_mesh_order(
// CHECK: group [2, 0, 1]
#mesh = #pd_dist.mesh<[3] of [2, 0, 1]>
func.func @all_gather_keeps_mesh_order(%x: !pd_dist.tensor<9xf32, #mesh, [S[0]]>) -> !pd_dist.tensor<9xf32, #mesh, [R]> {
  %r = dist_op.reshard %x : !pd_dist.tensor<9xf32, #mesh, [S[0]]> -> !pd_dist.tensor<9xf32, #mesh, [R]>
  func.return %r : !pd_dist.tensor<9xf32, #mesh, [R]>
}

// -----
// CHECK-LABEL: @all_gather_of_a_dynamic_size(
// CHECK: comm.all_gather{{.*}}(tensor<?xf32>) -> tensor<?xf32>
#mesh = #pd_dist.mesh<[2]>
func.func @all_gather_of_a_dynamic_size(%x: !pd_dist.tensor<?xf32, #mesh, [S[0]]>) -> !pd_dist.tensor<?xf32, #mesh, [R]> {
  %r = dist_op.reshard %x : !pd_dist.tensor<?xf32, #mesh, [S[0]]> -> !pd_dist.tensor<?xf32, #mesh, [R]>
  func.return %r : !pd_dist.tensor<?xf32, #mesh, [R]>
}

// -----
// CHECK-LABEL: @reduce_scatter(
// CHECK-NEXT: comm.reduce_scatter "sum" %x group [0, 1] parts [2] dims {{\[\[}}0]] picks [-1] : (tensor<8x4xf32>) -> tensor<4x4xf32>
#mesh = #pd_dist.mesh<[2]>
func.func @reduce_scatter(%x: !pd_dist.tensor<8x4xf32, #mesh, [P]>) -> !pd_dist.tensor<8x4xf32, #mesh, [S[0]]> {
  %r = dist_op.reshard %x : !pd_dist.tensor<8x4xf32, #mesh, [P]> -> !pd_dist.tensor<8x4xf32, #mesh, [S[0]]>
  func.return %r : !pd_dist.tensor<8x4xf32, #mesh, [S[0]]>
}

// -----
// CHECK-LABEL: @reduce_scatter_within_a_slice(
// CHECK-NEXT: comm.reduce_scatter{{.*}}group [1, 3] parts [2, 2] dims {{\[\[}}0, 0]] picks [-1, 1]
#mesh = #pd_dist.mesh<[2, 2]>
func.func @reduce_scatter_within_a_slice(%x: !pd_dist.tensor<1048576xf32, #mesh, [P, R]>) -> !pd_dist.tensor<1048576xf32, #mesh, [S[0], S[0]]> {
  %r = dist_op.reshard %x : !pd_dist.tensor<1048576xf32, #mesh, [P, R]> -> !pd_dist.tensor<1048576xf32, #mesh, [S[0], S[0]]>
  func.return %r : !pd_dist.tensor<1048576xf32, #mesh, [S[0], S[0]]>
}

// -----
// CHECK-LABEL: @all_to_all(
// CHECK-NEXT: comm.all_to_all %x group [0, 1] parts [2] gather_dims {{\[\[}}0]] dims {{\[\[}}1]] : (tensor<4x4xf32>) -> tensor<8x2xf32>
#mesh = #pd_dist.mesh<[2]>
func.func @all_to_all(%x: !pd_dist.tensor<8x4xf32, #mesh, [S[0]]>) -> !pd_dist.tensor<8x4xf32, #mesh, [S[1]]> {
  %r = dist_op.reshard %x : !pd_dist.tensor<8x4xf32, #mesh, [S[0]]> -> !pd_dist.tensor<8x4xf32, #mesh, [S[1]]>
  func.return %r : !pd_dist.tensor<8x4xf32, #mesh, [S[1]]>
}

// -----
// CHECK-LABEL: @exchange(
// CHECK-NEXT: comm.exchange %x group [0, 1, 2, 3] shape [8, 4] pending [] from [2, 2] of [0, 1, 2, 3] dims {{\[\[}}0], [1]] to [2, 2] of [0, 1, 2, 3] dims {{\[\[}}1], [0]]
#mesh = #pd_dist.mesh<[2, 2]>
func.func @exchange(%x: !pd_dist.tensor<8x4xf32, #mesh, [S[0], S[1]]>) -> !pd_dist.tensor<8x4xf32, #mesh, [S[1], S[0]]> {
  %r = dist_op.reshard %x : !pd_dist.tensor<8x4xf32, #mesh, [S[0], S[1]]> -> !pd_dist.tensor<8x4xf32, #mesh, [S[1], S[0]]>
  func.return %r : !pd_dist.tensor<8x4xf32, #mesh, [S[1], S[0]]>
}

// -----
// CHECK-LABEL: @exchange_that_only_gives(
// CHECK-NEXT: comm.exchange %x{{.*}}-> ()
#mesh = #pd_dist.mesh<[2]>
#mesh1 = #pd_dist.mesh<[2] of [2, 3]>
func.func @exchange_that_only_gives(%x: !pd_dist.tensor<8x4xf32, #mesh, [S[0]]>) -> !pd_dist.tensor<8x4xf32, #mesh1, [S[1]]> {
  %r = dist_op.reshard %x : !pd_dist.tensor<8x4xf32, #mesh, [S[0]]> -> !pd_dist.tensor<8x4xf32, #mesh1, [S[1]]>
  func.return %r : !pd_dist.tensor<8x4xf32, #mesh1, [S[1]]>
}

// -----
// CHECK-LABEL: @broadcast_from_another_rank(
// CHECK-NEXT: comm.broadcast group [0, 1, 2, 3] root 0 : () -> tensor<8xf32>
#mesh = #pd_dist.mesh<[1]>
#mesh1 = #pd_dist.mesh<[4]>
func.func @broadcast_from_another_rank(%x: !pd_dist.tensor<8xf32, #mesh, [R]>) -> !pd_dist.tensor<8xf32, #mesh1, [R]> {
  %r = dist_op.reshard %x : !pd_dist.tensor<8xf32, #mesh, [R]> -> !pd_dist.tensor<8xf32, #mesh1, [R]>
  func.return %r : !pd_dist.tensor<8xf32, #mesh1, [R]>
}

// -----
// CHECK-LABEL: @send(
// CHECK-NEXT: comm.send %x to 3 : tensor<4xf32>
#mesh = #pd_dist.mesh<[2]>
#mesh1 = #pd_dist.mesh<[2] of [2, 3]>
func.func @send(%x: !pd_dist.tensor<8xf32, #mesh, [S[0]]>) -> !pd_dist.tensor<8xf32, #mesh1, [S[0]]> {
  %r = dist_op.reshard %x : !pd_dist.tensor<8xf32, #mesh, [S[0]]> -> !pd_dist.tensor<8xf32, #mesh1, [S[0]]>
  func.return %r : !pd_dist.tensor<8xf32, #mesh1, [S[0]]>
}

// -----
// CHECK-LABEL: @recv(
// CHECK-NEXT: comm.recv from 3 : tensor<4xf32>
#mesh = #pd_dist.mesh<[2] of [2, 3]>
#mesh1 = #pd_dist.mesh<[2]>
func.func @recv(%x: !pd_dist.tensor<8xf32, #mesh, [S[0]]>) -> !pd_dist.tensor<8xf32, #mesh1, [S[0]]> {
  %r = dist_op.reshard %x : !pd_dist.tensor<8xf32, #mesh, [S[0]]> -> !pd_dist.tensor<8xf32, #mesh1, [S[0]]>
  func.return %r : !pd_dist.tensor<8xf32, #mesh1, [S[0]]>
}
