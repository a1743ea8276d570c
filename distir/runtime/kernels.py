"""Turns a compute node into an instruction: its kernel, with its operands fetched and its results checked."""

import sys
from collections.abc import Callable, Container, Generator, Iterable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from distir.dtypes import NARROW, Array, dtype_named
from distir.errors import DistirError, RunError
from distir.graph.nodes import Node, Slot, Value, leaves
from distir.layout import Shape, Tensor
from distir.ops.registry import lookup
from distir.runtime.shards import fits

Env = dict[Any, Any]
"""The array of each live `Value`, and the entries below."""
SEED, CALLS, PROGRESS, LENT = "seed", "calls", "progress", "lent"

Instruction = Callable[[Env], Generator[Any, Any, None] | None]
"""Runs one node. An instruction that may have to wait for other ranks returns a generator of requests."""
_Fetch = Callable[[Env], Iterable[Any]]
_RUN_FACTS = frozenset({"run_seed", "call_index", "writable"})
"""The keywords by which a kernel asks for what is known only in a run."""


def kernel_instruction(
    node: Node,
    used: Container[Value],
    check_shapes: bool = True,
    optional: Container[Value] = (),
    dying: Container[Value] = (),
) -> Instruction:
    """Only the results in `used` are kept. Those in `optional` may be by-products, and are then blank.

    No later node reads the operands in `dying`.
    """
    return _Compute(node, used, check_shapes, optional, dying).run


class _Compute:
    """A node with its kernel, and with what it needs to fetch the operands and store the results."""

    __slots__ = ("check_shapes", "expected", "fetch", "kernel", "node", "optional", "used")

    def __init__(
        self,
        node: Node,
        used: Container[Value],
        check_shapes: bool,
        optional: Container[Value],
        dying: Container[Value],
    ) -> None:
        self.node, self.used, self.check_shapes, self.optional = node, used, check_shapes, optional
        self.kernel: Callable[..., Any]
        if is_fused := callable(node.attrs.get("kernel")):
            self.kernel, self.fetch = node.attrs["kernel"], _fetcher(node.operands, widen=False)
        else:
            self.kernel, self.fetch = _registered(node, used, dying)
        self.expected = None if is_fused else _expected(node, used)

    def run(self, env: Env) -> None:
        returned = self.kernel(*self.fetch(env))
        results = returned if isinstance(returned, tuple) else (returned,)
        if self.expected is None:
            return self._convert(env, results)
        for at, value, dtype, shape in self.expected:  # most kernels give just what is declared
            array = results[at] if at < len(results) else None
            if type(array) is not np.ndarray or array.dtype is not dtype:
                return self._convert(env, results)
            if array.shape != shape and self.check_shapes:
                check_shape(array, value.tensor, self.node)
            env[value] = array

    def _convert(self, env: Env, results: tuple[Any, ...]) -> None:
        """Store results of any form, each in its declared type."""
        node, used = self.node, self.used
        for index, slot in enumerate(node.results):
            values, result = leaves([slot]), results[index] if index < len(results) else None
            arrays = list(result) if isinstance(slot, list) and result is not None else [result] * len(values)
            if len(arrays) != len(values) and any(value in used for value in values):
                raise RunError(f"{node.name} gives {len(arrays)} tensors where {len(values)} are declared")
            for value, array in zip(values, arrays):
                if value not in used:
                    continue
                if array is None and value in self.optional:
                    array = np.zeros([max(n, 0) for n in value.shape], dtype_named(value.dtype))
                if array is None:
                    raise RunError(f"result {index} of {node.name} is used, but distir does not compute it")
                if value.opaque is None:
                    array = np.asarray(array).astype(dtype_named(value.dtype), copy=False)
                    if self.check_shapes:
                        check_shape(array, value.tensor, node)
                env[value] = array


def _expected(node: Node, used: Container[Value]) -> list[tuple[int, Value, np.dtype[Any], Shape]] | None:
    """The place, dtype and shape of each result that is used; None unless all are single tensors."""
    expected = []
    for at, slot in enumerate(node.results):
        if isinstance(slot, list) or (slot and slot.opaque is not None):
            return None
        if slot and slot in used:
            expected.append((at, slot, dtype_named(slot.tensor.dtype), slot.tensor.shape))
    return expected


def _registered(
    node: Node, used: Container[Value], dying: Container[Value]
) -> tuple[Callable[..., Any], _Fetch]:
    """The kernel of a node's entry with its attributes bound, and the function that gives its arguments."""
    entry = lookup(node.name)
    if entry is None or entry.kernel is None:
        is_dense = not node.blocks and not any(v.opaque for v in leaves([*node.operands, *node.results]))
        advice = (
            "; try Paddle's, with --kernels paddle" if node.name.startswith("pd_op.") and is_dense else ""
        )
        raise RunError(f"{node.name} has no kernel, so this program cannot be run{advice}", node.location)
    wanted = entry.kernel_attrs
    attrs = {name: node.attrs[name] for name in wanted if name in node.attrs}
    if "unused" in wanted:
        slots = enumerate(node.results)
        attrs["unused"] = [at for at, slot in slots if not any(value in used for value in leaves([slot]))]
    kernel = partial(entry.kernel, **attrs) if attrs else entry.kernel
    fetch = _fetcher(node.operands, widen=True)
    if wanted.isdisjoint(_RUN_FACTS):
        return kernel, fetch
    read, replaced = leaves(node.operands), entry.overwritten(node.attrs).values()
    spent = {
        at: slot
        for at, slot in enumerate(node.operands)
        if at in replaced and isinstance(slot, Value) and slot in dying and read.count(slot) == 1
    }
    return partial(_call_in_run, node, kernel, fetch, wanted & _RUN_FACTS, spent), lambda env: (env,)


def _call_in_run(
    node: Node,
    kernel: Callable[..., Any],
    fetch: _Fetch,
    wanted: Iterable[str],
    spent: Mapping[int, Value],
    env: Env,
) -> Any:
    """Call a kernel that wants facts of the run. It may overwrite the `spent` operands that are lent."""
    index = env[CALLS][node] = env[CALLS].get(node, -1) + 1
    writable = [at for at, value in spent.items() if _is_writable(env, value)]
    facts = {"run_seed": env[SEED], "call_index": index, "writable": writable}
    return kernel(*fetch(env), **{name: facts[name] for name in wanted})


def references(arrays: Mapping[Any, Array], key: Any) -> int:
    """How many objects beside this mapping hold one of its arrays. Each view of an array holds it."""
    probe = {key: object()}
    return sys.getrefcount(arrays[key]) - sys.getrefcount(probe[key])


def _is_writable(env: Env, value: Value) -> bool:
    """Whether an input was lent to the run, and no view, output or message in flight has come to share it."""
    lent = env.get(LENT, ())
    return value in lent and bool(lent[value] == references(env, value))


def _fetcher(slots: Sequence[Slot], widen: bool) -> _Fetch:
    """The function that gives a kernel's operands. `widen` turns narrow floats into float32."""
    for slot in slots:
        if isinstance(slot, list) or (slot and widen and slot.tensor.dtype in NARROW):
            return partial(_converted, slots, widen)
    return itemgetter(*slots) if len(slots) > 1 and None not in slots else partial(_stored, slots)


def _stored(slots: Sequence[Slot], env: Env) -> list[Any]:
    return [slot and env[slot] for slot in slots]


def _converted(slots: Sequence[Slot], widen: bool, env: Env) -> list[Any]:
    arrays: list[Any] = []
    for slot in slots:
        if isinstance(slot, list):
            arrays.append(_converted(slot, widen, env))
        elif slot and widen and slot.tensor.dtype in NARROW and slot.opaque is None:
            arrays.append(env[slot].astype(np.float32))
        else:
            arrays.append(slot and env[slot])
    return arrays


def check_shape(array: Array, declared: Tensor, node: Node) -> None:
    """Refuse a result whose shape is not the declared one."""
    if array.shape != declared.shape and not fits(array.shape, declared.shape):
        raise RunError(
            f"{node.name} gives shape {list(array.shape)}, but its result is declared as {declared}",
            node.location,
        )


def failure(node: Node, error: Exception) -> RunError:
    """What a node raised, as an error at its place."""
    if isinstance(error, DistirError):
        return RunError(error.cause, error.location or node.location)
    cause = "ran out of memory" if isinstance(error, MemoryError) else f"failed: {error}"
    return RunError(f"{node.name} {cause}", node.location)
