// Five rows on four ranks out of order, then on to a second stage.
// RUN: distir-opt %s -p 'dist-box,dist-lower{rank=3}' | filecheck %s --check-prefix=SHORT
// RUN: distir-opt %s -p 'dist-box,dist-lower{rank=1}' | filecheck %s --check-prefix=EMPTY
// RUN: distir-opt %s -p 'dist-box,dist-lower{rank=7}' | filecheck %s --check-prefix=NEXT
// RUN: not distir-opt %s -p 'dist-box,dist-lower{rank=8}' 2>&1 | filecheck %s --check-prefix=NONE
// RUN: not distir-opt %s -p dist-lower 2>&1 | filecheck %s --check-prefix=EARLY
// RUN: echo '%%x = "pd_op.data"() {name = "x"} : () -> tensor<2xf32>' | not distir-opt -f mlir -p dist-lower 2>&1 | filecheck %s --check-prefix=PLAIN
// PLAIN: the program has no layouts: run dist-propagate and dist-box first
!rows = !pd_dist.tensor<5x3xf32, mesh[4] of [2, 0, 3, 1], [S[0]]>
!whole = !pd_dist.tensor<5x3xf32, mesh[4] of [2, 0, 3, 1], [R]>
!next = !pd_dist.tensor<5x3xf32, mesh[4] of [4, 5, 6, 7], [R]>

// SHORT:      "pd_op.data"{{.*}} -> tensor<1x3xf32>
// SHORT-NEXT: "comm.all_gather"{{.*}}group:[2,0,3,1]{{.*}} -> tensor<5x3xf32>
// SHORT-NEXT: "comm.send"{{.*}}peer:6
// SHORT-NEXT: }
// EMPTY:      "comm.all_gather"{{.*}} : (tensor<0x3xf32>) -> tensor<5x3xf32>
// NEXT:       {
// NEXT-NEXT:  "comm.recv" () {peer:1} : () -> tensor<5x3xf32>
// NEXT-NEXT:  "pd_op.tanh"
// NONE:       rank 8 is on none of the program's meshes
// EARLY:      run dist-box first
%x = "pd_op.data"() {name = "x"} : () -> !rows
%all = "dist_op.reshard"(%x) : (!rows) -> !whole
%sent = "dist_op.reshard"(%all) : (!whole) -> !next
%y = "pd_op.tanh"(%sent) : (!next) -> !next
