import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ops.harness import check, check_gradient, example, floats, gradient, integers, on_each

import distir
from distir.layout import Tensor
from distir.ops.analysis import factors_of, infer, rule_of
from distir.ops.rule import Call


def becomes(shape, name, x, *operands, **attrs):
    return example(name, x, *operands, expect=x.reshape(shape), **attrs)


GRADIENTS = [
    gradient(becomes((5, 2, 3), "reshape", floats(5, 6), (0, 2, -1)), "x0 g0"),
    gradient(becomes((5, 12), "reshape", floats(5, 3, 4), (-1, 12), dynamic=(5,)), "x0 g0"),
    gradient(becomes((15, 2), "reshape", floats(5, 3, 2), (-1, 2), dynamic=(5,)), "x0 g0"),
    gradient(becomes((2, 5, 2, 2), "reshape", floats(2, 5, 4), (0, 0, 2, 2), dynamic=(2, 5)), "x0 g0"),
    gradient(becomes((2, 12), "flatten", floats(2, 6, 2), start_axis=1, stop_axis=-1), "x0 g0"),
    gradient(becomes((2, 3), "squeeze", floats(2, 3, 1), ()), "x0 g0 x1"),
    gradient(becomes((2, 3), "squeeze", floats(2, 3), (0,)), "x0 g0 x1"),
    gradient(becomes((1, 2, 3, 1), "unsqueeze", floats(2, 3), (2, 0), dynamic=(2, 3)), "x0 g0 x1"),
]
EXAMPLES = [
    *[case.forward for case in GRADIENTS],
    becomes((1, 2, 1, 2), "reshape", floats(2, 2), (1, 2, 1, 2)),
    becomes((5, 2, 2, 2), "reshape", floats(5, 2, 4), (-1, 2, 2, 2), dynamic=(5,)),
    becomes((2, 20), "reshape", floats(2, 5, 4), (0, -1), dynamic=(2, 5)),
    becomes((0, 0, 4), "reshape", floats(0, 5, 4), (0, 0, 4)),
    becomes((), "reshape", floats(1, 1), ()),
    becomes((1,), "flatten", floats(), start_axis=0, stop_axis=0),
    becomes((2, 3), "squeeze", floats(2, 1, 3), (0, 1)),
    becomes((2,), "squeeze", floats(2, 1), (), dynamic=(2,)),
    becomes((2, 1, 3, 1, 1), "unsqueeze", floats(2, 3), (-1, -1, 1)),
]


test_every_split_matches_one_device = on_each(EXAMPLES, check)
test_gradients = on_each(GRADIENTS, check_gradient)


@pytest.mark.parametrize(
    ("shape", "spec", "split", "units"),
    [
        ((4, 4), (16,), (True, True), (4, 0)),  # the minor factor only once the major one is wholly split
        ((6, 2), (12,), (True, True), (6, 0)),  # in 4 parts, 4,4,4,0 is not 3,3,3,3
        ((12,), (3, 4), (True,), (3, 0)),  # in 2 parts, a row would be cut
        ((5, 8), (5, 1, 2, 4), (True, True), (0, 2, 0)),
        ((-1, 3, 4), (-1, 12), (True, True, True), (0, 3, 0)),
        ((-1, 3, 4), (-1, 4), (False, False, True), (0,)),  # the dynamic size changes
        ((-1, -1, 8), (0, 0, 2, 4), (True, True, True), (0, 0, 2, 0)),
        ((2, -1, 4), (-1, 4), (True, True, True), (2, 0, 0)),
        ((6, 4), (4, 6), (True, False), (2,)),
        ((-1, 4), (4, -1), (False, False), ()),
    ],
)
def test_a_reshape_splits_the_dimensions_that_keep_their_elements(shape, spec, split, units):
    call = Call("pd_op.reshape", [Tensor(shape), Tensor((len(spec),), "int64", spec)], {})
    rule = rule_of(call)
    factors = factors_of(Call(call.name, call.operands, {}, infer(call, rule)), rule)
    assert (tuple(factor >= 0 for factor in factors.operands[0]), factors.units) == (split, units)


@st.composite
def regroupings(draw):
    primes = draw(st.lists(st.sampled_from([1, 2, 2, 3]), min_size=1, max_size=5))

    def shape():
        order, cuts = draw(st.permutations(primes)), draw(st.lists(st.integers(0, 5), max_size=2))
        return tuple(map(math.prod, (part.tolist() for part in np.split(np.array(order), sorted(cuts)))))

    return shape(), shape()


@settings(derandomize=True, deadline=None, max_examples=25)
@given(regroupings())
def test_any_reshape_is_right_under_every_split(shapes):
    x = integers(*shapes[0], low=-999, high=999)
    assert distir.check_op("reshape", x, shapes[1], sample=4) > 0
