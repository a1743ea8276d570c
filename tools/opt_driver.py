"""xdsl-opt with pir by default, located errors, and output written whole or not at all."""

import argparse
import re
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from functools import cached_property
from io import BytesIO

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import PassPipeline
from xdsl.universe import Universe
from xdsl.utils.arg_spec import parse_pipeline, parse_spec
from xdsl.utils.exceptions import ArgSpecParseError, DiagnosticException, ShrinkException
from xdsl.xdsl_opt_main import xDSLOptMain

from distir.errors import CompileError, DistirError, FormatError
from distir.formats.loading import STDIN, format_of, parser_for, read_source, source_files
from distir.support import protect, whole_file

from .terminal import Parser, emit

_SEPARATOR = "// -----"


def convert(argv: Sequence[str] | None) -> int:
    """Do what the arguments of `distir-opt` ask, and give the exit status."""
    with _options():
        tool = DistirOpt("Run passes on a program, and print the result.", argv)
    return tool.convert()


@contextmanager
def _options() -> Iterator[None]:
    """xDSL's errors for a bad pass, front end or target. `ArgSpecParseError` is not an `Exception`."""
    try:
        yield
    except (ArgSpecParseError, ValueError) as error:
        raise FormatError(str(error).strip()) from None


class DistirOpt(xDSLOptMain):
    """xDSL's tool, with distir's defaults and its handling of errors and files."""

    version_format = "distir-opt, on xdsl {xdsl_version}"

    @cached_property
    def universe(self) -> Universe:
        """xdsl-opt searches the installed packages four times; once is enough."""
        return Universe.get_multiverse()

    def register_all_dialects(self) -> None:
        for name, factory in self.universe.all_dialects.items():
            self.ctx.register_dialect(name, factory)

    def register_all_frontends(self) -> None:
        self.available_frontends.update(self.universe.all_frontends)

    def register_all_passes(self) -> None:
        self.available_passes.update(self.universe.all_passes)

    def register_all_targets(self) -> None:
        self.available_targets.update(self.universe.all_targets)

    def register_all_arguments(self, arg_parser: argparse.ArgumentParser) -> None:
        super().register_all_arguments(arg_parser)
        arg_parser.__class__, arg_parser.prog = Parser, "distir-opt"  # xDSL makes the parser
        arg_parser.set_defaults(target="pir")

    def setup_pipeline(self) -> None:
        passes = []
        for spec in parse_pipeline(self.args.passes):
            if spec.name not in self.available_passes:
                close = get_close_matches(spec.name, self.available_passes, 1)
                advice = f"did you mean {close[0]}?" if close else "--help lists the passes"
                raise FormatError(f"unknown pass {spec.name!r}: {advice}")
            try:
                passes.append(self.available_passes[spec.name]().from_spec(spec))
            except ValueError as error:
                raise FormatError(f"bad options for {spec.name}: {error}") from None
        self.pipeline = PassPipeline(tuple(passes))

    def convert(self) -> int:
        """Do what the arguments ask. Returns the exit status."""
        args, printed, failed = self.args, [], False
        to_stdout = args.output_file in (None, "-")
        if not to_stdout:
            protect(source_files(args.input_file or "-"), args.output_file)
        for chunk in self.chunks(read_source(args.input_file or "-")):
            module = None
            try:
                module = self.read(chunk)
                printed.append(self.transform(module))
            except ShrinkException:
                print("Success, can shrink")
                return 0
            except DistirError as error:
                if not (args.verify_diagnostics or (args.parsing_diagnostics and module is None)):
                    raise
                printed.append(f"{error}\n")
                failed = True
        output = f"{_SEPARATOR}\n".join(printed)
        if failed or to_stdout:
            emit(output)
        else:
            with whole_file(args.output_file) as file:
                file.write(output.encode())
        return int(args.shrink)

    def chunks(self, text: str) -> Iterator[str]:
        """Each is led by as many line breaks as came before it, so that line numbers are the file's."""
        lines = 0
        for chunk in re.split(f"(?m)^{_SEPARATOR}.*", text) if self.args.split_input_file else [text]:
            yield "\n" * lines + chunk
            lines += chunk.count("\n")

    def read(self, text: str) -> ModuleOp:
        name = STDIN if self.args.input_file in (None, "-") else self.args.input_file
        frontend = parse_spec(self.args.frontend).name if self.args.frontend else format_of(name)
        if frontend == "mlir":
            from distir.formats.mlir import parse_mlir

            return parse_mlir(text, name, self.ctx, not self.args.no_implicit_module)
        if frontend in ("pir", "json"):
            return parser_for(frontend)(text, name)
        module = self.parse_chunk(BytesIO(text.encode()), frontend)  # another package's front end
        assert module is not None
        return module

    def transform(self, module: ModuleOp) -> str:
        """Run the passes, and print the result."""
        from distir.dialects.verification import verify_module

        for step in self.pipeline.passes:
            start = time.perf_counter()
            try:
                step.apply(self.ctx, module)
            except DiagnosticException as error:
                raise CompileError(f"{step.name}: {error}") from None
            if self.args.time_passes:
                print(f"Pass {step.name} took {time.perf_counter() - start} seconds", file=sys.stderr)
            if not self.args.disable_verify:
                verify_module(module)
            if self.args.print_between_passes and step is not self.pipeline.passes[-1]:
                emit(f"IR after {step.name}:\n{self.printed(module)}\n")
        return self.printed(module)

    def printed(self, module: ModuleOp) -> str:
        args = self.args
        if args.target == "mlir" and not args.syntax_highlight:
            from distir.formats.mlir import print_mlir

            return print_mlir(
                module,
                self.ctx.loaded_dialects,
                print_generic_format=args.print_op_generic,
                print_properties_as_attributes=args.print_no_properties,
                print_debuginfo=args.print_debuginfo,
            )
        with _options():
            return self.output_resulting_program(module)
