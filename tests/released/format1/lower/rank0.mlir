builtin.module {
  %0 = "pd_op.data"() {dtype = #pir.value<float32>, name = "x", place = #pir.value<Place(undefined:0)>, shape = #pir.value<[3,4]>} : () -> tensor<3x4xf32>
  %1 = "pir.builtin.parameter"() {parameter_name = "w"} : () -> tensor<4x3xf32>
  %2 = "pir.builtin.parameter"() {parameter_name = "total"} : () -> tensor<3x3xf32>
  %3 = "pd_op.matmul"(%0, %1) : (tensor<3x4xf32>, tensor<4x3xf32>) -> tensor<3x3xf32>
  %4 = "comm.all_gather"(%3) {group = #pir.value<[0,1]>, parts = #pir.value<[2]>, dims = #pir.value<[[1]]>} : (tensor<3x3xf32>) -> tensor<3x5xf32>
  %5 = "pd_op.softmax"(%4) {axis = #pir.value<1>} : (tensor<3x5xf32>) -> tensor<3x5xf32>
  %6 = "prim.chunk"(%5) {parts = #pir.value<[2]>, dims = #pir.value<[1]>, picks = #pir.value<[0]>} : (tensor<3x5xf32>) -> tensor<3x3xf32>
  %7 = "pd_op.add_"(%2, %6) : (tensor<3x3xf32>, tensor<3x3xf32>) -> tensor<3x3xf32>
  %8 = "prim.chunk"(%5) {parts = #pir.value<[2]>, dims = #pir.value<[0]>, picks = #pir.value<[0]>} : (tensor<3x5xf32>) -> tensor<2x5xf32>
  "comm.exchange"(%8) {group = #pir.value<[0,1,2,3,4]>, source_mesh = #pir.value<[2]>, source_ids = #pir.value<[0,1]>, source_dims = #pir.value<[[0],[]]>, target_mesh = #pir.value<[3]>, target_ids = #pir.value<[2,3,4]>, target_dims = #pir.value<[[],[0]]>, pending = #pir.value<[]>, shape = #pir.value<[3,5]>, dtype = #pir.value<float32>} : (tensor<2x5xf32>) -> ()
  %9 = "pd_op.full_int_array"() {dtype = #pir.value<int64>, place = #pir.value<Place(cpu)>, value = #pir.value<[0]>} : () -> tensor<1xi64>
  %10 = "pd_op.sum"(%8, %9) {keepdim = false} : (tensor<2x5xf32>, tensor<1xi64>) -> tensor<5xf32>
  %11 = "comm.all_reduce"(%10) {group = #pir.value<[0,1]>, reduce = "sum"} : (tensor<5xf32>) -> tensor<5xf32>
  %12 = "pd_op.fetch"(%11) {col = #pir.value<0>, name = "z"} : (tensor<5xf32>) -> tensor<5xf32>
  "pir.builtin.shadow_output"(%7) {output_name = "total", state = true} : (tensor<3x3xf32>) -> ()
}

