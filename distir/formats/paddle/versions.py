"""What changed between the versions of Paddle's JSON, by which an older op is brought up to date.

The changes are those that the loader of Paddle 3.3.1 makes. It leaves gradients and in-place forms as they
were, although their attributes changed alike, so here those follow their op.
"""

from collections.abc import Mapping
from typing import NamedTuple

from distir.dialects.attributes import ARRAY, BOOL
from distir.formats.paddle.values import VERSION, Record


class _Patch(NamedTuple):
    version: int
    """The version that brought the change. Some files of that version predate it."""
    widened: tuple[str, ...] = ()
    """Attributes whose numbers went from 32 bits to 64."""
    added: Mapping[str, Record] = {}


_FALSE = {"#": BOOL, "D": False}
_PATCHES = {
    name: patch
    for names, patch in {
        "pool2d lp_pool2d pool3d": _Patch(2, ("kernel_size", "strides", "paddings")),
        "expand_as": _Patch(2, ("target_shape",)),
        "kthvalue": _Patch(3, ("k",)),
        "repeat_interleave repeat_interleave_with_tensor_index": _Patch(
            3, added={"output_size": {"#": "0.a_i64", "D": -1}}
        ),
        "leaky_relu": _Patch(4, ("negative_slope",)),
        "softplus": _Patch(4, ("beta", "threshold")),
        "logit": _Patch(4, ("eps",)),
        "pad3d": _Patch(4, ("pad_value",)),
        "group_norm add_group_norm_silu group_norm_silu_xpu": _Patch(4, ("epsilon",)),
        "top_p_sampling": _Patch(4, ("seed",)),
        "nearest_interp linear_interp bilinear_interp bicubic_interp trilinear_interp": _Patch(4, ("scale",)),
        "moe_permute": _Patch(
            4,
            added={
                "using_ue8m0_scale": _FALSE,
                "return_expert_indices": _FALSE,
                "override_buffer_size": {"#": "0.a_i32", "D": -1},
            },
        ),
        "moe_unpermute": _Patch(4, added={"using_ue8m0_scale": _FALSE, "using_weighted_combine": _FALSE}),
    }.items()
    for name in names.split()
}
_WIDER = {"0.a_i32": "0.a_i64", "0.a_f32": "0.a_f64"}


def upgraded(op: str, attributes: dict[str, Record], version: int) -> dict[str, Record]:
    """The attributes of an op that was saved in some version, as the latest would have them."""
    patch = _PATCHES.get(op.removeprefix("pd_op.").removesuffix("_").removesuffix("_grad"))
    if patch is None or version > patch.version or version == VERSION:
        return attributes
    widened = {name: _widened(attributes[name]) for name in patch.widened if name in attributes}
    return {**patch.added, **attributes, **widened}


def _widened(record: Record) -> Record:
    def wide(number: Record) -> Record:
        return {**number, "#": _WIDER.get(number["#"], number["#"])}

    return {**record, "D": list(map(wide, record["D"]))} if record["#"] == ARRAY else wide(record)
