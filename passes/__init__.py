"""The passes, and the pipeline that joins them."""

from .annotate import annotate, parse_shards
from .pipeline import partition
from .plan import Plan

__all__ = ["Plan", "annotate", "parse_shards", "partition"]
