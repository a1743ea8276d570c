"""The options that `distir run` and `distir check` share."""

import argparse
from typing import Any


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options that give a run its arrays."""
    parser.add_argument(
        "--inputs",
        action="append",
        default=[],
        metavar="FILE",
        help="global arrays in an .npz, .safetensors or .npy file, or a folder of .npy; "
        "repeatable, and later ones win",
    )
    parser.add_argument("--seed", type=int, default=0, help="for random ops and seeded inputs (default: 0)")
    parser.add_argument(
        "--kernels", choices=("numpy", "paddle"), default="numpy", help="what computes the ops"
    )


def given_inputs(args: argparse.Namespace) -> dict[str, Any]:
    """The arrays in the files of --inputs, unread. A later file wins."""
    from distir.formats.arrays import list_arrays

    return {name: array for path in args.inputs for name, array in list_arrays(path).items()}


def saved_weights(model: str, names: list[str]) -> dict[str, Any]:
    """The parameters that Paddle saved beside a model, if it did."""
    from distir.formats.loading import weights_beside
    from distir.formats.paddle.pdiparams import read_parameters

    weights = weights_beside(model)
    return read_parameters(weights, names) if weights else {}
