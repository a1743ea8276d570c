// The steps for each change of layout.
// RUN: distir-opt %s --split-input-file -p dist-box -t mlir | filecheck %s

// CHECK-LABEL: @nothing(
// CHECK-NEXT: func.return
#mesh = #pd_dist.mesh<[2]>
func.func @nothing(%x: !pd_dist.tensor<1024x1024xf32, #mesh, [S[0]]>) -> !pd_dist.tensor<1024x1024xf32, #mesh, [S[0]]> {
  %r = dist_op.reshard %x : !pd_dist.tensor<1024x1024xf32, #mesh, [S[0]]> -> !pd_dist.tensor<1024x1024xf32, #mesh, [S[0]]>
  func.return %r : !pd_dist.tensor<1024x1024xf32, #mesh, [S[0]]>
}

// -----
// CHECK-LABEL: @slice(
// CHECK-NEXT: kind = "slice"
// CHECK-NEXT: func.return
#mesh = #pd_dist.mesh<[2]>
func.func @slice(%x: !pd_dist.tensor<1024x1024xf32, #mesh, [R]>) -> !pd_dist.tensor<1024x1024xf32, #mesh, [S[0]]> {
  %r = dist_op.reshard %x : !pd_dist.tensor<1024x1024xf32, #mesh, [R]> -> !pd_dist.tensor<1024x1024xf32, #mesh, [S[0]]>
  func.return %r : !pd_dist.tensor<1024x1024xf32, #mesh, [S[0]]>
}

// -----
// CHECK-LABEL: @all_gather(
// CHECK-NEXT: kind = "all_gather"
// CHECK-NEXT: func.return
#mesh = #pd_dist.mesh<[2]>
func.func @all_gather(%x: !pd_dist.tensor<1024x1024xf32, #mesh, [S[0]]>) -> !pd_dist.tensor<1024x1024xf32, #mesh, [R]> {
  %r = dist_op.reshard %x : !pd_dist.tensor<1024x1024xf32, #mesh, [S[0]]> -> !pd_dist.tensor<1024x1024xf32, #mesh, [R]>
  func.return %r : !pd_dist.tensor<1024x1024xf32, #mesh, [R]>
}

// -----
// CHECK-LABEL: @all_reduce(
// CHECK-NEXT: kind = "all_reduce"
// CHECK-NEXT: func.return
#mesh = #pd_dist.mesh<[2]>
func.func @all_reduce(%x: !pd_dist.tensor<1024x1024xf32, #mesh, [P]>) -> !pd_dist.tensor<1024x1024xf32, #mesh, [R]> {
  %r = dist_op.reshard %x : !pd_dist.tensor<1024x1024xf32, #mesh, [P]> -> !pd_dist.tensor<1024x1024xf32, #mesh, [R]>
  func.return %r : !pd_dist.tensor<1024x1024xf32, #mesh, [R]>
}

// -----
// CHECK-LABEL: @reduce_scatter(
// CHECK-NEXT: kind = "reduce_scatter"
// CHECK-NEXT: func.return
#mesh = #pd_dist.mesh<[2]>
func.func @reduce_scatter(%x: !pd_dist.tensor<1024x1024xf32, #mesh, [P]>) -> !pd_dist.tensor<1024x1024xf32, #mesh, [S[1]]> {
  %r = dist_op.reshard %x : !pd_dist.tensor<1024x1024xf32, #mesh, [P]> -> !pd_dist.tensor<1024x1024xf32, #mesh, [S[1]]>
  func.return %r : !pd_dist.tensor<1024x1024xf32, #mesh, [S[1]]>
}

// -----
// CHECK-LABEL: @all_to_all(
// CHECK-NEXT: kind = "all_to_all"
// CHECK-NEXT: func.return
#mesh = #pd_dist.mesh<[2]>
func.func @all_to_all(%x: !pd_dist.tensor<1024x1024xf32, #mesh, [S[0]]>) -> !pd_dist.tensor<1024x1024xf32, #mesh, [S[1]]> {
  %r = dist_op.reshard %x : !pd_dist.tensor<1024x1024xf32, #mesh, [S[0]]> -> !pd_dist.tensor<1024x1024xf32, #mesh, [S[1]]>
  func.return %r : !pd_dist.tensor<1024x1024xf32, #mesh, [S[1]]>
}

// -----
// CHECK-LABEL: @partial(
// CHECK-NEXT: kind = "partial"
// CHECK-NEXT: func.return
#mesh = #pd_dist.mesh<[2]>
func.func @partial(%x: !pd_dist.tensor<1024x1024xf32, #mesh, [R]>) -> !pd_dist.tensor<1024x1024xf32, #mesh, [P]> {
  %r = dist_op.reshard %x : !pd_dist.tensor<1024x1024xf32, #mesh, [R]> -> !pd_dist.tensor<1024x1024xf32, #mesh, [P]>
  func.return %r : !pd_dist.tensor<1024x1024xf32, #mesh, [P]>
}

// -----
// CHECK-LABEL: @shards_are_padded_to_terms(
// CHECK-NEXT: kind = "partial"
// CHECK-NEXT: func.return
#mesh = #pd_dist.mesh<[2]>
func.func @shards_are_padded_to_terms(%x: !pd_dist.tensor<1024x1024xf32, #mesh, [S[0]]>) -> !pd_dist.tensor<1024x1024xf32, #mesh, [P]> {
  %r = dist_op.reshard %x : !pd_dist.tensor<1024x1024xf32, #mesh, [S[0]]> -> !pd_dist.tensor<1024x1024xf32, #mesh, [P]>
  func.return %r : !pd_dist.tensor<1024x1024xf32, #mesh, [P]>
}

// -----
// CHECK-LABEL: @two_axes_gather_at_once(
// CHECK-NEXT: kind = "all_gather"
// CHECK-NEXT: func.return
#mesh = #pd_dist.mesh<[2, 2]>
func.func @two_axes_gather_at_once(%x: !pd_dist.tensor<1024x1024xf32, #mesh, [S[0], S[1]]>) -> !pd_dist.tensor<1024x1024xf32, #mesh, [R, R]> {
  %r = dist_op.reshard %x : !pd_dist.tensor<1024x1024xf32, #mesh, [S[0], S[1]]> -> !pd_dist.tensor<1024x1024xf32, #mesh, [R, R]>
  func.return %r : !pd_dist.tensor<1024x1024xf32, #mesh, [R, R]>
}

// -----
// CHECK-LABEL: @swapped_axes_exchange(
// CHECK-NEXT: kind = "exchange"
// CHECK-NEXT: func.return
#mesh = #pd_dist.mesh<[2, 2]>
func.func @swapped_axes_exchange(%x: !pd_dist.tensor<1024x1024xf32, #mesh, [S[0], S[1]]>) -> !pd_dist.tensor<1024x1024xf32, #mesh, [S[1], S[0]]> {
  %r = dist_op.reshard %x : !pd_dist.tensor<1024x1024xf32, #mesh, [S[0], S[1]]> -> !pd_dist.tensor<1024x1024xf32, #mesh, [S[1], S[0]]>
  func.return %r : !pd_dist.tensor<1024x1024xf32, #mesh, [S[1], S[0]]>
}

// -----
// CHECK-LABEL: @a_dynamic_shape_exchanges(
// CHECK-NEXT: kind = "exchange"
// CHECK-NEXT: func.return
#mesh = #pd_dist.mesh<[2]>
func.func @a_dynamic_shape_exchanges(%x: !pd_dist.tensor<?x1024xf32, #mesh, [S[0]]>) -> !pd_dist.tensor<?x1024xf32, #mesh, [S[1]]> {
  %r = dist_op.reshard %x : !pd_dist.tensor<?x1024xf32, #mesh, [S[0]]> -> !pd_dist.tensor<?x1024xf32, #mesh, [S[1]]>
  func.return %r : !pd_dist.tensor<?x1024xf32, #mesh, [S[1]]>
}

// -----
// CHECK-LABEL: @send(
// CHECK-NEXT: kind = "send"
// CHECK-NEXT: func.return
#mesh = #pd_dist.mesh<[2]>
#mesh1 = #pd_dist.mesh<[2] of [2, 3]>
func.func @send(%x: !pd_dist.tensor<1024x1024xf32, #mesh, [S[0]]>) -> !pd_dist.tensor<1024x1024xf32, #mesh1, [S[0]]> {
  %r = dist_op.reshard %x : !pd_dist.tensor<1024x1024xf32, #mesh, [S[0]]> -> !pd_dist.tensor<1024x1024xf32, #mesh1, [S[0]]>
  func.return %r : !pd_dist.tensor<1024x1024xf32, #mesh1, [S[0]]>
}

// -----
// CHECK-LABEL: @other_shards_on_another_mesh(
// CHECK-NEXT: kind = "exchange"
// CHECK-NEXT: func.return
#mesh = #pd_dist.mesh<[2]>
#mesh1 = #pd_dist.mesh<[2] of [2, 3]>
func.func @other_shards_on_another_mesh(%x: !pd_dist.tensor<1024x1024xf32, #mesh, [S[0]]>) -> !pd_dist.tensor<1024x1024xf32, #mesh1, [S[1]]> {
  %r = dist_op.reshard %x : !pd_dist.tensor<1024x1024xf32, #mesh, [S[0]]> -> !pd_dist.tensor<1024x1024xf32, #mesh1, [S[1]]>
  func.return %r : !pd_dist.tensor<1024x1024xf32, #mesh1, [S[1]]>
}

// -----
// CHECK-LABEL: @broadcast(
// CHECK-NEXT: kind = "broadcast"
// CHECK-NEXT: func.return
#mesh = #pd_dist.mesh<[1]>
#mesh1 = #pd_dist.mesh<[4]>
func.func @broadcast(%x: !pd_dist.tensor<1024x1024xf32, #mesh, [R]>) -> !pd_dist.tensor<1024x1024xf32, #mesh1, [R]> {
  %r = dist_op.reshard %x : !pd_dist.tensor<1024x1024xf32, #mesh, [R]> -> !pd_dist.tensor<1024x1024xf32, #mesh1, [R]>
  func.return %r : !pd_dist.tensor<1024x1024xf32, #mesh1, [R]>
}

// -----
// CHECK-LABEL: @relabel(
// CHECK-NEXT: kind = "relabel"
// CHECK-NEXT: func.return
#mesh = #pd_dist.mesh<[4]>
#mesh1 = #pd_dist.mesh<[2, 2]>
func.func @relabel(%x: !pd_dist.tensor<1024x1024xf32, #mesh, [S[0]]>) -> !pd_dist.tensor<1024x1024xf32, #mesh1, [S[0], S[0]]> {
  %r = dist_op.reshard %x : !pd_dist.tensor<1024x1024xf32, #mesh, [S[0]]> -> !pd_dist.tensor<1024x1024xf32, #mesh1, [S[0], S[0]]>
  func.return %r : !pd_dist.tensor<1024x1024xf32, #mesh1, [S[0], S[0]]>
}

// -----
// CHECK-LABEL: @reductions_of_two_kinds_go_in_turn(
// CHECK-NEXT: kind = "all_reduce"
// CHECK-NEXT: kind = "all_reduce"
// CHECK-NEXT: func.return
#mesh = #pd_dist.mesh<[2, 2]>
func.func @reductions_of_two_kinds_go_in_turn(%x: !pd_dist.tensor<8xf32, #mesh, [P, P(max)]>) -> !pd_dist.tensor<8xf32, #mesh, [R, R]> {
  %r = dist_op.reshard %x : !pd_dist.tensor<8xf32, #mesh, [P, P(max)]> -> !pd_dist.tensor<8xf32, #mesh, [R, R]>
  func.return %r : !pd_dist.tensor<8xf32, #mesh, [R, R]>
}
