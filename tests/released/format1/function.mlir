builtin.module {
  func.func @f(%x: !pd_dist.tensor<3x4xf32, mesh[tp=2], [S[0]]>, %y: !pd_dist.tensor<3x4xf32, mesh[tp=2], [S[1]]>) -> !pd_dist.tensor<3x4xf32, mesh[tp=2], [S[1]]> attributes {input_names = ["x", "y"], output_names = ["result0"]} {
    %0 = "dist_op.step"(%x) {kind = "all_to_all"} : (!pd_dist.tensor<3x4xf32, mesh[tp=2], [S[0]]>) -> !pd_dist.tensor<3x4xf32, mesh[tp=2], [S[1]]>
    %1 = "pd_op.add"(%0, %y) {op_dist_attr = #pd_dist.op_dist<{mesh:{shape:[2],process_ids:[0,1],dim_names:["tp"]},operand(0):{mesh_shape:[2],process_ids:[0,1],dim_names:["tp"],dims_mappings:[-1,0], placements:[Shard(dim=1)]},operand(1):{mesh_shape:[2],process_ids:[0,1],dim_names:["tp"],dims_mappings:[-1,0], placements:[Shard(dim=1)]},result(0):{mesh_shape:[2],process_ids:[0,1],dim_names:["tp"],dims_mappings:[-1,0], placements:[Shard(dim=1)]},chunk_id:-1}>} : (!pd_dist.tensor<3x4xf32, mesh[tp=2], [S[1]]>, !pd_dist.tensor<3x4xf32, mesh[tp=2], [S[1]]>) -> !pd_dist.tensor<3x4xf32, mesh[tp=2], [S[1]]>
    func.return %1 : !pd_dist.tensor<3x4xf32, mesh[tp=2], [S[1]]>
  }
}

