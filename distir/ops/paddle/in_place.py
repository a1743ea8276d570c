"""The operands that each op of Paddle 3.3.1 overwrites. The registry puts these facts in the ops' entries."""

from collections.abc import Mapping

from distir.ops.entry import Aliasing

_BY_PAIRS = {
    "": "add_n_",
    "0:0": """
        abs_ acos_ acosh_ add_ addmm_ affine_channel_ all_reduce_ array_pop array_write_ asin_ asinh_ assign_
        assign_array_ assign_out__grad_ assign_value_ atan_ atanh_ baddbmm_ bce_loss_ bitwise_and_
        bitwise_left_shift_ bitwise_not_ bitwise_or_ bitwise_right_shift_ bitwise_xor_ broadcast_
        c_allreduce_sum_ c_identity_ c_softmax_with_cross_entropy_grad_ cast_ ceil_ ceil_grad_
        check_finite_and_unscale_ clip_ coalesce_tensor_ copysign_ cos_ cosh_ cross_entropy_with_softmax_
        cumprod_ cumsum_ digamma_ divide_ dropout_ elu_ equal_ erf_ erfinv_ exp_ expm1_ exponential_ fill_
        fill_diagonal_ fill_diagonal_tensor_ fill_diagonal_tensor_grad_ fill_grad_ flatten_ floor_
        floor_divide_ floor_grad_ full_ gammaincc_ gammaln_ gaussian_inplace_ gaussian_inplace_grad_
        greater_equal_ greater_than_ hardtanh_ i0_ identity_loss_ increment_ index_add_ index_elementwise_put_
        index_elementwise_put_with_tensor_ index_put_ l1_norm_ leaky_relu_ legacy_reshape_ lerp_ less_equal_
        less_than_ lgamma_ lod_reset_ log10_ log1p_ log2_ log_ logical_and_ logical_not_ logical_or_
        logical_xor_ logit_ lu_ masked_fill_ mp_allreduce_sum_ multiply_ multiply_sr_ nop_ not_equal_
        partial_allgather_ polygamma_ pow_ put_along_axis_ random_ random_grad_ reciprocal_ reduce_ relu_
        remainder_ renorm_ reshape_ rint_ rint_grad_ round_ round_grad_ rsqrt_ scale_ scale_sr_ scatter_ set_
        set_value_ set_value_with_tensor_ share_data share_data_ sigmoid_ sigmoid_cross_entropy_with_logits_
        silu_ sin_ sinh_ softmax_ sqrt_ sqrt_sr_ square_ square_sr_ squeeze_ subtract_ sync_calc_stream_
        sync_comm_stream_ tan_ tanh_ thresholded_relu_ transpose_ tril_ triu_ trunc_ trunc_divide_
        uniform_inplace_ uniform_inplace_grad_ unsqueeze_ view_shape
    """,
    "0:1": """
        acos_grad_ acosh_grad_ asin_grad_ asinh_grad_ assign_out_ atan_grad_ atanh_grad_ celu_grad_ clip_grad_
        cos_grad_ cosh_grad_ cross_entropy_with_softmax_grad_ embedding_grad_add_to_ exp_grad_ expm1_grad_
        flatten_grad_ hardshrink_grad_ hardsigmoid_grad_ hardswish_grad_ hardtanh_grad_ identity_loss_grad_
        leaky_relu_double_grad_ leaky_relu_grad_ lod_reset_grad_ log10_grad_ log1p_grad_ log2_grad_ log_grad_
        logsigmoid_grad_ mish_grad_ pow_grad_ reciprocal_grad_ relu6_grad_ relu_double_grad_ relu_grad_
        reshape_double_grad_ reshape_grad_ rsqrt_grad_ sigmoid_grad_ sin_grad_ sinh_grad_ softplus_grad_
        softshrink_grad_ softsign_grad_ sqrt_grad_ square_grad_ squeeze_grad_ swish_grad_ tan_grad_ tanh_grad_
        tanh_shrink_grad_ thresholded_relu_grad_ unsqueeze_grad_ where_
    """,
    "0:2": """
        add_double_grad_ add_grad_ add_triple_grad_ bce_loss_grad_ copysign_grad_ elu_grad_ index_add_grad_
        margin_cross_entropy_grad_ pow_double_grad_ random_routing_ silu_grad_ subtract_double_grad_
        subtract_grad_
    """,
    "0:3": "affine_channel_grad_ lu_grad_ masked_fill_grad_ sigmoid_cross_entropy_with_logits_grad_",
    "0:5": "fused_multi_transformer_",
    "0:6": "group_norm_grad_",
    "1:1": """
        fake_quantize_dequantize_moving_average_abs_max_ fake_quantize_moving_average_abs_max_
        fake_quantize_range_abs_max_
    """,
    "1:2": """
        acos_double_grad_ celu_double_grad_ cos_double_grad_ cos_triple_grad_ elu_double_grad_
        log_double_grad_ rsqrt_double_grad_ sigmoid_double_grad_ sigmoid_triple_grad_ sin_double_grad_
        sin_triple_grad_ softplus_double_grad_ sqrt_double_grad_ square_double_grad_ tanh_double_grad_
        tanh_triple_grad_
    """,
    "1:4": "rnn_",
    "2:3": "multiply_double_grad_",
    "2:4": "divide_double_grad_",
    "2:6": "batch_norm_double_grad_",
    "0:0 1:3": "sgd_ sgd_dense_param_sparse_grad_ sgd_sparse_param_sparse_grad_",
    "0:2 1:3": "fused_linear_param_grad_add",
    "1:1 2:2": "batch_norm_ batch_norm_sp_ sync_batch_norm_ sync_batch_norm_sp_",
    "1:1 2:7": "masked_multihead_attention_",
    "1:3 2:4": "fused_batch_norm_act_",
    "1:4 2:5": "fused_bn_add_activation_",
    "2:2 3:1": "moving_average_abs_max_scale_",
    "13:0 15:1": "distributed_fused_lamb_init_",
    "0:0 1:2 2:4": """
        adagrad_ adagrad_dense_param_sparse_grad_ lars_momentum_ merged_momentum_ momentum_
        momentum_dense_param_sparse_grad_
    """,
    "0:4 1:6 2:7": "fp8_gemm_blockwise_",
    "1:0 2:1 3:2": "block_multihead_attention_ block_multihead_attention_xpu_",
    "1:4 2:3 3:1": "dequantize_linear_ quantize_linear_",
    "0:0 1:2 2:3 3:4": "rprop_ update_loss_scaling_",
    "0:0 1:2 2:3 3:5": "adadelta_",
    "0:0 1:3 2:4 3:6": "adamax_ asgd_",
    "0:0 1:3 2:1 3:5 4:6": "rmsprop_ rmsprop_dense_param_sparse_grad_",
    "0:0 1:3 2:4 3:5 4:6 5:7": "lamb_ lamb_sr_",
    "0:1 1:2 2:3 3:4 4:5 5:6": "average_accumulates_",
    "0:0 1:3 2:4 3:5 4:6 5:7 6:8": """
        adam_ adam_dense_param_sparse_grad_ adamw_ fused_adam_ merged_adam_ nadam_ radam_
    """,
}
"""Ops by their pairs `result:operand`, in which the result is written to the operand's memory."""

OVERWRITES: Mapping[str, Mapping[int, int]] = {
    f"pd_op.{name}": operands
    for pairs, names in _BY_PAIRS.items()
    for operands in [{int(result): int(at) for result, at in (pair.split(":") for pair in pairs.split())}]
    for name in names.split()
}


_BY_ALIASING = {
    Aliasing.RESHAPED: "flatten_ legacy_reshape_ reshape_ squeeze_ transpose_ unsqueeze_ view_shape",
    Aliasing.RETYPED: """
        cast_ equal_ greater_equal_ greater_than_ identity_loss_ l1_norm_ less_equal_ less_than_ logical_and_
        logical_not_ logical_or_ logical_xor_ not_equal_
    """,
    Aliasing.PARTIAL: """
        as_strided coalesce_tensor coalesce_tensor_ index_select_strided set set_ share_var view_dtype
        view_slice
    """,
}
ALIASING = {f"pd_op.{name}": kind for kind, names in _BY_ALIASING.items() for name in names.split()}
