"""Matrix products."""

from itertools import pairwise
from typing import Any

import numpy as np

from distir.ops.aten.entries import Like, define_as, define_op
from distir.ops.rule import Call, Rule
from distir.ops.rule_helpers import gradient_rule, summing

define_as("mm bmm mv dot", lambda x, y: Like("matmul", x, y))
define_as(
    "addmm baddbmm addmv",
    lambda addend, x, y, *, beta=1, alpha=1: Like("addmm", addend, x, y, beta=beta, alpha=alpha),
)


def _groups(ends: Any) -> list[slice]:
    return [slice(*span) for span in pairwise([0, *ends.tolist()])]


def _grouped_mm(x: Any, weights: Any, ends: Any) -> Any:
    """Each run of rows times its own matrix. Rows past the last run give zeros."""
    result = np.zeros((len(x), weights.shape[2]), x.dtype)
    for rows, weight in zip(_groups(ends), weights):
        result[rows] = x[rows] @ weight
    return result


def _grouped_mm_backward(x: Any, weights: Any, ends: Any, grad: Any) -> tuple[Any, Any]:
    return _grouped_mm(grad, weights.mT, ends), np.stack([x[rows].T @ grad[rows] for rows in _groups(ends)])


def _grouped_mm_rule(call: Call) -> Rule:
    """The runs are known only at run time, so the rows and the experts stay whole."""
    x, (experts, _, width) = call.tensor(0), call.tensor(1).shape
    return Rule(
        [(x.shape[0], "k"), (experts, "k", "j")],
        [(x.shape[0], ("j", width))],
        linear=summing(x, {0}, {1}),
        flops=2 * x.size * width,
    )


# The mixtures of experts in Hugging Face's transformers are captured as these custom ops.
define_op("grouped_mm_fallback", _grouped_mm, _grouped_mm_rule, dialect="transformers")
define_op(
    "grouped_mm_fallback_backward",
    _grouped_mm_backward,
    gradient_rule(_grouped_mm_rule, "x0 x1 x2 g0", "x0 x1"),
    dialect="transformers",
    gradient=True,
)
