// RUN: distir-opt %s --split-input-file -p 'comm-legalize{rank=1}' -t mlir | filecheck %s

// CHECK-LABEL: @legal_collectives_stay(
// CHECK-NEXT: comm.reduce_scatter "sum" %x group [0, 1] parts [2] dims {{.*}} picks [-1]
// CHECK-NEXT: comm.all_gather
// CHECK-NEXT: func.return
func.func @legal_collectives_stay(%x: tensor<4x3xf32>) -> tensor<4x3xf32> {
  %a = comm.reduce_scatter "sum" %x group [0, 1] parts [2] dims [[0]] picks [-1] : (tensor<4x3xf32>) -> tensor<2x3xf32>
  %b = comm.all_gather %a group [0, 1] parts [2] dims [[0]] : (tensor<2x3xf32>) -> tensor<4x3xf32>
  func.return %b : tensor<4x3xf32>
}

// -----

// CHECK-LABEL: @a_short_shard_is_padded(
// CHECK-NEXT: prim.window{{.*}} -> tensor<2x3xf32>
// CHECK: comm.all_gather{{.*}}(tensor<1x6xf32>) -> tensor<2x6xf32>
// CHECK: prim.transpose
// CHECK: prim.window{{.*}}(tensor<2x6xf32>) -> tensor<2x5xf32>
func.func @a_short_shard_is_padded(%x: tensor<2x2xf32>) -> tensor<2x5xf32> {
  %a = comm.all_gather %x group [0, 1] parts [2] dims [[1]] : (tensor<2x2xf32>) -> tensor<2x5xf32>
  func.return %a : tensor<2x5xf32>
}

// -----

// CHECK-LABEL: @fused_tensors_share_a_buffer(
// CHECK: prim.concat
// CHECK-NEXT: comm.all_reduce "sum" {{.*}}(tensor<9xf32>) -> tensor<9xf32>
// CHECK-NOT: comm.
func.func @fused_tensors_share_a_buffer(%x: tensor<2x3xf32>, %y: tensor<3xf32>) -> (tensor<2x3xf32>, tensor<3xf32>) {
  %a, %b = comm.all_reduce "sum" %x, %y group [0, 1] : (tensor<2x3xf32>, tensor<3xf32>) -> (tensor<2x3xf32>, tensor<3xf32>)
  func.return %a, %b : tensor<2x3xf32>, tensor<3xf32>
}

// -----

// CHECK-LABEL: @bfloat16_travels_narrow_and_adds_wide(
// CHECK: comm.all_to_all_v {{.*}} sent [1, 1, 1, 1] received [1, 1, 1, 1] : (tensor<4x4096xbf16>)
// CHECK: prim.sum{{.*}}(tensor<4x4096xf32>) -> tensor<1x4096xf32>
// CHECK: comm.all_gather{{.*}}(tensor<1x4096xbf16>)
func.func @bfloat16_travels_narrow_and_adds_wide(%x: tensor<16384xbf16>) -> tensor<16384xbf16> {
  %a = comm.all_reduce "sum" %x group [0, 1, 2, 3] : (tensor<16384xbf16>) -> tensor<16384xbf16>
  func.return %a : tensor<16384xbf16>
}

// -----

// CHECK-LABEL: @a_maximum_is_taken_locally_to_keep_nan(
// CHECK: comm.all_gather
// CHECK-NEXT: prim.max
func.func @a_maximum_is_taken_locally_to_keep_nan(%x: tensor<8xf32>) -> tensor<8xf32> {
  %a = comm.all_reduce "max" %x group [0, 1, 2] : (tensor<8xf32>) -> tensor<8xf32>
  func.return %a : tensor<8xf32>
}

// -----

// CHECK-LABEL: @unpacking_follows_the_wait(
// CHECK: comm.all_gather{{.*}}async
// CHECK-NEXT: arith.negf
// CHECK-NEXT: comm.wait
// CHECK: prim.transpose
func.func @unpacking_follows_the_wait(%x: tensor<2x3xf32>) -> (tensor<2x6xf32>, tensor<2x3xf32>) {
  %started = comm.all_gather %x group [0, 1] parts [2] dims [[1]] {async = true} : (tensor<2x3xf32>) -> tensor<2x6xf32>
  %other = arith.negf %x : tensor<2x3xf32>
  %a = "comm.wait"(%started) : (tensor<2x6xf32>) -> tensor<2x6xf32>
  func.return %a, %other : tensor<2x6xf32>, tensor<2x3xf32>
}
