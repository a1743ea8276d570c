"""A captured call, planned and ready to run on this rank."""

import hashlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from distir.errors import RunError
from distir.graph.nodes import Block, leaves, port
from distir.layout import Layout
from distir.passes.driver.optimizer_state import OptimizerState  # type: ignore[import-not-found, unused-ignore]
from distir.torch import internals
from distir.torch.capture.joint import Capture
from distir.torch.emitter import SEED
from distir.torch.halves import Ends, RankProgram
from distir.torch.layouts import Home
from distir.torch.planning import SharedPlan
from distir.torch.team import Team

_NO_STATE = OptimizerState(0, lambda _: 0)


class FallbackWarning(UserWarning):
    """Some ops of a model have no sharding rule, so that every rank runs them on whole tensors."""


class Program:
    """The rank's graphs for a capture, and the `homes` of their inputs and outputs by name."""

    def __init__(
        self,
        captured: Capture,
        options: Mapping[str, Any],
        pinned: Mapping[str, Layout],
        team: Team,
        state: OptimizerState = _NO_STATE,
    ) -> None:
        self.captured, self._team = captured, team
        alike = {tangent: name for name, tangent in captured.tangents.items()}
        alike |= {new: name for name, new in captured.updates.items() if new != name}
        self.shared = SharedPlan(captured.program, options, pinned, alike, state, team)
        scheduled = self.shared.scheduled
        ports = {name: port(node) for name, node in (scheduled.outputs() | scheduled.inputs()).items()}
        self.homes = {name: Home(name, v.tensor, v.layout, team) for name, v in ports.items() if v.layout}
        outputs = [*captured.result.names, *captured.updates.values()]
        ends = Ends(outputs, list(captured.tangents.values()), captured.gradients)
        rank_program = team.together(lambda: RankProgram(scheduled, ends, team.rank, team.device))
        team.make_groups(rank_program.groups())
        self.graphs = team.together(lambda: rank_program.graphs(team.group_name))
        self.draws = any(node.name == "prim.random_key" for node in scheduled.walk())
        """Whether any rank needs a seed."""
        with internals.without_modes():
            self._constants = {
                name: self.homes[name].shard(x).clone() for name, x in captured.constants.items()
            }
        self.compile(None)
        if team.leads and self.shared.fallbacks:
            ops = ", ".join(
                f"{name} in {captured.modules.get(name, 'the model')}" for name in self.shared.fallbacks
            )
            warnings.warn(
                f"these ops have no sharding rule, and run on replicas: {ops}", FallbackWarning, stacklevel=2
            )

    def compile(self, compiler: Callable[[Any], Any] | None) -> None:
        """Run what `compiler` makes of the graphs or, with none, the graphs themselves."""
        graphs = self.graphs.forward, self.graphs.backward
        self._forward, self._backward = (compiler(each) if compiler else each.forward for each in graphs)

    def shards(self, tensors: Mapping[str, Tensor], keeps: bool = True) -> dict[str, Tensor]:
        """The rank's shards of some inputs, and the seed.

        With `keeps`, inputs that the call overwrites are copied, since the backward pass may read them.
        """
        shards = {name: self.homes[name].shard(tensor) for name, tensor in tensors.items()}
        for name in self.captured.updates if keeps else ():
            shards[name] = shards[name].clone()
        if self.draws:  # the first rank's, so that replicas agree however the ranks were seeded
            shards[SEED] = self._team.broadcast(torch.randint(1 << 62, (), device="cpu"))
        return shards

    def forward(
        self, shards: Mapping[str, Tensor]
    ) -> tuple[Sequence[Tensor], Sequence[Tensor], Sequence[Tensor]]:
        """The shards of the outputs and of the overwritten inputs' new values, and what `backward` needs."""
        given = [shards[name] if name in shards else self._constants[name] for name in self.graphs.inputs]
        if empty := next((name for name, x in zip(self.graphs.inputs, given) if x.is_meta), None):
            raise RunError(
                f"{empty} is on the meta device: call distir.torch.initialize or load_safetensors first"
            )
        with internals.without_autocast():
            made = self._forward(*given)
        outputs, updates = len(self.captured.result.names), len(self.captured.updates)
        return made[:outputs], made[outputs : outputs + updates], made[outputs + updates :]

    def backward(self, saved: list[Tensor], tangents: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The shards of the inputs' gradients, from the outputs'. It empties `saved`."""
        saved += [self.homes[name].shard(tangents[name]) for name in self.captured.tangents]
        with internals.without_autocast():
            return dict(zip(self.captured.gradients, self._backward(saved)))


def digest(program: Block) -> str:
    """A hash of a program's ops and types, by which ranks see that they captured the same."""
    said = [(node.name, node.attrs, [v.tensor for v in leaves(node.results)]) for node in program.nodes]
    return hashlib.sha256(repr(said).encode()).hexdigest()
