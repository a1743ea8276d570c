"""Turns a compute node into a instruction: its kernel, with its operands fetched and its results checked."""

import sys
from collections.abc import Callable, Container, Generator, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from distir.dtypes import NARROW, Array, dtype_named
from distir.errors import DistirError, RunError
from distir.graph.nodes import Node, Slot, Value, leaves
from distir.layout import Tensor
from distir.ops.registry import lookup
from distir.runtime.shards import fits

Env = dict[Any, Any]
"""The array of each live `Value`, and the entries below."""
SEED, CALLS, PROGRESS, LENT = "seed", "calls", "progress", "lent"

Instruction = Callable[[Env], Generator[Any, Any, None] | None]
"""Runs one node. A instruction that may have to wait for other ranks returns a generator of requests."""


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
    fused = callable(node.attrs.get("kernel"))
    call = _caller(node.attrs["kernel"], node.operands, False) if fused else _registered(node, used, dying)
    only = node.results[0] if len(node.results) == 1 else None
    if not isinstance(only, Value) or only.opaque is not None or only not in used or fused:
        return lambda env: _store(env, node, call(env), used, check_shapes, optional)
    dtype, shape = dtype_named(only.dtype), only.shape

    def instruction(env: Env) -> None:
        result = call(env)
        if type(result) is np.ndarray and result.dtype is dtype and result.shape == shape:
            env[only] = result
        else:
            _store(env, node, result, used, check_shapes)

    return instruction


def _registered(node: Node, used: Container[Value], dying: Container[Value]) -> Callable[[Env], Any]:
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
    if wanted.isdisjoint(("run_seed", "call_index", "writable")):
        return _caller(kernel, node.operands, True)
    read, replaced = leaves(node.operands), entry.overwritten(node.attrs).values()
    spent = {
        at: slot
        for at, slot in enumerate(node.operands)
        if at in replaced and isinstance(slot, Value) and slot in dying and read.count(slot) == 1
    }

    def call(env: Env) -> Any:
        index = env[CALLS][node] = env[CALLS].get(node, -1) + 1
        writable = [at for at, value in spent.items() if _is_writable(env, value)]
        known = {"run_seed": env[SEED], "call_index": index, "writable": writable}
        extra = {name: known[name] for name in known if name in wanted}
        return kernel(*[_fetch(env, slot, True) for slot in node.operands], **extra)

    return call


def references(arrays: Mapping[Any, Array], key: Any) -> int:
    """How many objects beside this mapping hold one of its arrays. Each view of an array holds it."""
    probe = {key: object()}
    return sys.getrefcount(arrays[key]) - sys.getrefcount(probe[key])


def _is_writable(env: Env, value: Value) -> bool:
    """Whether an input was lent to the run, and no view, output or message in flight has come to share it."""
    return bool(env.get(LENT, {}).get(value) == references(env, value))


def _caller(kernel: Callable[..., Any], slots: Sequence[Slot], widen: bool) -> Callable[[Env], Any]:
    if not slots or not all(type(slot) is Value and slot.tensor.dtype not in NARROW for slot in slots):
        return lambda env: kernel(*[_fetch(env, slot, widen) for slot in slots])
    fetch = itemgetter(*slots)
    return (lambda env: kernel(fetch(env))) if len(slots) == 1 else (lambda env: kernel(*fetch(env)))


def _fetch(env: Env, slot: Slot, widen: bool) -> Any:
    if isinstance(slot, Value):
        narrow = widen and slot.tensor.dtype in NARROW and slot.opaque is None
        return env[slot].astype(np.float32) if narrow else env[slot]
    return None if slot is None else [_fetch(env, value, widen) for value in slot]


def _store(
    env: Env,
    node: Node,
    returned: Any,
    used: Container[Value],
    check_shapes: bool,
    optional: Container[Value] = (),
) -> None:
    results = returned if isinstance(returned, tuple) else (returned,)
    for index, slot in enumerate(node.results):
        values, result = leaves([slot]), results[index] if index < len(results) else None
        arrays = list(result) if isinstance(slot, list) and result is not None else [result] * len(values)
        if len(arrays) != len(values) and any(value in used for value in values):
            raise RunError(f"{node.name} gives {len(arrays)} tensors where {len(values)} are declared")
        for value, array in zip(values, arrays):
            if value not in used:
                continue
            if array is None and value in optional:
                array = np.zeros([max(n, 0) for n in value.shape], dtype_named(value.dtype))
            if array is None:
                raise RunError(f"result {index} of {node.name} is used, but distir does not compute it")
            if value.opaque is None:
                array = np.asarray(array).astype(dtype_named(value.dtype), copy=False)
                if check_shapes:
                    check_shape(array, value.tensor, node)
            env[value] = array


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
