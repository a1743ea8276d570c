"""What a rank runs for each node that is not simply a call of its ATen op."""

from distir.torch.kernels import attention, collectives, indexing, norms, prim, random

__all__ = ["attention", "collectives", "indexing", "norms", "prim", "random"]
