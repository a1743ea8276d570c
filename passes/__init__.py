"""The passes, and the pipeline that joins them."""

from .annotate import annotate, parse_shards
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
    "parse_shards",
    "partition",
]
