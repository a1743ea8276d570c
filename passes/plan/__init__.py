"""A partitioned program: every rank's part, and what it costs."""

from collections.abc import Mapping
from functools import cached_property

from xdsl.dialects.builtin import ModuleOp

from distir.arguments import as_integer
from distir.convert.legalize import default_target, legalize
from distir.convert.to_xdsl import write
from distir.errors import CompileError
from distir.graph.nodes import UPSTREAM_DIALECTS, Block, Node, port
from distir.layout import Tensor
from distir.planning.cost import CostModel
from distir.runtime.manifest import Manifest, Port
from distir.support import paused_gc

from ..box import box, layout_of
from ..fuse import fuse
from ..lower.rank import ranks_of
from ..lower.work import Work
from ..usual_sizes import as_priced
from .report import Load, Report, traffic_of
from .templates import Templates


class Plan:
    """A partitioned program. `source` is its canonical form, and `propagated` and `boxed` its stages."""

    def __init__(
        self,
        source: Block,
        propagated: Block,
        cost: CostModel,
        fallbacks: Mapping[str, Node],
        *,
        keep: bool = False,
    ) -> None:
        self.source, self.propagated, self.cost, self.fallbacks = source, propagated, cost, fallbacks
        self.keep = keep

    @cached_property
    def boxed(self) -> Block:
        with paused_gc():
            return fuse(box(self.propagated, self.cost))

    @cached_property
    def _templates(self) -> Templates:
        return Templates(self.boxed)

    @cached_property
    def priced(self) -> Block:
        """`boxed`, node for node, at the usual sizes that it was planned for."""
        return as_priced(self.boxed)

    @cached_property
    def _priced_templates(self) -> Templates:
        return self._templates if self.priced is self.boxed else Templates(self.priced)

    @cached_property
    def ranks(self) -> tuple[int, ...]:
        return ranks_of(self._templates.meshes)

    @cached_property
    def _target(self) -> str:
        return default_target(self.boxed)

    @cached_property
    def syntax(self) -> str:
        """The syntax of `text`: "mlir" for a function of upstream ops, which pir cannot hold, or else
        "pir"."""
        is_upstream = any(node.name.startswith(UPSTREAM_DIALECTS) for node in self.source.walk())
        return "mlir" if self.source.function and is_upstream else "pir"

    def graph(self, rank: int, target: str | None = None) -> Block:
        """One rank's program, as the runtime takes it."""
        rank = as_integer(rank, "a rank", CompileError)
        with paused_gc():
            return legalize(self._templates.of(rank).graph(rank), self._target if target is None else target)

    def program(self, rank: int, target: str | None = None) -> ModuleOp:
        """A new module that holds one rank's program. `target` is as for `dist-lower`."""
        return write(self.graph(rank, target))

    def text(self, rank: int) -> str:
        """One rank's program as text."""
        rank = as_integer(rank, "a rank", CompileError)
        if self.syntax == "mlir":
            from distir.formats.mlir import to_mlir

            return to_mlir(self.program(rank))
        with paused_gc():
            return self._templates.of(rank).text(rank)

    @cached_property
    def loads(self) -> dict[int, Load]:
        """Each rank's work, traffic and peak memory."""
        loads = {}
        with paused_gc():
            rates: dict[int, float] = {}
            for mesh in self._templates.meshes:
                rates |= dict.fromkeys(mesh.ids, self.cost.rate(mesh))
            traffic = traffic_of(self.priced, self.ranks, self.cost)
            for rank, (count, received, sent, seconds) in zip(self.ranks, traffic):
                work = self._priced_templates.of(rank).work
                seconds += work.seconds(self.cost, rates[rank])
                loads[rank] = Load(count, received, sent, work.flops, work.peak_bytes, seconds)
        return loads

    @cached_property
    def least_peak_bytes(self) -> int:
        """The highest peak of any rank if every size that is only assumed were 0."""
        lowerings = {self._priced_templates.of(rank).lowering for rank in self.ranks}
        return max(Work(each.program, each.by_rank, least=True).peak_bytes for each in lowerings)

    @cached_property
    def report(self) -> Report:
        return Report.of(self.loads, list(self.fallbacks))

    @cached_property
    def manifest(self) -> Manifest:
        def ports(nodes: Mapping[str, Node]) -> dict[str, Port]:
            values = {name: (port(node), node) for name, node in nodes.items()}
            return {
                name: Port(Tensor(v.shape, v.dtype), layout_of(v, node)) for name, (v, node) in values.items()
            }

        program = self.propagated
        return Manifest(self.ranks, ports(program.inputs()), ports(program.outputs()), ports(program.state()))
