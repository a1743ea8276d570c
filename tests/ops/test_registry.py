"""Registering ops, the checker that tests them, and what must hold of the whole table."""

import importlib
import runpy
from pathlib import Path

import numpy as np
import pytest
from ops.harness import EXAMPLED, floats

import distir
from distir import Rule
from distir.errors import CompileError
from distir.ops import registry

HERE = Path(__file__).parent
ROWS = Rule([("i", "k")], [("i",)])


@pytest.fixture
def register():
    before = dict(registry.all_ops())
    yield distir.register_op
    registry._OPS.clear()
    registry._OPS.update(before)


def test_every_op_has_an_example():
    for path in HERE.glob("test_*.py"):
        if "paddle" not in path.stem and path.stem != Path(__file__).stem:
            importlib.import_module(f"ops.{path.stem}")
    # The prim ops are reached through the expansions and the reshards that emit them.
    runnable = {name for name, entry in registry.all_ops().items() if entry.kernel or entry.rule}
    assert {name for name in runnable if name.startswith("pd_op.")} - EXAMPLED == set()


def test_the_table_in_the_docs_is_current():
    generator = runpy.run_path(str(HERE.parents[1] / "docs/op_table.py"))
    assert generator["PAGE"].read_text(encoding="utf-8") == generator["page"](), "run docs/op_table.py"


def test_a_right_rule_passes_on_every_split(register):
    register("test.rows", lambda x: x.sum(1), lambda call: ROWS)
    # On one axis: no split, i or k. On two: 3 x 3, and both orders of two axes on i and on k.
    assert distir.check_op("test.rows", floats(2, 5)) == 3 + 11


def test_a_registered_op_is_split_by_partition(register):
    register("test.rows", lambda x: x.sum(1), lambda call: ROWS)
    b, x = distir.Builder(), floats(4, 5)
    b.output("y", b.op("test.rows", b.input("x", x.shape)))
    plan = distir.partition(distir.annotate(b.module(), distir.Mesh([0, 1]), {"x": "S[0]"}))
    assert not plan.report.fallbacks and not plan.report.collectives
    np.testing.assert_allclose(distir.run(plan, {"x": x})["y"], x.sum(1))


def in_place(x):
    x += 1
    return x.sum(1)


@pytest.mark.parametrize(
    ("kernel", "rule", "message"),
    [
        (lambda x: x.max(1, initial=-9), ROWS, r"from \[S\[1\]\] to \[P\]: result 0 has"),
        (
            lambda x: (x * x).sum(1),
            Rule([("i", None)], [("i",)], linear=[("sum", {0})]),
            r"from \[P\] to \[P\]",
        ),
        (lambda x: x.sum(1), Rule([("i", "k")], [("i",)], reductions={"k": None}), "should hold the same"),
        (lambda x: x.cumsum(0), Rule([("i", "k")], [("i", "k")]), r"from \[S\[0\]\] to \[S\[0\]\]"),
        (lambda x: x.max(1), Rule([("i", "k")], [("i",)], reductions={"k": "max"}), "zero-size array"),
        (lambda x: x.sum(0), ROWS, r"gives shape \[4\]"),
        (lambda x: x.sum(1), Rule([("i", "k")], [("i",)], expanded=["k"]), "has no expansion"),
        (in_place, ROWS, "read-only"),
        (lambda x: x, None, "no rule"),
    ],
)
def test_the_checker_finds_a_fault(register, kernel, rule, message):
    register("test.wrong", kernel, rule and (lambda call: rule))
    with pytest.raises(distir.DistirError, match=message):
        distir.check_op("test.wrong", floats(2, 4))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("softmax", np.exp), "pd_op.softmax is already registered"),
        (("my op", np.exp), "is named as"),
        (("test.op", np.exp, ROWS), "the rule of test.op must be a function, not a Rule"),
    ],
)
def test_a_bad_registration_is_refused(register, arguments, message):
    with pytest.raises(distir.DistirError, match=message):
        register(*arguments)


@pytest.mark.parametrize("overwrites", [[0], {0: "x"}, {0: -1}, 0])
def test_overwrites_must_map_results_to_operands(register, overwrites):
    with pytest.raises(distir.DistirError, match="for overwrites"):
        register("test.op", np.exp, overwrites=overwrites)


def test_an_entry_that_only_states_facts_can_be_completed(register):
    register("multinomial", np.exp)
    entry = registry.lookup("pd_op.multinomial")
    assert entry.kernel is np.exp and entry.is_random({})


@pytest.mark.parametrize(
    ("operand", "options"),
    [
        ("text", {}),
        (np.array(["a"]), {}),
        ({"a": 1}, {}),
        (floats(2), {"meshes": 2}),
        (floats(2), {"meshes": [None]}),
        (floats(2), {"dynamic": 2}),
        (floats(2), {"sample": "all"}),
        (floats(2), {"sample": -1}),
    ],
)
def test_check_op_refuses_a_bad_argument(operand, options):
    with pytest.raises(distir.DistirError):
        distir.check_op("relu", operand, **options)


def test_check_op_takes_a_mesh_as_text():
    assert distir.check_op("relu", floats(4), meshes=["tp=2"]) == 2


@pytest.mark.parametrize(
    ("name", "count", "cause"),
    [
        ("add", 3, "takes 2 operands, not 3"),
        ("erf", 2, "takes 1 operand, not 2"),
        ("relu_grad", 1, "takes 2 operands, not 1"),
        ("slice", 0, "takes at least 1"),
        ("transpose", 1, "lacks the attribute 'perm'"),
        ("elu_grad", 3, "lacks the attribute 'alpha'"),
    ],
)
def test_a_use_that_the_kernel_cannot_take_is_refused_before_any_work(name, count, cause):
    operands, types = ", ".join(["%0"] * count), ", ".join(["tensor<2xf32>"] * count)
    module = distir.parse(
        '{\n(%0) = "pd_op.data" () {name:"x"} : () -> tensor<2xf32>\n'
        f'(%1) = "pd_op.{name}" ({operands}) {{}} : ({types}) -> tensor<2xf32>\n}}\n'
    )
    with pytest.raises(CompileError, match=cause) as raised:
        distir.run(module, {"x": np.ones(2, "float32")})
    assert raised.value.location.line == 3
