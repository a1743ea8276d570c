"""`distir.paddle.parallelize`: a training step whose state stays on the ranks."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any, Self

import numpy as np

from distir.arguments import as_integer, unexpected
from distir.convert.to_xdsl import write
from distir.dtypes import Array, dtype_named
from distir.errors import CompileError, RunError
from distir.formats.arrays import Header, Stored
from distir.formats.paddle.library import import_paddle
from distir.graph.nodes import port
from distir.layout import DYNAMIC, Mesh
from distir.layout.mesh import MeshLike, as_mesh
from distir.layout.spelling import LayoutLike
from distir.paddle.starting import planned_beside, session_of, started, type_of
from distir.paddle.tracing import (
    FINITE,
    GRADIENT,
    LEARNING_RATE,
    LOSS,
    LOSS_SCALE,
    Traced,
    Training,
    tensors_of,
)
from distir.passes import Plan, annotate, partition
from distir.passes.driver.optimizer_state import OptimizerState, held_bytes, with_room_for  # type: ignore[import-not-found, unused-ignore]
from distir.runtime.local import is_in_job, this_machine
from distir.runtime.session import next_seed

_AMP = (None, "bfloat16", "float16")
_FIRST_SCALE, _SCALE_PATIENCE = 2.0**16, 2000
"""float16's loss scale starts as `paddle.amp.GradScaler`'s does, and doubles after so many good updates."""


def parallelize(
    layer: Any,
    loss: Callable[..., Any] | None,
    optimizer: Any,
    mesh: MeshLike | None,
    *,
    batch: Mapping[str, Any],
    shard: Mapping[str, LayoutLike] | None = None,
    accumulate: int = 1,
    amp: str | None = None,
    seed: int = 0,
    **options: Any,
) -> "Step":
    """The training step of a layer on a mesh: a rank in each process of `mpiexec`, or all in this one.

    `batch` has an example or an `InputSpec` of each input. Those that `layer.forward` names go to it, and the
    others follow its output as arguments of `loss`. With no `loss`, the layer gives that itself. `shard` has
    layouts by name, as for `annotate`. Each update takes the mean gradient of `accumulate` calls. `amp` is
    the dtype of mixed precision. `options` are those of `partition`.
    """
    paddle = import_paddle()
    for given, kind in (layer, paddle.nn.Layer), (optimizer, paddle.optimizer.Optimizer):
        if not isinstance(given, kind):
            raise CompileError(f"expected a Paddle {kind.__name__}, not a {type(given).__name__}")
    stepper = next(kind for kind in type(optimizer).__mro__ if "step" in vars(kind))
    if stepper not in (paddle.optimizer.Optimizer, paddle.optimizer.Adam, paddle.optimizer.AdamW):
        raise CompileError(f"{stepper.__name__} has a step of its own, which cannot be traced")
    if not isinstance(batch, Mapping) or not batch:
        raise unexpected("an example of each input by name for the batch", batch, CompileError)
    if shard is not None and not isinstance(shard, Mapping):
        raise unexpected("layouts by name, such as {'x': 'S[0], R'}", shard, CompileError)
    if amp not in _AMP:
        raise unexpected('"bfloat16" or "float16" for amp', amp, CompileError)
    if (accumulate := as_integer(accumulate, "a number of calls", CompileError)) < 1:
        raise unexpected("at least one call for each update", accumulate, CompileError)
    if is_in_job() and options.get("cost") is None and options.get("cluster") is None:
        options["cost"] = this_machine().flat()
    training = Training(layer, loss, optimizer, {name: type_of(each) for name, each in batch.items()}, amp)
    mesh, seed = None if mesh is None else as_mesh(mesh), as_integer(seed, "a seed", CompileError)
    return Step(training, mesh, shard or {}, accumulate, seed, options)


@dataclass
class _Progress:
    """What a checkpoint keeps besides tensors."""

    calls: int
    seed: int
    loss_scale: float
    good_updates: int = 0

    def rescale(self, is_finite: bool) -> None:
        """Halve the loss scale after an overflow, and double it after many updates without one."""
        self.good_updates = self.good_updates + 1 if is_finite else 0
        if not is_finite:
            self.loss_scale /= 2
        elif self.good_updates == _SCALE_PATIENCE:
            self.loss_scale, self.good_updates = self.loss_scale * 2, 0


class Step:
    """A training step: it takes a batch and gives its loss. Under MPI all processes make the same calls."""

    def __init__(
        self,
        training: Training,
        mesh: Mesh | None,
        shard: Mapping[str, LayoutLike],
        accumulate: int,
        seed: int,
        options: Mapping[str, Any],
    ) -> None:
        self._training, self._accumulate, self._scales = training, accumulate, training.amp == "float16"
        self._progress = _Progress(0, next_seed(seed), _FIRST_SCALE if self._scales else 1.0)
        is_split = accumulate > 1 or self._scales
        traced = training.accumulation(accumulate) if is_split else training.step()
        self._sums = [name for name in traced.main.inputs() if is_split and name.endswith(GRADIENT)]
        self.plan: Plan
        """The plan of a call. Where it only accumulates, the update has a plan of its own."""
        if is_split:
            update = training.update([name.removesuffix(GRADIENT) for name in self._sums])
            self.plan, update_plan = _planned_apart(traced, update, self._sums, mesh, shard, options)
            self._updater = started(update_plan, update, seed)
        else:
            self.plan = partition(annotate(write(traced.main), mesh, shard), **options)
            self._updater = started(self.plan, traced, seed)
        self._session = session_of(self.plan) if is_split else self._updater
        self._summed = 0
        self._shared = list(tensors_of(training.layer)) if is_split else []
        self._restart()

    @property
    def calls(self) -> int:
        """How many batches have been trained on, those before a checkpoint too."""
        return self._progress.calls

    @property
    def leads(self) -> bool:
        """Whether this is the first process."""
        return self.plan.ranks[0] in self._session.ranks

    @property
    def rows(self) -> slice:
        """The rows of the batch that this process reads."""
        ports = [self.plan.manifest.inputs[name] for name in self._training.batch]
        sizes = {tensor.shape[:1] for tensor, _ in ports}
        if len(sizes) > 1 or sizes & {(), (DYNAMIC,)}:
            raise RunError("only a batch whose inputs all have one static number of rows can be fed by rows")
        spans = [
            layout.box(tuple(max(n, 0) for n in tensor.shape), rank)[0]
            for tensor, layout in ports
            for rank in self._session.ranks
            if rank in layout.mesh
        ]
        return slice(min((span[0] for span in spans), default=0), max((span[1] for span in spans), default=0))

    def __call__(self, **batch: Any) -> float:
        """Train on a batch, or on just its `rows`, at the optimizer's present learning rate."""
        progress, session = self._progress, self._session
        numbers = {LEARNING_RATE: self._training.optimizer.get_lr(), LOSS_SCALE: progress.loss_scale}
        feeds = {name: self._whole(name, array) for name, array in batch.items()}
        feeds |= {name: n for name, n in numbers.items() if name in session.manifest.inputs}
        outputs = session(feeds, seed=progress.seed, everywhere=True)
        progress.calls, progress.seed = progress.calls + 1, next_seed(progress.seed)
        if self._sums:
            self._summed += 1
            if self._summed == self._accumulate:
                self._update(bool(outputs[FINITE]), numbers[LEARNING_RATE])
        return float(outputs[LOSS].item())

    def _whole(self, name: str, array: Any) -> Any:
        """An input as the session takes it. It is checked there, where all processes hear of a fault."""
        tensor, shape = self._training.batch.get(name), tuple(getattr(array, "shape", ()))
        if tensor is None or not shape or tensor.shape[:1] in ((), shape[:1], (DYNAMIC,)):
            return array
        rows = self.rows
        is_own = shape[0] == rows.stop - rows.start
        return _Rows(np.asarray(array), rows.start, tensor.shape[0]) if is_own else array

    def _update(self, is_finite: bool, rate: float) -> None:
        updater, held = self._updater, self._session.held
        updater.hold(held, self._shared)
        if is_finite or not self._scales:
            feeds = {
                rank: {name: own[name] for name in self._sums if name in own} for rank, own in held.items()
            }
            for rank in filter(updater.manifest.inputs[LEARNING_RATE].layout.mesh.contains, feeds):
                feeds[rank][LEARNING_RATE] = np.array(rate, np.float64)
            updater.run_shards(feeds)
        if self._scales:
            self._progress.rescale(is_finite)
        self._restart()

    def _restart(self) -> None:
        """Give the accumulating session the latest parameters, and sums of zero."""
        held, self._summed = self._updater.held, 0
        for name in self._sums:
            tensor, layout = self.plan.manifest.inputs[name]
            for rank in (rank for rank in held if rank in layout.mesh):
                held[rank][name] = np.zeros(layout.local_shape(tensor.shape, rank), dtype_named(tensor.dtype))
        self._session.hold(held, [*self._shared, *self._sums])

    def state_dict(self) -> dict[str, Array]:
        """The layer's whole tensors on every process, as its `set_state_dict` takes them."""
        layer = self._training.layer
        names = {id(tensor): name for name, tensor in tensors_of(layer).items()}
        weights = self._session.weights(names.values(), everywhere=True)
        return {key: weights[names[id(tensor)]] for key, tensor in layer.state_dict().items()}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint of the layer, the optimizer and its schedule."""
        if self._summed:
            raise RunError("gradients are being accumulated: save once an update has been made")
        schedule = self._training.optimizer._learning_rate
        notes = {"schedule": schedule.state_dict() if hasattr(schedule, "state_dict") else None}
        self._updater.save(path, notes | {"progress": asdict(self._progress)})

    def load(self, path: str | os.PathLike[str]) -> None:
        """Go on from a checkpoint, whatever mesh wrote it."""
        notes, schedule = self._updater.load(path), self._training.optimizer._learning_rate
        self._restart()
        if isinstance(notes, dict) and "progress" in notes:
            saved = _Progress(**notes["progress"])
            keeps_scale = self._scales and saved.loss_scale != 1
            self._progress = saved if keeps_scale else replace(saved, loss_scale=self._progress.loss_scale)
            if notes["schedule"] and hasattr(schedule, "set_state_dict"):
                schedule.set_state_dict(notes["schedule"])

    def close(self) -> None:
        self._session.close()
        self._updater.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Rows(Stored):
    """A whole input, of which only the rows from `start` on that a process has can be read."""

    def __init__(self, rows: Array, start: int, total: int) -> None:
        super().__init__(lambda: Header((total, *rows.shape[1:]), rows.dtype, lambda: rows))
        self._start = start

    def __getitem__(self, index: Any) -> Array:
        first, *rest = index
        return self.load()[(slice(first.start - self._start, first.stop - self._start), *rest)]


def _planned_apart(
    accumulation: Traced,
    update: Traced,
    sums: Sequence[str],
    mesh: Mesh | None,
    shard: Mapping[str, LayoutLike],
    options: Mapping[str, Any],
) -> tuple[Plan, Plan]:
    """The plans of a call that only accumulates, and of the update. The first leaves room for the state."""
    inputs, updated = accumulation.main.inputs(), update.main.inputs()
    state = [name for name in updated if name not in inputs and name != LEARNING_RATE]
    # A sum lies as its parameter does, and the optimizer's state is the update's alone.
    first = {key + GRADIENT: each for key, each in shard.items() if _matches(key + GRADIENT, sums)}
    later = {key: each for key, each in shard.items() if _matches(key, updated) and not _matches(key, inputs)}
    first |= {key: each for key, each in shard.items() if key not in later}

    def within(bound: int | None) -> Plan:
        return partition(annotate(write(accumulation.main), mesh, first), **{**options, "memory": bound})

    @lru_cache(maxsize=1)
    def update_for(plan: Plan) -> Plan:
        layouts = {name: each.layout for name, each in plan.manifest.inputs.items() if name in updated}
        return planned_beside(update.main, later | layouts, plan)

    least = sum(port(updated[name]).tensor.nbytes for name in state) // mesh.size if mesh else 0
    room = OptimizerState(least, lambda plan: held_bytes(update_for(plan), state))
    plan = with_room_for(room, within, options)
    return plan, update_for(plan)


def _matches(pattern: str, names: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for name in names)
