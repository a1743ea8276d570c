{
    (%0) = "pd_op.data" () {name:"x"} : () -> tensor<512x1024xf32>
    (%1) = "pd_op.data" () {name:"w"} : () -> tensor<1024x256xf32>
    (%2) = "pd_op.matmul" (%0, %1) {} : (tensor<512x1024xf32>, tensor<1024x256xf32>) -> tensor<512x256xf32>
    () = "builtin.shadow_output" (%2) {output_name:"y"} : (tensor<512x256xf32>) -> 
}
