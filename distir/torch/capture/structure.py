"""The tensors within nested arguments and results."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from distir.torch.internals import pytree


class Structure:
    """Some nest of containers and objects, with `tensors` in it that others can replace.

    `names` has each tensor's path, as in `output.logits`.
    """

    def __init__(self, nest: Any, root: str) -> None:
        keyed, self._spec = pytree.tree_flatten_with_path(nest)
        self._leaves = [leaf for _, leaf in keyed]
        found: dict[int, tuple[str, Tensor]] = {}
        for path, leaf in keyed:
            for name, tensor in _within(leaf, name_of_path(path, root), set()):
                found.setdefault(id(tensor), (name, tensor))
        self.names = [name for name, _ in found.values()]
        self.tensors = [tensor for _, tensor in found.values()]
        self._holders = [at for at, leaf in enumerate(self._leaves) if holds_tensors(leaf)]

    def filled(self, tensors: Sequence[Tensor]) -> Any:
        """The nest with these in place of its `tensors`."""
        others: dict[int, Any] = dict(zip(map(id, self.tensors), tensors))
        leaves = [others.get(id(leaf), leaf) for leaf in self._leaves]
        for at in self._holders:
            leaves[at] = copy.deepcopy(leaves[at], others)
        return pytree.tree_unflatten(leaves, self._spec)


def name_of_path(path: Sequence[Any], root: str = "") -> str:
    """A path of torch's pytrees, with dots between its keys."""
    keys = (getattr(key, "key", getattr(key, "idx", getattr(key, "name", key))) for key in path)
    return ".".join(map(str, [root, *keys] if root else keys))


def holds_tensors(leaf: Any) -> bool:
    """Whether a leaf of a pytree is an object with tensors in it."""
    return not isinstance(leaf, Tensor) and any(_within(leaf, "", set()))


def _within(thing: Any, name: str, seen: set[int]) -> Iterator[tuple[str, Tensor]]:
    """The tensors in an object that pytrees do not open, such as a dataclass or a cache."""
    if isinstance(thing, Tensor):
        yield name, thing
    elif id(thing) not in seen and not isinstance(thing, type | nn.Module) and not callable(thing):
        seen.add(id(thing))
        slots = (slot for base in type(thing).__mro__ for slot in getattr(base, "__slots__", ()))
        members: dict[Any, Any] = {slot: getattr(thing, slot, None) for slot in slots if slot[:2] != "__"}
        members |= getattr(thing, "__dict__", {})
        if isinstance(thing, dict | list | tuple):
            members |= thing if isinstance(thing, dict) else dict(enumerate(thing))
        for key, member in members.items():
            yield from _within(member, f"{name}.{key}", seen)
