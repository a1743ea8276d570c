"""The table of kernels: functions on torch tensors, which `distir.torch.emitter` traces into ATen ops."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeVar

import torch

from distir.layout import Tensor

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

KERNELS: dict[str, Callable[..., Any]] = {}
"""`kernel(*operands, **attrs)` is given the attributes that it names as keywords, and may name `site`."""


class Site(NamedTuple):
    """What a kernel may need besides its node's operands and attributes."""

    device: torch.device
    results: Sequence[Tensor | None]
    """The type of each result that is no list."""
    group_name: Callable[[Sequence[int]], str]
    """The process group of some ranks. That of none is the default one."""
    seed: Callable[[], torch.Tensor]
    """An int64 scalar that all ranks share, and that is new in each call."""

    @property
    def result(self) -> Tensor:
        assert self.results[0] is not None
        return self.results[0]


def kernel(*names: str) -> Callable[[Kernel], Kernel]:
    """Enter a function as the kernel of some ops."""

    def enter(function: Kernel) -> Kernel:
        KERNELS.update(dict.fromkeys(names, function))
        return function

    return enter


def run(function: Callable[..., Any], operands: Sequence[Any], attrs: Mapping[str, Any], site: Site) -> Any:
    """Call a kernel."""
    given = {**attrs, "site": site}
    return function(*operands, **{name: given[name] for name in _keywords(function) if name in given})


@cache
def _keywords(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values() if inspect.isfunction(function) else ()
    return [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
