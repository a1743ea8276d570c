"""One view of everything that can be run: a plan, a partitioned folder, or a module on one device."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

from distir.errors import RunError
from distir.graph.nodes import PARAMETER, Block, Node, port
from distir.layout import Layout, Mesh
from distir.runtime.manifest import Manifest, Port

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp

    from distir.runtime.paddle.attribute_kinds import AttributeKinds


class Compiled(Protocol):
    """What the runtime needs of a `Plan`."""

    @property
    def manifest(self) -> Manifest: ...
    @property
    def source(self) -> Block: ...
    @property
    def syntax(self) -> str: ...
    def graph(self, rank: int) -> Block: ...
    def text(self, rank: int) -> str: ...


class Program(NamedTuple):
    """Something that can be run: its manifest, and the function that gives each rank's graph."""

    manifest: Manifest
    graph: Callable[[int], Block]
    weights: Callable[[], Mapping[str, Any]] = dict
    """Loads the values that come with the program."""
    kinds: "Callable[[], AttributeKinds | None]" = lambda: None
    """Loads the kinds of Paddle's attributes, where the graphs' own ops have lost them."""


Runnable: TypeAlias = "Compiled | ModuleOp | Block | Program | str | os.PathLike[str]"


def program_of(runnable: Runnable) -> Program:
    """The program of a plan, a module or a partitioned folder."""
    if isinstance(runnable, Program):
        return runnable
    if isinstance(runnable, Block):
        return _on_one_device(runnable)
    if isinstance(runnable, str | os.PathLike):
        from distir.runtime.folder.files import read_folder

        return read_folder(Path(runnable))
    if hasattr(type(runnable), "graph"):
        plan: Any = runnable
        return Program(plan.manifest, plan.graph)
    from xdsl.dialects.builtin import ModuleOp

    from distir.convert.from_xdsl import read

    if not isinstance(runnable, ModuleOp):
        raise RunError(
            f"a plan, a module or a partitioned folder can be run, not a {type(runnable).__name__}"
        )
    return _on_one_device(read(runnable))


def _on_one_device(block: Block) -> Program:
    mesh = Mesh([0])

    def ports(nodes: Mapping[str, Node]) -> dict[str, Port]:
        values = {name: port(node) for name, node in nodes.items()}
        for name, value in values.items():
            if value.opaque is not None:
                raise RunError(f"{name!r} is not a tensor, so it cannot go in or out", nodes[name].location)
        return {name: Port(v.tensor, Layout.replicated(mesh, v.ndim)) for name, v in values.items()}

    return Program(
        Manifest((0,), ports(block.inputs()), ports(block.outputs()), ports(block.state())), lambda _: block
    )


def parameter_names(block: Block) -> list[str]:
    """The inputs that Paddle saves with a model: its parameters, and other state that persists."""
    inputs = block.inputs().items()
    return [
        name for name, node in inputs if node.attrs.get("persistable", (node.name == PARAMETER,)) == (True,)
    ]
