{
    (%0) = "comm.exchange" () {dtype:float32,group:[0,1,2,3,4],pending:[],shape:[3,5],source_dims:[[0],[]],source_ids:[0,1],source_mesh:[2],target_dims:[[],[0]],target_ids:[2,3,4],target_mesh:[3]} : () -> tensor<3x1xf32>
    (%1) = "pd_op.tanh" (%0) {} : (tensor<3x1xf32>) -> tensor<3x1xf32>
    () = "builtin.shadow_output" (%1) {output_name:"y"} : (tensor<3x1xf32>) -> 
}
