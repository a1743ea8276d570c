// RUN: distir-opt %s --split-input-file --verify-diagnostics | filecheck %s

// CHECK: comm.all_reduce: the attribute group must be a list of distinct ranks
{
    (%0) = "test.source" () {} : () -> tensor<4xf32>
    (%1) = "comm.all_reduce" (%0) {group:[0,0],reduce:"sum"} : (tensor<4xf32>) -> tensor<4xf32>
}

// -----
// CHECK: comm.all_reduce: the attribute reduce must be one of sum, max
{
    (%0) = "test.source" () {} : () -> tensor<4xf32>
    (%1) = "comm.all_reduce" (%0) {group:[1,0],reduce:"xor"} : (tensor<4xf32>) -> tensor<4xf32>
}

// -----
// CHECK: comm.all_reduce: the operands must have one dtype
{
    (%0, %1) = "test.source" () {} : () -> tensor<4xf32>, tensor<4xi32>
    (%2, %3) = "comm.all_reduce" (%0, %1) {group:[1,0],reduce:"sum"} : (tensor<4xf32>, tensor<4xi32>) -> tensor<4xf32>, tensor<4xi32>
}

// -----
// CHECK: comm.all_gather: the attribute dims must be a row for each operand
{
    (%0) = "test.source" () {} : () -> tensor<4xf32>
    (%1) = "comm.all_gather" (%0) {dims:[[1]],group:[0,1],parts:[2]} : (tensor<4xf32>) -> tensor<4xf32>
}

// -----
// CHECK: comm.all_gather: parts [3] do not make a group of 2
{
    (%0) = "test.source" () {} : () -> tensor<4xf32>
    (%1) = "comm.all_gather" (%0) {dims:[[0]],group:[0,1],parts:[3]} : (tensor<4xf32>) -> tensor<4xf32>
}

// -----
// CHECK: comm.reduce_scatter: the attribute picks must be -1 or a chunk
{
    (%0) = "test.source" () {} : () -> tensor<4xf32>
    (%1) = "comm.reduce_scatter" (%0) {dims:[[0]],group:[0,1],parts:[2],picks:[2],reduce:"sum"} : (tensor<4xf32>) -> tensor<4xf32>
}

// -----
// CHECK: comm.all_to_all: attribute 'gather_dims' expected
{
    (%0) = "test.source" () {} : () -> tensor<4xf32>
    (%1) = "comm.all_to_all" (%0) {dims:[[0]],group:[0,1],parts:[2]} : (tensor<4xf32>) -> tensor<4xf32>
}

// -----
// CHECK: comm.exchange: the layouts are invalid
{
    (%0) = "test.source" () {} : () -> tensor<4xf32>
    (%1) = "comm.exchange" (%0) {dtype:float32,group:[0,1],pending:[],shape:[4],source_dims:[[0]],source_ids:[0],source_mesh:[2],target_dims:[[]],target_ids:[1],target_mesh:[1]} : (tensor<4xf32>) -> tensor<4xf32>
}

// -----
// CHECK: comm.broadcast: the attribute root must be a member of the group
{
    (%0) = "comm.broadcast" () {group:[0,1],root:2} : () -> tensor<4xf32>
}

// -----
// CHECK: comm.send: the attribute peer must be a rank
{
    (%0) = "test.source" () {} : () -> tensor<4xf32>
    () = "comm.send" (%0) {peer:-1} : (tensor<4xf32>) ->
}

// -----
// CHECK: comm.recv: needs a static shape
{
    (%0) = "comm.recv" () {peer:0} : () -> tensor<-1xf32>
}
