"""Recurrent layers. Their values and gradients are held to Paddle's in `test_vision_against_paddle.py`."""

import numpy as np
from ops.harness import check, example, floats, on_each, run


def layers(mode, count=1, directions=1, lengths=None, dtype="float32", **attrs):
    """An `rnn` of 3 features and 2 hidden ones, over 4 steps of 5 sequences."""
    rows, sweeps = 2 * {"LSTM": 4, "GRU": 3}.get(mode, 1), count * directions
    widths = [n for at in range(sweeps) for n in (3 if at < directions else 2 * directions, 2)]
    weights = [floats(rows, n, dtype=dtype) / 2 for n in widths] + [floats(rows, dtype=dtype) for _ in widths]
    states = [floats(sweeps, 5, 2, dtype=dtype) for _ in range(2 if mode == "LSTM" else 1)]
    attrs |= {"mode": mode, "num_layers": count, "is_bidirec": directions == 2, "hidden_size": 2}
    return example("rnn", floats(4, 5, 3, dtype=dtype), states, weights, lengths, None, **attrs)


def backward(case):
    out, _, states, reserve = run("rnn", *case.operands, **case.attrs)
    seeds = [floats(*each.shape, dtype=each.dtype.name) for each in (out, *states)]
    return example("rnn_grad", *case.operands[:4], out, None, reserve, seeds[0], seeds[1:], **case.attrs)


LENGTHS = np.int32([4, 1, 3, 0, 2])
LAYERS = [layers("LSTM", 2, 2, LENGTHS), layers("GRU", 2), layers("RNN_TANH", 1, 2), layers("RNN_RELU")]
MASK = example("sequence_mask", LENGTHS, 3, out_dtype="int64", expect=np.arange(3) < LENGTHS[:, None])

test_every_split_matches_one_device = on_each([*LAYERS, *map(backward, LAYERS), MASK], check)


def test_the_gradient_drops_what_the_layers_dropped():
    case = layers("GRU", 3, dtype="float64", dropout_prob=0.4, seed=7)
    (x, *rest), gradient, direction = case.operands, backward(case), floats(4, 5, 3, dtype="float64")

    def loss(step, **changes):
        out, _, (state,), _ = run("rnn", x + step * direction, *rest, **case.attrs | changes)
        return np.sum(out * gradient.operands[-2]) + np.sum(state * gradient.operands[-1][0])

    dx = run("rnn_grad", *gradient.operands, **gradient.attrs)[0]
    np.testing.assert_allclose(np.sum(dx * direction), (loss(1e-6) - loss(-1e-6)) / 2e-6, rtol=1e-5)
    assert len({loss(0), loss(0, seed=8), loss(0, is_test=True)}) == 3
