"""Captures, annotates and plans the calls of one model, so that its parameters lie alike in all of them."""

import fnmatch
import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from distir.arguments import as_integer, unexpected
from distir.errors import CompileError, LayoutError
from distir.formats.cluster import load_cluster
from distir.graph.nodes import port
from distir.passes import partition
from distir.passes.annotate import annotate_graph  # type: ignore[import-not-found, unused-ignore]
from distir.passes.driver.optimizer_state import OptimizerState, held_bytes  # type: ignore[import-not-found, unused-ignore]
from distir.passes.names import match_names  # type: ignore[import-not-found, unused-ignore]
from distir.runtime.local import this_machine
from distir.torch.arguments import Arguments
from distir.torch.capture.joint import Capture, Mode, capture
from distir.torch.costs import measured
from distir.torch.layouts import own_placements
from distir.torch.program import Program, digest
from distir.torch.state import Held, held_by
from distir.torch.team import Team


class Compiler:
    """Makes the program of each kind of call. The first program settles how parameters and buffers lie."""

    def __init__(
        self, team: Team, shard: Mapping[str, Any], optimizer_states: int, options: Mapping[str, Any]
    ) -> None:
        if not isinstance(shard, Mapping) or not all(isinstance(name, str) for name in shard):
            raise unexpected("placements by name, such as {'*.weight': 'R, S[0]'}", shard, LayoutError)
        known = list(inspect.signature(partition).parameters)[1:]
        if unknown := [name for name in options if name not in known]:
            raise CompileError(
                f"there is no option {unknown[0]!r}; those of partition are {', '.join(known)}"
            )
        wanted = "how many tensors the optimizer keeps for each parameter"
        self._states = as_integer(optimizer_states, wanted, CompileError)
        if self._states < 0:
            raise unexpected(wanted, optimizer_states, CompileError)
        self.team, self.options = team, {"auto": not shard, **options}
        if (cluster := options.get("cluster")) is not None:
            measure_local = this_machine if team.is_alone else partial(measured, team)
            self.options["cluster"] = load_cluster(cluster, measure_local)
        elif not team.is_alone and options.get("cost") is None:
            self.options["cost"] = measured(team).flat()
        self._shard = {name: own_placements(given) for name, given in shard.items()}
        self._first: Program | None = None

    def program(
        self, module: nn.Module, arguments: Arguments, mode: Mode, like: Program | None = None
    ) -> Program:
        """The program of a call. It takes the shards that the program `like` does, if there is one."""

        def annotated() -> Capture:
            tensors = dict(zip(arguments.names(module.forward), arguments.tensors))
            captured = capture(module, partial(arguments.call, module), tensors, mode)
            annotate_graph(captured.program, self.team.mesh, self._placements(module, tensors, captured))
            for name, node in captured.program.inputs().items():
                if (layout := port(node).layout) and (layout.pending or layout.mesh != self.team.mesh):
                    raise LayoutError(
                        f"{name}: a placement must be on the model's mesh, with nothing pending"
                    )
            return captured

        captured = self.team.together(annotated, lambda each: digest(each.program))
        source = like or self._first
        held = held_by(module)
        names = captured.program.inputs() if like else held
        pinned = {name: source.homes[name].layout for name in names if name in source.homes} if source else {}
        program = Program(captured, self.options, pinned, self.team, self._optimizer_state(held))
        self._first = self._first or program
        return program

    def _optimizer_state(self, held: Mapping[str, Held]) -> OptimizerState:
        """Torch's optimizers make their state in the dtype and the placements of each parameter."""
        trained = {name: each.tensor for name, each in held.items() if each.tensor.requires_grad}
        total = sum(x.numel() * x.element_size() for x in trained.values())
        return OptimizerState(
            self._states * total // self.team.mesh.size,
            lambda plan: self._states * held_bytes(plan, trained),
            f" (optimizer_states={self._states})",
        )

    def _placements(
        self, module: nn.Module, arguments: Mapping[str, Tensor], captured: Capture
    ) -> dict[str, Any]:
        """The annotations by exact name. A tied tensor may be given under any of its names."""
        held = held_by(module)
        tensors = {name: each.tensor for name, each in held.items()} | dict(arguments)
        found: dict[str, Any] = {
            name: own_placements(x.placements)
            for name, x in tensors.items()
            if isinstance(x, DTensor) and not any(each.is_partial() for each in x.placements)
        }
        first_names = {alias: name for name, each in held.items() for alias in each.names}
        names = [*first_names, *arguments]
        of_inputs, of_outputs = dict[str, Any](), dict[str, Any]()
        for pattern, given in self._shard.items():
            if pattern in names or fnmatch.filter(names, pattern):
                of_inputs[pattern] = given
            elif fnmatch.filter(captured.result.names, pattern):
                of_outputs[pattern] = given
            elif not self._first:  # a later call may lack an argument, such as the labels
                match_names({pattern: given}, [*names, *captured.result.names], "tensor of the model")
        chosen = match_names(of_inputs, names, "input")
        for alias in reversed(names):  # so that the first name of a tied tensor wins
            if alias in chosen:
                found[first_names.get(alias, alias)] = chosen[alias]
        found |= match_names(of_outputs, captured.result.names, "output")
        if self._first:
            planned = self._first.shared.planned
            found |= {name: planned.get(name) or self._first.homes[name].layout for name in held}
        return found
