"""A program as one function of torch's autograd."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from distir.errors import RunError
from distir.torch import internals
from distir.torch.program import Program


class Call(NamedTuple):
    """A program with the names of its inputs. `reseeded` gives one in which other outputs get gradients."""

    program: Program
    names: Sequence[str]
    reseeded: Callable[[frozenset[str]], Program]


def run(call: Call, tensors: Sequence[Tensor]) -> Any:
    """The model's result for these inputs."""
    captured = call.program.captured
    if captured.tangents:
        return captured.result.filled(_Function.apply(call, *tensors))
    with torch.no_grad():
        return captured.result.filled(_forward(call.program, dict(zip(call.names, tensors)))[0])


def _forward(program: Program, tensors: Mapping[str, Tensor]) -> tuple[list[Tensor], Sequence[Tensor], Any]:
    shards, homes = program.shards(tensors), program.homes
    outputs, updates, saved = program.forward(shards)
    for name, new in zip(program.captured.updates, updates):
        old = tensors[name]
        old.copy_(homes[name].like(new, _placements(old)))
    # Autograd forbids writes to a view that a function gives.
    results = [homes[name].result(x.detach()) for name, x in zip(program.captured.result.names, outputs)]
    return results, saved, shards


def _placements(tensor: Tensor) -> Any:
    return tensor.placements if isinstance(tensor, DTensor) else None


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        results, saved, ctx.shards = _forward(call.program, dict(zip(call.names, tensors)))
        captured = call.program.captured
        ctx.call, ctx.tensors, ctx.versions = call, tensors, list(map(internals.version_of, tensors))
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        named = zip(captured.result.names, results)
        ctx.mark_non_differentiable(*(x for name, x in named if name not in captured.differentiable))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RunError("a parallel module has no gradients of gradients, so create_graph must be False")
        (program, names, reseeded), saved = ctx.call, list(ctx.saved_tensors)
        internals.release_saved(ctx)
        tangents = {
            name: grad for name, grad in zip(program.captured.result.names, grads) if grad is not None
        }
        if not tangents:
            return (None,) * (1 + len(names))
        is_expected = tangents.keys() == program.captured.tangents.keys()
        for name, tensor, version in zip(names, ctx.tensors, ctx.versions):
            is_read = tensor.requires_grad or not is_expected
            if is_read and internals.version_of(tensor) != version and name not in program.captured.updates:
                raise RunError(f"{name} was changed in place between the forward pass and the backward pass")
        if not is_expected:  # run the forward pass again, on the same shards and seed
            saved.clear()
            program = reseeded(frozenset(tangents))
            saved += program.forward(ctx.shards)[2]
        shards, homes = program.backward(saved, tangents), program.homes
        return None, *(
            homes[name].like(shards[name], _placements(tensor)) if name in shards else None
            for name, tensor in zip(names, ctx.tensors)
        )
