// RUN: distir-opt %s -t pir | distir-opt -f pir -t mlir | filecheck %s
// RUN: distir-opt %s -p 'dist-verify,cse,dce' -t mlir | filecheck %s
// RUN: distir-opt %s -p 'dist-lower{rank=0}' -t mlir | distir-opt -f mlir -t mlir | filecheck %s --check-prefix FIRST
// RUN: distir-opt %s -p 'dist-lower{rank=2}' -t pir | distir-opt -f pir -t pir | filecheck %s --check-prefix SECOND

// CHECK: prim.micro_batches 2 order [0, 0, 1, 2, 1, 2]
// CHECK-NEXT: prim.task
// CHECK: dist_op.step {{.*}}async = true
// CHECK-NEXT: prim.task
// CHECK-NEXT: comm.wait

// The sender has one task, so it needs no order, and it does not wait.
// FIRST: prim.micro_batches 2 {
// FIRST-NEXT: "prim.micro_batch"{{.*}} rows = #pir.value<4>{{.*}} -> tensor<2x3xf32>
// FIRST-NEXT: comm.send %{{.*}} to 2 {async = true}
// FIRST-NEXT: "pir.cf.yield"()

// SECOND: "prim.micro_batches" () {order:[0,0,1,2,1,2],trips:2} -> tensor<4x3xf32> {
// SECOND-NEXT: "prim.task"
// SECOND-NEXT: "comm.recv" () {async:true,peer:0}
// SECOND-NEXT: "prim.task"
// SECOND-NEXT: "comm.wait"
// SECOND-NEXT: "prim.task"
// SECOND-NEXT: "prim.collect" {{.*}}rows:4
#a = #pd_dist.mesh<[2]>
#b = #pd_dist.mesh<[2] of [2, 3]>
!x = !pd_dist.tensor<8x3xf32, #a, [S[0]]>
!leaving = !pd_dist.tensor<4x3xf32, #a, [S[0]]>
!arriving = !pd_dist.tensor<4x3xf32, #b, [S[0]]>
!y = !pd_dist.tensor<8x3xf32, #b, [S[0]]>
%x = "pd_op.data"() {name = "x"} : () -> !x
%y = prim.micro_batches 2 order [0, 0, 1, 2, 1, 2] {
  prim.task
  %rows = "prim.micro_batch"(%x) {dim = #pir.value<0>, rows = #pir.value<8>, of = #pir.value<2>, first = #pir.value<0>} : (!x) -> !leaving
  %sent = dist_op.step %rows {kind = "send", async = true} : (!leaving) -> !arriving
  prim.task
  %arrived = comm.wait %sent : (!arriving) -> !arriving
  prim.task
  %whole = "prim.collect"(%arrived) {dim = 0, rows = 8, of = 2, first = 0} : (!arriving) -> !y
  "pir.cf.yield"(%whole) : (!y) -> ()
} : !y
"pir.builtin.shadow_output"(%y) {output_name = "y"} : (!y) -> ()
