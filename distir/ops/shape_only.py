"""Operands of which a kernel reads the shape and the element type, but no element."""

_FIRST = """
    reshape_grad flatten_grad squeeze_grad unsqueeze_grad expand_grad expand_as_grad tile_grad roll_grad
    repeat_interleave_grad sum_grad mean_grad mean_all_grad cumsum_grad trace_grad diagonal_grad concat_grad
    stack_grad slice_grad strided_slice_grad pad_grad gather_grad gather_nd_grad index_select_grad
    take_along_axis_grad index_sample_grad c_embedding_grad topk_grad full_like empty_like
"""
_OTHERS = {
    "add_grad": (0, 1),
    "subtract_grad": (0, 1),
    "where_grad": (1, 2),
    "embedding_grad": (1,),
    "linear_v2_grad": (2,),
}
SHAPE_ONLY = {f"pd_op.{name}": at for name, at in (dict.fromkeys(_FIRST.split(), (0,)) | _OTHERS).items()}
