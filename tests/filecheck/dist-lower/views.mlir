// Local views, expert meshes and dist_reshape move nothing; each expert runs on its own ranks.
// RUN: distir-opt %s -p 'dist-propagate,dist-box,dist-lower{rank=1}' | filecheck %s
!rows = !pd_dist.tensor<4x6xf32, mesh[2], [S[0]]>
!flat = !pd_dist.tensor<24xf32, mesh[2], [S[0]]>
!first = !pd_dist.tensor<2x6xf32, mesh[1], [R]>
!second = !pd_dist.tensor<2x6xf32, mesh[1] of [1], [R]>

// CHECK:      "pd_op.data"{{.*}} -> tensor<2x6xf32>
// CHECK-NEXT: "pd_op.exp" (%0)
// CHECK-NEXT: "pd_op.cos" (%1)
// CHECK-NEXT: "pd_op.full_int_array"{{.*}}value:[12]
// CHECK-NEXT: "pd_op.reshape" (%2, %3){{.*}} -> tensor<12xf32>
// CHECK-NEXT: }
%x = "pd_op.data"() {name = "x"} : () -> !rows
%own = "dist_op.dtensor_to_local"(%x) : (!rows) -> tensor<2x6xf32>
%e = "pd_op.exp"(%own) : (tensor<2x6xf32>) -> tensor<2x6xf32>
%all = "dist_op.dtensor_from_local"(%e) : (tensor<2x6xf32>) -> !rows
%a, %b = "dist_op.moe_sub_mesh_tensors"(%all) : (!rows) -> (!first, !second)
%s = "pd_op.sin"(%a) : (!first) -> !first
%c = "pd_op.cos"(%b) : (!second) -> !second
%joined = "dist_op.moe_global_mesh_tensor"(%s, %c) : (!first, !second) -> !rows
%y = "dist_op.dist_reshape"(%joined) : (!rows) -> !flat
