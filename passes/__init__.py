"""The passes, and the pipeline that joins them."""

from typing import TYPE_CHECKING

from .annotate import annotate, parse_shards
from .pipeline import partition
from .plan import Plan

if TYPE_CHECKING:  # loads the runtime, which partitioning does not need
    from .checker import check_op as check_op

__all__ = ["Plan", "annotate", "parse_shards", "partition"]
