"""The passes, and the pipeline that joins them."""

from .annotate import annotate, parse_shards
from .checker import check_op
from .explanation import Collective, Explanation, Move, Reason, Sites
from .explanation_causes import Force
from .pipeline import partition
from .plan import Plan
from .report import Load

__all__ = [
    "Collective",
    "Explanation",
    "Force",
    "Load",
    "Move",
    "Plan",
    "Reason",
    "Sites",
    "annotate",
    "check_op",
    "parse_shards",
    "partition",
]
