"""The `prim` ops that any tensor dialect has: arithmetic, constants, reshapes and reductions.

Each shares the kernel and the rule of Paddle's op for it, so that those are written once.
"""

from distir.layout import DYNAMIC
from distir.ops.binding import define_like
from distir.ops.entry import Changes
from distir.ops.paddle.from_prim import PADDLE_SPELLINGS
from distir.ops.registry import amend
from distir.ops.rule import Call
from distir.ops.rule_helpers import declared_shape


def _localize_reshape(whole: Call, local: Call) -> Changes:
    """One dynamic size is inferred from the others, so only several need to be kept."""
    shape = declared_shape(local)
    return {"shape": shape, "kept": whole.attrs.get("kept", ()) if shape.count(DYNAMIC) > 1 else ()}


for _name, _spelling in PADDLE_SPELLINGS.items():
    define_like(_name, *_spelling)
amend("prim.full prim.empty", localize=lambda _, local: {"shape": declared_shape(local)})
amend("prim.reshape", localize=_localize_reshape)

amend("prim.cast prim.reshape prim.stack", moves_sizes=True)
amend("prim.empty", rematerialized=True)
amend("prim.zeros_like prim.broadcast_like", shape_only=(0,))
