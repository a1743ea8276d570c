// Split attention becomes prim ops that hold no matrix of scores.
// RUN: distir-opt %s --split-input-file -p dist-propagate -t mlir | filecheck %s

// CHECK-LABEL: @causal_queries_are_traded_and_traded_back(
// CHECK: "prim.splice"{{.*}}dim = #pir.value<1>{{.*}}[0,32768,0,16384,1,1]{{.*}}[S[1]]>
// CHECK: "prim.attention"{{.*}}share = #pir.value<0.5>
// CHECK: "prim.splice"{{.*}}dim = #pir.value<1>{{.*}}[0,32768,0,16384,1,1]{{.*}}[S[1]]>
#mesh = #pd_dist.mesh<[2]>
!q = !pd_dist.tensor<1x65536x1x128xf32, #mesh, [S[1]]>
!k = !pd_dist.tensor<1x65536x1x128xf32, #mesh, [S[1]]>
func.func @causal_queries_are_traded_and_traded_back(%q: !q, %k: !k, %v: !k) -> !q {
  %none = "pir.null"() : () -> !pir.null
  %r:4 = "pd_op.flash_attn"(%q, %k, %v, %none, %none) {causal = true} : (!q, !k, !k, !pir.null, !pir.null) -> (!q, !pir.null, !pir.null, tensor<2xi64>)
  func.return %r#0 : !q
}

// -----
// CHECK-LABEL: @other_queries_stay(
// CHECK-NOT: prim.
// CHECK: "pd_op.flash_attn"
// CHECK-NOT: prim.
// CHECK: func.return
#mesh = #pd_dist.mesh<[2]>
!q = !pd_dist.tensor<1x65536x1x128xf32, #mesh, [S[1]]>
!k = !pd_dist.tensor<1x65536x1x128xf32, #mesh, [R]>
func.func @other_queries_stay(%q: !q, %k: !k, %v: !k) -> !q {
  %none = "pir.null"() : () -> !pir.null
  %r:4 = "pd_op.flash_attn"(%q, %k, %v, %none, %none) {causal = false} : (!q, !k, !k, !pir.null, !pir.null) -> (!q, !pir.null, !pir.null, tensor<2xi64>)
  func.return %r#0 : !q
}

// -----
// CHECK-LABEL: @split_keys_share_their_peaks(
// CHECK: "prim.attention_peaks"{{.*}}[P(max)]>
// CHECK: "prim.attention"{{.*}}[P]>
// CHECK: "prim.divide"
#mesh = #pd_dist.mesh<[2]>
!q = !pd_dist.tensor<1x1x4x128xf32, #mesh, [R]>
!k = !pd_dist.tensor<1x1048576x1x128xf32, #mesh, [S[1]]>
func.func @split_keys_share_their_peaks(%q: !q, %k: !k, %v: !k) -> !q {
  %none = "pir.null"() : () -> !pir.null
  %r:4 = "pd_op.flash_attn"(%q, %k, %v, %none, %none) {causal = true} : (!q, !k, !k, !pir.null, !pir.null) -> (!q, !pir.null, !pir.null, tensor<2xi64>)
  func.return %r#0 : !q
}

// -----
// CHECK-LABEL: @shared_heads_are_repeated_for_more_ranks(
// CHECK-COUNT-2: "prim.splice"{{.*}}1x65536x4x128xf32{{.*}}[S[2]]>
// CHECK: "prim.attention"
#mesh = #pd_dist.mesh<[4]>
!q = !pd_dist.tensor<1x65536x8x128xf32, #mesh, [S[2]]>
!k = !pd_dist.tensor<1x65536x2x128xf32, #mesh, [S[2]]>
func.func @shared_heads_are_repeated_for_more_ranks(%q: !q, %k: !k, %v: !k) -> !q {
  %none = "pir.null"() : () -> !pir.null
  %r:4 = "pd_op.flash_attn"(%q, %k, %v, %none, %none) {causal = true} : (!q, !k, !k, !pir.null, !pir.null) -> (!q, !pir.null, !pir.null, tensor<2xi64>)
  func.return %r#0 : !q
}
