"""Meshes, placements, layouts, and the box that each rank holds. No xDSL."""

from distir.layout.layout import Box, Layout, chunk
from distir.layout.mesh import Mesh
from distir.layout.placement import REDUCTIONS, Partial, Placement, Replicate, Shard
from distir.layout.tensor import DYNAMIC, Shape, Tensor

__all__ = [
    "DYNAMIC",
    "REDUCTIONS",
    "Box",
    "Layout",
    "Mesh",
    "Partial",
    "Placement",
    "Replicate",
    "Shape",
    "Shard",
    "Tensor",
    "chunk",
]
