{
    (%0) = "pd_op.data" () {dtype:float32,name:"x",place:Place(undefined:0),shape:[3,4]} : () -> tensor<3x4xf32>
    (%1) = "builtin.parameter" () {parameter_name:"w"} : () -> tensor<4x5xf32>
    (%2) = "builtin.parameter" () {parameter_name:"total"} : () -> tensor<3x5xf32>
    (%3) = "pd_op.matmul" (%0, %1) {} : (tensor<3x4xf32>, tensor<4x5xf32>) -> tensor<3x5xf32>
    (%4) = "pd_op.softmax" (%3) {axis:1} : (tensor<3x5xf32>) -> tensor<3x5xf32>
    (%5) = "pd_op.add_" (%2, %4) {} : (tensor<3x5xf32>, tensor<3x5xf32>) -> tensor<3x5xf32>
    (%6) = "dist_op.reshard" (%4) {} : (tensor<3x5xf32>) -> pd_dist.tensor<3x5xf32, mesh_shape:[2],process_ids:[0,1],dims_mappings:[0,-1], placements:[Shard(dim=0)]>
    (%7) = "dist_op.reshard" (%6) {} : (pd_dist.tensor<3x5xf32, mesh_shape:[2],process_ids:[0,1],dims_mappings:[0,-1], placements:[Shard(dim=0)]>) -> pd_dist.tensor<3x5xf32, mesh_shape:[3],process_ids:[2,3,4],dims_mappings:[-1,0], placements:[Shard(dim=1)]>
    (%8) = "pd_op.tanh" (%7) {} : (pd_dist.tensor<3x5xf32, mesh_shape:[3],process_ids:[2,3,4],dims_mappings:[-1,0], placements:[Shard(dim=1)]>) -> tensor<3x5xf32>
    () = "builtin.shadow_output" (%8) {output_name:"y"} : (tensor<3x5xf32>) -> 
    (%9) = "pd_op.full_int_array" () {dtype:int64,place:Place(cpu),value:[0]} : () -> tensor<1xi64>
    (%10) = "pd_op.sum" (%6, %9) {keepdim:false} : (pd_dist.tensor<3x5xf32, mesh_shape:[2],process_ids:[0,1],dims_mappings:[0,-1], placements:[Shard(dim=0)]>, tensor<1xi64>) -> tensor<5xf32>
    (%11) = "pd_op.fetch" (%10) {col:0,name:"z"} : (tensor<5xf32>) -> tensor<5xf32>
}
