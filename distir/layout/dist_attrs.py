"""Layouts with what Paddle's protobuf schema stores beside them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from distir.errors import LayoutError
from distir.layout.layout import Layout
from distir.layout.mesh import Mesh
from distir.layout.tensor import DYNAMIC, Shape


@dataclass(frozen=True)
class TensorDistAttr:
    """`dims` is as in `Layout`. A tensor that has not been placed has no mesh."""

    mesh: Mesh | None = None
    dims: tuple[tuple[int, ...], ...] = ()
    batch_dim: int = 0
    dynamic_dims: tuple[bool, ...] = ()
    chunk_id: int = 0

    def __post_init__(self) -> None:
        ndim = len(self.dims)
        if self.layout is None and any(self.dims):
            raise LayoutError("dims_mapping names mesh axes, but there is no mesh")
        if ndim and not -ndim <= self.batch_dim < ndim:
            raise LayoutError(f"batch_dim {self.batch_dim} is not among {ndim} dimensions")
        if len(self.dynamic_dims) not in (0, ndim):
            raise LayoutError(f"dynamic_dims has {len(self.dynamic_dims)} entries for {ndim} dimensions")

    @classmethod
    def of(cls, layout: Layout, shape: Shape) -> "TensorDistAttr":
        if layout.pending:
            raise LayoutError(f"the layout [{layout}] is partial, which Paddle's schema cannot hold")
        return cls(layout.mesh, layout.dims, dynamic_dims=tuple(n == DYNAMIC for n in shape))

    @property
    def layout(self) -> Layout | None:
        return None if self.mesh is None else Layout(self.mesh, self.dims)


@dataclass(frozen=True)
class OperatorDistAttr:
    """The layouts that an op takes and gives, by name."""

    mesh: Mesh | None = None
    inputs: Mapping[str, TensorDistAttr] = field(default_factory=dict)
    outputs: Mapping[str, TensorDistAttr] = field(default_factory=dict)
    impl_type: str = "default"
    impl_idx: int = 0
    chunk_id: int = 0
