"""The norms."""

import numpy as np
from ops.harness import check, check_gradient, example, floats, gradient, on_each


def standard(x, axes):
    x = x.astype(np.float64)
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def rms(x, axes=-1):
    return x / np.sqrt(np.mean(x * x, axes, keepdims=True) + 1e-5)


def batch_norm(name, x, channels, affine=True, **attrs):
    weights = (floats(channels), floats(channels)) if affine else (None, None)
    return example(name, x, floats(channels), floats(channels, low=0.5), *weights, **attrs)


def fused_rms(bias, residual, shift, **attrs):
    operands = floats(2, 3, 5), bias, residual, floats(5), shift
    return example("fused_rms_norm_quant", *operands, epsilon=1e-5, begin_norm_axis=2, **attrs)


LAYER = [
    example(
        "layer_norm",
        floats(2, 3, 5),
        floats(5),
        floats(5),
        begin_norm_axis=2,
        expect=lambda x, w, b: standard(x, 2) * w + b,
    ),
    example("layer_norm", floats(4, 2, 3), floats(6), floats(6), begin_norm_axis=1),
    example("layer_norm", floats(4, 2, 3), floats(6), None, begin_norm_axis=1, dynamic=(2, 3)),
    example("layer_norm", floats(4, 5), None, None, begin_norm_axis=1, dynamic=(4, 5)),
    example("layer_norm", floats(4, 5, dtype="float64"), floats(5, dtype="float64"), None, begin_norm_axis=1),
]
RMS = [
    example(
        "rms_norm",
        floats(4, 2, 3),
        floats(2, 3),
        normalized_shape=(2, 3),
        expect=lambda x, w: rms(x, (1, 2)) * w,
    ),
    example("fused_rms_norm_ext", floats(4, 5), floats(5), epsilon=1e-5, expect=lambda x, w: rms(x) * w),
]
FUSED_RMS = [
    fused_rms(None, None, floats(5), expect=lambda x, _, __, w, b: rms(x) * w + b),
    fused_rms(floats(5), floats(2, 3, 5), None, expect=lambda x, b, r, w, _: (rms(x + b + r) * w, x + b + r)),
]
BATCH = [
    batch_norm("batch_norm_", floats(2, 3, 4, 2), 3, momentum=0.8),
    batch_norm("batch_norm", floats(4, 2, 5), 5, data_format="NHWC", dynamic=(4,)),
    batch_norm("batch_norm", floats(5, 3), 3, affine=False, expect=lambda x, *_: standard(x, 0)),
    batch_norm("batch_norm", floats(2, 3, 4), 3, is_test=True),
    batch_norm("batch_norm_", floats(2, 3, 4), 3, use_global_stats=True),
]
SYNCHRONISED = [
    batch_norm("sync_batch_norm_", floats(2, 3, 4, 2), 3, momentum=0.8),
    batch_norm("sync_batch_norm_", floats(4, 2, 5), 5, data_format="NHWC", dynamic=(4,)),
    batch_norm("sync_batch_norm_", floats(2, 3, 4), 3, is_test=True),
]
GROUP = [
    example("group_norm", floats(3, 2, 4), floats(2), floats(2), groups=2),
    example("group_norm", floats(2, 12, 5), floats(12), floats(12), groups=6),
    example("group_norm", floats(3, 2, 5, 4), floats(4), None, groups=2, data_format="NHWC", dynamic=(3,)),
    example("group_norm", floats(2, 5, 3), None, floats(5), groups=1),
    example("group_norm", floats(2, 4, 5), None, None, groups=2, dynamic=(2, 5)),
]
INSTANCE = [
    example("instance_norm", floats(2, 5, 3, 2), floats(5), floats(5)),
    example("instance_norm", floats(2, 3, 5), None, None, expect=lambda x, *_: standard(x, 2)),
]

EXAMPLES = [
    *LAYER,
    *RMS,
    *FUSED_RMS,
    *BATCH,
    *SYNCHRONISED,
    *GROUP,
    *INSTANCE,
    # E[x²] - E[x]² in float32 would lose all of this variance.
    example(
        "layer_norm", np.float32([[4096, 4097, 4099, 4100]]), None, None, expect=lambda x, *_: standard(x, 1)
    ),
    example("clip_by_norm", floats(4, 5), max_norm=0.5, expect=lambda x: x * 0.5 / np.linalg.norm(x)),
    example("clip_by_norm", floats(4, 5), max_norm=50.0, expect=lambda x: x),
    example("layer_norm", floats(4, 5, dtype="bfloat16"), floats(5), floats(5), begin_norm_axis=1),
    fused_rms(
        None, None, None, quant_scale=0.5, quant_round_type=1, quant_max_bound=127.0, quant_min_bound=-127.0
    ),
]
GRADIENTS = [
    *(gradient(case, "x0 x1 x2 y1 y2 g0", "x0 x1 x2") for case in LAYER + INSTANCE),
    *(gradient(case, "x0 x1 y1 g0", "x0 x1") for case in RMS),
    *(gradient(case, "x0 x1 x2 x3 x4 y2 g0", "x0 x3 x4") for case in FUSED_RMS),
    *(gradient(case, "x0 x3 x4 y1 y2 y3 y4 y5 g0", "x0 x3 x4") for case in BATCH),
    *(gradient(case, "x0 x3 x4 y3 y4 y5 g0", "x0 x3 x4") for case in SYNCHRONISED),
    *(gradient(case, "x0 x1 x2 y0 y1 y2 g0", "x0 x1 x2") for case in GROUP),
]


test_every_split_matches_one_device = on_each(EXAMPLES, check)
test_gradient = on_each(GRADIENTS, check_gradient)
