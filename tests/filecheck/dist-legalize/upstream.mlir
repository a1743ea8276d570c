// prim ops become those of linalg, tensor and arith.
// RUN: distir-opt %s --split-input-file -p dist-legalize -t mlir | filecheck %s

// CHECK-LABEL: @chunk(
// CHECK-NEXT: tensor.extract_slice %x[3, 0] [2, 4] [1, 1]
func.func @chunk(%x: tensor<5x4xf32>) -> tensor<2x4xf32> {
  %r = "prim.chunk"(%x) {parts = [2], dims = [0], picks = [1]} : (tensor<5x4xf32>) -> tensor<2x4xf32>
  func.return %r : tensor<2x4xf32>
}

// -----
// CHECK-LABEL: @chunk_of_a_dynamic_size(
// CHECK: tensor.dim %x
// CHECK: arith.ceildivsi
// CHECK: tensor.extract_slice %x[%
func.func @chunk_of_a_dynamic_size(%x: tensor<?xf32>) -> tensor<?xf32> {
  %r = "prim.chunk"(%x) {parts = [2], dims = [0], picks = [1]} : (tensor<?xf32>) -> tensor<?xf32>
  func.return %r : tensor<?xf32>
}

// -----
// CHECK-LABEL: @a_kept_term_is_its_operand(
// CHECK-NEXT: func.return %x
func.func @a_kept_term_is_its_operand(%x: tensor<4xf32>) -> tensor<4xf32> {
  %r = "prim.term"(%x) {keep = true, identity = 0} : (tensor<4xf32>) -> tensor<4xf32>
  func.return %r : tensor<4xf32>
}

// -----
// CHECK-LABEL: @a_dropped_term_is_minus_zero(
// CHECK-NEXT: arith.constant -0.000000e+00 : f32
// CHECK: linalg.fill
func.func @a_dropped_term_is_minus_zero(%x: tensor<4xf32>) -> tensor<4xf32> {
  %r = "prim.term"(%x) {keep = false, identity = 0} : (tensor<4xf32>) -> tensor<4xf32>
  func.return %r : tensor<4xf32>
}

// -----
// CHECK-LABEL: @a_padded_term(
// CHECK: linalg.fill
// CHECK-NEXT: tensor.insert_slice{{.*}}[4] [4] [1]
func.func @a_padded_term(%x: tensor<4xf32>) -> tensor<8xf32> {
  %r = "prim.term"(%x) {keep = true, identity = 0, starts = [-4], shape = [8]} : (tensor<4xf32>) -> tensor<8xf32>
  func.return %r : tensor<8xf32>
}

// -----
// CHECK-LABEL: @broadcasting(
// CHECK: affine_map<(d0, d1) -> (d0, 0)>, affine_map<(d0, d1) -> (d1)>
// CHECK: arith.addf
func.func @broadcasting(%x: tensor<4x1xf32>, %y: tensor<6xf32>) -> tensor<4x6xf32> {
  %r = "prim.add"(%x, %y) : (tensor<4x1xf32>, tensor<6xf32>) -> tensor<4x6xf32>
  func.return %r : tensor<4x6xf32>
}

// -----
// CHECK-LABEL: @cast(
// CHECK: arith.extf %a : f16 to f32
func.func @cast(%x: tensor<4xf16>) -> tensor<4xf32> {
  %r = "prim.cast"(%x) {dtype = "float32"} : (tensor<4xf16>) -> tensor<4xf32>
  func.return %r : tensor<4xf32>
}

// -----
// CHECK-LABEL: @reduction(
// CHECK: arith.constant 0xff800000 : f32
// CHECK: iterator_types = ["parallel", "reduction"]
// CHECK: arith.maximumf
func.func @reduction(%x: tensor<4x6xf32>) -> tensor<4xf32> {
  %r = "prim.max"(%x) {axes = [1], keepdims = false} : (tensor<4x6xf32>) -> tensor<4xf32>
  func.return %r : tensor<4xf32>
}

// -----
// CHECK-LABEL: @guard(
// CHECK: arith.cmpi eq
// CHECK-NEXT: cf.assert
func.func @guard(%x: tensor<?xf32>, %y: tensor<?xf32>) -> tensor<?xf32> {
  "prim.same_size"(%x, %y) {dims = [0, 0]} : (tensor<?xf32>, tensor<?xf32>) -> ()
  func.return %x : tensor<?xf32>
}
