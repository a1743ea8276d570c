"""The attributes of Paddle's ops, with their kinds and defaults, from the C++ headers in its wheel."""

import ast
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from distir.dialects.attributes import ARRAY, BOOL, STRING
from distir.errors import DistirError
from distir.formats.paddle.library import import_paddle
from distir.formats.paddle.values import DTYPE, INT_ARRAY, PLACE
from distir.graph.nodes import Word

SCALAR = "scalar"
"""Stands for the kind of a number that may have any."""

_HEADERS = "include/paddle/fluid/pir/dialect/operator/ir"
_KINDS = {
    "bool": BOOL, "int": "0.a_i32", "int64_t": "0.a_i64", "float": "0.a_f32", "double": "0.a_f64",
    "std::string": STRING, "phi::DataType": DTYPE, "phi::Place": PLACE, "phi::Scalar": SCALAR,
}  # fmt: skip
_OTHER_KINDS = {
    **dict.fromkeys(["data.shape", "full.shape", "ones.shape", "zeros.shape"], INT_ARRAY),
    "lp_pool2d.kernel_size": INT_ARRAY,
    **dict.fromkeys(["median.axis", "nanmedian.axis", "nansum.axis"], INT_ARRAY),
    "full.value": SCALAR,
    "assert.summarize": "0.a_i64",
    **dict.fromkeys(["fused_gemm_epilogue.trans_x", "fused_gemm_epilogue.trans_y"], BOOL),
}
"""What the C++ type does not tell, for an op with its gradient and its in-place form."""
_PARAMETER = re.compile(
    r"(?:const )?(?P<list>std::vector<)?(?P<type>[\w:]+)>? ?&? ?(?<=[ &])(?P<name>\w+)"
    r"(?: ?= ?(?P<default>\{[^}]*\}|\"[^\"]*\"|[^,]*))?(?:,|$)"
)


class Attribute(NamedTuple):
    """An attribute's kind, and its default if it has one."""

    kind: str
    default: Any = None


@cache
def _classes() -> dict[str, str]:
    folder = Path(import_paddle().__file__).parent / _HEADERS
    try:
        text = "".join((folder / name).read_text("utf-8") for name in ("pd_op.h", "manual_op.h"))
    except OSError as error:
        raise DistirError(f"this needs the headers that Paddle's wheel comes with: {error}") from None
    named = ((re.search(r'return "(pd_op\.\w+)"', body), body) for body in text.split("\nclass "))
    return {found[1]: body for found, body in named if found}


def _default(text: str | None, kind: str) -> Any:
    if kind == PLACE:
        return Word("Place(undefined:0)")
    if text is None:
        return None
    if kind == DTYPE:
        return Word(text.rpartition(":")[2].lower().replace("undefined", "Undefined"))
    if kind == BOOL:
        return text == "true"
    try:
        value = ast.literal_eval(re.sub(r"(?<=[\d.])f\b", "", text).replace("{", "[").replace("}", "]"))
    except (ValueError, SyntaxError):  # a C++ expression
        return None
    return tuple(value) if isinstance(value, list) else value


@cache
def attributes_of(op: str) -> Mapping[str, Attribute]:
    """The parameters of an op's builders by name. Those that the op takes as operands are among them."""
    found: dict[str, Attribute] = {}
    for builder in re.findall(r"void Build\((.*?)\);", _classes().get(op, ""), re.DOTALL):
        for each in _PARAMETER.finditer(" ".join(builder.replace("// NOLINT", "").split())):
            if kind := _KINDS.get(each["type"]):
                kind = f"{ARRAY} {kind}" if each["list"] else kind
                found.setdefault(each["name"], Attribute(kind, _default(each["default"], kind)))
    plain = op.removeprefix("pd_op.").removesuffix("_").removesuffix("_grad")
    for key, kind in _OTHER_KINDS.items():
        if (name := key.removeprefix(f"{plain}.")) != key:
            found[name] = found.get(name, Attribute(kind))._replace(kind=kind)
    return found
