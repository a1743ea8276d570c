"""The random `prim` ops. Each element is a hash of a key and its global coordinates, so no layout changes it.

`prim.random_key` makes the key, and `prim.random` draws from it. As in Paddle, an op with a seed of its own,
other than 0, draws the same numbers whenever it runs, and the same as any op with that seed. Other keys come
from the op's place in the program (its salt), the seed of the run and how often the op has run.
"""

import hashlib
from typing import Any

import numpy as np

from distir.dtypes import Array
from distir.graph.nodes import leaves
from distir.ops.kernel_helpers import ints, special
from distir.ops.registry import define
from distir.ops.rule import Call, Rule
from distir.ops.rule_helpers import dims_of
from distir.ops.tracing import Term, Traced

MIXING, LAST_SHIFT = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)), 31
"""The shifts and factors of the hash."""
_BLOCK = 1 << 14
"""About this many elements are hashed at a time, so that the passes over them stay in the cache."""


def random_key(
    seed_tensor: Array | None,
    *, seed: int = 0, fix_seed: bool = False, salt: int = 0, run_seed: int = 0, call_index: int = 0,
) -> Array:  # fmt: skip
    """The two words that an op draws from: its own seed's if it has one, and else the run's."""
    own = ints(seed_tensor)[0] if seed_tensor is not None else seed if fix_seed else 0
    words = (own, 0, 0, 0) if own else (0, salt, run_seed, call_index)
    return np.frombuffer(hashlib.blake2b(" ".join(map(str, words)).encode(), digest_size=16).digest(), "<i8")


def _mixed(bits: Array) -> Array:
    """SplitMix64's finaliser, in place."""
    for shift, factor in MIXING:
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    bits ^= bits >> np.uint64(LAST_SHIFT)
    return bits


def _poisson_quantile(share: Array, rate: Array) -> Any:
    guess = np.ceil(special("pdtrik")(share, rate))
    lower = np.maximum(guess - 1, 0)
    return np.where(rate == 0, 0, np.where(special("pdtr")(lower, rate) >= share, lower, guess))


def _shares(bits: Array, kind: Any) -> Any:
    """Numbers in [0, 1) from the highest bits."""
    digits = np.finfo(kind).nmant + 1
    return (bits >> np.uint64(64 - digits)).view(np.int64).astype(kind) * kind(2.0**-digits)


def _random(
    key: Array, places: list[Array] | None, like: Array | None, *, distribution: str, dtype: str
) -> Any:
    """A "uniform" draw from [0, 1), a standard "normal" one, or a "poisson" one at the rates `like`."""
    rows, step = key.astype(np.uint64)[:, None]
    *outer, columns = [place.astype(np.uint64) * (step | np.uint64(1)) for place in places or [np.zeros(1)]]
    for line in outer:
        rows = _mixed(rows[:, None] + line).ravel()
    kind, height = np.dtype(dtype).type, _BLOCK // max(len(columns), 1) + 1
    drawn = np.empty((len(rows), len(columns)), kind)
    for top in range(0, len(rows), height):
        bits = _mixed(rows[top : top + height, None] + columns)
        block = _shares(bits, kind)
        if distribution == "normal":  # Box and Muller's transform
            block = np.sqrt(-2 * np.log1p(-block)) * np.cos(
                kind(2 * np.pi) * _shares(_mixed(bits + step), kind)
            )
        drawn[top : top + height] = block
    shaped = drawn.reshape([len(place) for place in places or ()])
    return _poisson_quantile(shaped, like) if distribution == "poisson" and like is not None else shaped


def _random_rule(call: Call) -> Rule:
    dims = dims_of(tuple(place.shape[0] for place in leaves(call.operands[1:2])))
    return Rule([None, [(dim,) for dim in dims], dims], [dims])


define("prim.random_key", random_key, lambda call: Rule([], [(2,)], dtypes=["int64"]))
define("prim.random", _random, _random_rule)


def key_for(like: Term, seed_tensor: Term, seed: int, salt: int, run_seed: int, call_index: int) -> Term:
    """The key of a formula that works on `like`. An expansion leaves the last two numbers to the run."""
    if isinstance(like, Traced):
        given = None if seed_tensor is None else seed_tensor.value
        return like.then("random_key", given, seed=seed, fix_seed=bool(seed), salt=salt)
    return random_key(
        seed_tensor, seed=seed, fix_seed=True, salt=salt, run_seed=run_seed, call_index=call_index
    )
