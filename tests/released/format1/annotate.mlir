builtin.module {
  %0 = "pd_op.data"() {dtype = #pir.value<float32>, name = "x", place = #pir.value<Place(undefined:0)>, shape = #pir.value<[3,4]>, default_mesh = #pd_dist.mesh<{shape:[2],process_ids:[0,1],dim_names:["tp"]}>} : () -> tensor<3x4xf32>
  %1 = "pir.builtin.parameter"() {parameter_name = "w", op_dist_attr = #pd_dist.op_dist<{mesh:{shape:[2],process_ids:[0,1],dim_names:["tp"]},result(0):{mesh_shape:[2],process_ids:[0,1],dim_names:["tp"],dims_mappings:[-1,0], placements:[Shard(dim=1)]},chunk_id:-1}>} : () -> !pd_dist.tensor<4x5xf32, mesh[tp=2], [S[1]]>
  %2 = "pir.builtin.parameter"() {parameter_name = "total"} : () -> tensor<3x5xf32>
  %3 = "pd_op.matmul"(%0, %1) : (tensor<3x4xf32>, !pd_dist.tensor<4x5xf32, mesh[tp=2], [S[1]]>) -> tensor<3x5xf32>
  %4 = "pd_op.softmax"(%3) {axis = #pir.value<1>} : (tensor<3x5xf32>) -> tensor<3x5xf32>
  %5 = "pd_op.add_"(%2, %4) : (tensor<3x5xf32>, tensor<3x5xf32>) -> tensor<3x5xf32>
  %6 = "dist_op.reshard"(%4) : (tensor<3x5xf32>) -> !pd_dist.tensor<3x5xf32, mesh[2], [S[0]]>
  %7 = "dist_op.reshard"(%6) : (!pd_dist.tensor<3x5xf32, mesh[2], [S[0]]>) -> !pd_dist.tensor<3x5xf32, mesh[3] of [2, 3, 4], [S[1]]>
  %8 = "pd_op.tanh"(%7) : (!pd_dist.tensor<3x5xf32, mesh[3] of [2, 3, 4], [S[1]]>) -> tensor<3x5xf32>
  "pir.builtin.shadow_output"(%8) {output_name = "y"} : (tensor<3x5xf32>) -> ()
  %9 = "pd_op.full_int_array"() {dtype = #pir.value<int64>, place = #pir.value<Place(cpu)>, value = #pir.value<[0]>} : () -> tensor<1xi64>
  %10 = "pd_op.sum"(%6, %9) {keepdim = false} : (!pd_dist.tensor<3x5xf32, mesh[2], [S[0]]>, tensor<1xi64>) -> tensor<5xf32>
  %11 = "pd_op.fetch"(%10) {col = #pir.value<0>, name = "z"} : (tensor<5xf32>) -> tensor<5xf32>
  "pir.builtin.shadow_output"(%5) {output_name = "total", state = true} : (tensor<3x5xf32>) -> ()
}

