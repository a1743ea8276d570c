%x = "pd_op.data"() {name = "x"} : () -> tensor<512x1024xf32>
%w1 = "pd_op.data"() {name = "w1"} : () -> tensor<1024x4096xf32>
%w2 = "pd_op.data"() {name = "w2"} : () -> tensor<4096x1024xf32>
%h = "pd_op.matmul"(%x, %w1) {transpose_x = false, transpose_y = false} : (tensor<512x1024xf32>, tensor<1024x4096xf32>) -> tensor<512x4096xf32>
%a = "pd_op.relu"(%h) : (tensor<512x4096xf32>) -> tensor<512x4096xf32>
%y = "pd_op.matmul"(%a, %w2) {transpose_x = false, transpose_y = false} : (tensor<512x4096xf32>, tensor<4096x1024xf32>) -> tensor<512x1024xf32>
%out = "pd_op.fetch"(%y) {name = "y"} : (tensor<512x1024xf32>) -> tensor<512x1024xf32>
