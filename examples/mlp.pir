{
    (%0) = "pd_op.data" () {name:"x"} : () -> tensor<512x1024xf32>
    (%1) = "builtin.parameter" () {parameter_name:"w1"} : () -> tensor<1024x4096xf32>
    (%2) = "builtin.parameter" () {parameter_name:"w2"} : () -> tensor<4096x1024xf32>
    (%3) = "pd_op.matmul" (%0, %1) {} : (tensor<512x1024xf32>, tensor<1024x4096xf32>) -> tensor<512x4096xf32>
    (%4) = "pd_op.relu" (%3) {} : (tensor<512x4096xf32>) -> tensor<512x4096xf32>
    (%5) = "pd_op.matmul" (%4, %2) {} : (tensor<512x4096xf32>, tensor<4096x1024xf32>) -> tensor<512x1024xf32>
    (%6) = "pd_op.fetch" (%5) {col:0,name:"y"} : (tensor<512x1024xf32>) -> tensor<512x1024xf32>
}
