"""Softmax, cross entropy and the other losses."""

import numpy as np
from ops.harness import check, check_gradient, example, floats, gradient, integers, on_each
from scipy.special import log_softmax, softmax

LABELS = np.array([[4], [-100], [0], [2]])
SEVERAL = np.array([[4, 1], [-100, 3], [0, 0], [2, 4]])


def chances(*shape):
    return softmax(floats(*shape), -1)


def hard_loss(x, label):
    picked = np.take_along_axis(log_softmax(x, -1), np.maximum(label, 0), -1)
    return softmax(x, -1), np.where(label == -100, 0, -picked)


def weighted_loss(x, labels, weights):
    return hard_loss(x, labels)[1] * weights


SOFTMAXES = [
    example("softmax", floats(2, 5), axis=-1, expect=lambda x: softmax(x, -1)),
    example("softmax", floats(2, 3, 4), axis=0, expect=lambda x: softmax(x, 0)),
    example("softmax", floats(), axis=-1, expect=1.0),
    example("log_softmax", floats(2, 5), axis=1, dynamic=(2, 5), expect=lambda x: log_softmax(x, 1)),
]
CROSS_ENTROPIES = [
    example("cross_entropy_with_softmax", floats(4, 5), LABELS, expect=hard_loss),
    example(
        "cross_entropy_with_softmax", floats(4, 2, 3), integers(4, 1, 3, low=0, high=2), axis=1, dynamic=(4,)
    ),
    example("cross_entropy_with_softmax", floats(4, 5), LABELS.astype("int32") % 5, ignore_index=2),
    example("cross_entropy_with_softmax", floats(4, 5), chances(4, 5), soft_label=True),
    example("cross_entropy_with_softmax", chances(4, 5), LABELS, use_softmax=False),
    example("cross_entropy_with_softmax", chances(4, 5), chances(4, 5), use_softmax=False, soft_label=True),
]
VOCABULARY_PARALLEL = example("c_softmax_with_cross_entropy", floats(4, 5), LABELS, expect=hard_loss)
MULTI_LABEL = [
    example(
        "c_softmax_with_multi_label_cross_entropy",
        floats(4, 5),
        SEVERAL,
        chances(4, 2),
        expect=lambda *operands: (None, weighted_loss(*operands).sum(-1, keepdims=True)),
    ),
    example(
        "c_softmax_with_multi_label_cross_entropy",
        floats(4, 5),
        SEVERAL,
        chances(4, 2),
        sum_multi_label_loss=False,
        expect=lambda *operands: (None, weighted_loss(*operands)),
    ),
]
NLL = [
    example("nll_loss", floats(4, 5), LABELS[:, 0], floats(5, low=0), reduction="mean"),
    example("nll_loss", floats(4, 5), LABELS[:, 0], None, reduction="sum"),
    example(
        "nll_loss",
        floats(2, 3, 4, 2),
        integers(2, 4, 2, low=0, high=3),
        None,
        reduction="none",
        ignore_index=1,
    ),
]
KLDIV = [
    example(
        "kldiv_loss", floats(4, 5), floats(4, 5, low=0), reduction=reduction, log_target=reduction == "sum"
    )
    for reduction in ("none", "sum", "mean", "batchmean")
]
SIGMOID = [
    example(
        "sigmoid_cross_entropy_with_logits",
        np.float32([0.3, 0.3]),
        np.float32([0.5, 1.5]),
        None,
        ignore_index=0,
        normalize=True,
        expect=[0, (np.log1p(np.exp(-0.3)) - 0.15) / 2],
    ),
    example("sigmoid_cross_entropy_with_logits", floats(4, 5), chances(4, 5), None),
    example("sigmoid_cross_entropy_with_logits", floats(4, 5), chances(4, 5), floats(4, 5, low=0)),
    example(
        "sigmoid_cross_entropy_with_logits",
        floats(4, 5),
        integers(4, 5, low=-1, high=2, dtype="float32"),
        None,
        normalize=True,
        ignore_index=-1,
    ),
]
SMOOTHING = [
    example(
        "label_smooth", chances(4, 5), None, epsilon=0.2, dynamic=(5,), expect=lambda x, _: 0.8 * x + 0.04
    ),
    example("label_smooth", chances(4, 5), chances(1, 5), epsilon=0.2, expect=lambda x, p: 0.8 * x + 0.2 * p),
    example("label_smooth", chances(4, 5), chances(4, 5), epsilon=0.2, expect=lambda x, p: 0.8 * x + 0.2 * p),
]
BCE = example("bce_loss", chances(4, 5), chances(4, 5))
HUBER = example("huber_loss", floats(4, 5), floats(4, 5), delta=0.7)

EXAMPLES = [
    *SOFTMAXES,
    *CROSS_ENTROPIES,
    VOCABULARY_PARALLEL,
    *MULTI_LABEL,
    *NLL,
    *KLDIV,
    *SIGMOID,
    *SMOOTHING,
    BCE,
    HUBER,
    example("softmax", floats(2, 5, low=-900, high=900), axis=-1, expect=lambda x: softmax(x, -1)),
    example("softmax", floats(2, 5, dtype="float16"), axis=-1),
    example("cross_entropy_with_softmax", floats(4, 5, dtype="bfloat16"), LABELS),
    example("nll_loss", floats(2, 5), np.array([-100, -100]), None, reduction="mean", expect=(0.0, 0.0)),
]
GRADIENTS = [
    *(gradient(case, "y0 g0") for case in SOFTMAXES),
    *(gradient(case, "x1 y0 g1") for case in CROSS_ENTROPIES),
    gradient(VOCABULARY_PARALLEL, "y0 x1 g1"),
    *(gradient(case, "y0 x1 x2 g1") for case in MULTI_LABEL),
    *(gradient(case, "x0 x1 x2 y1 g0") for case in NLL),
    *(gradient(case, "x0 x1 g0") for case in [*KLDIV, BCE]),
    *(gradient(case, "x0 x1 x2 g0") for case in SIGMOID),
    gradient(SMOOTHING[0], "g0"),
    gradient(HUBER, "y1 g0", "x0 x1"),
]


test_every_split_matches_one_device = on_each(EXAMPLES, check)
test_gradient = on_each(GRADIENTS, check_gradient)
