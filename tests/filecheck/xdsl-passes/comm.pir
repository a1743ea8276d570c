// Nothing uses these results, yet other ranks wait for the ops, so they must stay.
// RUN: distir-opt %s -p dce -t mlir | xdsl-opt -p dce,cse -t pir | filecheck %s
{
    (%0) = "pd_op.data" () {name:"x"} : () -> tensor<4x2xf32>
    // CHECK: "comm.all_reduce" (%0) {group:[1,0],reduce:"max"}
    (%1) = "comm.all_reduce" (%0) {group:[1,0],reduce:"max"} : (tensor<4x2xf32>) -> tensor<4x2xf32>
    // CHECK-NEXT: "comm.all_reduce"
    (%2) = "comm.all_reduce" (%0) {group:[1,0],reduce:"max"} : (tensor<4x2xf32>) -> tensor<4x2xf32>
    // CHECK-NEXT: "comm.all_gather"
    (%3) = "comm.all_gather" (%0) {dims:[[0]],group:[0,1],parts:[2]} : (tensor<4x2xf32>) -> tensor<7x2xf32>
    // CHECK-NEXT: "comm.reduce_scatter"
    (%4) = "comm.reduce_scatter" (%0) {dims:[[0,1]],group:[0,1],parts:[2,2],picks:[-1,1],reduce:"sum"} : (tensor<4x2xf32>) -> tensor<2x1xf32>
    // CHECK-NEXT: "comm.all_to_all"
    (%5) = "comm.all_to_all" (%0) {dims:[[1]],gather_dims:[[0]],group:[0,1],parts:[2]} : (tensor<4x2xf32>) -> tensor<8x1xf32>
    // CHECK-NEXT: "comm.exchange"
    () = "comm.exchange" (%0) {dtype:float32,group:[0,1,2],pending:[],shape:[8,2],source_dims:[[0],[]],source_ids:[0,1],source_mesh:[2],target_dims:[[],[]],target_ids:[2],target_mesh:[1]} : (tensor<4x2xf32>) ->
    // CHECK-NEXT: "comm.broadcast"
    (%6) = "comm.broadcast" () {group:[0,1],root:1} : () -> tensor<f32>
    // CHECK-NEXT: "comm.send"
    () = "comm.send" (%0) {peer:1} : (tensor<4x2xf32>) ->
    // CHECK-NEXT: "comm.recv"
    (%7) = "comm.recv" () {peer:1} : () -> tensor<3xi64>
}
