"""The tensors that a module holds, each with all its names."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from distir.torch.internals import tensor_tables


class Held(NamedTuple):
    """A parameter or a buffer. A tied one has several `names`, and `places`: each a dict and a key."""

    names: list[str]
    places: list[tuple[dict[str, Any], str]]
    is_parameter: bool

    @property
    def tensor(self) -> Tensor:
        table, key = self.places[0]
        tensor: Tensor = table[key]
        return tensor

    def put(self, tensor: Tensor) -> None:
        for table, key in self.places:
            table[key] = tensor


def held_by(module: nn.Module) -> dict[str, Held]:
    """A module's parameters and buffers, each under the name that `named_parameters` gives it."""
    found: dict[int, Held] = {}
    for prefix, each in module.named_modules(remove_duplicate=False):
        parameters, _ = tables = tensor_tables(each)
        for table, key, tensor in ((t, key, x) for t in tables for key, x in t.items() if x is not None):
            held = found.setdefault(id(tensor), Held([], [], table is parameters))
            held.names.append(f"{prefix}.{key}" if prefix else key)
            held.places.append((table, key))
    return {held.names[0]: held for held in found.values()}


def loose_tensors(module: nn.Module) -> Iterator[tuple[dict[str, Any], str, Tensor]]:
    """The tensors that are plain attributes of a module or its parts, each after its dict and key."""
    for each in module.modules():
        yield from ((vars(each), key, x) for key, x in list(vars(each).items()) if isinstance(x, Tensor))
