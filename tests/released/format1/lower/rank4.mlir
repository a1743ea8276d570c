builtin.module {
  %0 = "comm.exchange"() {group = #pir.value<[0,1,2,3,4]>, source_mesh = #pir.value<[2]>, source_ids = #pir.value<[0,1]>, source_dims = #pir.value<[[0],[]]>, target_mesh = #pir.value<[3]>, target_ids = #pir.value<[2,3,4]>, target_dims = #pir.value<[[],[0]]>, pending = #pir.value<[]>, shape = #pir.value<[3,5]>, dtype = #pir.value<float32>} : () -> tensor<3x1xf32>
  %1 = "pd_op.tanh"(%0) : (tensor<3x1xf32>) -> tensor<3x1xf32>
  "pir.builtin.shadow_output"(%1) {output_name = "y"} : (tensor<3x1xf32>) -> ()
}

