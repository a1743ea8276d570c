// There and back again moves nothing, and a repeated reshard is made once.
// RUN: distir-opt %s -p dist-propagate -t mlir | filecheck %s
!rows = !pd_dist.tensor<4x6xf32, mesh[2], [S[0]]>
!columns = !pd_dist.tensor<4x6xf32, mesh[2], [S[1]]>
!whole = !pd_dist.tensor<4x6xf32, mesh[2], [R]>

// CHECK:      [[X:%.*]] = "pd_op.data"
// CHECK-NEXT: shadow_output"([[X]])
// CHECK-NEXT: [[WHOLE:%.*]] = dist_op.reshard [[X]]
// CHECK-NEXT: shadow_output"([[WHOLE]])
// CHECK-NEXT: shadow_output"([[WHOLE]])
%x = "pd_op.data"() {name = "x"} : () -> !rows
%there = "dist_op.reshard"(%x) : (!rows) -> !columns
%back = "dist_op.reshard"(%there) : (!columns) -> !rows
"pir.builtin.shadow_output"(%back) {output_name = "back"} : (!rows) -> ()
%a = "dist_op.reshard"(%x) : (!rows) -> !whole
%b = "dist_op.reshard"(%x) : (!rows) -> !whole
"pir.builtin.shadow_output"(%a) {output_name = "a"} : (!whole) -> ()
"pir.builtin.shadow_output"(%b) {output_name = "b"} : (!whole) -> ()
