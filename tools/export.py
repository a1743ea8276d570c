"""`distir export`: writes a propagated model's dist attributes as Paddle's protobuf messages."""

import argparse
from fnmatch import fnmatchcase
from urllib.parse import quote
from zipfile import ZipFile, ZipInfo

from distir.errors import CompileError
from distir.support import whole_file

from . import model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options of `distir export`."""
    model.add_arguments(parser)
    parser.add_argument(
        "-o",
        "--output",
        required=True,
        metavar="FILE",
        help="gets one OperatorDistAttrProto with the layouts of all inputs and outputs",
    )
    parser.add_argument(
        "--ops",
        action="append",
        metavar="NAME",
        help="write instead a zip with a message for each op that matches NAME, such as '*gelu'; repeatable",
    )
    parser.add_argument("--flat", action="store_true", help="encode dims_mapping as the schema of 2022 does")
    parser.add_argument("--text", action="store_true", help="write text protobuf")


def run(args: argparse.Namespace) -> None:
    """Do what the options of `distir export` ask."""
    from distir.formats.proto import encode, encode_text
    from distir.formats.proto_export import op_attr, program_attr

    def message(attr: object) -> bytes:
        return encode_text(attr, flat=args.flat).encode() if args.text else encode(attr, flat=args.flat)

    model.check_output(args, args.output)
    program = model.compile_model(args, model.load_model(args)).propagated
    with whole_file(args.output) as file:
        if not args.ops:
            file.write(message(program_attr(program)))
            return
        nodes = list(program.walk())
        for pattern in args.ops:
            if not any(fnmatchcase(node.name, pattern) for node in nodes):
                raise CompileError(f"--ops {pattern!r} matches no op; names are like {nodes[-1].name}")
        with ZipFile(file, "w") as archive:
            for at, node in enumerate(nodes):
                if any(fnmatchcase(node.name, pattern) for pattern in args.ops):
                    name = f"{at:0{len(str(len(nodes)))}}.{quote(node.name, safe='')}"
                    archive.writestr(
                        ZipInfo(name + (".txtpb" if args.text else ".bin")), message(op_attr(node))
                    )
