// The types leave out the sum over the split inner dimension, so no rank's program would be right.
// RUN: not distir-opt %s -p dist-box,dist-lower 2>&1 | filecheck %s
// RUN: distir-opt %s -p dist-propagate,dist-box,dist-lower | filecheck %s --check-prefix=RIGHT
!columns = !pd_dist.tensor<4x8xf32, mesh[2], [S[1]]>
!rows = !pd_dist.tensor<8x4xf32, mesh[2], [S[0]]>
!whole = !pd_dist.tensor<4x4xf32, mesh[2], [R]>

// CHECK: unpropagated.mlir:12:{{.*}}pd_op.matmul gives [P] for [S[1]] and [S[0]], not [R]
// RIGHT: "comm.all_reduce"
%x = "pd_op.data"() {name = "x"} : () -> !columns
%w = "pd_op.data"() {name = "w"} : () -> !rows
%y = "pd_op.matmul"(%x, %w) {transpose_x = false, transpose_y = false} : (!columns, !rows) -> !whole
%out = "pd_op.fetch"(%y) {name = "y"} : (!whole) -> !whole
