{
    (%0) = "pd_op.data" () {dtype:float32,name:"x",place:Place(undefined:0),shape:[3,4]} : () -> tensor<3x4xf32>
    (%1) = "builtin.parameter" () {parameter_name:"w"} : () -> tensor<4x2xf32>
    (%2) = "builtin.parameter" () {parameter_name:"total"} : () -> tensor<3x2xf32>
    (%3) = "pd_op.matmul" (%0, %1) {} : (tensor<3x4xf32>, tensor<4x2xf32>) -> tensor<3x2xf32>
    (%4) = "comm.all_gather" (%3) {dims:[[1]],group:[0,1],parts:[2]} : (tensor<3x2xf32>) -> tensor<3x5xf32>
    (%5) = "pd_op.softmax" (%4) {axis:1} : (tensor<3x5xf32>) -> tensor<3x5xf32>
    (%6) = "prim.chunk" (%5) {dims:[1],parts:[2],picks:[1]} : (tensor<3x5xf32>) -> tensor<3x2xf32>
    (%7) = "pd_op.add_" (%2, %6) {} : (tensor<3x2xf32>, tensor<3x2xf32>) -> tensor<3x2xf32>
    (%8) = "prim.chunk" (%5) {dims:[0],parts:[2],picks:[1]} : (tensor<3x5xf32>) -> tensor<1x5xf32>
    () = "comm.exchange" (%8) {dtype:float32,group:[0,1,2,3,4],pending:[],shape:[3,5],source_dims:[[0],[]],source_ids:[0,1],source_mesh:[2],target_dims:[[],[0]],target_ids:[2,3,4],target_mesh:[3]} : (tensor<1x5xf32>) -> 
    (%9) = "pd_op.full_int_array" () {dtype:int64,place:Place(cpu),value:[0]} : () -> tensor<1xi64>
    (%10) = "pd_op.sum" (%8, %9) {keepdim:false} : (tensor<1x5xf32>, tensor<1xi64>) -> tensor<5xf32>
    (%11) = "comm.all_reduce" (%10) {group:[0,1],reduce:"sum"} : (tensor<5xf32>) -> tensor<5xf32>
    (%12) = "pd_op.fetch" (%11) {col:0,name:"z"} : (tensor<5xf32>) -> tensor<5xf32>
    () = "builtin.shadow_output" (%7) {output_name:"total",state:true} : (tensor<3x2xf32>) -> 
}
