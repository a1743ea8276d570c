"""Captures a call of a module, and its backward pass, as one program.

Gradients and the new values of buffers are state outputs, since those get the layouts of their inputs.
"""

import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from distir.errors import CompileError, DistirError
from distir.graph.nodes import DATA, INPUT_NAMES, PARAMETER, SHADOW_OUTPUT, Block, Node, Value, Word, pruned
from distir.ops.registry import lookup, register_op
from distir.torch import internals, schemas
from distir.torch.capture.attention import BACKWARD, FORWARD, attention
from distir.torch.capture.norms import rms_norm
from distir.torch.capture.places import Places
from distir.torch.capture.recorder import DATA_DEPENDENT, Recorder
from distir.torch.capture.simplify import pair_draws, restore_causal, restore_groups
from distir.torch.capture.structure import Structure
from distir.torch.state import Held, held_by, loose_tensors

_PORTS = (DATA, PARAMETER, SHADOW_OUTPUT)


class Mode(NamedTuple):
    """What a capture depends on besides the module and its arguments.

    `seeded` names the outputs that get a gradient: by default the scalars, or all if there are none.
    """

    grad: bool
    autocast: torch.dtype | None = None
    seeded: frozenset[str] | None = None


@dataclass
class Capture:
    """A program, and what its inputs and outputs are to the module."""

    program: Block
    result: Structure
    differentiable: list[str]
    """The outputs that need gradients."""
    tangents: dict[str, str]
    """For each output that gets one, the input that is its gradient."""
    gradients: list[str]
    """The inputs whose state outputs are their gradients."""
    updates: dict[str, str]
    """For each input that the module overwrites, the output that is its new value."""
    constants: Mapping[str, Tensor]
    modules: Mapping[str, str]
    """For each op, the first module that calls it."""


def capture(
    module: nn.Module, call: Callable[[Sequence[Tensor]], Any], arguments: Mapping[str, Tensor], mode: Mode
) -> Capture:
    """The program of `call`, which is given stand-ins for `arguments` and runs `module`."""
    places, held = Places(module), held_by(module)
    recorder = Recorder(places)
    try:
        with internals.without_modes(), torch.inference_mode(False), _restored(module), internals.faking():
            return _Tracer(recorder, held, mode).run(module, call, arguments)
    except Exception as error:
        first_line, _, _ = str(error).strip().partition("\n")
        cause = f"{type(error).__name__}: {first_line}"
        if isinstance(error, DistirError):
            cause = error.cause
        elif isinstance(error, internals.DATA_DEPENDENT):
            cause = DATA_DEPENDENT
        place = places.of(reversed(list(traceback.walk_tb(error.__traceback__))))
        raise CompileError(f"cannot capture {place.module}: {cause}", place.location) from error


@contextmanager
def _restored(module: nn.Module) -> Iterator[None]:
    """Whatever is assigned to a module or its parts meanwhile is undone, so that no fake tensor stays."""
    tables = [table for each in module.modules() for table in (vars(each), *internals.tensor_tables(each))]
    before = [dict(table) for table in tables]
    try:
        yield
    finally:
        for table, contents in zip(tables, before):
            table.update(contents)
            for key in table.keys() - contents.keys():
                del table[key]


class _Tracer:
    def __init__(self, recorder: Recorder, held: Mapping[str, Held], mode: Mode) -> None:
        self.recorder, self.held, self.mode = recorder, held, mode
        self.inputs: dict[str, tuple[Tensor, Value]] = {}
        self.loose: list[tuple[Tensor, Value]] = []

    def run(
        self, module: nn.Module, call: Callable[[Sequence[Tensor]], Any], arguments: Mapping[str, Tensor]
    ) -> Capture:
        for name, each in self.held.items():
            each.put(stand_in := self._input(PARAMETER, name, each.tensor))
            if each.is_parameter:
                internals.as_parameter(stand_in)
        given = [self._input(DATA, name, tensor) for name, tensor in arguments.items()]
        for table, key, tensor in loose_tensors(module):
            if not tensor.requires_grad and not tensor.is_meta:
                table[key] = self._loose(tensor)
        with ExitStack() as stack:
            stack.enter_context(internals.overriding("scaled_dot_product_attention", attention))
            stack.enter_context(internals.overriding("rms_norm", rms_norm))
            stack.enter_context(internals.checkpointing_by(self.recorder.checkpointed))
            stack.enter_context(torch.set_grad_enabled(self.mode.grad))
            stack.enter_context(internals.functionalizing())
            stack.enter_context(self.recorder)
            with torch.autocast("cpu", self.mode.autocast, self.mode.autocast is not None):
                result = Structure(call(given), "output")
            outputs = dict(zip(result.names, result.tensors))
            for name, tensor in outputs.items():
                if name in self.inputs:
                    raise CompileError(f"its result {name!r} has the name of a parameter or an argument")
                self._output(name, tensor)
            updates = self._updates()
            differentiable = [name for name, x in outputs.items() if x.requires_grad and self.mode.grad]
            seeded = self.mode.seeded or [name for name in differentiable if not outputs[name].ndim]
            tangents = {name: f"{name}.grad" for name in differentiable if name in (seeded or differentiable)}
            with torch.autocast("cpu", enabled=False):
                gradients = self._backward({tangent: outputs[name] for name, tangent in tangents.items()})
        program, constants = self._program(), self.recorder.constants.inputs
        modules = {node.name: name for node, name in reversed(self.recorder.modules.items())}
        return Capture(program, result, differentiable, tangents, gradients, updates, constants, modules)

    def _input(self, kind: str, name: str, like: Tensor, is_tangent: bool = False) -> Tensor:
        if name in self.inputs:
            raise CompileError(f"two of its arguments, parameters and buffers are named {name!r}")
        value, attrs = Value(schemas.type_of(like)), dict[str, Any]({INPUT_NAMES[kind]: name})
        if kind == DATA:
            attrs |= {"shape": value.shape, "dtype": Word(value.dtype), "place": Word("Place(undefined:0)")}
        self.recorder.nodes.append(Node(kind, [], [value], attrs))
        stand_in = self._stand_in(value).requires_grad_(like.requires_grad and not is_tangent)
        self.inputs[name] = stand_in, value
        return stand_in

    def _stand_in(self, value: Value) -> Tensor:
        fake = internals.current(
            torch.empty(value.shape, dtype=schemas.torch_dtype(value.dtype), device="cpu")
        )
        self.recorder.define(fake, value)
        return internals.tracked(fake)

    def _loose(self, tensor: Tensor) -> Tensor:
        self.loose.append((stand_in := self._stand_in(value := self.recorder.value_of(tensor)), value))
        return stand_in

    def _value(self, tensor: Tensor) -> Value:
        return self.recorder.value_of(internals.current(tensor))

    def _output(self, name: str, tensor: Tensor, **attrs: Any) -> None:
        value = self._value(tensor)
        self.recorder.nodes.append(Node(SHADOW_OUTPUT, [value], [], {"output_name": name, **attrs}))

    def _updates(self) -> dict[str, str]:
        if any(self._value(tensor) is not value for tensor, value in self.loose):
            raise CompileError("it overwrites a tensor that is a plain attribute: register that as a buffer")
        updates: dict[str, str] = {}
        for name, (stand_in, value) in self.inputs.items():
            final = self.held[name].tensor if name in self.held else stand_in
            if not isinstance(final, Tensor) or schemas.type_of(final) != value.tensor:
                raise CompileError(f"it replaces {name} by something of another shape or dtype")
            if self._value(final) is not value:
                if stand_in.requires_grad and self.mode.grad:  # the state output is its gradient
                    self._output(updates.setdefault(name, f"{name}.new"), final)
                else:
                    self._output(updates.setdefault(name, name), final, state=True)
        return updates

    def _backward(self, outputs: Mapping[str, Tensor]) -> list[str]:
        wanted = {name: x for name, (x, _) in self.inputs.items() if x.requires_grad}
        if not outputs:
            return []
        tangents = [self._input(DATA, name, like, is_tangent=True) for name, like in outputs.items()]
        self.recorder.in_backward = True
        grads = torch.autograd.grad([*outputs.values()], [*wanted.values()], tangents, allow_unused=True)
        found = {name: grad for name, grad in zip(wanted, grads) if grad is not None}
        for name, grad in found.items():
            self._output(name, grad, state=True)
        return list(found)

    def _program(self) -> Block:
        def live(nodes: list[Node]) -> list[Node]:
            return pruned(nodes, (), lambda node: node.name not in _PORTS)

        restore_causal(nodes := live(self.recorder.nodes), self.recorder.constants)
        pair_draws(nodes := live(restore_groups(nodes)))
        for name in {node.name for node in nodes} - {*_PORTS, FORWARD, BACKWARD}:
            if not lookup(name) and torch.Tag.nondeterministic_seeded in schemas.op_named(name).tags:
                register_op(name, None, random=True)  # one rank then draws for all
        return Block(nodes)
