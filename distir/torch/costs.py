"""The figures of the devices and links at hand, from a few timings of torch's kernels and collectives."""

import json
import socket
from collections.abc import Callable
from dataclasses import replace

import torch

from distir.planning.machines import Machines
from distir.runtime.measuring import Trial, measure
from distir.torch import internals
from distir.torch.products import product
from distir.torch.team import Team

_ACCELERATOR_SCALE = 8
"""An accelerator's vectors and matrices are so many times longer, or only its launches would be timed."""


def measured(team: Team) -> Machines:
    """The figures of one of the team's ranks. All of them must call this, and all get the same."""
    scale = 1 if team.device.type == "cpu" else _ACCELERATOR_SCALE
    hosts = team.gathered(json.dumps(socket.gethostname()))
    with internals.without_modes(), internals.without_autocast():
        found = measure(_Probes(team, scale), team.mesh.size, hosts.count(hosts[0]))
    if scale == 1:
        return found
    assert found.flops and found.memory_bandwidth and found.intra
    return replace(
        found,
        flops=found.flops * scale**3,
        memory=torch.get_device_module(team.device).get_device_properties(team.device).total_memory,
        memory_bandwidth=found.memory_bandwidth * scale,
        intra=found.intra * scale,
        inter=found.intra * scale,
        overlap=True,
    )


class _Probes:
    def __init__(self, team: Team, scale: int) -> None:
        self._team, self._scale = team, scale

    def products(self, side: int, count: int) -> Trial:
        x = torch.ones(side * self._scale, side * self._scale, device=self._team.device)
        return self._trial(lambda: product(x, x), count)

    def sums(self, elements: int, count: int) -> Trial:
        x, y = torch.ones(2, elements * self._scale, device=self._team.device)
        return self._trial(lambda: torch.ops.aten.add.Tensor(x, y), count)

    def all_reduces(self, elements: int, count: int) -> Trial:
        x, ops = torch.ones(elements * self._scale, device=self._team.device), internals.collectives
        group = self._team.group_name(self._team.mesh.ids)
        return self._trial(lambda: ops.wait_tensor(ops.all_reduce(x, "sum", group)), count)

    def agreed(self, figures: list[float]) -> list[float]:
        return list(json.loads(self._team.from_first(json.dumps(figures))))

    def _trial(self, work: Callable[[], object], count: int) -> Trial:
        def trial() -> None:
            for _ in range(count):
                work()
            torch.get_device_module(self._team.device).synchronize()

        return trial
