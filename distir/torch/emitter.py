"""Writes a rank's nodes into a `torch.fx` graph. Small results that need no input are worked out here."""

import operator
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from distir.errors import CompileError, DistirError
from distir.graph.nodes import ASYNC, WAIT, Node, Slot, Value, leaves, regroup
from distir.ops.registry import lookup
from distir.torch import internals, schemas
from distir.torch.internals import OpOverload, pytree
from distir.torch.kernels.collectives import wait
from distir.torch.kernels.guards import NEED_DENSE, ON_EMPTY
from distir.torch.kernels.table import KERNELS, Site, run

MOST_FOLDED_BYTES = 1 << 20
SENDS_IN_FLIGHT = 4
SEED = "seed"

aten: Any = torch.ops.aten


class Emitter(internals.TorchDispatchMode):
    """A writer of one `graph`. As a dispatch mode, it appends the ops that a kernel calls.

    A tensor on the meta device stands for a node of the graph, and any other is a constant.
    """

    def __init__(self, device: torch.device, group_name: Callable[[Sequence[int]], str]) -> None:
        super().__init__()
        self.graph, self.constants = fx.Graph(), dict[str, Tensor]()
        self.tensors: dict[Value, Tensor] = {}
        self._device, self._group_name = device, group_name
        self._nodes: dict[int, tuple[Tensor, fx.Node]] = {}
        self._inputs: dict[str, Tensor] = {}
        self._sends = deque[Tensor]()

    def input(self, name: str, like: Tensor) -> Tensor:
        """The tensor for a placeholder, whose `meta` has its name."""
        if name not in self._inputs:
            node = self.graph.placeholder(f"input_{len(self._inputs)}")
            node.meta["name"] = name
            self._inputs[name] = self._bind(like, node)
        return self._inputs[name]

    def node_of(self, tensor: Tensor) -> fx.Node:
        """The node that gives a tensor."""
        if id(tensor) not in self._nodes:
            self.constants[name := f"constant_{len(self.constants)}"] = tensor
            self._bind(tensor, self.graph.create_node("get_attr", name))
        return self._nodes[id(tensor)][1]

    def _bind(self, tensor: Tensor, node: fx.Node) -> Tensor:
        self._nodes[id(tensor)] = tensor, node
        node.meta["val"] = tensor
        return tensor

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func is aten.detach_.default:  # `torch.tensor` ends with it
            return args[0]
        kwargs = kwargs or {}
        given = [each for each in pytree.tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        is_pure = func.namespace == "aten" and not internals.schema_of(func).is_mutable
        if given and is_pure and not any(each.is_meta for each in given):
            return func(*args, **kwargs)
        stand_ins, named = pytree.tree_map_only(Tensor, lambda x: x.to("meta"), (args, dict(kwargs)))
        if "device" in kwargs:
            named["device"], kwargs = "meta", {**kwargs, "device": self._device}
        made: Any = None if func is aten._assert_async.msg else func(*stand_ins, **named)
        if func is aten.to.dtype and args[0].dtype == made.dtype:
            return args[0]
        if internals.schema_of(func).is_mutable:  # the caller is given its own tensor back
            return self._call(func, args, kwargs, args[0])
        if func is aten.reshape.default:
            return self._reshape(args[0], made.shape)
        return self._call(func, args, kwargs, pytree.tree_map_only(Tensor, _fresh, made))

    def _reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        """Of reshapes in a row only the last is run."""
        while x.shape != shape and (first := self.node_of(x).meta.get("reshapes")) is not None:
            x = first
        if x.shape == shape:
            return x
        made: Tensor = self._call(aten.reshape.default, (x, list(shape)), {}, x.new_empty(shape))
        self.node_of(made).meta["reshapes"] = x
        return made

    def _call(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], made: Any) -> Any:
        """Append a call, whose results are to be the tensors `made`."""

        def bind(result: Any, node: fx.Node) -> None:
            if isinstance(result, Tensor):
                self._bind(result, node)
            for at, each in enumerate(result if isinstance(result, tuple | list) else ()):
                bind(each, self.graph.call_function(operator.getitem, (node, at)))

        def argument(given: Any) -> Any:
            return self.node_of(given) if isinstance(given, Tensor) else given

        args, kwargs = fx.node.map_aggregate((tuple(args), dict(kwargs)), argument)
        bind(made, self.graph.call_function(op, args, kwargs))
        return made

    def emit(self, nodes: Iterable[Node]) -> None:
        """Append nodes whose operands are in `tensors`, and enter their results."""
        for node in nodes:
            try:
                self._emit(node)
            except Exception as error:
                cause = error.cause if isinstance(error, DistirError) else error
                raise CompileError(
                    f"torch cannot run {node.name} on a rank: {cause}", node.location
                ) from error

    def finish_sends(self, spared: int = 0) -> None:
        """Wait for the sends that are in flight, except for the `spared` latest ones."""
        with self:
            while len(self._sends) > spared:
                wait(self._sends.popleft())

    def _emit(self, node: Node) -> None:
        given, results = [self.tensors[value] for value in leaves(node.operands)], leaves(node.results)
        is_comm = node.name.startswith("comm.")
        entry = lookup(node.name)
        if not is_comm and not any(value.tensor.size for value in results):
            made: Any = regroup(node.results, [self._empty(value) for value in results])
        elif (
            is_comm
            or node.name == "prim.random_key"
            or (entry and entry.is_random(node.attrs))
            or any(x.is_meta for x in given)
            or sum(v.tensor.nbytes for v in results) > MOST_FOLDED_BYTES
        ):
            made = self._traced(node, given)
        else:
            made = self._kernel(node, given, folded=True)
        slots = made if isinstance(made, tuple | list) and not _is_one_list(node.results, made) else [made]
        for slot, tensors in zip(node.results, slots):
            for value, tensor in zip(leaves([slot]), leaves([tensors]), strict=slot is not None):
                if schemas.type_of(tensor) != value.tensor._replace(value=None):
                    raise CompileError(f"it gives {schemas.type_of(tensor)}, and not {value.tensor}")
                self.tensors[value] = tensor

    def _empty(self, value: Value) -> Tensor:
        return torch.empty_like(schemas.placeholder(value.tensor), device=self._device)

    def _traced(self, node: Node, given: Sequence[Tensor]) -> Any:
        if not any(x.is_meta for x in given):  # or the kernel would run here
            given = [self._bind(_fresh(x), self.node_of(x)) for x in given]
        if not node.name.startswith("comm.") or node.name == WAIT:
            return self._kernel(node, given)
        started = self._kernel(node, given)
        if not node.results:
            self._sends.append(started)
            return self.finish_sends(SENDS_IN_FLIGHT if node.attrs.get(ASYNC) else 0)
        with self:
            return started if node.attrs.get(ASYNC) else wait(started)

    def _kernel(self, node: Node, given: Sequence[Tensor], folded: bool = False) -> Any:
        types = [slot.tensor if isinstance(slot, Value) else None for slot in node.results]
        seed = partial(self.input, SEED, _SEED_TYPE)
        site, function = Site(self._device, types, self._group_name, seed), KERNELS.get(node.name)
        if node.name in ON_EMPTY and not all(x.numel() for x in given[:2]):
            function = ON_EMPTY[node.name]
        if function is None:
            return self._plain(node, given, folded)
        operands = regroup(node.operands, list(given))
        if folded:
            return run(function, operands, node.attrs, site)
        with self:
            return run(function, operands, node.attrs, site)

    def _plain(self, node: Node, given: Sequence[Tensor], folded: bool) -> Any:
        """A call of the op itself."""
        op, entry = schemas.op_named(node.name), lookup(node.name)
        if node.name in NEED_DENSE or not (entry and entry.rule):
            with self:
                given = [aten.contiguous(x) for x in given]
        promotes = leaves(node.results)[0].tensor.is_float and not any(x.is_floating_point() for x in given)
        attrs = schemas.with_floats(op, node.attrs) if promotes else node.attrs
        args, kwargs = schemas.unbound(op, regroup(node.operands, list(given)), attrs, self._device)
        if folded:
            return op(*args, **kwargs)
        made = regroup(node.results, [schemas.placeholder(value.tensor) for value in leaves(node.results)])
        return self._call(
            op, args, kwargs, made[0] if len(internals.schema_of(op).returns) == 1 else tuple(made)
        )


_SEED_TYPE = torch.empty((), dtype=torch.int64, device="meta")


def _fresh(x: Tensor) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device="meta")


def _is_one_list(results: Sequence[Slot], made: Sequence[Any]) -> bool:
    return len(results) == 1 and isinstance(results[0], list) and not isinstance(made[0], list)
