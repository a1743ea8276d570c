"""The passes, and the pipeline that joins them."""

from .annotate import annotate, parse_shards
from .driver.partition import partition
from .explain import Explained
from .explain.causes import CauseKind
from .explain.explanation import Collective, Explanation, Move
from .explain.reasons import Reason, Sites, Verdict
from .names import as_globs
from .options import Choice, parse_sizes
from .plan import Plan
from .plan.report import Load

__all__ = [
    "CauseKind",
    "Choice",
    "Collective",
    "Explained",
    "Explanation",
    "Load",
    "Move",
    "Plan",
    "Reason",
    "Sites",
    "Verdict",
    "annotate",
    "as_globs",
    "parse_shards",
    "parse_sizes",
    "partition",
]
