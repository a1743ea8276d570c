{
    (%0) = "pd_op.data" () {default_mesh:{shape:[2,2],process_ids:[0,1,2,3]},dtype:float32,name:"x",op_dist_attr:{mesh:{shape:[2,2],process_ids:[0,1,2,3]},result(0):{mesh_shape:[2,2],process_ids:[0,1,2,3],dims_mappings:[0,-1,-1], placements:[Shard(dim=0), Replicate()]},chunk_id:-1},place:Place(undefined:0),shape:[8,128,512]} : () -> pd_dist.tensor<8x128x512xf32, mesh_shape:[2,2],process_ids:[0,1,2,3],dims_mappings:[0,-1,-1], placements:[Shard(dim=0), Replicate()]>
    (%1) = "builtin.parameter" () {parameter_name:"l0_ln1_g"} : () -> tensor<512xf32>
    (%2) = "builtin.parameter" () {parameter_name:"l0_ln1_b"} : () -> tensor<512xf32>
    (%3, %4, %5) = "pd_op.layer_norm" (%0, %1, %2) {begin_norm_axis:2,epsilon:1e-05} : (pd_dist.tensor<8x128x512xf32, mesh_shape:[2,2],process_ids:[0,1,2,3],dims_mappings:[0,-1,-1], placements:[Shard(dim=0), Replicate()]>, tensor<512xf32>, tensor<512xf32>) -> tensor<8x128x512xf32>, tensor<8x128xf32>, tensor<8x128xf32>
    (%6) = "builtin.parameter" () {op_dist_attr:{mesh:{shape:[2,2],process_ids:[0,1,2,3]},result(0):{mesh_shape:[2,2],process_ids:[0,1,2,3],dims_mappings:[-1,1], placements:[Replicate(), Shard(dim=1)]},chunk_id:-1},parameter_name:"l0_q_w"} : () -> pd_dist.tensor<512x512xf32, mesh_shape:[2,2],process_ids:[0,1,2,3],dims_mappings:[-1,1], placements:[Replicate(), Shard(dim=1)]>
    (%7) = "pd_op.matmul" (%3, %6) {transpose_x:false,transpose_y:false} : (tensor<8x128x512xf32>, pd_dist.tensor<512x512xf32, mesh_shape:[2,2],process_ids:[0,1,2,3],dims_mappings:[-1,1], placements:[Replicate(), Shard(dim=1)]>) -> tensor<8x128x512xf32>
    (%8) = "builtin.parameter" () {parameter_name:"l0_q_b"} : () -> tensor<512xf32>
    (%9) = "pd_op.add" (%7, %8) {} : (tensor<8x128x512xf32>, tensor<512xf32>) -> tensor<8x128x512xf32>
    (%10) = "pd_op.full_int_array" () {dtype:int64,place:Place(cpu),value:[0,0,8,64]} : () -> tensor<4xi64>
    (%11) = "pd_op.reshape" (%9, %10) {} : (tensor<8x128x512xf32>, tensor<4xi64>) -> tensor<8x128x8x64xf32>
    (%12) = "pd_op.transpose" (%11) {perm:[0,2,1,3]} : (tensor<8x128x8x64xf32>) -> tensor<8x8x128x64xf32>
    (%13) = "builtin.parameter" () {op_dist_attr:{mesh:{shape:[2,2],process_ids:[0,1,2,3]},result(0):{mesh_shape:[2,2],process_ids:[0,1,2,3],dims_mappings:[-1,1], placements:[Replicate(), Shard(dim=1)]},chunk_id:-1},parameter_name:"l0_k_w"} : () -> pd_dist.tensor<512x512xf32, mesh_shape:[2,2],process_ids:[0,1,2,3],dims_mappings:[-1,1], placements:[Replicate(), Shard(dim=1)]>
    (%14) = "pd_op.matmul" (%3, %13) {transpose_x:false,transpose_y:false} : (tensor<8x128x512xf32>, pd_dist.tensor<512x512xf32, mesh_shape:[2,2],process_ids:[0,1,2,3],dims_mappings:[-1,1], placements:[Replicate(), Shard(dim=1)]>) -> tensor<8x128x512xf32>
    (%15) = "builtin.parameter" () {parameter_name:"l0_k_b"} : () -> tensor<512xf32>
    (%16) = "pd_op.add" (%14, %15) {} : (tensor<8x128x512xf32>, tensor<512xf32>) -> tensor<8x128x512xf32>
    (%17) = "pd_op.full_int_array" () {dtype:int64,place:Place(cpu),value:[0,0,8,64]} : () -> tensor<4xi64>
    (%18) = "pd_op.reshape" (%16, %17) {} : (tensor<8x128x512xf32>, tensor<4xi64>) -> tensor<8x128x8x64xf32>
    (%19) = "pd_op.transpose" (%18) {perm:[0,2,1,3]} : (tensor<8x128x8x64xf32>) -> tensor<8x8x128x64xf32>
    (%20) = "builtin.parameter" () {op_dist_attr:{mesh:{shape:[2,2],process_ids:[0,1,2,3]},result(0):{mesh_shape:[2,2],process_ids:[0,1,2,3],dims_mappings:[-1,1], placements:[Replicate(), Shard(dim=1)]},chunk_id:-1},parameter_name:"l0_v_w"} : () -> pd_dist.tensor<512x512xf32, mesh_shape:[2,2],process_ids:[0,1,2,3],dims_mappings:[-1,1], placements:[Replicate(), Shard(dim=1)]>
    (%21) = "pd_op.matmul" (%3, %20) {transpose_x:false,transpose_y:false} : (tensor<8x128x512xf32>, pd_dist.tensor<512x512xf32, mesh_shape:[2,2],process_ids:[0,1,2,3],dims_mappings:[-1,1], placements:[Replicate(), Shard(dim=1)]>) -> tensor<8x128x512xf32>
    (%22) = "builtin.parameter" () {parameter_name:"l0_v_b"} : () -> tensor<512xf32>
    (%23) = "pd_op.add" (%21, %22) {} : (tensor<8x128x512xf32>, tensor<512xf32>) -> tensor<8x128x512xf32>
    (%24) = "pd_op.full_int_array" () {dtype:int64,place:Place(cpu),value:[0,0,8,64]} : () -> tensor<4xi64>
    (%25) = "pd_op.reshape" (%23, %24) {} : (tensor<8x128x512xf32>, tensor<4xi64>) -> tensor<8x128x8x64xf32>
    (%26) = "pd_op.transpose" (%25) {perm:[0,2,1,3]} : (tensor<8x128x8x64xf32>) -> tensor<8x8x128x64xf32>
    (%27) = "pd_op.matmul" (%12, %19) {transpose_x:false,transpose_y:true} : (tensor<8x8x128x64xf32>, tensor<8x8x128x64xf32>) -> tensor<8x8x128x128xf32>
    (%28) = "pd_op.full" () {dtype:float64,place:Place(cpu),shape:[1],value:0.125} : () -> tensor<1xf64>
    (%29) = "pd_op.scale" (%27, %28) {bias:0,bias_after_scale:true} : (tensor<8x8x128x128xf32>, tensor<1xf64>) -> tensor<8x8x128x128xf32>
    (%30) = "pd_op.softmax" (%29) {axis:-1} : (tensor<8x8x128x128xf32>) -> tensor<8x8x128x128xf32>
    (%31) = "pd_op.matmul" (%30, %26) {transpose_x:false,transpose_y:false} : (tensor<8x8x128x128xf32>, tensor<8x8x128x64xf32>) -> tensor<8x8x128x64xf32>
    (%32) = "pd_op.transpose" (%31) {perm:[0,2,1,3]} : (tensor<8x8x128x64xf32>) -> tensor<8x128x8x64xf32>
    (%33) = "pd_op.full_int_array" () {dtype:int64,place:Place(cpu),value:[0,0,512]} : () -> tensor<3xi64>
    (%34) = "pd_op.reshape" (%32, %33) {} : (tensor<8x128x8x64xf32>, tensor<3xi64>) -> tensor<8x128x512xf32>
    (%35) = "builtin.parameter" () {op_dist_attr:{mesh:{shape:[2,2],process_ids:[0,1,2,3]},result(0):{mesh_shape:[2,2],process_ids:[0,1,2,3],dims_mappings:[1,-1], placements:[Replicate(), Shard(dim=0)]},chunk_id:-1},parameter_name:"l0_o_w"} : () -> pd_dist.tensor<512x512xf32, mesh_shape:[2,2],process_ids:[0,1,2,3],dims_mappings:[1,-1], placements:[Replicate(), Shard(dim=0)]>
    (%36) = "pd_op.matmul" (%34, %35) {transpose_x:false,transpose_y:false} : (tensor<8x128x512xf32>, pd_dist.tensor<512x512xf32, mesh_shape:[2,2],process_ids:[0,1,2,3],dims_mappings:[1,-1], placements:[Replicate(), Shard(dim=0)]>) -> tensor<8x128x512xf32>
    (%37) = "builtin.parameter" () {parameter_name:"l0_o_b"} : () -> tensor<512xf32>
    (%38) = "pd_op.add" (%36, %37) {} : (tensor<8x128x512xf32>, tensor<512xf32>) -> tensor<8x128x512xf32>
    (%39) = "pd_op.add" (%0, %38) {} : (pd_dist.tensor<8x128x512xf32, mesh_shape:[2,2],process_ids:[0,1,2,3],dims_mappings:[0,-1,-1], placements:[Shard(dim=0), Replicate()]>, tensor<8x128x512xf32>) -> tensor<8x128x512xf32>
    (%40) = "builtin.parameter" () {parameter_name:"l0_ln2_g"} : () -> tensor<512xf32>
    (%41) = "builtin.parameter" () {parameter_name:"l0_ln2_b"} : () -> tensor<512xf32>
    (%42, %43, %44) = "pd_op.layer_norm" (%39, %40, %41) {begin_norm_axis:2,epsilon:1e-05} : (tensor<8x128x512xf32>, tensor<512xf32>, tensor<512xf32>) -> tensor<8x128x512xf32>, tensor<8x128xf32>, tensor<8x128xf32>
    (%45) = "builtin.parameter" () {op_dist_attr:{mesh:{shape:[2,2],process_ids:[0,1,2,3]},result(0):{mesh_shape:[2,2],process_ids:[0,1,2,3],dims_mappings:[-1,1], placements:[Replicate(), Shard(dim=1)]},chunk_id:-1},parameter_name:"l0_up_w"} : () -> pd_dist.tensor<512x2048xf32, mesh_shape:[2,2],process_ids:[0,1,2,3],dims_mappings:[-1,1], placements:[Replicate(), Shard(dim=1)]>
    (%46) = "pd_op.matmul" (%42, %45) {transpose_x:false,transpose_y:false} : (tensor<8x128x512xf32>, pd_dist.tensor<512x2048xf32, mesh_shape:[2,2],process_ids:[0,1,2,3],dims_mappings:[-1,1], placements:[Replicate(), Shard(dim=1)]>) -> tensor<8x128x2048xf32>
    (%47) = "builtin.parameter" () {parameter_name:"l0_up_b"} : () -> tensor<2048xf32>
    (%48) = "pd_op.add" (%46, %47) {} : (tensor<8x128x2048xf32>, tensor<2048xf32>) -> tensor<8x128x2048xf32>
    (%49) = "pd_op.gelu" (%48) {approximate:false} : (tensor<8x128x2048xf32>) -> tensor<8x128x2048xf32>
    (%50) = "builtin.parameter" () {op_dist_attr:{mesh:{shape:[2,2],process_ids:[0,1,2,3]},result(0):{mesh_shape:[2,2],process_ids:[0,1,2,3],dims_mappings:[1,-1], placements:[Replicate(), Shard(dim=0)]},chunk_id:-1},parameter_name:"l0_down_w"} : () -> pd_dist.tensor<2048x512xf32, mesh_shape:[2,2],process_ids:[0,1,2,3],dims_mappings:[1,-1], placements:[Replicate(), Shard(dim=0)]>
    (%51) = "pd_op.matmul" (%49, %50) {transpose_x:false,transpose_y:false} : (tensor<8x128x2048xf32>, pd_dist.tensor<2048x512xf32, mesh_shape:[2,2],process_ids:[0,1,2,3],dims_mappings:[1,-1], placements:[Replicate(), Shard(dim=0)]>) -> tensor<8x128x512xf32>
    (%52) = "builtin.parameter" () {parameter_name:"l0_down_b"} : () -> tensor<512xf32>
    (%53) = "pd_op.add" (%51, %52) {} : (tensor<8x128x512xf32>, tensor<512xf32>) -> tensor<8x128x512xf32>
    (%54) = "pd_op.add" (%39, %53) {} : (tensor<8x128x512xf32>, tensor<8x128x512xf32>) -> tensor<8x128x512xf32>
    (%55) = "dist_op.shard_tensor" (%54) {} : (tensor<8x128x512xf32>) -> pd_dist.tensor<8x128x512xf32, mesh_shape:[2,2],process_ids:[0,1,2,3],dims_mappings:[0,-1,-1], placements:[Shard(dim=0), Replicate()]>
    () = "builtin.shadow_output" (%55) {op_dist_attr:{mesh:{shape:[2,2],process_ids:[0,1,2,3]},operand(0):{mesh_shape:[2,2],process_ids:[0,1,2,3],dims_mappings:[0,-1,-1], placements:[Shard(dim=0), Replicate()]},chunk_id:-1},output_name:"y"} : (pd_dist.tensor<8x128x512xf32, mesh_shape:[2,2],process_ids:[0,1,2,3],dims_mappings:[0,-1,-1], placements:[Shard(dim=0), Replicate()]>) -> 
}
