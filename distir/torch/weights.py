"""Fills a parallel module that was built on the meta device. Each rank makes or reads only its own shards."""

import json
import os
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from distir.arguments import unexpected
from distir.errors import CompileError, FormatError
from distir.graph.nodes import PARAMETER, SHADOW_OUTPUT, Node, pruned
from distir.passes.annotate import annotate_graph  # type: ignore[import-not-found, unused-ignore]
from distir.torch import internals
from distir.torch.capture.joint import Capture, Mode, capture
from distir.torch.module import ParallelModule
from distir.torch.program import Program, digest
from distir.torch.state import Held, held_by

_INDEX = "model.safetensors.index.json"


def initialize(model: ParallelModule, init: Callable[[nn.Module], object] | None = None) -> None:
    """Give a model the values that `init` would give the original. Every rank must call this.

    By default each part runs its `reset_parameters`, and then the `_init_weights` of the nearest model
    around it that has one. The random numbers follow from the first rank's seed, and not from the mesh.
    """
    _require_parallel(model)
    _initialize(model, init or _reset, held_by(model))


def _require_parallel(model: object) -> None:
    if not isinstance(model, ParallelModule):
        raise unexpected("what distir.torch.parallelize gives", model, CompileError)


def _reset(module: nn.Module, init_weights: Callable[[nn.Module], object] | None = None) -> None:
    init_weights = getattr(module, "_init_weights", init_weights)
    for child in module.children():
        _reset(child, init_weights)
    if reset := getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None):
        reset()
    if init_weights:
        init_weights(module)


def _initialize(
    model: ParallelModule, init: Callable[[nn.Module], object], wanted: Mapping[str, Held]
) -> None:
    """`init` is captured and partitioned as a call is, so it may write to any part of a tensor."""
    team, module = model.team, model.original
    layouts = {name: model.home(name).layout for name in held_by(model)}

    def call(_: object) -> None:
        init(module)

    def annotated() -> Capture:
        captured = capture(module, call, {}, Mode(grad=False))
        captured.updates = {name: name for name in captured.updates if name in wanted}
        if unset := [
            name for name, held in wanted.items() if held.tensor.is_meta and name not in captured.updates
        ]:
            raise CompileError(f"nothing gives {_listed(unset)} a value")
        captured.program.nodes = pruned(
            captured.program.nodes, (), lambda node: _is_removable(node, captured.updates)
        )
        annotate_graph(captured.program, team.mesh, layouts)
        return captured

    captured = team.together(annotated, lambda each: digest(each.program))
    program = Program(captured, {}, layouts, team)
    shards = program.shards({name: held.tensor for name, held in held_by(model).items()}, keeps=False)
    _, made, _ = team.together(lambda: program.forward(shards))
    _fill(model, dict(zip(program.captured.updates, made)))


def _is_removable(node: Node, wanted: Collection[str]) -> bool:
    """All parameters stay in the program, and so do the outputs that are wanted."""
    if node.name == SHADOW_OUTPUT:
        return node.attrs["output_name"] not in wanted
    return node.name != PARAMETER


def _listed(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


@torch.no_grad()
def _fill(model: ParallelModule, shards: Mapping[str, Tensor]) -> None:
    """The tensors keep their identities, so ties and optimizers stay right."""
    held = held_by(model)
    for name, shard in shards.items():
        old = held[name].tensor
        shard = shard.to(model.team.device, old.dtype).contiguous()
        placements, mesh = model.home(name).placements, model.team.device_mesh
        new = DTensor.from_local(shard, mesh, placements, shape=old.shape, stride=old.stride())
        if old.is_meta:
            torch.utils.swap_tensors(
                old, nn.Parameter(new, old.requires_grad) if held[name].is_parameter else new
            )
        else:
            old.copy_(new)


def load_safetensors(model: ParallelModule, path: str | os.PathLike[str]) -> None:
    """Read a model's shards from a safetensors file, or from a folder of them. Every rank must call this.

    Names may lack the model's `base_model_prefix`, or have it too. Buffers that no checkpoint holds, such as
    rotary tables, are initialized if they are on the meta device.
    """
    _require_parallel(model)
    held, stored = held_by(model), model.state_dict().keys()
    shards = model.team.together(
        lambda: _read(model, Path(path), {n: h for n, h in held.items() if stored & h.names})
    )
    if rest := {name: each for name, each in held.items() if name not in shards and each.tensor.is_meta}:
        _initialize(model, _reset, rest)
    _fill(model, shards)


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if not (path / _INDEX).exists():
        return sorted(path.glob("*.safetensors")) or [path / "model.safetensors"]
    names = set(json.loads((path / _INDEX).read_bytes())["weight_map"].values())
    return [path / Path(name).name for name in sorted(names)]


def _read(model: ParallelModule, path: Path, wanted: Mapping[str, Held]) -> dict[str, Tensor]:
    prefix, shards = f"{getattr(model, 'base_model_prefix', '')}.", {}
    with ExitStack() as stack, internals.without_modes():
        try:
            opened: list[Any] = [stack.enter_context(safe_open(file, "pt")) for file in _files(path)]
        except (OSError, SafetensorError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise FormatError(f"{path}: cannot read it as safetensors: {error}") from None
        files = {key: file for file in opened for key in file.keys()}  # noqa: SIM118
        keys = {
            name: next(filter(files.__contains__, [*held.names, *_respelt(held.names, prefix)]), "")
            for name, held in wanted.items()
        }
        if missing := [name for name, key in keys.items() if not key]:
            raise FormatError(f"{path} lacks {_listed(missing)}")
        for name, key in keys.items():
            stored, like = files[key].get_slice(key), wanted[name].tensor
            if stored.get_shape() != list(like.shape):
                raise FormatError(
                    f"{path}: {key} is {stored.get_shape()}, but the model's is {list(like.shape)}"
                )
            home = model.home(name)
            if 0 in home.shape:
                shard = torch.empty(home.shape)
            else:
                shard = stored[home.box] if like.ndim else files[key].get_tensor(key)
            # A copy, since a slice keeps the whole tensor's bytes.
            shards[name] = shard.to(
                model.team.device, like.dtype, copy=True, memory_format=torch.contiguous_format
            )
    return shards


def _respelt(names: list[str], prefix: str) -> list[str]:
    return [name.removeprefix(prefix) if name.startswith(prefix) else prefix + name for name in names]
