"""Find shapes that a model accepts for its inputs, and the range of those that are indices."""

from collections.abc import Iterator, Sequence

from onnxc.frontend.importer import Imported
from onnxc.ir import dims
from onnxc.ir.dims import Size
from onnxc.ir.dtypes import is_integer
from onnxc.ir.expr import Apply, Expr, Load, lookups_in, subexpressions
from onnxc.ir.graph import Check, Graph
from onnxc.ir.polynomial import Atom
from onnxc.ir.primitives import Map
from onnxc.ir.values import Value

_USUAL_LENGTHS = (64, 224, 512, 16, 4, 3, 2, 1)
Symbols = dict[Atom, int]


def example_sizes(imported: Imported) -> Symbols:
    """Return sizes for the dynamic axes that pass the graph's checks, or else the nearest miss.

    Axes that share a name get one size. It is 1 for a leading axis, which is usually the batch.
    """
    groups: dict[object, list[Atom]] = {}
    usual: dict[object, int] = {}
    for entry in imported.inputs:
        usual |= entry.pinned.items()
        for axis, symbol in entry.symbols.items():
            key = entry.declared[axis] or axis
            groups.setdefault(key, []).append(symbol)
            if axis == 0 and len(entry.shape) > 1:
                usual.setdefault(key, 1)
    checks = [c for c in imported.graph.checks if c.symbols <= set(imported.graph.parameters)]

    def candidates() -> Iterator[Symbols]:
        for length in _USUAL_LENGTHS:
            guess = {s: usual.get(key, length) for key, g in groups.items() for s in g}
            yield guess
            # One axis is often the sum of two others, as a mask's is over past and new tokens.
            seen = sorted({*guess.values(), *usual.values()}, reverse=True)
            sums = (a + sign * b for sign in (1, 0, -1) for a in seen for b in seen)
            for size in dict.fromkeys(size for size in sums if size > 0):
                yield from (guess | dict.fromkeys(g, size) for g in groups.values())

    misses = []
    for sizes in candidates():
        if not (failures := sum(not _holds(check, sizes) for check in checks)):
            return sizes
        misses.append((failures, sizes))
    return min(misses, key=lambda miss: miss[0])[1]


def _holds(check: Check, sizes: Symbols) -> bool:
    try:
        return check.holds(dims.evaluate(check.left, sizes), dims.evaluate(check.right, sizes))
    except ArithmeticError:
        return False


def index_limits(graph: Graph, sizes: Symbols) -> dict[str, int]:
    """Return, for each input that is used as an index, the shortest axis that it indexes."""
    sources = {value: [value.name] for value in graph.inputs if is_integer(value.dtype)}
    limits: dict[str, int] = {}
    for node in graph.walk() if sources else ():
        if sources.keys().isdisjoint(node.inputs):
            continue
        if isinstance(node.op, Map) and (access := _moved(node.op.body)) is not None:
            sources[node.output] = sources.get(access.source, [])
        for extent, value in _indexed(node.op.exprs()):
            if isinstance(extent, int) or extent.variables <= sizes.keys():
                for name in sources.get(value, []):
                    length = dims.evaluate(extent, sizes)
                    limits[name] = min(limits.get(name, length), length)
    return limits


def _moved(body: Expr) -> Load | None:
    while isinstance(body, Apply) and body.op == "cast":
        [body] = body.operands
    return body if isinstance(body, Load) else None


def _indexed(exprs: Sequence[Expr]) -> Iterator[tuple[Size, Value]]:
    for lookup in lookups_in(*(size for expr in subexpressions(*exprs) for size in expr.sizes)):
        if lookup.blame:
            yield from ((lookup.extent, access.source) for access in lookup.position.loads)
