"""Tests an op's rule against its kernel, on every layout that the rule allows."""

import random
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from typing import Any

import numpy as np

from distir.arguments import as_integer, as_integers, as_name, as_tuple, unexpected
from distir.dtypes import Array, dtype_named, widened
from distir.errors import CompileError, DistirError, RunError
from distir.graph.nodes import DATA, SHADOW_OUTPUT, Block, Node, Value, Word, leaves
from distir.layout import DYNAMIC, Mesh, Tensor
from distir.layout.mesh import MeshLike, as_mesh
from distir.layout.tensor import as_dtype
from distir.ops.analysis import call_of, factors_of, rule_of
from distir.ops.builder import NodeBuilder
from distir.planning.cost import CostModel
from distir.planning.factors import Factors, Split
from distir.runtime.comparison import Reference
from distir.runtime.interpreter import quietly
from distir.runtime.kernels import CALLS, SEED, Env, kernel_instruction
from distir.runtime.simulator import simulate

from ..plan import Plan
from ..propagate.insert_reshards import Emitter, Policy
from ..propagate.widen_sums import widen_sums
from ..signatures import Signatures

MESHES = (Mesh([2, 0, 1]), Mesh([[0, 1], [2, 3]]))
"""On these, sizes such as 2, 3 and 5 give uneven and empty shards."""


def check_op(
    name: str,
    /,
    *operands: Any,
    meshes: Sequence[MeshLike] = MESHES,
    dynamic: Collection[int] = (),
    sample: int | None = None,
    **attrs: Any,
) -> int:
    """Run one use of an op under every split of its rule, and compare every rank with one device.

    An operand is an array, a list of arrays for a `vec`, None, or a constant: a number or a tuple of
    integers. Dimensions whose size is in `dynamic` are declared as -1. `sample` bounds how many of the
    splits that use several mesh axes are tried on each mesh. Returns the number of splits checked, and
    raises a `DistirError` that names the first one to fail.
    """
    meshes = [as_mesh(mesh) for mesh in as_tuple(meshes, "a list of meshes", CompileError)]
    sizes = dynamic if isinstance(dynamic, Set) else as_tuple(dynamic, "a list of sizes", CompileError)
    if sample is not None and (sample := as_integer(sample, "a number of splits", CompileError)) < 0:
        raise unexpected("a number of splits", sample, CompileError)
    node, env = node_of(name, operands, attrs, as_integers(list(sizes), "a list of sizes", CompileError))
    variables = [value for value in leaves(node.operands) if value.tensor.value is None]
    inputs = {f"x{at}": env[value] for at, value in enumerate(variables)}

    def on_one_device(given: Mapping[str, Array]) -> dict[str, Array]:
        results = evaluate(node, env | dict(zip(variables, given.values())))
        return {f"y{at}": array for at, array in enumerate(results)}

    reference = Reference(on_one_device, inputs)
    finite = [at for at, slot in enumerate(node.operands) if all(_is_finite(env[v]) for v in leaves([slot]))]
    rule = rule_of(call := call_of(node))
    factors = factors_of(call, rule, [at for at in (rule.multipliers if rule else ()) if at not in finite])
    checked = 0
    for mesh, split in _splits(factors, meshes, sample):
        try:
            outputs = simulate(compile_split(node, mesh, split, finite), inputs).outputs
            _compare(outputs, reference, is_exact=rule is not None and rule.moved is not None)
        except DistirError as error:
            needs, gives = (" and ".join(f"[{x}]" for x in side) for side in factors.layouts(mesh, split))
            raise RunError(
                f"{node.name} fails on {mesh} from {needs or 'nothing'} to {gives}: {error}"
            ) from error
        checked += 1
    return checked


def node_of(
    name: str, operands: Sequence[Any], attrs: dict[str, Any], dynamic: Collection[int] = ()
) -> tuple[Node, Env]:
    """The op with the result types that its rule gives, and the array of each operand."""
    builder = NodeBuilder()
    env: Env = {SEED: 0, CALLS: {}}

    def argument(operand: Any) -> Any:
        if isinstance(operand, list):
            return list(map(argument, operand))
        if operand is None or type(operand) in (bool, int, float):
            return operand
        if not isinstance(operand, np.ndarray | np.generic):
            return as_integers(operand, "an array, a list of arrays, a number or integers", CompileError)
        array = np.array(operand)
        array.flags.writeable = False  # a kernel that changes its operand fails
        shape = tuple(DYNAMIC if n in dynamic else n for n in array.shape)
        value = Value(Tensor(shape, as_dtype(array.dtype.name, CompileError)))
        env[value] = array
        return value

    builder.multi(as_name(name, "the name of an op", CompileError), *map(argument, operands), **attrs)
    node = builder.nodes[-1]
    for value in leaves(node.operands):
        if value not in env:
            env[value] = np.array(value.tensor.value, dtype_named(value.dtype)).reshape(value.shape)
    return node, env


def evaluate(node: Node, env: Env) -> list[Array]:
    """The results of an op on one device."""
    results = leaves(node.results)
    try:
        with quietly():
            kernel_instruction(node, results)(env)
    except DistirError:
        raise
    except Exception as error:
        raise RunError(f"the kernel of {node.name} failed: {error}") from error
    return [env[value] for value in results]


def _is_finite(array: Array) -> bool:
    return not np.isinf(widened(array)).any()


def _splits(factors: Factors, meshes: Sequence[Mesh], sample: int | None) -> Iterator[tuple[Mesh, Split]]:
    alone: set[tuple[bool, ...]] = set()
    for mesh in meshes:
        several = []
        for split in factors.splits(mesh, factors.unsplit, range(mesh.ndim), reorder=True):
            if sum(map(len, split)) > 1:
                several.append(split)
            elif sample is None or tuple(map(bool, split)) not in alone:
                alone.add(tuple(map(bool, split)))
                yield mesh, split
        if sample is not None and sample < len(several):
            several = random.Random(len(several)).sample(several, sample)
        yield from ((mesh, split) for split in several)


def _compare(outputs: dict[str, Array], reference: Reference[str], is_exact: bool) -> None:
    """An op that `is_exact` only moves elements, so even a zero must keep its sign."""
    for name, want in reference.results.items():
        got = outputs[name]
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            raise RunError(
                f"result {name[1:]} is {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}"
            )
        wrong = reference.differing(name, got)
        if is_exact:
            wrong = wrong | ((want == 0) & (np.signbit(widened(got).real) != np.signbit(widened(want).real)))
        if wrong.any():
            at = tuple(np.argwhere(wrong)[0].tolist())
            raise RunError(f"result {name[1:]} has {got[at]} at {list(at)}, where one device has {want[at]}")


def compile_split(node: Node, mesh: Mesh, split: Split, finite: Collection[int] = ()) -> Plan:
    """A plan for `node` alone. Its inputs x0, x1... are the operands that are not constants, and its outputs
    y0, y1... the results, numbered with by-products counted but left out. All lie as the split says.
    `finite` lists the operands that hold no infinity."""
    signatures, cost = Signatures(), CostModel()
    signature = signatures.of(node, mesh)
    signature = signature.with_bounded(tuple(at for at in signature.unbounded if at in finite))
    needs, gives = signature.chooser.layouts(split)
    emitter, source = Emitter(Policy(cost), signatures, {}), Block()
    for value, layout in zip(leaves(node.operands), needs):
        if value in emitter.versions or value in emitter.constants:
            continue
        about = {"shape": value.shape, "dtype": Word(value.dtype)}
        if value.tensor.value is None:
            source.nodes.append(Node(DATA, [], [value], {"name": f"x{len(source.nodes)}", **about}))
            emitter.place(source.nodes[-1], mesh, [], [layout])
        else:
            emitter.constants[value] = Node(
                "prim.constant", [], [value], {"values": value.tensor.value, **about}
            )
    results: list[Value] = leaves(node.results)
    used = [at not in signature.factors.by_products for at in range(len(results))]
    constants = list(emitter.constants.values())
    emitter.split(node, signature, split, used)
    source.nodes += [*constants, node]
    for at, (value, layout) in enumerate(zip(results, gives)):
        if used[at]:
            source.nodes.append(Node(SHADOW_OUTPUT, [value], [], {"output_name": f"y{at}"}))
            emitter.place(source.nodes[-1], mesh, [layout], [])
    return Plan(source, widen_sums(Block(emitter.finish())), cost, {})
