"""Tabled examples of ops. A test file lists them, and hands each to `check`:

    EXAMPLES = [example("softmax", floats(2, 5), axis=-1)]

    test_every_split_matches_one_device = on_each(EXAMPLES, check)

Operands are as `distir.check_op` takes them. Setting DISTIR_ALL_SPLITS checks every split on two mesh axes
and not just a sample.
"""

import itertools
import os
import zlib
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import pytest
from distir.passes.driver.check_op import evaluate, node_of
from distir.passes.signatures import Signature

import distir
from distir.dtypes import dtype_named
from distir.graph.nodes import leaves
from distir.ops.analysis import call_of, rule_of
from distir.ops.registry import full_name, lookup

EXAMPLED = set()
"""The ops that have an example, by full name."""

_SAMPLE = None if os.environ.get("DISTIR_ALL_SPLITS") else 3
_draws = Counter()


def _generator(*key):
    """Seeded by what is asked for and by how often the running test, or the import, has asked for it."""
    key = (os.environ.get("PYTEST_CURRENT_TEST"), *key)
    _draws[key] += 1
    return np.random.default_rng(zlib.crc32(repr((key, _draws[key])).encode()))


def floats(*shape, low=-2.0, high=2.0, dtype="float32"):
    """Distinct values, evenly spaced strictly between `low` and `high`, in a random order."""
    size, rng = int(np.prod(shape)), _generator(shape, low, high, dtype)
    steps = (rng.permutation(size) + rng.uniform(0.2, 0.4)) / max(size, 1)
    return (low + (high - low) * steps).reshape(shape).astype(dtype_named(dtype))


def integers(*shape, low=-9, high=10, dtype="int64"):
    return np.asarray(_generator(shape, low, high, dtype).integers(low, high, shape), dtype)


def bools(*shape):
    return np.asarray(_generator(shape).random(shape) < 0.5)


class Example(NamedTuple):
    name: str
    operands: tuple
    attrs: dict
    expect: Any = None
    dynamic: tuple = ()

    def __str__(self):
        return self.name


def example(name, /, *operands, expect=None, dynamic=(), **attrs):
    """`expect` is the first result, a tuple of results, or a function of the operands that gives either."""
    EXAMPLED.add(name if "." in name else f"pd_op.{name}")
    return Example(name, operands, attrs, expect, dynamic)


def each(examples):
    return pytest.mark.parametrize("case", examples, ids=str)


def on_each(examples, checker):
    """A test that hands every example to `checker`."""

    @each(examples)
    def test(case):
        checker(case)

    return test


def run(name, /, *operands, **attrs):
    """The results on one device, a slot each: an array, a list for a `vec`, or None."""
    node, env = node_of(name, operands, attrs)
    evaluate(node, env)
    return [[env[v] for v in slot] if isinstance(slot, list) else slot and env[slot] for slot in node.results]


def blank(operand):
    return (
        list(map(blank, operand))
        if isinstance(operand, list)
        else None
        if operand is None
        else np.zeros_like(operand)
    )


def check_expansion(case):
    """An expansion is of `prim` ops, unless it must overwrite state as its own op does."""
    node = node_of(case.name, case.operands, case.attrs)[0]
    entry, signature = lookup(node.name), Signature(node, distir.Mesh([0, 1]))
    if signature.factors.expanded and not (entry.always_expanded or entry.optimizer_state):
        expansion = signature.expansion([True] * len(leaves(node.results)))
        assert [inner.name for inner in expansion.nodes if not inner.name.startswith("prim.")] == []


def check_infinities(case):
    """Where a rule lets a sum through, no infinity or zero in another operand may turn its terms into NaN.

    Contractions, which state their flops, may regroup infinite products.
    """
    rule = rule_of(call_of(node_of(case.name, case.operands, case.attrs)[0]))
    floating = [at for at, x in enumerate(case.operands) if isinstance(x, np.ndarray) and x.dtype.kind == "f"]

    def results(operands, summed, weight):
        scaled = [
            np.multiply(x, weight) if at in summed and at in floating else x for at, x in enumerate(operands)
        ]
        return leaves(run(case.name, *scaled, **case.attrs))

    for kind, summed in rule.linear if rule and not rule.flops else ():
        others = {*floating} - {*summed} if kind == "sum" else ()
        for at, extreme in itertools.product(others, (np.inf, -np.inf, 0)):
            if extreme and (at in rule.multipliers or case.name.startswith("roi_align")):  # boxes are places
                continue
            operands = list(case.operands)
            operands[at] = operands[at].copy()
            operands[at].flat[:1] = extreme
            with np.errstate(all="ignore"):
                for whole, first, second in zip(*(results(operands, summed, w) for w in (1, 2, -1))):
                    assert not np.any(np.isnan(first + second) & ~np.isnan(whole)), (
                        f"operand {at} has {extreme}"
                    )


def with_negative_zeros(case):
    """The operands, with some -0 among those that the op only moves, whose sign `check_op` then follows."""
    rule = rule_of(call_of(node_of(case.name, case.operands, case.attrs)[0]))
    operands = list(case.operands)
    for at in (rule and rule.moved) or ():
        if isinstance(x := operands[at], np.ndarray) and x.dtype.kind == "f":
            operands[at] = np.where(np.arange(x.size).reshape(x.shape) % 5 == 0, x.dtype.type(-0.0), x)
    return operands


def check(case):
    """Compare the kernel with `expect`, if that is given, and every split with the kernel."""
    if case.expect is not None:
        expected = case.expect(*case.operands) if callable(case.expect) else case.expect
        results = run(case.name, *case.operands, **case.attrs)
        for got, want in zip(results, expected if isinstance(expected, tuple) else (expected,)):
            if want is not None:
                assert np.shape(got) == np.shape(want)
                np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)
    if unread := lookup(full_name(case.name)).shape_only:
        blanked = [blank(x) if at in unread else x for at, x in enumerate(case.operands)]
        np.testing.assert_equal(
            run(case.name, *blanked, **case.attrs), run(case.name, *case.operands, **case.attrs)
        )
    check_expansion(case)
    check_infinities(case)
    return distir.check_op(
        case.name, *with_negative_zeros(case), dynamic=case.dynamic, sample=_SAMPLE, **case.attrs
    )


class Gradient(NamedTuple):
    forward: Example
    backward: Example
    seeds: dict
    wanted: list

    def __str__(self):
        return self.backward.name


def gradient(forward, operands, results="x0"):
    """The use of the gradient op that goes with an example. The two strings are as in `gradient_rule`."""
    outputs = run(forward.name, *forward.operands, **forward.attrs)
    roles = [(word[0], int(word[1:])) for word in operands.split()]
    seeds = {
        n: None if outputs[n] is None else floats(*outputs[n].shape, dtype=outputs[n].dtype.name)
        for kind, n in roles
        if kind == "g"
    }
    sources = {"x": forward.operands, "y": outputs, "g": seeds}
    given = [sources[kind][n] for kind, n in roles]
    backward = example(f"{forward.name.rstrip('_')}_grad", *given, dynamic=forward.dynamic, **forward.attrs)
    return Gradient(forward, backward, seeds, [int(word[1:]) for word in results.split()])


def check_gradient(case, step=1e-6):
    """Compare a gradient op with central differences of its forward op, in float64; then check its splits."""
    forward = case.forward
    wide = [x.astype(np.float64) if getattr(x, "dtype", None) == np.float32 else x for x in forward.operands]

    def loss(at, change):
        outputs = run(forward.name, *wide[:at], wide[at] + change, *wide[at + 1 :], **forward.attrs)
        return sum(np.sum(outputs[n] * seed) for n, seed in case.seeds.items() if seed is not None)

    grads = run(case.backward.name, *case.backward.operands, **case.backward.attrs)
    for at, grad in zip(case.wanted, grads):
        if wide[at] is not None and wide[at].dtype == np.float64:
            direction = floats(*wide[at].shape, dtype="float64")
            slope = (loss(at, step * direction) - loss(at, -step * direction)) / (2 * step)
            assert grad.shape == wide[at].shape
            np.testing.assert_allclose(np.sum(grad * direction), slope, rtol=1e-3, atol=1e-3)
    check(case.backward)
