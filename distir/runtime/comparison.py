"""When two results count as the same."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from typing import Generic, TypeVar

import numpy as np

from distir.dtypes import Array, name_of, widened
from distir.errors import RunError

Key = TypeVar("Key", bound=Hashable)

TOLERANCES = {
    "float8_e5m2": 0.3, "float8_e4m3fn": 0.25, "bfloat16": 5e-2, "float16": 1e-2,
    "float32": 1e-4, "complex64": 1e-4, "float64": 1e-9, "complex128": 1e-9,
}  # fmt: skip
"""The relative error that summing in another order may cause. Other types are exact."""

_ROUNDINGS = {
    "bfloat16": 2.0**-7, "float16": 2.0**-10, "float32": 2.0**-23, "complex64": 2.0**-23,
    "float64": 2.0**-52, "complex128": 2.0**-52,
}  # fmt: skip
"""The relative size of the last place. That of the 8-bit floats is too coarse to pass for noise."""
_SAMPLE = 1 << 16
_NOISE_RUNS = 4
_NOISE_MARGIN = 8


def _scale(array: Array) -> float:
    """The size of a tensor's smaller elements. Repeated ones count once, so a mask does not set it."""
    sizes = np.unique(np.abs(array[np.isfinite(array) & (array != 0)][:: array.size // _SAMPLE + 1]))
    return float(sizes[len(sizes) // 10]) if sizes.size else 0.0


def differing(got: Array, want: Array, tolerance: float | None = None) -> Array:
    """Which elements differ. NaN equals NaN, and integers must be exact.

    An element may be off by `tolerance` times its own size or the tensor's scale, whichever is larger,
    since a small result of cancellation carries the rounding error of its large terms.
    """
    name = name_of(want.dtype)
    if name not in TOLERANCES:
        return np.asarray(got != want)
    got, want = widened(got), widened(want)
    if np.array_equal(got, want):
        return np.zeros(want.shape, bool)
    relative = TOLERANCES[name] if tolerance is None else tolerance
    with np.errstate(all="ignore"):
        is_near = np.abs(got - want) <= relative * np.maximum(np.abs(want), _scale(want))
    return np.asarray(~((is_near & np.isfinite(want)) | (got == want) | (np.isnan(got) & np.isnan(want))))


def _nudged(array: Array, rng: np.random.Generator) -> Array:
    """An input with some elements moved by about their last place. Whole numbers may be flags, and stay."""
    if (name := name_of(array.dtype)) not in _ROUNDINGS:
        return array
    wide = widened(array)
    steps = rng.integers(-1, 2, array.shape, np.int8) * (wide != np.round(wide))
    return np.asarray(wide * (1 + steps * _ROUNDINGS[name]), array.dtype)


class Reference(Generic[Key]):
    """One device's results, against which the ranks' are judged.

    A tensor that should be zero, as a bias's gradient before a norm is, holds nothing but rounding errors,
    and so has no scale to judge by. If `noisy`, differences therefore also pass where they are no larger
    than what changing the inputs' last places does to one device's results.
    """

    def __init__(
        self,
        run: Callable[[Mapping[str, Array]], Mapping[Key, Array]],
        inputs: Mapping[str, Array],
        tolerance: float | None = None,
        noisy: bool = True,
    ) -> None:
        self.results = run(inputs)
        self._run, self._inputs, self._tolerance, self._noisy = run, inputs, tolerance, noisy
        self._noise: dict[Key, Array] = {}
        """For each element, the most that it has moved in the runs so far."""
        self._runs = 0

    def differing(self, key: Key, got: Array) -> Array:
        """Which elements of the ranks' version of a result, of the right shape, are wrong."""
        want = self.results[key]
        wrong = differing(got, want, self._tolerance)
        if not (self._noisy and wrong.any() and name_of(want.dtype) in TOLERANCES):
            return wrong
        with np.errstate(all="ignore"):
            errors = np.abs(widened(got) - widened(want))
            while True:
                noise = self._noise.get(key, np.zeros(want.shape))
                # A few runs say little about one element, so the doubtful ones also vouch for each other.
                allowed = _NOISE_MARGIN * np.maximum(noise, np.median(noise[wrong]))
                unexplained = np.asarray(wrong & ~(errors <= allowed))
                if not unexplained.any() or self._runs == _NOISE_RUNS:
                    return unexplained
                self._measure_noise()

    def _measure_noise(self) -> None:
        rng = np.random.default_rng(self._runs)
        self._runs += 1
        with suppress(RunError):  # the changed inputs may not be valid ones
            moved = self._run({name: _nudged(array, rng) for name, array in self._inputs.items()})
            for key, want in self.results.items():
                if name_of(want.dtype) in TOLERANCES and key in moved and moved[key].shape == want.shape:
                    gap = np.nan_to_num(np.abs(widened(moved[key]) - widened(want)), posinf=0)
                    self._noise[key] = np.maximum(gap, self._noise.get(key, 0))
