"""Every private name of torch that distir uses. Releases may change them, so they are all here."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.utils._pytree as pytree
import torch.utils.checkpoint
from torch import Tensor, nn
from torch._C._dynamo import eval_frame
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.eval_frame import skip_code
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.distributed import _functional_collectives  # noqa: F401 - it registers their meta kernels
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = ["DTensorSpec", "FakeTensor", "OpOverload", "TorchDispatchMode", "pytree"]

collectives: Any = torch.ops._c10d_functional
onednn_linear: Any = getattr(getattr(torch.ops.mkldnn, "_linear_pointwise", None), "default", None)
"""`x @ weight.T + bias` and an activation. Builds without oneDNN lack it."""
DATA_DEPENDENT = (DataDependentOutputException, DynamicOutputShapeException)
"""What a fake tensor raises when it is asked for its elements."""

without_modes: Callable[[], AbstractContextManager[Any]] = _disable_current_modes
without_autocast: Callable[[], AbstractContextManager[Any]] = torch._C._DisableAutocast
next_sequence_number: Callable[[], int] = torch.autograd._get_sequence_nr


def schema_of(op: OpOverload) -> Any:
    """An op's schema."""
    return op._schema


def is_collective(op: Any) -> bool:
    """Whether an op is one of `collectives`."""
    return isinstance(op, OpOverload) and op.namespace == "_c10d_functional"


def running_sequence_number() -> int:
    """In a backward pass, what `next_sequence_number` was before the forward op whose gradient is at hand."""
    node = torch._C._current_autograd_node()
    return 0 if node is None else int(node._sequence_nr())


def tensor_tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The dicts that hold a module's own parameters and its own buffers."""
    return module._parameters, module._buffers


def share_contents(module: nn.Module, other: nn.Module) -> None:
    """Give `module` the parameters, buffers and children of `other`, under the same names."""
    for table in "_parameters", "_buffers", "_modules", "_non_persistent_buffers_set":
        vars(module)[table] = vars(other)[table]


def version_of(tensor: Tensor) -> int:
    """A number that grows when a tensor is overwritten."""
    return 0 if tensor.is_inference() else tensor._version


def release_saved(ctx: Any) -> None:
    """Drop a function's saved tensors, unless the graph is retained."""
    ctx.maybe_clear_saved_tensors()


def active_compiler() -> Any:
    """What `torch.compile` hands frames to, within a call that it wraps, and else None."""
    return eval_frame.get_eval_frame_callback() or None


def never_compile(function: Callable[..., Any]) -> None:
    """Dynamo leaves a function's own frame alone, but not those that it calls."""
    skip_code(function.__code__)


def compiled_by(compiler: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """A function that runs as if it were called within that wrapper."""

    def run(*args: Any) -> Any:
        before = eval_frame.set_eval_frame(compiler)
        try:
            return function(*args)
        finally:
            eval_frame.set_eval_frame(before)

    return run


def spec_of(mesh: DeviceMesh, placements: tuple[Placement, ...], like: Tensor) -> DTensorSpec:
    """What `distributed` needs to make a DTensor with the shape and dtype of `like`."""
    return DTensorSpec(mesh, placements, TensorMeta(like.shape, like.stride(), like.dtype))


def distributed(shard: Tensor, spec: DTensorSpec) -> DTensor:
    """`DTensor.from_local`, without the autograd function that takes most of its time."""
    return DTensor(shard, spec, requires_grad=False)


def local(tensor: DTensor) -> Tensor:
    """`DTensor.to_local`, without its autograd function."""
    return tensor._local_tensor


@contextmanager
def faking() -> Iterator[None]:
    """New tensors are fake, ops decompose as in torch's own compiler, and models are told of an export."""
    with ExitStack() as stack:
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        stack.enter_context(enable_python_dispatcher())
        stack.enter_context(torch.autograd._force_original_view_tracking(True))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(patch.multiple(torch.compiler, _is_compiling_flag=True, _is_exporting_flag=True))
        stack.enter_context(patch.object(torch.nn.init, "_no_grad_trunc_normal_", _truncated_normal))
        # The caller's hooks for saved tensors expect real ones.
        while hooks := torch._C._autograd._top_saved_tensors_default_hooks(True):
            torch._C._autograd._pop_saved_tensors_default_hooks()
            stack.callback(torch._C._autograd._push_saved_tensors_default_hooks, *hooks)
        # These would choose kernels that only some devices have, and that no rule covers.
        stack.enter_context(patch.object(torch.backends.mha, "_is_fastpath_enabled", False))
        stack.callback(torch._C._set_mkldnn_enabled, torch._C._get_mkldnn_enabled())
        torch._C._set_mkldnn_enabled(False)
        yield


@torch.no_grad()
def _truncated_normal(
    x: Tensor, mean: float, std: float, a: float, b: float, generator: Any = None
) -> Tensor:
    """By the inverse of the distribution function. Torch's own draws again until no element is rejected."""
    low, high = (math.erf((bound - mean) / (std * math.sqrt(2))) for bound in (a, b))
    shares = torch.empty(x.shape, dtype=torch.promote_types(x.dtype, torch.float32))
    shares.uniform_(max(low, -1 + 2**-24), min(high, 1 - 2**-24), generator=generator)
    return x.copy_((shares.erfinv() * (std * math.sqrt(2)) + mean).clamp(a, b))


@contextmanager
def functionalizing() -> Iterator[None]:
    """Dispatch modes see no in-place op on a `tracked` tensor, but the pure ops that stand for it."""
    torch._enable_functionalization(reapply_views=True)
    try:
        yield
    finally:
        torch._disable_functionalization()


def tracked(tensor: Tensor) -> Tensor:
    """A tensor that stands for this one at first, and for another each time it is overwritten."""
    return torch._to_functional_tensor(tensor)


def current(tensor: Tensor) -> Tensor:
    """What a `tracked` tensor stands for by now. Any other stands for itself."""
    if not torch._is_functional_tensor(tensor):
        return tensor
    torch._sync(tensor)
    return torch._from_functional_tensor(tensor)


def as_parameter(tensor: Tensor) -> None:
    """Make a tensor pass for an `nn.Parameter`."""
    vars(tensor)["_is_param"] = True


@contextmanager
def overriding(name: str, kernel: Callable[..., Any]) -> Iterator[None]:
    """A composite ATen op runs `kernel` on CPU tensors, after autocast and before autograd."""
    # The Python dispatcher remembers which kernel it chose, and `torch.compile` goes through it too.
    choices = getattr(torch.ops.aten, name).default._dispatch_cache
    with ExitStack() as stack:
        stack.callback(choices.clear)
        stack.enter_context(torch.library._scoped_library("aten", "IMPL")).impl(name, kernel, "AutogradCPU")
        choices.clear()
        yield


@contextmanager
def checkpointing_by(region: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
    """`torch.utils.checkpoint` only runs its function, within a `region`."""

    def steps(*_: Any, **__: Any) -> Iterator[None]:
        with region():
            yield

    class Reentrant:
        @staticmethod
        def apply(function: Callable[..., Any], _: bool, *args: Any) -> Any:
            with region():
                return function(*args)

    with patch.multiple(
        torch.utils.checkpoint, _checkpoint_without_reentrant_generator=steps, CheckpointFunction=Reentrant
    ):
        yield
