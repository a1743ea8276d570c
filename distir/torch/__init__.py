"""PyTorch models on many ranks: `parallelize` a module, and train it as any other."""

from distir.torch.module import ParallelModule, parallelize
from distir.torch.program import FallbackWarning
from distir.torch.weights import initialize, load_safetensors

__all__ = ["FallbackWarning", "ParallelModule", "initialize", "load_safetensors", "parallelize"]
