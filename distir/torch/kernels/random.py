"""The random `prim` ops. Each element is a hash of a key and its global coordinates, so replicas agree.

The coordinates are hashed without the key, so the emitter works that out once. A call then mixes the key
into each row, in 64 bits, and takes a few passes over the elements, in 32.
"""

import hashlib
import math

import torch
from torch import Tensor

from distir.errors import CompileError
from distir.torch.kernels.table import Site, kernel
from distir.torch.schemas import torch_dtype

_GOLDEN = 0x9E3779B97F4A7C15 - (1 << 64)


def _mixed(bits: Tensor) -> Tensor:
    """SplitMix64's finaliser. Torch's shifts keep the sign, which the masks undo."""
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        bits = (bits ^ ((bits >> shift) & ((1 << 64 - shift) - 1))) * (factor - (1 << 64))
    return bits ^ ((bits >> 31) & ((1 << 33) - 1))


@kernel("prim.random_key")
def _random_key(seed: None, *, salt: int = 0, site: Site) -> Tensor:
    digest = hashlib.blake2b(str(salt).encode(), digest_size=16).digest()
    words = [int.from_bytes(digest[at : at + 8], "little", signed=True) for at in (0, 8)]
    return site.seed() + torch.tensor(words, device=site.device)


def _shares(rows: Tensor, columns: Tensor) -> Tensor:
    """Multiples of 2**-24 in [0, 1), as float32."""
    bits = (rows.int() ^ columns.int()) * 0x7FEB352D
    bits = ((bits ^ (bits >> 15)) + (rows >> 32).int()) * 0x2C1B3C6D
    bits = (bits ^ (bits >> 13)) * 0x297A2D39
    return (bits >> 8).float() * 2.0**-24 + 0.5


@kernel("prim.random")
def _random(
    key: Tensor,
    places: list[Tensor] | None,
    like: Tensor | None,
    *,
    distribution: str,
    dtype: str,
    site: Site,
) -> Tensor:
    if distribution not in ("uniform", "normal"):
        raise CompileError(f"torch has no kernel that draws from {distribution!r} by position")
    lines = places or [torch.zeros(1, dtype=torch.int64, device=site.device)]
    *outer, last = (
        _mixed(_mixed((line + 1) * _GOLDEN) + dim).reshape(len(line), *[1] * (len(lines) - 1 - dim))
        for dim, line in enumerate(lines)
    )
    rows, columns = _mixed(sum(outer, key[0])), last * (key[1] | 1)

    def uniform(turn: int) -> Tensor:
        return _shares(_mixed(rows + turn) if turn else rows, columns >> 32 - turn)

    drawn = uniform(0).to(torch_dtype(dtype))
    if dtype == "float64":
        drawn = drawn + uniform(1).double() * 2.0**-24
    if distribution == "normal":  # Box and Muller's transform
        drawn = (-2 * torch.log1p(-drawn)).sqrt() * torch.cos(2 * math.pi * uniform(2))
    return drawn.reshape(site.result.shape)
