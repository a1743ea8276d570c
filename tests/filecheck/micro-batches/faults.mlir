// Faults in the loop over micro-batches, and in async ops.
// RUN: distir-opt %s --split-input-file --verify-diagnostics -t mlir | filecheck %s

// CHECK: prim.micro_batches: the attribute trips must be positive
func.func @no_trips(%x: tensor<4xf32>) {
  prim.micro_batches 0 {
    "pir.cf.yield"() : () -> ()
  }
  func.return
}

// -----
// CHECK: the order must name task 1 2 times, not 1
func.func @a_task_runs_too_seldom(%x: tensor<4xf32>) {
  prim.micro_batches 2 order [0, 1, 0] {
    prim.task
    %a = "prim.exp"(%x) : (tensor<4xf32>) -> tensor<4xf32>
    prim.task
    %b = "prim.exp"(%a) : (tensor<4xf32>) -> tensor<4xf32>
    "pir.cf.yield"() : () -> ()
  }
  func.return
}

// -----
// CHECK: the order names task 2, but the body has 2
func.func @a_task_that_is_not_there(%x: tensor<4xf32>) {
  prim.micro_batches 1 order [0, 1, 2] {
    prim.task
    %a = "prim.exp"(%x) : (tensor<4xf32>) -> tensor<4xf32>
    prim.task
    %b = "prim.exp"(%a) : (tensor<4xf32>) -> tensor<4xf32>
    "pir.cf.yield"() : () -> ()
  }
  func.return
}

// -----
// CHECK: task 1 runs trip 1 before task 0, whose values it uses
func.func @a_task_overtakes_another(%x: tensor<4xf32>) {
  prim.micro_batches 2 order [0, 1, 1, 0] {
    prim.task
    %a = "prim.exp"(%x) : (tensor<4xf32>) -> tensor<4xf32>
    prim.task
    %b = "prim.exp"(%a) : (tensor<4xf32>) -> tensor<4xf32>
    "pir.cf.yield"() : () -> ()
  }
  func.return
}

// -----
// CHECK: with an order, the body must begin with prim.task
func.func @an_order_without_tasks(%x: tensor<4xf32>) {
  prim.micro_batches 1 order [0] {
    "pir.cf.yield"() : () -> ()
  }
  func.return
}

// -----
// CHECK: prim.task: must stand in the body of prim.micro_batches
func.func @a_task_outside_a_loop(%x: tensor<4xf32>) {
  prim.task
  func.return
}

// -----
// CHECK: yielded value 0 must be the result of its own prim.accumulate or prim.collect
func.func @one_trip_s_value_is_yielded(%x: tensor<4xf32>) {
  %r = prim.micro_batches 2 {
    %a = "prim.exp"(%x) : (tensor<4xf32>) -> tensor<4xf32>
    "pir.cf.yield"(%a) : (tensor<4xf32>) -> ()
  } : tensor<4xf32>
  func.return
}

// -----
// CHECK: a result of prim.accumulate can only be yielded
func.func @a_running_total_is_read(%x: tensor<4xf32>) {
  prim.micro_batches 2 {
    %a = "prim.accumulate"(%x) {reduce = "sum"} : (tensor<4xf32>) -> tensor<4xf32>
    %b = "prim.exp"(%a) : (tensor<4xf32>) -> tensor<4xf32>
    "pir.cf.yield"() : () -> ()
  }
  func.return
}

// -----
// CHECK: 2 trips from micro-batch 1 go past all 2
func.func @too_many_trips(%x: tensor<4xf32>) {
  prim.micro_batches 2 {
    %a = "prim.micro_batch"(%x) {dim = 0, rows = 4, of = 2, first = 1} : (tensor<4xf32>) -> tensor<2xf32>
    "pir.cf.yield"() : () -> ()
  }
  func.return
}

// -----
// CHECK: cannot hold another loop over micro-batches
func.func @nested_loops(%x: tensor<4xf32>) {
  prim.micro_batches 2 {
    prim.micro_batches 2 {
      "pir.cf.yield"() : () -> ()
    }
    "pir.cf.yield"() : () -> ()
  }
  func.return
}

// -----
// CHECK: comm.recv: result 0 is in flight, so its one use must be a comm.wait in the same block
func.func @never_waited_for(%x: tensor<4xf32>) {
  %a = comm.recv from 1 {async = true} : tensor<4xf32>
  func.return
}

// -----
// CHECK: comm.recv: result 0 is in flight, so its one use must be a comm.wait in the same block
func.func @read_in_flight(%x: tensor<4xf32>) {
  %a = comm.recv from 1 {async = true} : tensor<4xf32>
  %b = "prim.exp"(%a) : (tensor<4xf32>) -> tensor<4xf32>
  %c = comm.wait %a : (tensor<4xf32>) -> tensor<4xf32>
  func.return
}

// -----
// CHECK: comm.recv: result 0 is in flight, so its one use must be a comm.wait in the same block
func.func @waited_for_twice(%x: tensor<4xf32>) {
  %a = comm.recv from 1 {async = true} : tensor<4xf32>
  %b = comm.wait %a : (tensor<4xf32>) -> tensor<4xf32>
  %c = comm.wait %a : (tensor<4xf32>) -> tensor<4xf32>
  func.return
}

// -----
// CHECK: comm.recv: result 0 is in flight, so its one use must be a comm.wait in the same block
func.func @waited_for_on_every_trip(%x: tensor<4xf32>) {
  %a = comm.recv from 1 {async = true} : tensor<4xf32>
  prim.micro_batches 2 {
    %b = comm.wait %a : (tensor<4xf32>) -> tensor<4xf32>
    "pir.cf.yield"() : () -> ()
  }
  func.return
}

// -----
// CHECK: comm.wait: operand 0 is not in flight
func.func @a_wait_for_a_blocking_op(%x: tensor<4xf32>) {
  %a = comm.recv from 1 : tensor<4xf32>
  %b = comm.wait %a : (tensor<4xf32>) -> tensor<4xf32>
  func.return
}

// -----
// CHECK: comm.wait: result 0 must have the type of its operand
func.func @a_wait_changes_the_type(%x: tensor<4xf32>) {
  %a = comm.recv from 1 {async = true} : tensor<4xf32>
  %b = comm.wait %a : (tensor<4xf32>) -> tensor<2xf32>
  func.return
}

// -----
// CHECK: comm.send: the attribute async must be a boolean
func.func @async_is_a_number(%x: tensor<4xf32>) {
  comm.send %x to 1 {async = 1} : tensor<4xf32>
  func.return
}

// -----
// CHECK: dist_op.step: a local step cannot be async
!whole = !pd_dist.tensor<4xf32, mesh[2], [R]>
!split = !pd_dist.tensor<4xf32, mesh[2], [S[0]]>
func.func @an_async_slice(%x: !whole) {
  %a = dist_op.step %x {kind = "slice", async = true} : (!whole) -> !split
  %b = comm.wait %a : (!split) -> !split
  func.return
}
