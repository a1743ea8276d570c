"""From a graph to an xDSL module."""

from collections.abc import Container

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block as IRBlock
from xdsl.ir import Region

from distir.convert.writer import Writer, is_foreign
from distir.dialects.attributes import DEFAULT_MESH, SETTING_PREFIX, attribute_of
from distir.dialects.xdsl_internals import fill_block
from distir.graph.nodes import Block, port
from distir.support import paused_gc


def write(program: Block, state: Container[str] | None = None, names_values: bool = True) -> ModuleOp:
    """A new module that holds a graph.

    `state` names the inputs that in-place ops may overwrite: by default, those with a state output. Names of
    values take time, and pir text does not show them.
    """
    with paused_gc():
        state = program.state() if state is None else state
        read_only = [port(node) for name, node in program.inputs().items() if name not in state]
        source: ModuleOp | None = program.module
        if program.function or any(map(is_foreign, program.walk())):
            from distir.convert.upstream.writer import HostWriter

            ops = HostWriter(program, read_only).module_ops()
        else:
            ops = Writer(read_only, names_values).ops(program, program.nodes)
        module = ModuleOp(Region(fill_block(IRBlock(), ops)))
        if source is not None:
            module.properties = dict(source.properties)
            module.attributes = {
                key: attr for key, attr in source.attributes.items() if not key.startswith(SETTING_PREFIX)
            }
        settings = {DEFAULT_MESH: program.mesh, **program.settings}
        module.attributes |= {
            SETTING_PREFIX + key: attribute_of(value) for key, value in settings.items() if value is not None
        }
        return module


def rewrite(module: ModuleOp, block: Block) -> None:
    """Replace a module's contents, as a pass must."""
    written = write(block)
    module.attributes, ops = written.attributes, written.body.detach_block(0)
    module.body.detach_block(0)
    module.body.add_block(ops)
