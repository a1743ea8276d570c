// RUN: distir-opt %s --split-input-file --verify-diagnostics -p 'dist-annotate{mesh=2 shard="x=S[0]"},dist-propagate{strict=true}' | filecheck %s

// CHECK: faults.pir:6:5: pd_op.relu gives 4x6xfloat32, but its result is declared as 4x7xfloat32
{
    (%0) = "pd_op.data" () {name:"x"} : () -> tensor<4x6xf32>
    (%1) = "pd_op.relu" (%0) {} : (tensor<4x6xf32>) -> tensor<4x7xf32>
}

// -----
// CHECK: faults.pir:13:5: my.op has no sharding rule
{
    (%0) = "pd_op.data" () {name:"x"} : () -> tensor<4x6xf32>
    (%1) = "my.op" (%0) {} : (tensor<4x6xf32>) -> tensor<4x6xf32>
}

// -----
// CHECK: faults.pir:20:5: pd_op.full has an integer constant that was printed to six digits
{
    (%0) = "pd_op.data" () {name:"x"} : () -> tensor<4xi64>
    (%1) = "pd_op.full" () {dtype:int64,shape:[1],value:1.67772e+07} : () -> tensor<1xi64>
}
