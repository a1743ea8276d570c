import numpy as np
import pytest
from ops.harness import check, check_gradient, each, example, floats, gradient, integers, on_each, run

from distir.layout import Tensor
from distir.ops.analysis import rule_of
from distir.ops.rule import Call


def product(name, equation, *shapes, **attrs):
    operands = [floats(*shape) for shape in shapes]
    return gradient(
        example(name, *operands, expect=np.einsum(equation, *operands), **attrs), "x0 x1 g0", "x0 x1"
    )


def einsum(equation, *shapes):
    operands = [floats(*shape, dtype="float64") for shape in shapes]
    return example("einsum", operands, equation=equation, expect=np.einsum(equation, *operands))


def biased(name, *shapes, expect, **attrs):
    forward = example(name, *(floats(*shape) for shape in shapes), expect=expect, **attrs)
    return gradient(forward, "x0 x1 x2 g0", "x0 x1 x2")


GRADIENTS = [
    product("matmul", "bik,kj->bij", (2, 5, 3), (3, 2), dynamic=(5,)),
    product("matmul", "aki,bajk->baij", (2, 3, 5), (2, 1, 2, 3), transpose_x=True, transpose_y=True),
    product("matmul", "ik,bkj->bij", (2, 3), (2, 3, 5)),
    product("matmul", "k,bjk->bj", (3,), (2, 5, 3), transpose_x=True, transpose_y=True),
    product("matmul", "k,k->", (5,), (5,)),
    product("bmm", "bik,bkj->bij", (2, 5, 3), (2, 3, 2)),
    product("mv", "ik,k->i", (5, 2), (2,)),
    product("dot", "ik,ik->i", (5, 2), (5, 2)),
    biased("addmm", (1, 2), (5, 3), (3, 2), beta=0.5, alpha=2.0, expect=lambda c, x, y: c / 2 + 2 * x @ y),
    biased("baddbmm", (2, 5, 1), (2, 5, 3), (2, 3, 2), expect=lambda c, x, y: c + x @ y),
    biased("linear_v2", (2, 5, 3), (2, 3), (2,), transpose_weight=True, expect=lambda x, w, b: x @ w.T + b),
]
EINSUMS = [
    einsum("ij,kj->ik", (5, 2), (3, 2)),
    einsum("...j,jk", (2, 5, 3), (3, 2)),
    einsum("ij,ij,k->j", (5, 2), (1, 2), (3,)),
    einsum("iij->ji", (3, 3, 2)),
    einsum("bik,bkj->bij", (2, 9, 8), (2, 8, 9)),
]
EXAMPLES = [
    *[case.forward for case in GRADIENTS],
    *EINSUMS,
    example("einsum", [floats(5, 2)], equation="bi->bii", expect=lambda xs: xs[0][..., None] * np.eye(2)),
    example("matmul", integers(2, 3), integers(3, 5), expect=np.matmul),
    example("dot", np.complex64([1j, 2]), np.complex64([1j, 2]), expect=3),
    example(
        "addmm", np.float32([np.nan]), floats(2, 2), floats(2, 2), beta=0.0, expect=lambda _, x, y: x @ y
    ),
]


test_every_split_matches_one_device = on_each(EXAMPLES, check)
test_gradients = on_each(GRADIENTS, check_gradient)


def einsum_gradient(forward):
    (operands,), result = forward.operands, forward.expect
    return example("einsum_grad", operands, operands, floats(*result.shape, dtype="float64"), **forward.attrs)


@each([einsum_gradient(case) for case in EINSUMS])
def test_gradients_of_einsum(case):
    operands, _, dout = case.operands
    for at, grad in enumerate(run(case.name, *case.operands, **case.attrs)[0]):
        direction = floats(*operands[at].shape, dtype="float64")
        moved = np.einsum(case.attrs["equation"], *operands[:at], direction, *operands[at + 1 :])
        assert np.sum(grad * direction) == pytest.approx(np.sum(moved * dout))
    check(case)


@pytest.mark.parametrize(("wanted", "flops"), [((True, True), 2 * 420), ((False, True), 420)])
def test_only_the_gradients_that_are_wanted_count_as_work(wanted, flops):
    x, y, dout = Tensor((2, 3, 5)), Tensor((5, 7)), Tensor((2, 3, 7))
    results = [tensor if keep else None for tensor, keep in zip((x, y), wanted)]
    assert rule_of(Call("pd_op.matmul_grad", [x, y, dout], {}, results)).flops == flops
