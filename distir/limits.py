"""Sizes past which input is refused."""

MAX_FILE_BYTES = 1 << 30
MAX_OPS = 1_000_000
MAX_NESTING = 32
MAX_RANKS = 1 << 16
MAX_MESH_AXES = 8
MAX_MICRO_BATCHES = 1 << 14
MAX_TENSOR_DIMS = 16
MAX_ELEMENTS = 1 << 48

CACHE_SIZE = 1 << 14
"""Entries in each table of interned types, attributes and spellings."""
