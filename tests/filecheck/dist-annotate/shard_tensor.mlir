// A shard_tensor on an input becomes its type; one on a computed value stays.
// RUN: distir-opt %s -p dist-annotate -t mlir | filecheck %s
!rows = !pd_dist.tensor<4x6xf32, mesh[2], [S[0]]>
!columns = !pd_dist.tensor<4x6xf32, mesh[2], [S[1]]>

// CHECK:      "pd_op.data"{{.*}} -> !pd_dist.tensor<4x6xf32, #mesh, [S[0]]>
// CHECK-NEXT: "pd_op.tanh"
// CHECK-NEXT: dist_op.shard_tensor{{.*}} -> !pd_dist.tensor<4x6xf32, #mesh, [S[1]]>
%x = "pd_op.data"() {name = "x"} : () -> tensor<4x6xf32>
%s = "dist_op.shard_tensor"(%x) : (tensor<4x6xf32>) -> !rows
%t = "pd_op.tanh"(%s) : (!rows) -> tensor<4x6xf32>
%u = "dist_op.shard_tensor"(%t) : (tensor<4x6xf32>) -> !columns
