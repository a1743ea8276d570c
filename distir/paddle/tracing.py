"""Builds the static programs of a training step from a Layer, a loss and an optimizer, and changes none.

The layer's tensors are swapped for static values while it is called. Most of Paddle's private names that
distir uses are here.
"""

import copy
import inspect
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from unittest.mock import patch

from distir.convert.from_xdsl import read
from distir.errors import CompileError
from distir.formats.paddle.library import import_paddle
from distir.formats.paddle.live import from_paddle
from distir.graph.nodes import INPUT_NAMES, OUTPUT_NAMES, SHADOW_OUTPUT, Block, Node, ancestors, port
from distir.layout import Tensor
from distir.paddle.precision import in_mixed_precision

LOSS, FINITE, LEARNING_RATE, LOSS_SCALE = "loss", "is_finite", "learning_rate", "loss_scale"
GRADIENT = ".grad"
"""Follows a parameter's name in that of the sum of its gradients."""


class Traced(NamedTuple):
    """A program, and one whose outputs are the first values of its state. `given` has those that exist."""

    main: Block
    startup: Block
    given: dict[str, Any]


@dataclass(frozen=True)
class Training:
    """What is to be trained. `batch` has the type of each input, and `amp` the dtype of mixed precision."""

    layer: Any
    loss: Callable[..., Any] | None
    optimizer: Any
    batch: Mapping[str, Tensor]
    amp: str | None

    def step(self) -> Traced:
        """The loss, the gradients and the update as one program."""
        with _Trace(self.layer) as trace:
            trace.update(self.optimizer, trace.gradients(self._loss(trace)))
            return trace.finish(self.amp)

    def accumulation(self, count: int) -> Traced:
        """Adds a `count`th of each gradient to its sum, and says whether all sums are finite."""
        paddle = import_paddle()
        with _Trace(self.layer) as trace:
            loss, scale = self._loss(trace), paddle.static.data(LOSS_SCALE, [], "float32")
            sums = []
            for name, gradient in trace.gradients(loss * scale.astype(loss.dtype)).items():
                total = paddle.static.data(name + GRADIENT, gradient.shape, gradient.dtype)
                sums.append(paddle._C_ops.add_(total, gradient / (scale * count).astype(gradient.dtype)))
            nothing = paddle.add_n([(total * 0).sum().astype("float32") for total in sums])
            trace.output(FINITE, paddle.isfinite(nothing))
            return trace.finish(self.amp)

    def update(self, names: Sequence[str]) -> Traced:
        """Steps these parameters by the sums of their gradients."""
        data = import_paddle().static.data
        with _Trace(self.layer) as trace:
            values = trace.values
            sums = {name: data(name + GRADIENT, values[name].shape, values[name].dtype) for name in names}
            trace.update(self.optimizer, sums)
            return trace.finish()

    def _loss(self, trace: "_Trace") -> Any:
        paddle, takes = import_paddle(), inspect.signature(self.layer.forward).parameters
        if taken := {LOSS, FINITE, LEARNING_RATE, LOSS_SCALE, *trace.values}.intersection(self.batch):
            raise CompileError(
                f"an input cannot be named {min(taken)!r}, since the step has that name already"
            )
        values = {name: paddle.static.data(name, each.shape, each.dtype) for name, each in self.batch.items()}
        arguments = {name: values.pop(name) for name in self.batch if name in takes or self.loss is None}
        if not arguments:
            raise CompileError(
                f"name the layer's inputs in the batch as its forward does: {', '.join(takes)}"
            )
        with trace.swapped():
            output = self.layer(**arguments)
            loss = output if self.loss is None else self.loss(output, *values.values())
        if not isinstance(loss, paddle.pir.Value) or any(n != 1 for n in loss.shape):
            raise CompileError(f"the loss must be a tensor of one element, not {loss!r:.80}")
        trace.output(LOSS, loss)
        return loss


def tensors_of(layer: Any) -> dict[str, Any]:
    """A layer's parameters and buffers. One that is tied has its first name."""
    buffers = {name: each for name, each in layer.named_buffers() if each._is_initialized()}
    return dict(layer.named_parameters()) | buffers


def _static_clip(clip: Any) -> Any:
    """Only the clip by the global norm has a static form. The others' eager code serves as one."""
    is_inherited = clip is not None and type(clip)._pir_clip is import_paddle().nn.clip.ClipGradBase._pir_clip
    return clip._dygraph_clip if is_inherited else clip


class _Trace(ExitStack):
    """Static mode, in a new program that has a value for each tensor of a layer."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self._paddle = paddle = import_paddle()
        self._layer, self._tensors = layer, tensors_of(layer)
        self._main, self._startup = paddle.pir.Program(), paddle.pir.Program()
        self._names = {tensor.name: name for name, tensor in self._tensors.items()}
        """distir's name for each of Paddle's, which count the layers that a process has made."""
        self._given = {name: tensor for name, tensor in self._tensors.items() if tensor._is_initialized()}
        self.values: dict[str, Any] = {}

    def __enter__(self) -> "_Trace":
        paddle = self._paddle
        if paddle.in_dynamic_mode():
            paddle.enable_static()
            self.callback(paddle.disable_static)
        self.enter_context(paddle.utils.unique_name.guard())
        self.enter_context(paddle.static.program_guard(self._main, self._startup))
        with ExitStack() as failure:
            failure.callback(self.close)
            self.values = {name: self._value(name, tensor) for name, tensor in self._tensors.items()}
            failure.pop_all()
        return self

    def _value(self, name: str, tensor: Any) -> Any:
        paddle = self._paddle
        initializer = (
            paddle.nn.initializer.Constant() if name in self._given else getattr(tensor, "_init_func", None)
        )
        if initializer is None:
            raise CompileError(f"{name!r} has neither a value nor an initializer")
        facts = {
            key: getattr(tensor, key)
            for key in ("optimize_attr", "regularizer", "need_clip")
            if hasattr(tensor, key)
        }
        dtype = tensor.dtype.name.lower()
        return paddle.pir.core.create_parameter(
            dtype,
            tensor.shape,
            tensor.name,
            initializer=initializer,
            trainable=not tensor.stop_gradient,
            **facts,
        )

    @contextmanager
    def swapped(self) -> Iterator[None]:
        """Recurrent layers also keep their parameters in a list, and have an empty buffer as scratch."""
        values = {id(tensor): self.values[name] for name, tensor in self._tensors.items()}
        for scratch in (each for each in self._layer.buffers() if id(each) not in values):
            values[id(scratch)] = self._paddle.zeros([0], scratch.dtype.name.lower())
        with ExitStack() as stack:
            for layer in self._layer.sublayers(include_self=True):
                for held in layer._parameters, layer._buffers:
                    stack.enter_context(
                        patch.dict(held, {key: values.get(id(each)) for key, each in held.items()})
                    )
                lists = {
                    key: [values[id(each)] for each in items]
                    for key, items in vars(layer).items()
                    if type(items) is list and items and all(id(each) in values for each in items)
                }
                stack.enter_context(patch.dict(vars(layer), lists))
            yield

    def output(self, name: str, value: Any) -> None:
        self._paddle._C_ops.fetch(value, name, 0)

    def gradients(self, loss: Any) -> dict[str, Any]:
        """By the name of each parameter that the loss depends on."""
        trained = {name: value for name, value in self.values.items() if not value.stop_gradient}
        found = (
            self._paddle.autograd.ir_backward.grad([loss], [*trained.values()], allow_unused=True)
            if trained
            else []
        )
        if not (gradients := {name: each for name, each in zip(trained, found) if each is not None}):
            raise CompileError("the loss depends on no parameter that is trained")
        return gradients

    def update(self, optimizer: Any, gradients: Mapping[str, Any]) -> None:
        """Append what `optimizer.step` does, by way of a copy of it with no state."""
        own, rate = copy.copy(optimizer), self._paddle.static.data(LEARNING_RATE, [], "float64")
        own._accumulators, own._master_weights, own._already_create_accumulator = defaultdict(dict), {}, set()
        own._accumulators_holder, own._learning_rate = {}, 1.0
        is_double = any(value.dtype.name.lower() == "float64" for value in gradients.values())
        own._learning_rate_map = {self._main: rate if is_double else rate.astype("float32")}
        groups = optimizer._param_groups
        for group in groups if isinstance(groups[0], dict) else [{"params": groups}]:
            if strangers := [each.name for each in group["params"] if each.name not in self._names]:
                raise CompileError(f"the optimizer has the parameter {strangers[0]!r}, but the layer has not")
            names = [self._names[each.name] for each in group["params"]]
            pairs = [(self.values[name], gradients[name]) for name in names if name in gradients]
            if isinstance(groups[0], dict):
                own._update_param_group({**group, "params": pairs})
            own._grad_clip = _static_clip(group.get("grad_clip", optimizer._grad_clip))
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Tensor do not have 'place'")
                own._apply_optimize(None, self._startup, pairs)
        states = {"master_weight": own._master_weights, **own._accumulators}
        before = {"master_weight": optimizer._master_weights, **optimizer._accumulators}
        for kind, values in states.items():
            for owner, value in values.items():
                if not value.has_name:
                    raise CompileError(
                        f"{type(optimizer).__name__} keeps its state in a way that cannot be traced"
                    )
                name = self._names[value.name] = f"{self._names[owner]}.{kind}"
                tensor = before.get(kind, {}).get(owner, optimizer._accumulators_holder.get(value.name))
                if tensor is not None:
                    self._given[name] = tensor

    def finish(self, amp: str | None = None) -> Traced:
        main, startup = (self._graph(program) for program in (self._main, self._startup))
        main = in_mixed_precision(main, amp) if amp else main
        wanted = [node for name, node in startup.outputs().items() if name not in self._given]
        needed = ancestors(startup.nodes, map(port, wanted))
        ends = [
            Node(SHADOW_OUTPUT, [port(n)], [], {"output_name": n.attrs[OUTPUT_NAMES[n.name]]}) for n in wanted
        ]
        return Traced(main, Block([*filter(needed.__contains__, startup.nodes), *ends]), self._given)

    def _graph(self, program: Any) -> Block:
        block = read(from_paddle(program))
        for node in block.nodes:
            key = INPUT_NAMES.get(node.name) or OUTPUT_NAMES.get(node.name)
            if key and node.attrs[key] in self._names:
                node.attrs = {**node.attrs, key: self._names[node.attrs[key]]}
                port(node).name = node.attrs[key]
        return replace(block, module=None)
