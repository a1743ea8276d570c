// The weight is gathered once, before the loop, and the carried value keeps one layout.
// RUN: distir-opt %s -p 'dist-annotate{mesh=2 shard="x=S[0]","w=S[0]"},dist-propagate,dist-box,dist-lower' | filecheck %s
// CHECK:     "comm.all_gather"{{.*}} -> tensor<64x64xf32>
// CHECK:     "pd_op.while"
// CHECK-NOT: "comm.
// CHECK:     "pd_op.matmul"{{.*}} -> tensor<2048x64xf32>
// CHECK-NOT: "comm.
{
    (%0) = "pd_op.data" () {name:"x"} : () -> tensor<4096x64xf32>
    (%1) = "pd_op.data" () {name:"w"} : () -> tensor<64x64xf32>
    (%2) = "pd_op.data" () {name:"again"} : () -> tensor<1xb>
    (%3) = "pd_op.while" (cond=%2, inputs=%0) { 
    ^%arg_0 {}
        (%4) = "pd_op.matmul" (%arg_0, %1) {transpose_x:false,transpose_y:false} : (tensor<4096x64xf32>, tensor<64x64xf32>) -> tensor<4096x64xf32>
        () = "cf.yield" (%2, %4) {} : (tensor<1xb>, tensor<4096x64xf32>) -> 
    }
    () = "builtin.shadow_output" (%3) {output_name:"y"} : (tensor<4096x64xf32>) -> 
}
