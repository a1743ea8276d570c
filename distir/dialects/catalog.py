"""The dialects, for xDSL contexts. Each is built when a program first names it."""

from collections.abc import Callable
from functools import partial

from xdsl.ir import Attribute, Dialect

_UNVERIFIED_STRUCTURE = (
    "builtin.constant", "builtin.set_parameter", "builtin.slice",
    "cf.has_elements", "cf.stack_create", "cf.tuple_pop", "cf.tuple_push",
)  # fmt: skip
COMPUTE_DIALECTS = ("pd_op", "prim")


def _dialect(name: str) -> Dialect:
    from distir.dialects import attributes, types
    from distir.dialects.naming import DEFINED, op_class

    names = [*DEFINED, *_UNVERIFIED_STRUCTURE]
    if name in COMPUTE_DIALECTS:
        from distir.ops.paddle.in_place import OVERWRITES
        from distir.ops.registry import all_ops

        names += [*all_ops(), *OVERWRITES]
    attrs: list[type[Attribute]] = [
        *attributes.DIST_ATTRS, attributes.ValueAttr,
        types.DistTensorType, types.LayoutAttr, types.NullType, types.OpaqueType, types.VecType,
    ]  # fmt: skip
    return Dialect(
        name,
        [cls for cls in dict.fromkeys(map(op_class, names)) if cls.name.startswith(f"{name}.")],
        [cls for cls in attrs if cls.name.startswith(f"{name}.")],
    )


DIALECTS: dict[str, Callable[[], Dialect]] = {
    name: partial(_dialect, name) for name in ("pir", "pd_dist", "dist_op", "comm", *COMPUTE_DIALECTS)
}
