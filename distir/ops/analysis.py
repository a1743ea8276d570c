"""What follows from an op's rule: result types, work, and the layouts that each split asks for."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple, TypeVar

from distir.graph.nodes import Node, Slot, Value, leaves
from distir.layout import DYNAMIC, Shape, Tensor
from distir.layout.tensor import ITEM_SIZES, shapes_agree
from distir.ops.entry import UNMODELLED
from distir.ops.registry import lookup
from distir.ops.rule import Call, Dim, Dims, Entry, NoRule, Operand, Product, Rule
from distir.ops.rule_helpers import factor_of
from distir.planning.factors import Compound, Factors

T = TypeVar("T")


def tensors_of(slots: Sequence[Slot]) -> list[Operand]:
    """The types of some operands or results, as a rule sees them."""
    return [
        slot.tensor if isinstance(slot, Value) else None if slot is None else [v.tensor for v in slot]
        for slot in slots
    ]


def call_of(node: Node) -> Call:
    """A node as its rule sees it."""
    return Call(node.name, tensors_of(node.operands), node.attrs, tensors_of(node.results), node.location)


def rule_of(call: Call) -> Rule | None:
    """The call's rule, or None where the op must run on replicas."""
    entry = lookup(call.name)
    if entry is None or entry.rule is None or (entry.predefined and UNMODELLED in call.attrs):
        return None
    return _asked(entry.rule, call)


def _asked(part: Callable[[Call], T], call: Call) -> T | None:
    """What a part of an op's entry says of a call, which may be malformed."""
    try:
        return part(call)
    except NoRule:
        return None
    except KeyError as error:
        raise call.fault(f"lacks the attribute {error}") from error
    except (ValueError, IndexError, TypeError, AttributeError, ArithmeticError) as error:
        raise call.fault(f"does not fit its operands: {error}") from error


class _Leaf(NamedTuple):
    slot: int
    tensor: Tensor
    dims: Dims | None


def _pair(call: Call, slots: Sequence[Operand], entries: Sequence[Entry]) -> list[_Leaf]:
    """Each tensor among `slots` with its dimensions in the rule."""
    found = []
    for index, slot in enumerate(slots):
        tensors = leaves([slot])
        entry = entries[index] if index < len(entries) and tensors else None
        each: Sequence[Dims | None] = entry if isinstance(entry, list) else [entry] * len(tensors)
        if len(each) != len(tensors):
            raise call.fault(f"needs a vec of {len(each)} tensors, not {len(tensors)}")
        for tensor, dims in zip(tensors, each):
            if dims is not None and len(dims) != tensor.ndim:
                raise call.fault(f"needs {len(dims)} dimensions where it has {tensor}")
            found.append(_Leaf(index, tensor, dims))
    return found


def infer(call: Call, rule: Rule) -> list[Operand]:
    """The result types that a rule implies. A by-product is None."""
    sizes: dict[str, int] = {}
    for _, tensor, dims in _pair(call, call.operands, rule.operands):
        for dim, n in zip(dims or (), tensor.shape):
            if (factor := factor_of(dim)) and sizes.get(factor, DYNAMIC) == DYNAMIC:
                sizes[factor] = n
    default = call.attrs.get("dtype")
    if default not in ITEM_SIZES:
        default = next((tensor.dtype for tensor in leaves(call.operands)), "float32")

    def size(dim: Dim) -> int:
        if dim is None or isinstance(dim, str):
            return sizes.get(dim or "", DYNAMIC)
        return dim if isinstance(dim, int) else dim.size if isinstance(dim, Product) else dim[1]

    results: list[Operand] = []
    for index, entry in enumerate(rule.results):
        dtype = str((rule.dtypes[index] if index < len(rule.dtypes) else None) or default)
        if isinstance(entry, list):
            results.append([Tensor(tuple(map(size, dims)), dtype) for dims in entry])
        else:
            results.append(None if entry is None else Tensor(tuple(map(size, entry)), dtype))
    return results


def implied_shapes(call: Call) -> list[Shape | None]:
    """The shape that the rule gives each declared result; None where it gives none, or one of another
    rank."""
    rule, shapes = rule_of(call), list[Shape | None]()
    implied = infer(call, rule) if rule else []
    for at, slot in enumerate(call.results or ()):
        for declared, tensor in zip_longest(leaves([slot]), leaves(implied[at : at + 1])):
            if declared is not None:
                shapes.append(tensor.shape if tensor and tensor.ndim == declared.ndim else None)
    return shapes


def check_results(call: Call, rule: Rule) -> None:
    """Refuse declared result types that the op cannot give."""
    if call.results is None:
        return
    if len(call.results) < len(rule.results) and any(rule.results[len(call.results) :]):
        raise call.fault(f"has {len(rule.results)} results, not {len(call.results)}")
    for declared, implied in zip(call.results, infer(call, rule)):
        if isinstance(declared, list) and isinstance(implied, Tensor):
            raise call.fault(f"gives {implied}, but its result is declared as a vec")
        for got, want in zip(leaves([declared]), leaves([implied])):
            if not shapes_agree(got.shape, want.shape) or got.dtype != want.dtype:
                raise call.fault(f"gives {want}, but its result is declared as {got}")


def dynamic_factors(node: Node) -> list[tuple[list[tuple[Value, int]], list[tuple[Value, int]]]]:
    """For each factor that is dynamic in every operand, its dimensions among the operands and the results."""
    call = call_of(node)
    rule = rule_of(call) or Rule((), ())
    places: dict[str, tuple[list[tuple[Value, int]], list[tuple[Value, int]]]] = {}
    for side, (slots, entries) in enumerate([(node.operands, rule.operands), (node.results, rule.results)]):
        for value, leaf in zip(leaves(slots), _pair(call, tensors_of(slots), entries)):
            for at, factor in enumerate(map(factor_of, leaf.dims or ())):
                if factor:
                    places.setdefault(factor, ([], []))[side].append((value, at))
    return [
        (given, made)
        for given, made in places.values()
        if given and all(value.shape[at] == DYNAMIC for value, at in given)
    ]


def free_factors(call: Call, rule: Rule) -> dict[str, tuple[tuple[int, int], ...]]:
    """The factors that may be cut anywhere, each with its tensors (operands, then results) and dimensions."""
    operands = _pair(call, call.operands, rule.operands)
    tensors = operands + _pair(call, call.results or (), rule.results)
    spots: dict[str, list[tuple[int, int]]] = {}
    bound: set[str | None] = {*rule.units, *rule.ragged, *rule.ordered}
    for at, (_, tensor, dims) in enumerate(tensors):
        for place, dim in enumerate(dims or ()):
            if isinstance(dim, Product):
                bound.update(name for name, _ in dim.factors)
            elif name := factor_of(dim):
                spots.setdefault(name, []).append((at, place))
                if isinstance(dim, tuple) and dim[1] != tensor.shape[place]:
                    bound.add(name)

    def is_free(each: list[tuple[int, int]]) -> bool:
        sizes = {tensors[at].tensor.shape[place] for at, place in each}
        is_known = sizes != {DYNAMIC} or each[0][0] < len(operands)
        return len(sizes) == 1 and is_known and len(dict(each)) == len(each)

    return {name: tuple(each) for name, each in spots.items() if name not in bound and is_free(each)}


def fold(call: Call) -> tuple[Any, ...] | None:
    """The elements of a call's result, if they are few and known at compile time."""
    entry = lookup(call.name)
    elements = _asked(entry.fold, call) if entry and entry.fold else None
    if elements is None:
        return None
    if not isinstance(elements, Sequence) or any(isinstance(each, list | tuple) for each in elements):
        raise call.fault(f"needs a flat list of values, not {elements!r:.60}")
    return tuple(elements)


def overwritten(name: str, attrs: Mapping[str, Any]) -> Mapping[int, int]:
    """The operand that each result replaces."""
    entry = lookup(name)
    return entry.overwritten(attrs) if entry and entry.overwrites else {}


def replacements(node: Node) -> list[tuple[Value, Value]]:
    """Each tensor that an in-place op overwrites, with the result that takes its place."""
    pairs: list[tuple[Value, Value]] = []
    for result, operand in overwritten(node.name, node.attrs).items():
        if operand < len(node.operands) and result < len(node.results):
            old, new = node.operands[operand], node.results[result]
            if isinstance(old, Value) and isinstance(new, Value):
                pairs.append((old, new))
            elif old and new:
                pairs += zip(leaves([old]), leaves([new]))
    return pairs


def ignores_by_products(node: Node) -> bool:
    """Gradient ops are handed their forward op's caches, which their kernels do not read."""
    entry = lookup(node.name)
    return entry is not None and entry.gradient


def is_paddle_collective(node: Node) -> bool:
    """Paddle's per-rank programs name a group by a number, whose ranks are not in the program."""
    if "ring_id" not in node.attrs:
        return False
    entry = lookup(node.name)
    return entry is None or (entry.kernel is None and entry.rule is None)


def flops_of(call: Call, rule: Rule | None) -> int:
    """The work of a call on one device."""
    if rule is not None and rule.flops is not None:
        return rule.flops
    return max((tensor.size for tensor in leaves([*call.operands, *(call.results or ())])), default=0)


def factors_of(call: Call, rule: Rule | None, unbounded: Collection[int] = ()) -> Factors:
    """A rule in the flat form that the search reads. With no rule, nothing can be split.

    `unbounded` lists the rule's multipliers that may be infinite.
    """
    known = rule or Rule((), ())
    operands = _pair(call, call.operands, known.operands)
    results = _pair(call, call.results or (), known.results)
    sizes: dict[str, set[int]] = {}
    products: list[tuple[int, int, Product]] = []
    for at, (_, tensor, dims) in enumerate(operands + results):
        named: list[tuple[str | None, int]] = []
        for place, (dim, n) in enumerate(zip(dims or (), tensor.shape)):
            if isinstance(dim, Product):
                products.append((at, place, dim))
                named += dim.factors
            else:
                named.append((factor_of(dim), n))
        labels = [name for name, _ in named]
        for name, n in named:
            if name:
                # A diagonal cannot be split: an axis cuts one dimension of a tensor at most.
                sizes.setdefault(name, set()).update({n} if labels.count(name) == 1 else {n, 1})
    for _, tensor, dims in results:
        for dim, n in zip(dims or (), tensor.shape):
            if n == DYNAMIC and isinstance(dim, tuple):  # the rule may know a size that the type leaves open
                sizes[dim[0]].add(dim[1])
    units: dict[str, int] = {}
    for name, seen in sizes.items():
        if len(seen) > 1 and (name not in known.ragged or DYNAMIC in seen):
            units[name] = 1 if DYNAMIC in seen else math.gcd(*seen)
        if name in known.units:
            units[name] = math.gcd(units.get(name, 0), known.units[name])
    for _, _, product in products:
        for major, n in product.factors[:-1]:
            if major:
                units[major] = 1 if n == DYNAMIC else math.gcd(units.get(major, 0), n)
    for _, _, product in products * len(products):  # one product may block a factor of another
        blocked = False
        for part, n in product.factors:
            if part and blocked:
                units[part] = 1
            blocked = blocked or (n != 1 and (part is None or units.get(part) == 1))
    names = [name for name, seen in sizes.items() if units.get(name) != 1 and seen != {1}]
    index = {name: at for at, name in enumerate(names)}

    def major_of(dim: Dim) -> int:
        if isinstance(dim, Product):
            return next((index[name] for name, _ in dim.factors if name in index), -1)
        return index.get(factor_of(dim) or "", -1)

    def flat(leaf: _Leaf) -> tuple[int, ...]:
        return tuple(map(major_of, leaf.dims or (None,) * leaf.tensor.ndim))

    compounds = []
    for at, place, product in products:
        if len(kept := [(index[name], n) for name, n in product.factors if name in index]) > 1:
            members, extents = zip(*kept)
            compounds.append(Compound(at, place, members, extents[:-1]))

    def among(slots: Any) -> frozenset[int]:
        return frozenset(at for at, leaf in enumerate(operands) if leaf.slot in slots)

    return Factors(
        sizes=tuple(min(sizes[name]) for name in names),
        units=tuple(units.get(name, 0) for name in names),
        reductions=tuple(known.reductions.get(name, "sum") for name in names),
        operands=tuple(map(flat, operands)),
        results=tuple(map(flat, results)),
        linear=tuple(
            (kind, among(slots))
            for kind, slots in known.linear
            if among(slots) and all(at in slots for at in unbounded)
        ),
        addends=among(known.addends),
        expanded=frozenset(index[name] for name in known.expanded if name in index),
        by_products=frozenset(at for at, leaf in enumerate(results) if rule and leaf.dims is None),
        flops=flops_of(call, rule),
        compounds=tuple(compounds),
    )
