// The rules of upstream ops. That of a linalg op comes from its maps and its body.
// RUN: distir-opt %s --split-input-file -p dist-print-rules -t mlir | filecheck %s

// CHECK-LABEL: @named_matmul(
// CHECK: "([i, k], [k, j], [i, j]) -> ([i, j]) {i=8, j=6, k=4} sum={k} addends={2} linear={0+2:sum|avg, 1+2:sum|avg}"
func.func @named_matmul(%x: tensor<8x4xf32>, %w: tensor<4x6xf32>, %o: tensor<8x6xf32>) -> tensor<8x6xf32> {
  %r = linalg.matmul ins(%x, %w : tensor<8x4xf32>, tensor<4x6xf32>) outs(%o : tensor<8x6xf32>) -> tensor<8x6xf32>
  func.return %r : tensor<8x6xf32>
}

// -----
// CHECK-LABEL: @maps_name_the_factors(
// CHECK: "([j, i], [i, j]) -> ([i, j]) {i=4, j=6}
func.func @maps_name_the_factors(%x: tensor<6x4xf32>, %o: tensor<4x6xf32>) -> tensor<4x6xf32> {
  %r = linalg.generic {indexing_maps = [affine_map<(i, j) -> (j, i)>, affine_map<(i, j) -> (i, j)>], iterator_types = ["parallel", "parallel"]} ins(%x : tensor<6x4xf32>) outs(%o : tensor<4x6xf32>) {
  ^bb0(%a: f32, %b: f32):
    %s = math.exp %a : f32
    linalg.yield %s : f32
  } -> tensor<4x6xf32>
  func.return %r : tensor<4x6xf32>
}

// -----
// CHECK-LABEL: @the_body_names_the_reduction(
// CHECK: {i=4, j=6} max={j}
func.func @the_body_names_the_reduction(%x: tensor<4x6xf32>, %o: tensor<4xf32>) -> tensor<4xf32> {
  %r = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i)>], iterator_types = ["parallel", "reduction"]} ins(%x : tensor<4x6xf32>) outs(%o : tensor<4xf32>) {
  ^bb0(%a: f32, %b: f32):
    %s = arith.maximumf %a, %b : f32
    linalg.yield %s : f32
  } -> tensor<4xf32>
  func.return %r : tensor<4xf32>
}

// -----
// CHECK-LABEL: @a_reduction_whose_order_matters_is_not_split(
// CHECK: "([i, *], [i]) -> ([i])
func.func @a_reduction_whose_order_matters_is_not_split(%x: tensor<4x6xf32>, %o: tensor<4xf32>) -> tensor<4xf32> {
  %r = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i)>], iterator_types = ["parallel", "reduction"]} ins(%x : tensor<4x6xf32>) outs(%o : tensor<4xf32>) {
  ^bb0(%a: f32, %b: f32):
    %s = arith.subf %a, %b : f32
    linalg.yield %s : f32
  } -> tensor<4xf32>
  func.return %r : tensor<4xf32>
}

// -----
// CHECK-LABEL: @a_loop_whose_index_is_read_is_not_split(
// CHECK: "([i, *], [i, *]) -> ([i, *])
func.func @a_loop_whose_index_is_read_is_not_split(%x: tensor<4x6xf32>, %o: tensor<4x6xf32>) -> tensor<4x6xf32> {
  %r = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i, j)>], iterator_types = ["parallel", "parallel"]} ins(%x : tensor<4x6xf32>) outs(%o : tensor<4x6xf32>) {
  ^bb0(%a: f32, %b: f32):
    %j = linalg.index 1 : index
    %n = arith.index_cast %j : index to i32
    %s = arith.sitofp %n : i32 to f32
    linalg.yield %s : f32
  } -> tensor<4x6xf32>
  func.return %r : tensor<4x6xf32>
}

// -----
// CHECK-LABEL: @a_product_cannot_be_pending_in_one_operand(
// CHECK: "([i], [i]) -> ([i]) {i=4}"
func.func @a_product_cannot_be_pending_in_one_operand(%x: tensor<4xf32>) -> tensor<4xf32> {
  %r = arith.mulf %x, %x : tensor<4xf32>
  func.return %r : tensor<4xf32>
}

// -----
// CHECK-LABEL: @a_collapsed_dimension_is_several_factors(
// CHECK: "([i, j]) -> ([ij]) {i=4, j=6} divides={i:4}
func.func @a_collapsed_dimension_is_several_factors(%x: tensor<4x6xf32>) -> tensor<24xf32> {
  %r = tensor.collapse_shape %x [[0, 1]] : tensor<4x6xf32> into tensor<24xf32>
  func.return %r : tensor<24xf32>
}

// -----
// CHECK-LABEL: @a_slice_splits_where_it_takes_everything(
// CHECK: "([i, *]) -> ([i, *])
func.func @a_slice_splits_where_it_takes_everything(%x: tensor<4x6xf32>) -> tensor<4x2xf32> {
  %r = tensor.extract_slice %x[0, 1] [4, 2] [1, 1] : tensor<4x6xf32> to tensor<4x2xf32>
  func.return %r : tensor<4x2xf32>
}
