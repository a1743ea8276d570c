"""`parallelize`, and the module that it gives."""

import copy
import json
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from xdsl.dialects.builtin import ModuleOp

from distir.arguments import unexpected
from distir.convert.to_xdsl import write
from distir.errors import CompileError, RunError
from distir.passes import Plan
from distir.torch import autograd, internals
from distir.torch.arguments import Arguments
from distir.torch.capture.joint import Mode
from distir.torch.compiler import Compiler
from distir.torch.graphs import Graphs
from distir.torch.layouts import Home
from distir.torch.program import Program
from distir.torch.state import Settings, held_by, loose_tensors
from distir.torch.team import Team

MOST_PROGRAMS = 64
"""How many shapes and modes a module remembers."""


def parallelize(
    module: nn.Module,
    device_mesh: DeviceMesh,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    shard: Mapping[str, Any] | None = None,
    optimizer_states: int = 2,
    **options: Any,
) -> "ParallelModule":
    """A module that computes what `module` does, on all ranks of a mesh. Every one of them must call this.

    `args` and `kwargs` are the arguments of a typical call, of whose tensors only the types are read. `shard`
    has placements for parameters, buffers, arguments and outputs, by name or glob. `options` are those of
    `distir.partition`. With no placements, `auto` is the default. `module` itself stays as it is.

    A bound on memory leaves room for `optimizer_states` tensors like each trained parameter. Adam has two.
    """
    if not isinstance(module, nn.Module) or isinstance(module, ParallelModule):
        raise unexpected("a torch module that is not yet parallel", module, CompileError)
    if not isinstance(args, tuple | list):
        raise unexpected("a tuple for args", args, CompileError)
    if not isinstance(kwargs, Mapping | None):
        raise unexpected("a dict for kwargs", kwargs, CompileError)
    compiler = Compiler(Team(device_mesh), {} if shard is None else shard, optimizer_states, options)
    return ParallelModule(module, compiler, Arguments(args, kwargs or {}))


class ParallelModule(nn.Module):
    """A model whose parameters and buffers are DTensors, and whose calls run this rank's graphs.

    It has the model's submodules and attributes. A call with other shapes, or in another mode, is captured
    and planned when it is first made, with the parameters where they are.
    """

    original: nn.Module
    """A copy of the model that holds the same DTensors. Calls are captured from it."""

    def __init__(self, module: nn.Module, compiler: Compiler, example: Arguments) -> None:
        super().__init__()
        self.training, self.team, self._compiler = module.training, compiler.team, compiler
        mode = self._mode()._replace(grad=True)
        first = compiler.program(module, example, mode)
        # Past `__setattr__`, which would make it a child and so prefix all names.
        vars(self)["original"] = inner = _with_tensors(module, first, self.team)
        internals.share_contents(self, inner)
        self._held = held_by(inner)
        self._settings = Settings(inner)
        self._compile: Callable[[Any], Any] | None = None
        self._calls: dict[Hashable, autograd.Call] = {}
        self._first = self._latest = first
        self._remember(self._key(example, mode), first, example, mode)

    @property
    def plan(self) -> Plan:
        """The plan of the latest call or, before any, of the example."""
        return self._latest.shared.plan

    @property
    def graphs(self) -> Graphs:
        """This rank's `forward` and `backward` graphs for that call."""
        return self._latest.graphs

    def to_module(self) -> ModuleOp:
        """A new distir module of the annotated `aten` program that `plan` is of."""
        return write(self._latest.captured.program)

    def home(self, name: str) -> Home:
        """The `placements` and the rank's `box` of a parameter, a buffer, or a tensor of the example."""
        return self._first.homes[name]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(internals.active_compiler(), args, kwargs)

    @torch.compiler.disable
    def _run(self, compiler: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Within `torch.compile`, its `compiler` is given the rank's graphs and nothing else."""
        if compiler and not self._compile:
            self._compile_by(partial(internals.compiled_by, compiler))
        arguments, mode = Arguments(args, kwargs), self._mode()
        if (call := self._calls.pop(key := self._key(arguments, mode), None)) is None:
            call = self._remember(key, self._planned(arguments, mode), arguments, mode)
        self._calls[key], self._latest = call, call.program
        return autograd.run(call, [*(held.tensor for held in self._held.values()), *arguments.tensors])

    def _mode(self) -> Mode:
        kind = self.team.device.type
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        return Mode(torch.is_grad_enabled(), autocast)

    def _key(self, arguments: Arguments, mode: Mode) -> Hashable:
        """All that a capture depends on."""
        tensors = [held.tensor for held in self._held.values()]
        return arguments.key, mode, self._settings.key(), tuple([(x.requires_grad, x.dtype) for x in tensors])

    def _planned(self, arguments: Arguments, mode: Mode, like: Program | None = None) -> Program:
        program = self._compiler.program(self.original, arguments, mode, like)
        program.compile(self._compile)
        return program

    def _remember(self, key: Hashable, program: Program, arguments: Arguments, mode: Mode) -> autograd.Call:
        programs = {frozenset(program.captured.tangents): program}
        names, arguments = [*self._held, *arguments.names(self.original.forward)], arguments.types()

        def reseeded(seeded: frozenset[str]) -> Program:
            """Later calls expect gradients of the same outputs."""
            if seeded not in programs:
                if self._key(arguments, mode) != key:
                    raise RunError(
                        "the model's mode was changed between the forward pass and the backward pass"
                    )
                programs[seeded] = self._planned(arguments, mode._replace(seeded=seeded), program)
            self._calls[key] = autograd.Call(programs[seeded], names, reseeded)
            return programs[seeded]

        self._calls[key] = autograd.Call(program, names, reseeded)
        if len(self._calls) > MOST_PROGRAMS:
            del self._calls[next(iter(self._calls))]
        return self._calls[key]

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Pass the rank's graphs through `torch.compile`, with these arguments."""
        self._compile_by(partial(torch.compile, *args, **{"dynamic": False, **kwargs}))

    def _compile_by(self, compiler: Callable[[Any], Any]) -> None:
        self._compile = compiler
        for call in self._calls.values():
            call.program.compile(self._compile)

    def train(self, mode: bool = True) -> "ParallelModule":
        self.original.train(mode)
        self.training = mode
        return self

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if "original" not in vars(self):
                raise
            return getattr(self.original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in vars(self) and name in vars(vars(self).get("original", self)):
            setattr(self.original, name, value)
        else:
            super().__setattr__(name, value)


internals.never_compile(ParallelModule.forward)
internals.never_compile(internals.active_compiler)


def _with_tensors(module: nn.Module, program: Program, team: Team) -> nn.Module:
    """A copy of a module, with DTensors that lie as the program takes them."""
    copies: dict[int, Any] = {id(tensor): tensor for _, _, tensor in loose_tensors(module)}
    held = held_by(module)
    on_meta = json.loads(team.from_first(json.dumps([each.tensor.is_meta for each in held.values()])))
    for (name, each), is_meta in zip(held.items(), on_meta):
        tensor = program.homes[name].scattered(old := each.tensor, is_meta)
        copies[id(old)] = nn.Parameter(tensor, old.requires_grad) if each.is_parameter else tensor
    return copy.deepcopy(module, copies)
