"""JSON with located errors."""

import json
from typing import Any

from distir.errors import FormatError, Location


def read_json(text: str, filename: str) -> Any:
    """The value of JSON text. An error names its line and column."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        cause = (
            "it is cut short" if error.pos >= len(text.rstrip()) else error.msg.removesuffix(" at").lower()
        )
        raise FormatError(f"not valid JSON: {cause}", Location(filename, error.lineno, error.colno)) from None
    except (RecursionError, ValueError):
        raise FormatError(
            f"{filename}: its JSON nests too deeply, or has a number of absurd length"
        ) from None
