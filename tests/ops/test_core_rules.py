"""What the core rules refuse: pending reductions that do not commute, and operands that do not fit."""

import pytest
from distir.passes.signatures import Signature

from distir.errors import CompileError
from distir.graph.nodes import Value
from distir.layout import Mesh, Tensor
from distir.ops.builder import NodeBuilder


def tensor(*shape, dtype="float32"):
    return Value(Tensor(shape, dtype))


def factors(name, operands, attrs, bounded=()):
    builder = NodeBuilder()
    builder.multi(name, *operands, **attrs)
    return Signature(builder.nodes[-1], Mesh([0, 1])).with_bounded(bounded).factors


X, INTEGERS, FLAGS = tensor(4, 4), tensor(4, 4, dtype="int64"), tensor(4, 4, dtype="bool")
SUMS = {"sum", "avg"}


@pytest.mark.parametrize(
    ("name", "operands", "attrs", "kinds"),
    [
        ("scale", (X, -1.0), {"bias": 0.0}, SUMS),  # not max, which a sign turns into min
        ("scale", (X, 2.0), {"bias": 10.0}, set()),
        ("scale", (X, float("inf")), {"bias": 0.0}, set()),
        ("scale", (X, tensor(1)), {"bias": 0.0}, set()),
        ("scale", (X, -3.4e38), {"bias": 0.0}, set()),
        ("multiply", (X, X), {}, set()),  # either may be a mask of minus infinity
        ("multiply", (INTEGERS, INTEGERS), {}, {"sum"}),
        ("scale", (INTEGERS, 2.0), {"bias": 0.0}, {"sum"}),
        ("divide", (X, 2.0), {}, SUMS),
        ("divide", (X, 0.0), {}, set()),
        ("divide", (X, X), {}, set()),
        ("divide_grad", (X, X, X, X), {}, set()),
        ("log_grad", (X, X), {}, set()),
        ("floor_divide", (INTEGERS, 2), {}, set()),
        ("relu", (X,), {}, set()),
        ("cast", (X,), {"dtype": "int32"}, set()),
        ("cast", (X,), {"dtype": "bool"}, set()),
        ("cast", (X,), {"dtype": "float16"}, set()),
        ("cast", (X,), {"dtype": "float64"}, SUMS),
        ("full_like", (X, 7.0), {}, set()),
        ("fill", (X, 7.0), {}, set()),
        ("increment", (X,), {"value": 1.0}, set()),
        ("pad", (X, 7.0), {"paddings": (0, 0, 1, 0)}, set()),
        ("pad", (X, 0.0), {"paddings": (0, 0, 1, 0)}, SUMS),
        ("max", (X, (0,)), {}, {"max"}),
        ("sum", (X, (0,)), {}, SUMS),
        ("sum", (X, (0,)), {"dtype": "int64"}, set()),
        ("sum", (FLAGS, (0,)), {}, set()),
        ("mean", (INTEGERS, (0,)), {}, set()),
        ("transpose", (X,), {"perm": (1, 0)}, {*SUMS, "max", "min", "prod"}),
        ("transpose", (FLAGS,), {"perm": (1, 0)}, {"any", "all"}),
    ],
)
def test_only_reductions_that_commute_pass(name, operands, attrs, kinds):
    assert {kind for kind, _ in factors(name, operands, attrs).linear} == kinds


@pytest.mark.parametrize(
    ("name", "operands", "groups"),
    [
        ("add", (X, X), [{0, 1}]),
        ("multiply", (X, X), [{0}, {1}]),
        ("matmul", (X, X), [{0}, {1}]),
        ("linear_v2", (X, X, tensor(4)), [{0, 2}, {1, 2}]),
        ("masked_fill", (X, FLAGS, 7.0), [{0, 2}]),
    ],
)
def test_a_sum_passes_in_every_term_but_in_one_factor(name, operands, groups):
    assert [
        group for kind, group in factors(name, operands, {}, bounded=(0, 1)).linear if kind == "sum"
    ] == groups


def test_a_dynamic_size_that_might_broadcast_is_not_split():
    assert factors("add", (tensor(-1, 4), X), {}).results == ((-1, 0),)


@pytest.mark.parametrize(
    ("name", "operands", "attrs", "cause"),
    [
        ("add", (X, tensor(3)), {}, "do not broadcast"),
        ("full", (), {"shape": (-1, -1), "value": 1, "dtype": "int64"}, "negative size"),
        ("assign_value", (), {"shape": (2,), "values": (1,), "dtype": "int64"}, "do not fill"),
        ("add_n", ([X, tensor(4, 1)],), {}, "differ"),
        ("matmul", (X, tensor(2, 4)), {}, "inner sizes"),
        ("linear_v2", (X, X, tensor(3)), {}, "do not broadcast"),
        ("einsum", ([X, tensor(2, 4)],), {"equation": "ij,jk"}, "do not broadcast"),
        ("einsum", ([X],), {"equation": "ij->k"}, "no operand has the dimension k"),
        ("reshape", (X, (3, -1)), {}, "cannot take the shape"),
        ("reshape", (X, (-1, -1)), {}, "more than one -1"),
        ("transpose", (X,), {"perm": (0, 0)}, "no order"),
        ("expand", (X, (4, 1)), {}, "cannot be expanded"),
        ("sum", (X, (2,)), {}, "out of range"),
        ("concat", ([X, tensor(3, 3)], 0), {}, "differ"),
        ("split", (X, (1, 2), 0), {}, "do not make up 4"),
        ("split_with_num", (X, 0), {"num": 3}, "do not make up 4"),
        ("slice", (X, (0,), (2,)), {"axes": (0,), "decrease_axis": (0,)}, "not 1"),
    ],
)
def test_operands_that_do_not_fit_are_refused(name, operands, attrs, cause):
    with pytest.raises(CompileError, match=cause):
        factors(name, operands, attrs)
