"""`distir check`: all ranks against one device."""

import argparse
import math

from distir.errors import RunError

from . import arrays, model
from .progress import progress
from .terminal import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options of `distir check`."""
    parser.epilog = "Inputs that are not given, nor saved beside the model, are made from the seed."
    model.add_arguments(parser)
    arrays.add_arguments(parser)
    parser.add_argument(
        "--tolerance",
        type=float,
        help="the relative error allowed in floats (default: by the program's coarsest type)",
    )


def run(args: argparse.Namespace) -> None:
    """Do what the options of `distir check` ask."""
    import numpy as np

    from distir.dtypes import widened
    from distir.runtime.check.checking import check
    from distir.runtime.feeding import listed
    from distir.runtime.program import parameter_names

    if args.tolerance is not None and not 0 <= args.tolerance < math.inf:
        raise RunError(f"--tolerance must be a finite number from 0 up, not {args.tolerance}")
    with progress() as shown:
        given, plan = arrays.given_inputs(args), model.plan_model(args, shown)
        inputs = arrays.saved_weights(args.model, parameter_names(plan.source)) | given
        seeded = [name for name in plan.manifest.inputs if name not in inputs]
        if (
            args.inputs
            and seeded
            and (unknown := [name for name in given if name not in plan.manifest.inputs])
        ):
            raise RunError(
                f"missing inputs: {listed(seeded)}; the program has no input named {listed(unknown)}"
            )
        shown.stage("running")
        agreements = check(plan, inputs, seed=args.seed, tolerance=args.tolerance, kernels=args.kernels)
    if seeded:
        show(f"seeded inputs: {listed(seeded)}")
    for name, array, error in agreements:
        odd = np.count_nonzero(~np.isfinite(widened(array)))
        show(
            f"{name}: {'x'.join([*map(str, array.shape), array.dtype.name])}, largest difference {error:.2g}"
            + (f" ({odd} of {array.size} elements are not finite)" if odd else "")
        )
    count = len(plan.ranks)
    show(f"ok: {count} {'ranks match' if count > 1 else 'rank matches'} one device")
