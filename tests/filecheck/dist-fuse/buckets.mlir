// RUN: distir-opt %s -p dist-box -t mlir > %t.mlir
// RUN: distir-opt %t.mlir -p dist-fuse,dist-lower | filecheck %s
// RUN: distir-opt %t.mlir -p 'dist-fuse{bucket=200},dist-lower' | filecheck %s --check-prefix=SMALL
!pending = !pd_dist.tensor<32xf32, mesh[2], [P]>
!whole = !pd_dist.tensor<32xf32, mesh[2], [R]>

// The second sum joins the first, and its producer moves up. The third depends on the first, so it cannot.
// CHECK:      (%2) = "pd_op.add" (%1, %1)
// CHECK-NEXT: (%3, %4) = "comm.all_reduce" (%0, %2)
// CHECK-NEXT: (%5) = "pd_op.multiply" (%1, %3)
// CHECK-NEXT: (%6) = "comm.all_reduce" (%5)
// SMALL-COUNT-3: "comm.all_reduce" (%{{[0-9]}})
%x = "pd_op.data"() {name = "x"} : () -> !pending
%y = "pd_op.data"() {name = "y"} : () -> !pending
%a = "dist_op.reshard"(%x) : (!pending) -> !whole
%product = "pd_op.multiply"(%y, %a) : (!pending, !whole) -> !pending
%twice = "pd_op.add"(%y, %y) : (!pending, !pending) -> !pending
%b = "dist_op.reshard"(%twice) : (!pending) -> !whole
%c = "dist_op.reshard"(%product) : (!pending) -> !whole
