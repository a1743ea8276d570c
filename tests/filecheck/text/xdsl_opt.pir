// Plain xdsl-opt finds the front end, the target, the dialects and the passes.
// RUN: xdsl-opt %s | xdsl-opt -p dist-propagate,dist-box,dist-lower{rank=1} -t pir | filecheck %s
{
    (%0) = "builtin.parameter" () {parameter_name:"w"} : () -> pd_dist.tensor<5xf32, mesh_shape:[2],process_ids:[0,1],dims_mappings:[0]>
    (%1) = "pd_op.fetch" (%0) {col:0,name:"y"} : (pd_dist.tensor<5xf32, mesh_shape:[2],process_ids:[0,1],dims_mappings:[0]>) -> tensor<5xf32>
}
// CHECK: "builtin.parameter" {{.*}} -> tensor<2xf32>
// CHECK: "comm.all_gather" {{.*}} -> tensor<5xf32>
