// Faults in the custom syntax of comm ops.
// RUN: distir-opt %s --split-input-file --verify-diagnostics -t mlir | filecheck %s

// CHECK: comm.all_reduce: the attribute group must be a list of distinct ranks
func.func @repeated_rank(%x: tensor<4x2xf32>) {
  %r = comm.all_reduce "sum" %x group [0, 0] : (tensor<4x2xf32>) -> tensor<4x2xf32>
  func.return
}

// -----
// CHECK: comm.all_reduce: the result must be 4x2xfloat32, not 4xfloat32
func.func @result_of_another_shape(%x: tensor<4x2xf32>) {
  %r = comm.all_reduce "sum" %x group [0, 1] : (tensor<4x2xf32>) -> tensor<4xf32>
  func.return
}

// -----
// CHECK: comm.all_reduce: needs one result for each operand
func.func @no_result(%x: tensor<4x2xf32>) {
  comm.all_reduce "sum" %x group [0, 1] : (tensor<4x2xf32>) -> ()
  func.return
}

// -----
// CHECK: comm.all_gather: the attribute parts must be a list of positive integers
func.func @no_parts(%x: tensor<4x2xf32>) {
  %r = comm.all_gather %x group [0] parts [0] dims [[0]] : (tensor<4x2xf32>) -> tensor<4x2xf32>
  func.return
}

// -----
// CHECK: comm.all_gather: the result must be
func.func @uncut_dimension_changes(%x: tensor<4x2xf32>) {
  %r = comm.all_gather %x group [0, 1] parts [2] dims [[0]] : (tensor<4x2xf32>) -> tensor<8x4xf32>
  func.return
}

// -----
// CHECK: comm.all_reduce: {{.*}}"all" should be of base attribute array
func.func @group_of_another_type(%x: tensor<4x2xf32>) {
  %r = "comm.all_reduce"(%x) {group = "all", reduce = "sum"} : (tensor<4x2xf32>) -> tensor<4x2xf32>
  func.return
}

// -----
// CHECK: comm.exchange: the group must hold the ranks of both meshes
func.func @exchange_leaves_out_a_rank(%x: tensor<4x2xf32>) {
  comm.exchange %x group [0] shape [4, 2] pending [] from [1] of [0] dims [[], []] to [1] of [1] dims [[], []] {dtype = "float32"} : (tensor<4x2xf32>) -> ()
  func.return
}

// -----
// CHECK: comm.splice: the run [0, 6, 0, 3, 1, 1] does not lie within its tensors
func.func @run_past_the_end(%x: tensor<4x2xf32>) {
  %r = comm.splice %x group [0, 1] parts [2] dim 0 from [8] to 8 runs [[0, 6, 0, 3, 1, 1]] {fill = 0.0} : (tensor<4x2xf32>) -> tensor<4x2xf32>
  func.return
}
