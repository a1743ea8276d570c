"""Interpolations, grids and shuffles."""

import pytest
from ops.harness import check, check_gradient, example, floats, gradient, on_each, run


def resized(method, x, size=(), scale=(), given=(None, None, None), **attrs):
    name = f"{method}_interp"
    attrs = {
        "data_format": "NCDHW"[:2] + "DHW"[5 - x.ndim :],
        "align_corners": False,
        "align_mode": 0,
    } | attrs
    sizes = dict(zip(("out_d", "out_h", "out_w"), (-1, -1, -1, *size)[-3:]))
    return example(name, x, *given, scale=scale, interp_method=method, **sizes, **attrs)


IMAGE, VOLUME = floats(5, 2, 4, 3), floats(2, 2, 2, 3, 2)
INTERPOLATIONS = [
    resized("nearest", IMAGE, scale=(2.0, 1.0)),
    resized("nearest", IMAGE, (7, 2), align_corners=True, dynamic=(5,)),
    resized("nearest", VOLUME, scale=(1.5, 0.7, 3.0), data_format="NDHWC"),
    resized("linear", floats(5, 2, 4), (9,), align_mode=1),
    resized("bilinear", IMAGE, given=((6, 5), None, None)),
    resized("bilinear", IMAGE, scale=(1.7, 0.7), data_format="NHWC"),
    resized("bicubic", IMAGE, (3, 7), align_corners=True),
    resized("trilinear", VOLUME, (3, 2, 5)),
]
SAMPLINGS = [
    example("grid_sample", IMAGE, floats(5, 2, 4, 2), mode=mode, padding_mode=padding, align_corners=align)
    for mode, padding, align in [
        ("bilinear", "zeros", False),
        ("bilinear", "border", True),
        ("bilinear", "reflection", False),
        ("nearest", "zeros", True),
    ]
] + [example("grid_sample", VOLUME, floats(2, 1, 2, 2, 3, low=-1.2, high=1.2))]
SHUFFLES = [
    example("pixel_shuffle", floats(5, 8, 2, 3), upscale_factor=2, data_format="NCHW"),
    example("pixel_unshuffle", floats(5, 4, 6, 2), downscale_factor=2, data_format="NHWC"),
    example("channel_shuffle", floats(5, 6, 2, 2), groups=2, data_format="NCHW"),
]
AFFINE = example("affine_grid", floats(5, 2, 3), (5, 1, 2, 4), align_corners=False)
LINES = [floats(5), floats(4)]
DOUTS = [floats(5, 4), floats(5, 4)]
EXAMPLES = [
    *INTERPOLATIONS,
    *SAMPLINGS,
    *SHUFFLES,
    AFFINE,
    example("meshgrid", LINES),
    example("broadcast_tensors", [floats(5, 1), floats(4)]),
    example("broadcast_tensors_grad", [floats(5, 1), floats(4)], DOUTS),
    example("meshgrid_grad", LINES, DOUTS),
    example("tril_indices", rows=4, cols=3, offset=-1, dtype="int64"),
    example("triu_indices", row=4, col=3, offset=-1, dtype="int64"),
]
GRADIENTS = [
    *(gradient(case, "x0 x1 x2 x3 g0") for case in INTERPOLATIONS),
    *(gradient(case, "x0 x1 g0", "x0 x1") for case in SAMPLINGS),
    *(gradient(case, "g0") for case in SHUFFLES),
    gradient(AFFINE, "x0 g0 x1"),
]

test_every_split_matches_one_device = on_each(EXAMPLES, check)
test_gradients_match_central_differences = on_each(GRADIENTS, check_gradient)


@pytest.mark.parametrize("offset", range(-5, 6))
@pytest.mark.parametrize(("rows", "columns"), [(4, 2), (2, 4), (3, 3), (0, 2)])
def test_a_triangle_has_the_size_that_its_rule_gives(rows, columns, offset):
    (lower,) = run("tril_indices", rows=rows, cols=columns, offset=offset, dtype="int64")
    (upper,) = run("triu_indices", row=rows, col=columns, offset=offset + 1, dtype="int64")
    assert all(lower[1] - lower[0] <= offset) and all(upper[1] - upper[0] > offset)
    assert lower.shape[1] + upper.shape[1] == rows * columns
