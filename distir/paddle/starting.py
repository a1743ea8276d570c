"""Gives the session of a training step its first state."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from distir.convert.to_xdsl import write
from distir.dtypes import Array
from distir.errors import CompileError
from distir.graph.nodes import SHADOW_OUTPUT, Block, Node
from distir.layout import Layout, Mesh, Tensor
from distir.layout.spelling import LayoutLike
from distir.layout.tensor import as_dtype, as_shape
from distir.ops.builder import NodeBuilder
from distir.paddle.tracing import Traced
from distir.passes import Plan, annotate, partition
from distir.runtime.feeding import checked
from distir.runtime.local import is_in_job
from distir.runtime.session import Session, Shards

_PRESENT = "distir.present"
"""An output on every rank."""


def type_of(example: Any) -> Tensor:
    """The type of an array, a Paddle tensor or an `InputSpec`."""
    example = example if hasattr(example, "dtype") else np.asarray(example)
    dtype = getattr(example.dtype, "name", example.dtype)
    return Tensor(as_shape(tuple(example.shape), CompileError), as_dtype(str(dtype).lower(), CompileError))


def planned_beside(program: Block, layouts: Mapping[str, LayoutLike], like: Plan) -> Plan:
    """The plan of a program that serves another's, and so must have all its ranks."""
    builder, everyone = NodeBuilder(), Mesh(like.ranks)
    builder.nodes.append(Node(SHADOW_OUTPUT, [builder.full((), 0, "int64")], [], {"output_name": _PRESENT}))
    program = replace(program, nodes=[*program.nodes, *builder.nodes])
    mesh = like.propagated.mesh or everyone
    layouts = {**layouts, _PRESENT: Layout.replicated(everyone, 0)}
    return partition(annotate(write(program), mesh, layouts), like.cost)


def session_of(plan: Plan, weights: Mapping[str, Any] | None = None) -> Session:
    """On Paddle's kernels: in this MPI job, or else in the simulator."""
    return Session(plan, weights, backend="mpi" if is_in_job() else "sim", kernels="paddle")


def started(plan: Plan, traced: Traced, seed: int) -> Session:
    """A session with its first state. Of what has no value yet, each rank makes only its own shards."""
    shards, names = Shards(), list(traced.startup.outputs())
    if names:
        layouts = {name: plan.manifest.inputs[name].layout for name in names}
        with session_of(planned_beside(traced.startup, layouts, plan)) as startup:
            shards = startup.run_shards({}, seed=seed)
    session = session_of(plan, {name: _agreed(name, tensor) for name, tensor in traced.given.items()})
    session.hold(shards, names)
    return session


def _agreed(name: str, tensor: Any) -> Array:
    """The first process's values, since each may have drawn its own."""
    array = np.array(checked(name, tensor, type_of(tensor)), order="C")
    if is_in_job():
        from mpi4py import MPI

        MPI.COMM_WORLD.Bcast(array.reshape(-1).view(np.uint8))
    return array
