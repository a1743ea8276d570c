"""Writes down the ops that run on fake tensors, as nodes."""

import bisect
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from distir.errors import CompileError
from distir.graph.nodes import RECOMPUTE_MARK, Node, Slot, Value, leaves
from distir.torch import internals, schemas
from distir.torch.capture import attention, norms
from distir.torch.capture.constants import Constants
from distir.torch.capture.places import Place, Places
from distir.torch.capture.strided import STRIDED
from distir.torch.internals import FakeTensor, OpOverload

DATA_DEPENDENT = (
    "the model reads a tensor's values in Python, or makes a shape of them, so it has no one graph"
)

_IDENTITIES = {f"aten.{name}" for name in ["detach", "alias", "clone", "lift_fresh", "lift_fresh_copy"]}
_RESHAPES = {f"aten.{name}" for name in ["view", "_unsafe_view", "expand", "slice.Tensor", "_to_copy"]}
"""Ops that change nothing if they change no type."""
NODE_NAMES = attention.NODE_NAMES | norms.NODE_NAMES
_FILLS = {"aten.fill.Scalar", "aten.zero"}
_CHECKS = ("aten._assert", "aten._linalg_check_errors", "aten.sym_constrain_range", "profiler.")


class Recorder(internals.TorchDispatchMode):
    """The dispatch mode that collects `nodes`, and the module that called each."""

    def __init__(self, places: Places) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self.modules: dict[Node, str] = {}
        self.constants, self.in_backward = Constants(), False
        self._places, self._place = places, Place(None, "")
        self._values: dict[int, tuple[torch.Tensor, Value]] = {}
        self._views: dict[Any, Sequence[Slot]] = {}
        self._numbers: list[int] = []
        self._forward_places: list[Place] = []
        self._regions, self._region = 0, dict[str, int]()

    def define(self, tensor: torch.Tensor, value: Value) -> Value:
        """Let a tensor stand for a value. It is kept alive, so that no other takes its id."""
        self._values[id(tensor)] = tensor, value
        return value

    def value_of(self, tensor: torch.Tensor) -> Value:
        """The value of a fake tensor, or a constant for a real one that the model got from elsewhere."""
        if id(tensor) in self._values:
            return self._values[id(tensor)][1]
        known = tensor.constant if isinstance(tensor, FakeTensor) else tensor
        if known is None or known.is_meta:
            raise CompileError("a tensor that is no parameter, buffer or argument has no values")
        if tensor.requires_grad:
            raise CompileError("a tensor needs a gradient, but is no parameter of the model and no argument")
        return self.define(tensor, self.constants.add(known, self.nodes))

    @contextmanager
    def checkpointed(self) -> Iterator[None]:
        """A region to recompute. One inside another is a part of it."""
        outer, self._regions = self._region, self._regions + 1
        self._region = outer or {RECOMPUTE_MARK: self._regions - 1}
        try:
            yield
        finally:
            self._region = outer

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, schemas.name_of(func)
        if name.startswith("prim."):
            return func(*args, **kwargs)
        if name.startswith(_CHECKS):
            return func(*args, **kwargs) if name.startswith("profiler.") else None
        if internals.schema_of(func).is_mutable:
            raise CompileError(f"{name} overwrites a tensor that is no parameter, buffer or argument")
        if torch.Tag.data_dependent_output in func.tags:
            return self._on_constants(func, args, kwargs)
        operands, attrs = schemas.bound(func, args, kwargs, self.value_of)
        made = func(*args, **kwargs)
        outputs = made if isinstance(made, tuple) else (made,)
        if tensors := [each for each in leaves(outputs) if isinstance(each, torch.Tensor)]:
            if len(tensors) < len(leaves(outputs)):
                raise CompileError(f"{name} gives both tensors and other things")
            self._place = self._here()
            for tensor, value in zip(tensors, leaves(self._results(func, operands, attrs, args, outputs))):
                self.define(tensor, value)
        return made

    def _on_constants(self, func: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Python may read a tensor that depends on no input."""

        def known(tensor: torch.Tensor) -> torch.Tensor:
            if (found := self.constants.evaluate(self.value_of(tensor))) is None:
                raise CompileError(DATA_DEPENDENT)
            return found

        with internals.without_modes():
            return func(*internals.pytree.tree_map_only(torch.Tensor, known, args), **kwargs)

    def _here(self) -> Place:
        """The place of the op at hand, which for a gradient is that of its forward op."""
        if self.in_backward and self._numbers:
            number = internals.running_sequence_number()
            at = bisect.bisect_right(self._numbers, number)
            return self._forward_places[min(at, len(self._numbers) - 1)]
        self._numbers.append(internals.next_sequence_number())
        self._forward_places.append(self._places.of(traceback.walk_stack(sys._getframe(2))))
        return self._forward_places[-1]

    def _results(
        self, op: OpOverload, operands: list[Slot], attrs: dict[str, Any], args: Sequence[Any], outputs: Any
    ) -> Sequence[Slot]:
        """The values of a call's results. Ops that differ only in what they do to memory become one."""
        name, given = schemas.name_of(op), leaves(operands)
        results = [_slot(each) for each in outputs]
        first = leaves(results)[0]
        if name in _IDENTITIES or (name in _RESHAPES and first.tensor == given[0].tensor):
            return given[:1]
        if name in STRIDED:
            return [STRIDED[name](self, args[0], *given, **attrs)]
        if name in ("aten.copy", "aten.fill.Tensor"):
            return [self._broadcast(given[1], first)]
        if name in _FILLS:
            name, operands = "aten.full", []
            attrs = {"size": first.shape, "fill_value": attrs.get("value", 0)}
        if not leaves(operands) and schemas.takes(schemas.op_named(name), "dtype"):
            attrs["dtype"] = schemas.dtype_name(outputs[0].dtype)
        if name in NODE_NAMES:
            attrs.pop("mask_grad", None)
        if not op.is_view:
            return self.append(NODE_NAMES.get(name, name), operands, results, attrs)
        if name == "aten.t" and (undone := self._views.get(given[0])):
            return undone
        if (key := (name, *given, *attrs.items(), *self._region.values())) not in self._views:
            self._views[key] = self.append(name, operands, results, attrs)
            if name == "aten.t":
                self._views[first] = given
        return self._views[key]

    def _broadcast(self, x: Value, like: Value) -> Value:
        if x.dtype != like.dtype:
            dtype = schemas.dtype_name(schemas.torch_dtype(like.dtype))
            cast = Value(like.tensor._replace(shape=x.shape))
            self.append("aten._to_copy", [x], [x := cast], {"dtype": dtype, "non_blocking": False})
        return (
            self.op("aten.expand", [x], like.shape, size=like.shape, implicit=False)
            if x.shape != like.shape
            else x
        )

    def op(self, name: str, operands: Sequence[Value], shape: Sequence[int], /, **attrs: Any) -> Value:
        """Append a node whose one result has this shape, and the first operand's dtype."""
        result = Value(operands[0].tensor._replace(shape=tuple(shape)))
        self.append(name, operands, [result], attrs)
        return result

    def append(
        self, name: str, operands: Sequence[Slot], results: Sequence[Slot], attrs: Mapping[str, Any]
    ) -> Sequence[Slot]:
        """Append a node, and give its results."""
        node = Node(name, list(operands), results, {**attrs, **self._region}, location=self._place.location)
        self.nodes.append(node)
        self.modules[node] = self._place.module
        self.constants.follow(node)
        return results


def _slot(output: Any) -> Slot:
    if isinstance(output, list):
        return [Value(schemas.type_of(each)) for each in output]
    return None if output is None else Value(schemas.type_of(output))
