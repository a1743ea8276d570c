// Upstream ops carry their layouts as the encodings of builtin tensors.
// RUN: distir-opt %s --split-input-file -p 'dist-annotate{mesh="tp=2" shard="x=S[1]"},dist-propagate' -t mlir | filecheck %s

// CHECK-LABEL: @the_initial_value_is_pending_too(
// CHECK: dist_op.reshard %o{{.*}}[P]>>
// CHECK-NEXT: linalg.matmul{{.*}}-> tensor<512x512xf32, #pd_dist.layout<#mesh, [P]>>
func.func @the_initial_value_is_pending_too(%x: tensor<512x1024xf32>, %w: tensor<1024x512xf32>, %o: tensor<512x512xf32>) -> tensor<512x512xf32> {
  %r = linalg.matmul ins(%x, %w : tensor<512x1024xf32>, tensor<1024x512xf32>) outs(%o : tensor<512x512xf32>) -> tensor<512x512xf32>
  func.return %r : tensor<512x512xf32>
}

// -----
// CHECK-LABEL: @a_scalar_argument(
// CHECK-SAME: %gain: f32 {pd_dist.layout = #pd_dist.layout<#mesh, [R]>}
// CHECK: arith.mulf %a, %gain : f32
func.func @a_scalar_argument(%x: tensor<4x6xf32>, %o: tensor<4x6xf32>, %gain: f32) -> tensor<4x6xf32> {
  %r = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i, j)>], iterator_types = ["parallel", "parallel"]} ins(%x : tensor<4x6xf32>) outs(%o : tensor<4x6xf32>) {
  ^bb0(%a: f32, %b: f32):
    %s = arith.mulf %a, %gain : f32
    linalg.yield %s : f32
  } -> tensor<4x6xf32>
  func.return %r : tensor<4x6xf32>
}

// -----
// CHECK-LABEL: @a_splat_is_made_in_shards(
// CHECK-NEXT: arith.constant dense<2.000000e+00> : tensor<512x512xf32, #pd_dist.layout<#mesh, [S[1]]>>
func.func @a_splat_is_made_in_shards(%x: tensor<512x512xf32>) -> tensor<512x512xf32> {
  %c = arith.constant dense<2.0> : tensor<512x512xf32>
  %r = arith.mulf %x, %c : tensor<512x512xf32>
  func.return %r : tensor<512x512xf32>
}

// -----
// CHECK-LABEL: @a_loop_keeps_its_layout(
// CHECK: scf.for %i = {{.*}}-> (tensor<512x512xf32, #pd_dist.layout<#mesh, [S[1]]>>)
// CHECK-NEXT: math.tanh %y
// CHECK-NEXT: scf.yield %t
func.func @a_loop_keeps_its_layout(%x: tensor<512x512xf32>, %n: index) -> tensor<512x512xf32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %r = scf.for %i = %c0 to %n step %c1 iter_args(%y = %x) -> (tensor<512x512xf32>) {
    %t = math.tanh %y : tensor<512x512xf32>
    scf.yield %t : tensor<512x512xf32>
  }
  func.return %r : tensor<512x512xf32>
}

// -----
// CHECK-LABEL: @a_branch_keeps_its_layout(
// CHECK-NEXT: scf.if %c -> (tensor<512x512xf32, #pd_dist.layout<#mesh, [S[1]]>>)
// CHECK-NOT: dist_op.reshard
func.func @a_branch_keeps_its_layout(%x: tensor<512x512xf32>, %c: i1) -> tensor<512x512xf32> {
  %r = scf.if %c -> (tensor<512x512xf32>) {
    %t = math.tanh %x : tensor<512x512xf32>
    scf.yield %t : tensor<512x512xf32>
  } else {
    scf.yield %x : tensor<512x512xf32>
  }
  func.return %r : tensor<512x512xf32>
}

// -----
// CHECK-LABEL: @a_dynamic_size_is_summed_over_the_ranks(
// CHECK: "prim.extent"{{.*}}[P]>>
// CHECK: tensor.extract
// CHECK-NEXT: func.return{{.*}}: index
func.func @a_dynamic_size_is_summed_over_the_ranks(%x: tensor<4x?xf32>) -> index {
  %c1 = arith.constant 1 : index
  %r = tensor.dim %x, %c1 : tensor<4x?xf32>
  func.return %r : index
}
