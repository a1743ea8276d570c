"""The `distir-opt` command."""

from collections.abc import Sequence

from .exits import compiling


def main(argv: Sequence[str] | None = None) -> int:
    """Run `distir-opt`, and give its exit status."""
    return compiling("distir-opt", lambda: _convert(argv), argv is None)


def _convert(argv: Sequence[str] | None) -> int:
    from .opt_driver import convert  # late, so that xDSL too loads under the guard and without collections

    return convert(argv)
