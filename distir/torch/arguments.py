"""The arguments of a call: the tensors in them, and all else, on which a capture depends."""

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from distir.errors import CompileError
from distir.torch.capture.structure import holds_tensors, name_of_path
from distir.torch.internals import pytree


class Arguments:
    """The arguments of one call. Calls with one `key` differ only in the elements of their `tensors`."""

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._nest = tuple(args), dict(kwargs)
        self._leaves, self._spec = pytree.tree_flatten(self._nest)
        self.tensors = [leaf for leaf in self._leaves if isinstance(leaf, Tensor)]
        self.key: Hashable = self._spec, *map(_key, self._leaves)

    def names(self, forward: Callable[..., Any]) -> list[str]:
        """Each tensor's path, from the name of its parameter in `forward` or else its position."""
        parameters = inspect.signature(forward).parameters.values()
        positional = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        args, kwargs = self._nest
        named = {positional[at] if at < len(positional) else f"args.{at}": arg for at, arg in enumerate(args)}
        keyed = pytree.tree_flatten_with_path((named, kwargs))[0]
        for path, leaf in keyed:
            if holds_tensors(leaf):
                raise CompileError(
                    f"the argument {name_of_path(path[1:])} is a {type(leaf).__name__} with tensors in it: "
                    "pass tensors alone, or in tuples, lists and dicts"
                )
        return [name_of_path(path[1:]) for path, leaf in keyed if isinstance(leaf, Tensor)]

    def types(self) -> "Arguments":
        """These arguments with tensors that hold no memory."""

        def emptied(x: Tensor) -> Tensor:
            return torch.empty(x.shape, dtype=x.dtype, device="meta", requires_grad=x.requires_grad)

        return Arguments(*pytree.tree_map_only(Tensor, emptied, self._nest))

    def call(self, function: Callable[..., Any], tensors: Sequence[Tensor]) -> Any:
        """The result of a function on these arguments, with other tensors."""
        rest = iter(tensors)
        leaves = [next(rest) if isinstance(leaf, Tensor) else leaf for leaf in self._leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self._spec)
        return function(*args, **kwargs)


def _key(leaf: Any) -> Hashable:
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.dtype, leaf.requires_grad
    if holds_tensors(leaf):  # it may have been empty when it was captured
        return object()
    return type(leaf).__name__, leaf if isinstance(leaf, Hashable) else repr(leaf)
