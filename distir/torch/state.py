"""The tensors that a module holds, each with all its names, and its other attributes."""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from distir.torch.internals import tensor_tables, version_of

_SCALAR = bool | int | float | str | None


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


class Settings:
    """The plain attributes of a module and its parts that a capture takes for constants.

    They are scalars such as `training` or a dropout's rate, lists of scalars, and tensors.
    """

    def __init__(self, module: nn.Module) -> None:
        tables = map(vars, module.modules())
        self._places = [(table, key) for table in tables for key, each in table.items() if _is_setting(each)]

    def key(self) -> Hashable:
        """Something that is equal for as long as none of them changes."""
        found = [table.get(key) for table, key in self._places]
        return tuple([each if isinstance(each, _SCALAR) else _frozen(each) for each in found])


def _is_setting(attribute: object) -> bool:
    if isinstance(attribute, list | tuple):  # an empty list is likely a log, which each capture would change
        return bool(attribute) and all(isinstance(each, _SCALAR) for each in attribute)
    return isinstance(attribute, _SCALAR | Tensor) and not isinstance(attribute, DTensor)


def _frozen(setting: object) -> Hashable:
    if isinstance(setting, Tensor):  # the key holds the tensor, so that no other takes its id
        return id(setting), version_of(setting), setting
    if isinstance(setting, list | tuple):
        return tuple(map(_frozen, setting))
    return setting if isinstance(setting, _SCALAR) else repr(type(setting))
