from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import or_

from onnxc.ir.expr import Load, load
from onnxc.ir.graph import Graph, Node
from onnxc.ir.machine import Machine
from onnxc.ir.memory import ALIGNMENT, MemoryPlan, Placement
from onnxc.ir.patterns import is_aligned, loads_of, members
from onnxc.ir.primitives import Fused, If, Loop, Map, Update, View
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Size, Symbol, typical
from onnxc.ir.symbolic.indexing import offset_of, own_offset
from onnxc.ir.symbolic.polynomial import variables_of
from onnxc.ir.values import Value


@dataclass(eq=False)
class _Buffer:
    """Memory that is in use from node `first` to node `last`."""

    size: Size
    arena: int
    first: int
    last: int
    neighbours: list["_Buffer"] = field(default_factory=list)


def plan_memory(graph: Graph, machine: Machine) -> Graph:
    """Give each tensor a place in an arena, shared with tensors that live at other times."""
    return _planned(graph, machine, is_branch=False)


def _planned(graph: Graph, machine: Machine, is_branch: bool) -> Graph:
    graph = _with_own_outputs(graph, is_branch)
    graph = graph.with_nodes(_with_planned_bodies(node, machine) for node in graph)
    results = set(graph.outputs)
    graph = graph.with_nodes(
        _as_view(node, machine) if results.isdisjoint(node.outputs) else node for node in graph
    )
    buffers, overwrites = _buffers(graph)
    arenas: dict[int, list[_Buffer]] = {}
    for buffer in dict.fromkeys(buffers.values()):
        arenas.setdefault(buffer.arena, []).append(buffer)
    sizes, placements = [], dict[_Buffer, Placement]()
    for number, group in enumerate(arenas.values()):
        offsets, total = _offsets(group)
        sizes.append(total)
        placements |= {b: Placement(number, offsets[b], b.first, b.last) for b in group}
    plan = MemoryPlan(tuple(sizes), {v: placements[b] for v, b in buffers.items()}, overwrites)
    return graph.with_nodes(graph, plan=plan)


def _with_planned_bodies(node: Node, machine: Machine) -> Node:
    if not isinstance(op := node.op, If | Loop):
        return node
    return replace(node, op=op.with_graphs(lambda x: _planned(x, machine, isinstance(op, If))))


def _with_own_outputs(graph: Graph, is_branch: bool) -> Graph:
    """Whoever runs a graph keeps its outputs, so each must be fresh from a kernel.

    The results of a branch are only read, so it may return a constant as it is.
    """
    nodes, outputs = list(graph), list[Value]()
    for value in graph.outputs:
        producer = graph.producers.get(value)
        is_shared = producer is None or isinstance(producer.op, If | Loop) or value in outputs
        if is_shared and not (is_branch and value.data is not None):
            copy = Map(load(value, dims.indices(value.shape)))
            value = Value(value.dtype, value.shape, value.name)
            nodes.append(Node(copy, (value,), producer.origins if producer else ()))
        outputs.append(value)
    return graph.with_nodes(nodes, outputs=tuple(outputs))


def _as_view(node: Node, machine: Machine) -> Node:
    if isinstance(node.op, Map) and isinstance(access := node.op.body, Load):
        start = offset_of(access) - own_offset(node.output.shape)
        is_fixed = all(isinstance(variable, Symbol) for variable in variables_of(start))
        if is_fixed and start * access.dtype.itemsize % machine.alignment == 0:
            return Node(View(access.source, start), node.outputs, node.origins)
    return node


def _buffers(graph: Graph) -> tuple[dict[Value, _Buffer], dict[Value, Value]]:
    owners: dict[Value, Value] = {}
    last_uses: dict[Value, int] = {}
    for position, node in enumerate(graph):
        if isinstance(node.op, View):
            owners[node.output] = owners.get(node.op.source, node.op.source)
        last_uses.update((owners.get(value, value), position) for value in node.inputs)

    buffers: dict[Value, _Buffer] = {}
    overwrites: dict[Value, Value] = {}
    results = set(graph.outputs)
    bound_at: dict[Symbol, int] = {}
    for position, node in enumerate(graph):
        bound_at.update(dict.fromkeys(node.op.binds(), position))
        if isinstance(node.op, View | Update | If | Loop):
            continue
        viewed = {owners[value] for value in node.inputs if value in owners}
        dying = [v for v in node.inputs if v in buffers and last_uses[v] == position]
        spare = [value for value in dying if value not in viewed and _may_overwrite(node, value)]
        for value in (value for value in node.outputs if value not in results):
            if old := next(
                (v for v in spare if (v.dtype, v.size) == (value.dtype, value.size)), None
            ):
                spare.remove(old)
                buffers[value], overwrites[value] = buffers[old], old
            else:
                symbols = (s for s in variables_of(value.size) if isinstance(s, Symbol))
                arena = max((bound_at.get(symbol, -1) for symbol in symbols), default=-1)
                size = dims.round_up(value.nbytes, ALIGNMENT)
                buffers[value] = _Buffer(size, arena, position, position)
            buffers[value].last = last_uses.get(value, position)
    return buffers, overwrites


def _may_overwrite(node: Node, value: Value) -> bool:
    """Each element must be read only where the one that replaces it is computed."""
    if isinstance(node.op, Fused) and node.op.kind != "epilogue":
        return False
    return (
        all(
            isinstance(member.op, Map) and is_aligned(access, member.output.shape)
            for member in members(node)
            for access in loads_of(member, value)
        )
        and value not in node.op.arguments()
    )


def _offsets(buffers: Sequence[_Buffer]) -> tuple[dict[_Buffer, Size], Size]:
    """Stack the buffers at typical sizes. At any others, each still lies above the same ones."""
    live: list[_Buffer] = []
    for buffer in buffers:
        live = [other for other in live if other.last >= buffer.first]
        for other in live:
            other.neighbours.append(buffer)
        buffer.neighbours += live
        live.append(buffer)
    guesses = {size: max(typical(size), 1) for size in {buffer.size for buffer in buffers}}
    sizes = {buffer: guesses[buffer.size] for buffer in buffers}
    layouts = (_first_fit(order, sizes) for order in _orders(buffers, sizes))
    starts = min(layouts, key=lambda layout: max(layout[b] + sizes[b] for b in buffers))
    stack = _Stack()
    for buffer in sorted(buffers, key=starts.__getitem__):
        stack.place(buffer)
    return stack.offsets, stack.top(buffers)


class _Stack:
    """It remembers what lies beneath what, since proving that from the offsets can take minutes."""

    def __init__(self) -> None:
        self.offsets: dict[_Buffer, Size] = {}
        self._bits: dict[_Buffer, int] = {}
        self._beneath: dict[_Buffer, int] = {}

    def place(self, buffer: _Buffer) -> None:
        lower = [other for other in buffer.neighbours if other in self.offsets]
        self.offsets[buffer] = self.top(lower)
        self._bits[buffer] = 1 << len(self._bits)
        self._beneath[buffer] = reduce(or_, (self._bits[b] | self._beneath[b] for b in lower), 0)

    def top(self, buffers: Sequence[_Buffer]) -> Size:
        covered = reduce(or_, map(self._beneath.__getitem__, buffers), 0)
        ends = [self.offsets[b] + b.size for b in buffers if not self._bits[b] & covered]
        return dims.quick_maximum(*ends) if ends else 0


def _orders(buffers: Sequence[_Buffer], sizes: dict[_Buffer, int]) -> Iterator[Sequence[_Buffer]]:
    yield sorted(buffers, key=lambda b: -sizes[b])
    yield sorted(buffers, key=lambda b: -sizes[b] * (b.last - b.first + 1))
    yield buffers


def _first_fit(order: Sequence[_Buffer], sizes: dict[_Buffer, int]) -> dict[_Buffer, int]:
    starts: dict[_Buffer, int] = {}
    for buffer in order:
        start = 0
        for low, size in sorted((starts[b], sizes[b]) for b in buffer.neighbours if b in starts):
            if low >= start + sizes[buffer]:
                break
            start = max(start, low + size)
        starts[buffer] = start
    return starts
