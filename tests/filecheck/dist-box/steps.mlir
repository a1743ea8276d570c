// RUN: distir-opt %s -p dist-box -t mlir | filecheck %s
!pending = !pd_dist.tensor<1024x1024xf32, mesh[2, 4], [P, R]>
!rows = !pd_dist.tensor<1024x1024xf32, mesh[2, 4], [R, S[0]]>
!columns = !pd_dist.tensor<1024x1024xf32, mesh[2, 4], [R, S[1]]>
!elsewhere = !pd_dist.tensor<1024x1024xf32, mesh[3] of [8, 9, 10], [S[0]]>
%x = "pd_op.data"() {name = "x"} : () -> !pending

// Slicing first leaves a quarter of the data to reduce.
// CHECK:      kind = "slice"{{.*}} [P, S[0]]>
// CHECK-NEXT: kind = "all_reduce"{{.*}} [R, S[0]]>
%a = "dist_op.reshard"(%x) : (!pending) -> !rows

// A reshard that changes nothing leaves no step.
// CHECK-NEXT: kind = "all_to_all"
%same = "dist_op.reshard"(%a) : (!rows) -> !rows
%b = "dist_op.reshard"(%same) : (!rows) -> !columns

// CHECK-NEXT: kind = "exchange"
// CHECK-NOT:  dist_op.reshard
%c = "dist_op.reshard"(%b) : (!columns) -> !elsewhere
