"""What a library of collectives has, as far as libraries differ."""

from dataclasses import dataclass

_WIDER = {"int16": "int32", "float8_e4m3fn": "float16", "float8_e5m2": "float16", "bfloat16": "float32"}


@dataclass(frozen=True)
class CommTarget:
    """Every target has all_reduce, an even all_gather along dimension 0, and broadcast."""

    reduce_scatter: bool = True
    """Whether it has an even reduce_scatter along dimension 0 that is worth using."""
    all_to_all: bool = True
    """Whether it has an all_to_all with as many rows for each member."""
    counts: bool = True
    """Whether that all_to_all also takes a number of rows for each member."""
    send: bool = True
    """Whether it has send and recv."""
    sorts_groups: bool = False
    """Whether the members of its groups ascend, whatever order they were given in."""
    lacks: tuple[str, ...] = ("int16", "float8_e4m3fn", "float8_e5m2")
    """The dtypes that must travel as wider ones."""

    def carrier(self, dtype: str) -> str:
        """The dtype in which values of this one travel."""
        return _WIDER[dtype] if dtype in self.lacks else dtype


NCCL = CommTarget()
GLOO = CommTarget(reduce_scatter=False)  # gloo's sends as much as an all_reduce
PADDLE_NCCL = CommTarget(counts=False, sorts_groups=True)
PADDLE_GLOO = CommTarget(
    reduce_scatter=False, all_to_all=False, counts=False, send=False, sorts_groups=True, lacks=tuple(_WIDER)
)

COMM_TARGETS = {"nccl": NCCL, "gloo": GLOO, "paddle-nccl": PADDLE_NCCL, "paddle-gloo": PADDLE_GLOO}
