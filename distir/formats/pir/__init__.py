"""PIR text, as PaddlePaddle prints it."""

from distir.formats.pir.parser import parse
from distir.formats.pir.printer import format_attribute, to_pir

__all__ = ["format_attribute", "parse", "to_pir"]
