{
    (%0) = "pd_op.data" () {default_mesh:{shape:[2],process_ids:[0,1]},dtype:float32,name:"x",op_dist_attr:{mesh:{shape:[2],process_ids:[0,1]},result(0):{mesh_shape:[2],process_ids:[0,1],dims_mappings:[0,-1], placements:[Shard(dim=0)]},chunk_id:-1},place:Place(undefined:0),shape:[3,4]} : () -> pd_dist.tensor<3x4xf32, mesh_shape:[2],process_ids:[0,1],dims_mappings:[0,-1], placements:[Shard(dim=0)]>
    (%1) = "builtin.parameter" () {op_dist_attr:{mesh:{shape:[2],process_ids:[0,1]},result(0):{mesh_shape:[2],process_ids:[0,1],dims_mappings:[-1,-1], placements:[Replicate()]},chunk_id:-1},parameter_name:"w"} : () -> pd_dist.tensor<4x5xf32, mesh_shape:[2],process_ids:[0,1],dims_mappings:[-1,-1], placements:[Replicate()]>
    (%2) = "builtin.parameter" () {op_dist_attr:{mesh:{shape:[2],process_ids:[0,1]},result(0):{mesh_shape:[2],process_ids:[0,1],dims_mappings:[0,-1], placements:[Shard(dim=0)]},chunk_id:-1},parameter_name:"total"} : () -> pd_dist.tensor<3x5xf32, mesh_shape:[2],process_ids:[0,1],dims_mappings:[0,-1], placements:[Shard(dim=0)]>
    (%3) = "pd_op.matmul" (%0, %1) {} : (pd_dist.tensor<3x4xf32, mesh_shape:[2],process_ids:[0,1],dims_mappings:[0,-1], placements:[Shard(dim=0)]>, pd_dist.tensor<4x5xf32, mesh_shape:[2],process_ids:[0,1],dims_mappings:[-1,-1], placements:[Replicate()]>) -> tensor<3x5xf32>
    (%4) = "pd_op.softmax" (%3) {axis:1} : (tensor<3x5xf32>) -> tensor<3x5xf32>
    (%5) = "pd_op.add_" (%2, %4) {} : (pd_dist.tensor<3x5xf32, mesh_shape:[2],process_ids:[0,1],dims_mappings:[0,-1], placements:[Shard(dim=0)]>, tensor<3x5xf32>) -> tensor<3x5xf32>
    (%6) = "dist_op.reshard" (%4) {} : (tensor<3x5xf32>) -> pd_dist.tensor<3x5xf32, mesh_shape:[2],process_ids:[0,1],dims_mappings:[0,-1], placements:[Shard(dim=0)]>
    (%7) = "dist_op.reshard" (%6) {} : (pd_dist.tensor<3x5xf32, mesh_shape:[2],process_ids:[0,1],dims_mappings:[0,-1], placements:[Shard(dim=0)]>) -> pd_dist.tensor<3x5xf32, mesh_shape:[3],process_ids:[2,3,4],dims_mappings:[-1,0], placements:[Shard(dim=1)]>
    (%8) = "pd_op.tanh" (%7) {} : (pd_dist.tensor<3x5xf32, mesh_shape:[3],process_ids:[2,3,4],dims_mappings:[-1,0], placements:[Shard(dim=1)]>) -> tensor<3x5xf32>
    () = "builtin.shadow_output" (%8) {output_name:"y"} : (tensor<3x5xf32>) -> 
    (%9) = "pd_op.full_int_array" () {dtype:int64,place:Place(cpu),value:[0]} : () -> tensor<1xi64>
    (%10) = "pd_op.sum" (%6, %9) {keepdim:false} : (pd_dist.tensor<3x5xf32, mesh_shape:[2],process_ids:[0,1],dims_mappings:[0,-1], placements:[Shard(dim=0)]>, tensor<1xi64>) -> tensor<5xf32>
    (%11) = "pd_op.fetch" (%10) {col:0,name:"z"} : (tensor<5xf32>) -> tensor<5xf32>
    () = "builtin.shadow_output" (%5) {output_name:"total",state:true} : (tensor<3x5xf32>) -> 
}
