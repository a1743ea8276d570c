#same = affine_map<(i, j) -> (i, j)>

func.func private @relu(%h: tensor<512x4096xf32>) -> tensor<512x4096xf32> {
  %zero = arith.constant 0.0 : f32
  %out = tensor.empty() : tensor<512x4096xf32>
  %r = linalg.generic {indexing_maps = [#same, #same], iterator_types = ["parallel", "parallel"]}
      ins(%h : tensor<512x4096xf32>) outs(%out : tensor<512x4096xf32>) {
  ^bb0(%element: f32, %unused: f32):
    %positive = arith.maximumf %element, %zero : f32
    linalg.yield %positive : f32
  } -> tensor<512x4096xf32>
  func.return %r : tensor<512x4096xf32>
}

func.func @main(%x: tensor<512x1024xf32>, %up: tensor<1024x4096xf32>, %down: tensor<4096x1024xf32>)
    -> tensor<512x1024xf32> {
  %zero = arith.constant 0.0 : f32
  %wide = tensor.splat %zero : tensor<512x4096xf32>
  %h = linalg.matmul ins(%x, %up : tensor<512x1024xf32>, tensor<1024x4096xf32>)
      outs(%wide : tensor<512x4096xf32>) -> tensor<512x4096xf32>
  %active = func.call @relu(%h) : (tensor<512x4096xf32>) -> tensor<512x4096xf32>
  %narrow = tensor.splat %zero : tensor<512x1024xf32>
  %y = linalg.matmul ins(%active, %down : tensor<512x4096xf32>, tensor<4096x1024xf32>)
      outs(%narrow : tensor<512x1024xf32>) -> tensor<512x1024xf32>
  func.return %y : tensor<512x1024xf32>
}
