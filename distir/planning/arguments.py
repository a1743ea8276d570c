"""A cost model from the plain forms in which users give one."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from distir.arguments import unexpected
from distir.errors import CompileError
from distir.planning.cost import CostModel

CostLike = CostModel | Mapping[str, Any] | None
_DEFAULT = CostModel()


def as_cost(given: CostLike) -> CostModel:
    """A cost model, which may be given as its figures by name. None is the default one."""
    if given is None:
        return _DEFAULT
    if isinstance(given, Mapping) and given.keys() <= {field.name for field in fields(CostModel)}:
        given = CostModel(**given)
    if not isinstance(given, CostModel):
        raise unexpected("a CostModel, or a dict of its figures", given, CompileError)
    if given.topology is not None and not hasattr(given.topology, "between"):
        raise unexpected("a topology (a cluster goes to `partition`)", given.topology, CompileError)
    return given
