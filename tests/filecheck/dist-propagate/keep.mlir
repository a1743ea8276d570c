// An inferred type is derived afresh, unless keep=true.
// RUN: distir-opt %s -p dist-propagate -t mlir | filecheck %s
// RUN: distir-opt %s -p 'dist-propagate{keep=true}' -t mlir | filecheck %s --check-prefix=KEEP
!rows = !pd_dist.tensor<4x6xf32, mesh[2], [S[0]]>
!whole = !pd_dist.tensor<4x6xf32, mesh[2], [R]>

// CHECK-NOT: dist_op.reshard
// CHECK:     "pd_op.relu"{{.*}} -> !pd_dist.tensor<4x6xf32, #mesh, [S[0]]>
// CHECK-NOT: dist_op.reshard
// KEEP:      dist_op.reshard
// KEEP-NEXT: "pd_op.relu"{{.*}} -> !pd_dist.tensor<4x6xf32, #mesh, [R]>
%x = "pd_op.data"() {name = "x"} : () -> !rows
%r = "pd_op.relu"(%x) : (!rows) -> !whole
%t = "pd_op.tanh"(%r) : (!whole) -> !rows
"pir.builtin.shadow_output"(%t) {output_name = "y"} : (!rows) -> ()
