"""Loads Paddle itself, which only live programs and Paddle's kernels need."""

import os
import warnings
from importlib import import_module
from typing import Any

from distir.errors import DistirError

_LOG_LEVEL = "GLOG_minloglevel"


def import_paddle() -> Any:
    """Paddle reads its log level once, on import; by default it announces each start of its Executor."""
    chosen = _LOG_LEVEL in os.environ
    os.environ.setdefault(_LOG_LEVEL, "2")
    try:
        with warnings.catch_warnings(action="ignore"):
            return import_module("paddle")
    except ImportError as error:
        raise DistirError(f"this needs Paddle ({error}): install the extra distir[paddle]") from None
    finally:
        if not chosen:
            del os.environ[_LOG_LEVEL]
