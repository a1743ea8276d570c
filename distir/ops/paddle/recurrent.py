"""Recurrent layers of LSTM, GRU or plain cells, in one direction or both, over time x batch x features."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from distir.dtypes import Array
from distir.graph.nodes import leaves
from distir.layout import Shape, Tensor
from distir.ops.kernel_helpers import converted, ints, sigmoid
from distir.ops.prim.random import _random, random_key
from distir.ops.registry import define
from distir.ops.rule import Call, Dims, Rule
from distir.ops.rule_helpers import dims_of, gradient_rule, known

State = Sequence[Array]
"""The hidden state, and in an LSTM the cell state after it."""
Cell = Callable[[Array, Array, State], tuple[State, Callable[[State], tuple[Array, Array, State]]]]
"""From the projections of the input and of the hidden state, and the old state, gives the new state and its
pullback, which gives the gradients of those three."""


def _plain(activation: Callable[[Array], Any], slope: Callable[[Array], Any]) -> Cell:
    def cell(given: Array, fed_back: Array, _: State) -> Any:
        h = activation(given + fed_back)
        return [h], lambda grads: (dgates := grads[0] * slope(h), dgates, [0])

    return cell


def _lstm(given: Array, fed_back: Array, state: State) -> Any:
    i, f, g, o = np.split(given + fed_back, 4, -1)
    i, f, g, o = sigmoid(i), sigmoid(f), np.tanh(g), sigmoid(o)
    shown = np.tanh(c := f * state[1] + i * g)

    def pullback(grads: State) -> Any:
        dh, dc = grads[0], grads[1] + grads[0] * o * (1 - shown * shown)
        parts = (
            dc * g * i * (1 - i),
            dc * state[1] * f * (1 - f),
            dc * i * (1 - g * g),
            dh * shown * o * (1 - o),
        )
        return (dgates := np.concatenate(parts, -1)), dgates, [0, dc * f]

    return [o * shown, c], pullback


def _gru(given: Array, fed_back: Array, state: State) -> Any:
    (xr, xz, xc), (hr, hz, hc) = np.split(given, 3, -1), np.split(fed_back, 3, -1)
    r, z = sigmoid(xr + hr), sigmoid(xz + hz)
    c = np.tanh(xc + r * hc)

    def pullback(grads: State) -> Any:
        dc = grads[0] * (1 - z) * (1 - c * c)
        gates = dc * hc * r * (1 - r), grads[0] * (state[0] - c) * z * (1 - z)
        return np.concatenate([*gates, dc], -1), np.concatenate([*gates, dc * r], -1), [grads[0] * z]

    return [(state[0] - c) * z + c], pullback


_CELLS: dict[str, Cell] = {
    "LSTM": _lstm,
    "GRU": _gru,
    "RNN_TANH": _plain(np.tanh, lambda h: 1 - h * h),
    "RNN_RELU": _plain(lambda x: np.maximum(x, 0), lambda h: h > 0),
}


class _Sweep:
    """One direction of one layer, run over all of time. Past its length, a sequence keeps its state."""

    def __init__(
        self,
        cell: Cell,
        x: Array,
        state: State,
        weights: Sequence[Array],
        live: Array,
        backwards: bool,
        taped: bool,
    ) -> None:
        self._x, self._weights, self._live = x, weights, live
        self._tape: list[tuple[int, Array, Any]] = []
        w_input, w_hidden, b_input, b_hidden = weights
        given, self.out = x @ w_input.T + b_input, np.zeros((*x.shape[:2], w_hidden.shape[1]), x.dtype)
        for t in range(len(x))[:: -1 if backwards else 1]:
            new, pullback = cell(given[t], state[0] @ w_hidden.T + b_hidden, state)
            if taped:
                self._tape.append((t, state[0], pullback))
            self.out[t] = np.where(live[t], new[0], 0)
            state = [np.where(live[t], after, before) for before, after in zip(state, new)]
        self.state = state

    def gradients(self, dout: Array, dstate: State) -> tuple[Array, State, list[Array]]:
        """Of the input, the first state and the weights."""
        w_input, w_hidden = self._weights[:2]
        dgiven, dfed = np.zeros((2, *dout.shape[:2], len(w_input)), dout.dtype)
        hidden = np.zeros_like(dout)
        for t, before, pullback in reversed(self._tape):
            live, hidden[t] = self._live[t], before
            dgiven[t], dfed[t], dold = pullback(
                [np.where(live, d, 0) for d in (dstate[0] + dout[t], *dstate[1:])]
            )
            dold[0] = dold[0] + dfed[t] @ w_hidden
            dstate = [np.where(live, through, past) for through, past in zip(dold, dstate)]
        products = [np.tensordot(d, x, ((0, 1), (0, 1))) for d, x in ((dgiven, self._x), (dfed, hidden))]
        return dgiven @ w_input, dstate, [*products, dgiven.sum((0, 1)), dfed.sum((0, 1))]


class _Layer(NamedTuple):
    sweeps: list[_Sweep]
    kept: Array | float
    """What dropout multiplies the layer's input by."""


def _drops(attrs: Any) -> bool:
    return bool(attrs.get("dropout_prob")) and not attrs.get("is_test") and attrs.get("num_layers", 1) != 1


def _places(sweep: int, count: int) -> list[int]:
    """Where a sweep's weights are among `count`: all matrices come before all biases."""
    return [start + 2 * sweep + at for start in (0, count // 2) for at in (0, 1)]


def _layers(
    x: Array, states: State, weights: State, lengths: Array | None, seed: Array, attrs: Any, taped: bool
) -> tuple[Array, list[_Layer]]:
    directions, rate, layers = 2 if attrs["is_bidirec"] else 1, attrs.get("dropout_prob", 0), []
    live = np.arange(len(x))[:, None, None] < (len(x) if lengths is None else lengths[:, None])
    for depth in range(attrs["num_layers"]):
        kept: Any = 1.0
        if depth and _drops(attrs):
            key, places = random_key(None, salt=depth, run_seed=int(seed[0])), list(map(np.arange, x.shape))
            drawn = _random(key, places, None, distribution="uniform", dtype="float32")
            x = x * (kept := (drawn >= rate).astype(x.dtype) / (1 - rate or 1))
        sweeps = []
        for at in range(depth * directions, (depth + 1) * directions):
            own, first = [weights[n] for n in _places(at, len(weights))], [state[at] for state in states]
            sweeps.append(_Sweep(_CELLS[attrs["mode"]], x, first, own, live, at % directions == 1, taped))
        x = np.concatenate([sweep.out for sweep in sweeps], -1)
        layers.append(_Layer(sweeps, kept))
    return x, layers


def _rnn(
    x: Array, states: State, weights: State, lengths: Array | None, _: Any = None,
    *, seed: int = 0, salt: int = 0, run_seed: int = 0, call_index: int = 0, **attrs: Any,
) -> tuple[Any, ...]:  # fmt: skip
    """The last result, which Paddle reserves for the gradient, is the seed of the dropout."""
    key = random_key(None, seed=seed, fix_seed=True, salt=salt, run_seed=run_seed, call_index=call_index)
    reserve = key[:1] % 2**24  # which a float32 holds exactly
    out, layers = _layers(x, states, weights, lengths, reserve, attrs, taped=False)
    last = zip(*(sweep.state for layer in layers for sweep in layer.sweeps))
    return out, None, list(map(np.stack, last)), reserve if _drops(attrs) else None


def _rnn_grad(
    x: Array, states: State, weights: State, lengths: Array | None, out: Array, _: Any, reserve: Array,
    dout: Array | None, dstates: State | None, **attrs: Any,
) -> tuple[Any, ...]:  # fmt: skip
    dx = np.zeros_like(out) if dout is None else dout
    dlast = np.zeros_like(states) if dstates is None else np.array(dstates)
    dfirst, dweights = np.zeros_like(states), list(weights)
    for depth, layer in reversed(
        list(enumerate(_layers(x, states, weights, lengths, reserve, attrs, True)[1]))
    ):
        terms, count = [], len(layer.sweeps)
        for at, (sweep, part) in enumerate(zip(layer.sweeps, np.split(dx, count, -1)), depth * count):
            term, dfirst[:, at], own = sweep.gradients(part, list(dlast[:, at]))
            terms.append(term)
            for n, grad in zip(_places(at, len(weights)), own):
                dweights[n] = grad
        dx = sum(terms[1:], terms[0]) * layer.kept
    return dx, list(dfirst), dweights


def _rule(call: Call) -> Rule:
    """Only the batch splits, and with dropout between the layers not even that."""
    x, states, weights, attrs = call.tensor(0), call.tensors(1), call.tensors(2), call.attrs
    directions, hidden = 2 if attrs["is_bidirec"] else 1, attrs["hidden_size"]
    sweeps = directions * attrs["num_layers"]
    if attrs["mode"] not in _CELLS:
        raise ValueError(f"there is no mode {attrs['mode']!r}")
    if len(weights) != 4 * sweeps:
        raise ValueError(f"it needs {4 * sweeps} weights and biases, not {len(weights)}")
    (steps, rows, _), drops = x.shape, _drops(attrs)
    batch = rows if drops else "b"
    state: list[Dims] = [(sweeps, batch, hidden)] * len(states)
    return Rule(
        [(steps, batch, None), state, [weight.shape for weight in weights], (batch,)],
        [(steps, batch, directions * hidden), None, state, (1,) if drops else None],
        flops=2 * Tensor((steps, rows)).size * sum(weight.size for weight in weights),
    )


def _seed_in_reserve(call: Call) -> list[Shape | None]:
    """Paddle declares no shape for the last result."""
    return [*(None for _ in leaves(call.results or ())[1:]), (1,)] if _drops(call.attrs) else []


_ATTRS = ("mode", "num_layers", "is_bidirec", "dropout_prob", "is_test")
_GRADIENT = gradient_rule(_rule, "x0 x1 x2 x3 y0 y1 y3 g0 g2", "x0 x1 x2")
define("rnn", _rnn, _rule, extra_attrs=_ATTRS, corrected=_seed_in_reserve)
define(
    "rnn_grad",
    _rnn_grad,
    lambda call: replace(_GRADIENT(call), linear=()),
    extra_attrs=_ATTRS,
    own_kernel_only=True,
    shape_only=(4,),
)


def _sequence_mask(lengths: Array, longest: Array, *, out_dtype: str) -> Array:
    (size,) = ints(longest)
    return converted(np.arange(lengths.max(initial=0) if size < 0 else size) < lengths[..., None], out_dtype)


def _sequence_mask_rule(call: Call) -> Rule:
    """A size that is not given is that of the longest sequence, which only all of them together show."""
    shape, (size,) = call.tensor(0).shape, known(call, 1) or (-1,)
    dims = dims_of(shape) if size >= 0 else shape
    return Rule([dims], [(*dims, max(int(size), -1))], dtypes=[call.attrs["out_dtype"]])


define("sequence_mask", _sequence_mask, _sequence_mask_rule, bounded=True)
