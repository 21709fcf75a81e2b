from collections.abc import Sequence
from dataclasses import replace

from onnxc.ir.codes import BYTES
from onnxc.ir.dtypes import FLOAT32, UINT8
from onnxc.ir.evaluation.deferred import evaluated
from onnxc.ir.evaluation.scalar_ops import TRANSCENDENTAL
from onnxc.ir.expr import Apply, Const, Expr, Rewriter, load, lookup, scalar, subexpressions
from onnxc.ir.graph import Graph, Node
from onnxc.ir.machine import Machine
from onnxc.ir.primitives import Map
from onnxc.ir.symbolic import dims
from onnxc.ir.values import Value

_ENTRIES = 256
_MOST_LANES = 8  # a table is read lane by lane, so wider vectors are left to compute


def tabulate_bytes(graph: Graph, machine: Machine) -> Graph:
    """Look up a slow function of one byte, such as a quantized activation, in a table."""
    has_bytes = any(value.dtype in BYTES for node in graph for value in node.inputs)
    if not (has_bytes and machine.has_microkernels) or machine.lanes(FLOAT32) > _MOST_LANES:
        return graph

    def rewrite(node: Node) -> list[Node]:
        is_map = isinstance(node.op, Map)
        return [replace(node, op=node.op.with_exprs(_with_tables)) if is_map else node]

    return graph.rewritten(rewrite)


def _with_tables(root: Expr) -> Expr:
    parts = subexpressions(root)
    slow = _slow_functions(parts)
    # Only the outermost get tables. Unlike `operands`, `parts` include computed indices.
    needed = {root, *(x for part in parts if part not in slow for x in part.parts)}
    entry = scalar(dims.indices([_ENTRIES])[0])
    lookups: dict[Expr, Expr] = {}
    for function, code in slow.items():
        if function in needed:
            body = Rewriter(replaced={code: entry.cast(code.dtype)})(function)
            table = Value.constant(evaluated(Map(body), (_ENTRIES,)))
            position = Rewriter(replaced=lookups)(code).cast(UINT8)
            lookups[function] = load(table, [lookup(position, _ENTRIES)])
    return Rewriter(replaced=lookups)(root) if lookups else root


def _slow_functions(parts: Sequence[Expr]) -> dict[Expr, Expr]:
    """Return those of the parts that one byte decides by way of a transcendental, and that byte."""
    codes: dict[Expr, Expr] = {}
    slow: dict[Expr, Expr] = {}
    for part in parts:
        operands = [x for x in part.operands if not isinstance(x, Const)]
        if all(x in codes for x in operands) and len({codes[x] for x in operands}) == 1:
            codes[part] = codes[operands[0]]
            is_slow = isinstance(part, Apply) and part.op in TRANSCENDENTAL
            if is_slow or any(x in slow for x in operands):
                slow[part] = codes[part]
        elif part.dtype in BYTES:
            codes[part] = part
    return slow
