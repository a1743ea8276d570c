// An op along a split dimension: a rank receives the rows that it lacks, and then runs the op itself.
// RUN: distir-opt %s --split-input-file -p dist-propagate -t mlir | filecheck %s --check-prefix=GLOBAL
// RUN: distir-opt %s --split-input-file -p dist-propagate -t mlir | distir-opt --split-input-file -f mlir -p 'dist-box,dist-lower{rank=1}' -t mlir | filecheck %s

// GLOBAL-LABEL: @a_window_takes_a_halo(
// GLOBAL: "prim.splice"
// GLOBAL-NEXT: "prim.blockwise"{{.*}}"pd_op.conv2d"{{.*}}blocks = #pir.value<[1,1,2,1]>
// CHECK-LABEL: @a_window_takes_a_halo(
// CHECK-NEXT: comm.splice %x group [0, 1] parts [2] dim 2 from [512] to 516 runs {{..}}0, 0, 1, 257, 1, 1], [0, 255, 258, 257, 1, 1]]
// CHECK-SAME: (tensor<1x64x256x512xf32>) -> tensor<1x64x258x512xf32>
// CHECK-NEXT: "pd_op.conv2d"{{.*}}paddings = #pir.value<[0,1]>{{.*}} -> tensor<1x64x256x512xf32>
// CHECK-NEXT: func.return
#mesh = #pd_dist.mesh<[2]>
!image = !pd_dist.tensor<1x64x512x512xf32, #mesh, [S[2]]>
!filter = !pd_dist.tensor<64x64x3x3xf32, #mesh, [R]>
func.func @a_window_takes_a_halo(%x: !image, %w: !filter) -> !image {
  %r = "pd_op.conv2d"(%x, %w) {strides = [1, 1], paddings = [1, 1]} : (!image, !filter) -> !image
  func.return %r : !image
}

// -----
// CHECK-LABEL: @no_collective_where_no_row_is_lacking(
// CHECK-NOT: comm.
// CHECK: "prim.splice"{{.*}}runs = #pir.value<{{..}}0,0,0,3,1,1]]>{{.*}} -> tensor<4x65536xf32>
// CHECK-NEXT: func.return
#mesh = #pd_dist.mesh<[2]>
!short = !pd_dist.tensor<7x65536xf32, #mesh, [S[0]]>
!long = !pd_dist.tensor<8x65536xf32, #mesh, [S[0]]>
func.func @no_collective_where_no_row_is_lacking(%x: !short) -> !long {
  %zero = "pd_op.full"() {shape = [1], value = 0.0, dtype = #pir.value<float32>} : () -> tensor<1xf32>
  %r = "pd_op.pad"(%x, %zero) {paddings = [0, 1, 0, 0]} : (!short, tensor<1xf32>) -> !long
  func.return %r : !long
}
