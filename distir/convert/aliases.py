"""What each name of a tensor holds, as in-place ops overwrite the memory that it shares with others."""

from xdsl.ir import Operation

from distir.dialects.naming import locate, pir_name
from distir.errors import CompileError, Location
from distir.graph.nodes import Block, Node, Slot, Value, leaves, pruned, regroup
from distir.layout import DYNAMIC
from distir.layout.tensor import ITEM_SIZES, shapes_agree
from distir.ops.analysis import call_of, replacements
from distir.ops.builder import NodeBuilder
from distir.ops.entry import Aliasing, OpDef
from distir.ops.registry import is_unknown_in_place


class Aliases:
    """The contents of one piece of memory form a chain, in the shape that the memory was first given.

    A view of it in another shape leads into the chain, and is reshaped anew once the chain has grown.
    """

    def __init__(self) -> None:
        self.successor: dict[Value, Value] = {}
        self._views: dict[Value, Value] = {}
        """Each view, with the contents that it shows."""
        self._spoiled: dict[Value, Node] = {}
        self._overlapping: dict[Value, Node] = {}
        self._made: set[Node] = set()

    def latest(self, value: Value) -> Value:
        """The contents that the memory of a value has by now."""
        while value in self.successor:
            value = self.successor[value]
        return value

    def read(self, slots: list[Slot], block: Block, user: Operation) -> list[Slot]:
        """What an op's operands hold at the end of a block, to which reshapes may be appended."""
        if not self.successor and not self._spoiled:
            return slots
        return regroup(slots, [self._held(value, block, user) for value in leaves(slots)])

    def follow(self, node: Node, entry: OpDef | None, block: Block) -> None:
        """Take note of what the last node of a block overwrites."""
        if entry is None:
            if is_unknown_in_place(node.name):
                raise call_of(node).fault(
                    "is not an in-place op of Paddle 3.3.1, so what it overwrites is unknown: "
                    "give it to distir.register_op with `overwrites`"
                )
            return
        aliasing = entry.aliasing
        for old, new in replacements(node) if entry.overwrites else ():
            if entry.keeps_types:
                new.layout = new.layout if new.shape == old.shape else None
                new.tensor = old.type
            self._overwrite(old, new, aliasing, node, block)
        if aliasing is Aliasing.PARTIAL:
            self._overlapping |= dict.fromkeys(leaves([*node.operands, *node.results]), node)

    def prune(self, program: Block) -> None:
        """Drop the reshapes of names that were not read again."""
        if self._made:
            program.nodes = pruned(program.nodes, program.yields, self._made.__contains__)

    def _held(self, value: Value, block: Block, user: Operation) -> Value:
        contents = self.latest(value)
        if contents in self._spoiled:
            cause = f"uses a tensor that {self._spoiled[contents].name} has overwritten with another type"
            raise CompileError(f"{pir_name(user)} {cause}", locate(user))
        if value not in self._views:
            return contents
        if self._views[value] is not contents:
            value = self._reshaped(contents, value, block, locate(user))
            self._views[value] = self.successor[value] = contents
        return value

    def _overwrite(self, old: Value, new: Value, aliasing: Aliasing | None, node: Node, block: Block) -> None:
        contents = self.latest(old)
        for value, maker in self._overlapping.items():
            if self.latest(value) is contents:
                raise call_of(node).fault(
                    f"overwrites memory that {maker.name} shares with another tensor, which is not supported"
                )
        if aliasing is Aliasing.RETYPED and not (
            old.dtype == new.dtype and shapes_agree(old.shape, new.shape)
        ):
            if ITEM_SIZES[new.dtype] <= ITEM_SIZES[old.dtype]:  # else Paddle gives it memory of its own
                self._spoiled[contents] = node
        elif aliasing is Aliasing.RESHAPED or old in self._views:
            stored = self._reshaped(new, contents, block, node.location)
            self._views[new] = self.successor[new] = self.successor[contents] = stored
        else:
            self.successor[contents] = new

    def _reshaped(self, value: Value, like: Value, block: Block, location: Location | None) -> Value:
        builder, result = NodeBuilder(), Value(like.type)
        shape = builder.op("shape64", like) if like.shape.count(DYNAMIC) > 1 else builder.slot(like.shape)
        builder.nodes.append(Node("pd_op.reshape", [value, shape], [result], {}, location=location))
        block.nodes += builder.nodes
        self._made.update(builder.nodes)
        return result
