"""pir text and Paddle's JSON as xDSL front ends and targets."""

from dataclasses import dataclass
from typing import IO

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.utils.frontend import Frontend
from xdsl.utils.target import Target

from distir.formats.loading import decoded, parser_for
from distir.formats.pir import to_pir
from distir.support import read_stream


@dataclass(frozen=True)
class PirFrontend(Frontend):
    """The front end for pir text."""

    name = "pir"

    def parse(self, ctx: Context, input: IO[bytes], input_name: str = "input") -> ModuleOp:
        return parser_for(self.name)(decoded(read_stream(input, input_name), input_name), input_name)


@dataclass(frozen=True)
class JsonFrontend(PirFrontend):
    """The front end for Paddle's JSON."""

    name = "json"


@dataclass(frozen=True)
class PirTarget(Target):
    """The target that prints pir text."""

    name = "pir"

    def emit(self, ctx: Context, module: ModuleOp, output: IO[str]) -> None:
        output.write(to_pir(module))
