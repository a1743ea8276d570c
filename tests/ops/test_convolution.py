"""Convolution and pooling."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from ops.harness import check, check_gradient, example, floats, gradient, on_each
from scipy.signal import correlate


def convolution(name, x, weight, *rest, **attrs):
    n = len(x) - 2
    attrs = {"strides": (1,) * n, "paddings": (0,) * n, "dilations": (1,) * n, **attrs}
    return example(name, floats(*x), floats(*weight), *rest, **attrs)


def correlated(x, weight):
    return np.array([[correlate(image, taps, "valid")[0] for taps in weight] for image in x])


def pool(x, size, kind, **attrs):
    return example(
        "pool2d", floats(*x), size, **{"strides": size, "paddings": (0, 0), "pooling_type": kind, **attrs}
    )


CONVOLUTIONS = [
    convolution("conv2d", (2, 4, 5, 4), (2, 4, 3, 2), expect=correlated),
    convolution(
        "conv2d",
        (2, 4, 7, 6),
        (6, 2, 3, 2),
        groups=2,
        strides=(2, 1),
        paddings=(1, 0, 2, 1),
        dilations=(1, 2),
    ),
    convolution(
        "conv2d", (2, 7, 5, 2), (4, 2, 3, 2), strides=(2, 2), padding_algorithm="SAME", data_format="NHWC"
    ),
    convolution(  # a window that overhangs by less than a stride still counts
        "conv2d",
        (2, 1, 2, 1),
        (1, 1, 3, 1),
        strides=(2, 1),
        expect=lambda x, w: (x * w[:, :, :2]).sum(2, keepdims=True),
    ),
    convolution(  # negative padding crops
        "conv2d",
        (2, 2, 5, 4),
        (2, 2, 3, 2),
        paddings=(-1, 0, 0, -1),
        expect=lambda x, w: correlated(x[..., 1:, :-1], w),
    ),
    convolution("conv2d", (2, 3, 4, 4), (3, 1, 2, 2), groups=3, dynamic=(3,)),
    convolution("conv2d", (2, 2, 70, 70), (2, 2, 3, 3), expect=correlated),  # a sample at a time
    convolution("conv2d", (1, 2, 8, 2), (3, 2, 2, 1), strides=(2, 1), dynamic=(1,)),
    convolution("depthwise_conv2d", (2, 2, 4, 5), (2, 1, 3, 3), groups=2, paddings=(1, 1)),
    convolution(
        "depthwise_conv2d", (1, 3, 4, 5), (6, 1, 2, 3), groups=3, paddings=(1, 1), padding_algorithm="VALID"
    ),
    convolution("conv3d", (2, 2, 3, 4, 3), (2, 2, 2, 3, 2), paddings=(1, 0, 1), data_format="NCDHW"),
    convolution("conv3d_transpose", (1, 2, 2, 3, 2), (2, 2, 2, 3, 2), strides=(2, 2, 1), data_format="NCDHW"),
]
TRANSPOSED = [
    convolution("conv2d_transpose", (1, 2, 2, 6), (2, 2, 1, 3), (), strides=(1, 3), padding_algorithm="SAME"),
    convolution(
        "conv2d_transpose",
        (2, 4, 3, 3),
        (4, 3, 3, 2),
        (),
        groups=2,
        strides=(2, 2),
        paddings=(1, 1),
        output_padding=(1, 1),
    ),
    convolution("conv2d_transpose", (1, 2, 3, 2), (2, 2, 2, 3), (7, 5), strides=(2, 2)),
    convolution(
        "conv2d_transpose",
        (1, 3, 4, 2),
        (2, 3, 2, 2),
        (),
        strides=(1, 2),
        dilations=(2, 1),
        data_format="NHWC",
    ),
    convolution("conv2d_transpose", (1, 2, 3, 4), (2, 3, 3, 2), (), strides=(2, 1), padding_algorithm="SAME"),
    convolution("depthwise_conv2d_transpose", (1, 2, 3, 3), (2, 1, 3, 3), (), groups=2),
]
POOLS = [
    pool((2, 2, 4, 6), (2, 2), "max", expect=lambda x, _: x.reshape(2, 2, 2, 2, 3, 2).max((3, 5))),
    pool((2, 2, 5, 6), (3, 3), "max", strides=(2, 2), paddings=(1, 1), ceil_mode=True),
    pool((2, 2, 5, 6), (3, 2), "max", strides=(2, 2), padding_algorithm="SAME"),
    pool((2, 7, 5, 2), (2, 2), "avg", ceil_mode=True, data_format="NHWC"),
    pool((2, 2, 5, 6), (3, 3), "avg", strides=(2, 2), paddings=(1, 1), exclusive=False, ceil_mode=True),
    pool((1, 2, 5, 6), (3, 3), "avg", strides=(2, 2), paddings=(1, 0, 0, 2), exclusive=False),
    pool((1, 2, 5, 6), (3, 2), "avg", strides=(2, 2), padding_algorithm="SAME", exclusive=False),
    pool((2, 2, 7, 2), (3, 5), "avg", adaptive=True),
    pool((2, 2, 6, 4), (1, 1), "avg", adaptive=True, expect=lambda x, _: x.mean((2, 3), keepdims=True)),
    pool((2, 2, 6, 4), (2, 2), "max", global_pooling=True, expect=lambda x, _: x.max((2, 3), keepdims=True)),
]
POOL3D = example(
    "pool3d",
    floats(2, 2, 4, 3, 5),
    kernel_size=(2, 2, 3),
    strides=(2, 1, 2),
    paddings=(0, 1, 1),
    pooling_type="max",
)
WITH_INDEX = [
    example(
        "max_pool2d_with_index",
        floats(2, 2, 4, 5),
        kernel_size=(2, 3),
        strides=(2, 2),
        paddings=(0, 1),
        adaptive=adaptive,
    )
    for adaptive in (False, True)
]
BOXES = np.float32([[0.5, 1, 4.2, 5], [-3, 2, 9, 3.1], [2, 2, 2.2, 8], [1, 0, 6, 6]])
REGIONS = [
    example(
        "roi_align",
        floats(2, 2, 6, 7),
        BOXES,
        np.int32([1, 3]),
        pooled_height=2,
        pooled_width=2,
        sampling_ratio=2,
        aligned=True,
    ),
    example(
        "roi_align",
        floats(1, 2, 6, 7),
        BOXES,
        np.int32([4]),
        pooled_height=2,
        pooled_width=3,
        spatial_scale=0.8,
    ),
]

EMPTY_WINDOWS = [pool((1, 2, 5, 5), (2, 2), kind, paddings=(1, 1), ceil_mode=True) for kind in ("max", "avg")]

EXAMPLES = [*CONVOLUTIONS, *TRANSPOSED, *POOLS, *EMPTY_WINDOWS, POOL3D, *WITH_INDEX, *REGIONS]
GRADIENTS = [
    *(gradient(case, "x0 x1 g0", "x0 x1") for case in CONVOLUTIONS),
    *(gradient(case, "x0 x1 g0 x2", "x0 x1") for case in TRANSPOSED),
    *(gradient(case, "x0 y0 g0 x1") for case in POOLS),
    gradient(POOL3D, "x0 y0 g0"),
    *(gradient(case, "x0 y1 g0") for case in WITH_INDEX),
    *(gradient(case, "x0 x1 x2 g0") for case in REGIONS),
]


test_every_split_matches_one_device = on_each(EXAMPLES, check)
test_gradient = on_each(GRADIENTS, check_gradient)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@settings(derandomize=True, deadline=None, max_examples=15)
@given(
    name=st.sampled_from(["conv2d", "conv2d_transpose"]),
    groups=st.integers(1, 3),
    sizes=pairs(5, 8),
    kernel=pairs(1, 3),
    strides=pairs(1, 3),
    paddings=pairs(0, 1),
    dilations=pairs(1, 2),
    padding_algorithm=st.sampled_from(["EXPLICIT", "SAME", "VALID"]),
)
def test_any_geometry(name, groups, sizes, kernel, **attrs):
    x, weight = (2, 2 * groups, *sizes), (2 * groups, 2, *kernel)
    rest, roles = ([], "x0 x1 g0") if name == "conv2d" else ([()], "x0 x1 g0 x2")
    case = convolution(name, x, weight, *rest, groups=groups, **attrs)
    check(case)
    check_gradient(gradient(case, roles, "x0 x1"))
