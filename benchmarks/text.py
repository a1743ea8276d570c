"""Times reading and printing programs, as pir and as MLIR.

    python benchmarks/text.py [MODEL.pir ...]

Without files it makes chains of 6,000 and 60,000 ops: with repeated lines, with an attribute of its own on
each op, and with a shape of its own. Each figure is CPU seconds in a fresh process, after the imports, so
no cache is warm. MLIR is timed only up to 10,000 ops.
"""

import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

LAYOUT = "mesh_shape:[2],process_ids:[0,1],dims_mappings:[0,-1], placements:[Shard(dim=0)]"
PLACED = f"op_dist_attr:{{mesh:{{shape:[2],process_ids:[0,1]}},result(0):{{{LAYOUT}}},chunk_id:-1}}"


def chain(ops: int, unique: str) -> str:
    def type_at(index: int) -> str:
        return f"pd_dist.tensor<8x{index + 1 if unique == 'shape' else 8}xf32, {LAYOUT}>"

    lines = [f'    (%0) = "pd_op.data" () {{name:"x"}} : () -> {type_at(0)}\n']
    for index in range(1, ops):
        attributes = f"alpha:{index if unique == 'attribute' else 1}.5,{PLACED},stop_gradient:[false]"
        signature = f"({type_at(index - 1)}) -> {type_at(index)}"
        lines.append(f'    (%{index}) = "acme.step" (%{index - 1}) {{{attributes}}} : {signature}\n')
    return "".join(["{\n", *lines, "}\n"])


def measure(text: str) -> dict[str, float]:
    from distir.dialects.syntax.mlir_parser import new_context
    from distir.formats.mlir import parse_mlir, to_mlir
    from distir.formats.pir import parse, to_pir

    context, seconds = new_context(), {}

    def timed(name, work, *arguments):
        start = time.process_time()
        result = work(*arguments)
        seconds[name] = time.process_time() - start
        return result

    module = timed("parse", parse, text)
    assert timed("print", to_pir, module) == text
    if text.count("\n") <= 10_000:
        timed("parse MLIR", parse_mlir, timed("print MLIR", to_mlir, module), "<string>", context)
    return seconds


def main() -> None:
    texts = {path: Path(path).read_text(encoding="utf-8") for path in sys.argv[1:]} or {
        f"{ops} ops, unique {unique}": chain(ops, unique)
        for unique in ("nothing", "attribute", "shape")
        for ops in (6_000, 60_000)
    }
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for name, seconds in zip(texts, pool.map(measure, texts.values())):
            print(f"{name:30}", *(f"{stage} {spent:.3f} s" for stage, spent in seconds.items()), sep="  ")


if __name__ == "__main__":
    main()
