// RUN: distir-opt %s --split-input-file --verify-diagnostics -p dist-verify | filecheck %s

// The second receive is spelled as the first, which is right.
// CHECK: :8:{{.*}} comm.recv: result 0 is in flight
{
    (%0) = "comm.recv" () {async:true,peer:1} : () -> tensor<4xf32>
    (%1) = "comm.wait" (%0) {} : (tensor<4xf32>) -> tensor<4xf32>
    (%2) = "comm.recv" () {async:true,peer:1} : () -> tensor<4xf32>
}

// -----
// CHECK: the body of prim.micro_batches overwrites a value from outside
{
    (%0) = "pd_op.data" () {name:"x"} : () -> tensor<4xf32>
    () = "prim.micro_batches" () {trips:2} ->  {
        (%1) = "pd_op.exp_" (%0) {} : (tensor<4xf32>) -> tensor<4xf32>
        () = "cf.yield" () {} : () -> 
    }
}
