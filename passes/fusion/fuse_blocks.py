from __future__ import annotations

from collections.abc import Sequence

from onnxc.ir.graph import Graph, Node
from onnxc.ir.machine import Machine
from onnxc.ir.patterns import can_cut, is_weight, members, row_axes, sharing_rows
from onnxc.ir.primitives import Contract, Fused, Map, Reduce
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Size, typical
from onnxc.passes.fusion.broadcasts import with_broadcast_rows
from onnxc.passes.fusion.grouping import Group, Grouping

_MOST_PRIMITIVES = 20
_WIDEST_SCORES = 32  # keys for each query: with more, there may be too few blocks for the threads
_LARGEST_HEAD = 128  # on a GPU, a product that is both deeper and wider gains more by larger tiles


def fuse_blocks(graph: Graph, machine: Machine) -> Graph:
    """Run contractions with the nodes between them, as in attention, a block of rows at a time."""
    graph = with_broadcast_rows(graph)
    grouping = Grouping(graph)
    for node in graph:
        joined: list[Group] = []
        for group in grouping.feeding(node) if _is_candidate(node) else ():
            if not _is_candidate(group.nodes[0]):
                continue
            nodes = [*(member for other in (*joined, group) for member in other.nodes), node]
            if not (reason := _obstacle(graph, group, nodes, machine)):
                joined.append(group)
            elif _contractions(nodes):
                grouping.refuse(group, node, reason)
        grouping.add(node, joined)

    def make(group: Group, body: Graph) -> Fused | None:
        reduces = any(isinstance(member.op, Reduce) for member in _primitives(group.nodes))
        if not (reduces or machine.has_microkernels):  # only that repays a GPU for small tiles
            return None
        keeps_something = len(body.outputs) < len(body.producers)
        rows = _common_rows(group.nodes, machine) if _contractions(group.nodes) else None
        return Fused("blocks", body, rows) if rows is not None and keeps_something else None

    return grouping.fused(make)


def _primitives(nodes: Sequence[Node]) -> list[Node]:
    return [member for node in nodes for member in members(node)]


def _contractions(nodes: Sequence[Node]) -> list[Contract]:
    return [member.op for member in _primitives(nodes) if isinstance(member.op, Contract)]


def _weight_bytes(nodes: Sequence[Node]) -> int:
    weights = (op.right for op in _contractions(nodes) if is_weight(op.right))
    return sum(typical(access.source.nbytes) for right in weights for access in right.loads)


def _is_candidate(node: Node) -> bool:
    return all(isinstance(member.op, Map | Reduce | Contract) for member in members(node))


def _is_large_product(node: Node) -> bool:
    if not isinstance(node.op, Contract):
        return False
    depth, width = dims.product(node.op.sizes()), dims.product(node.output.shape[-1:])
    return min(typical(depth), typical(width)) > _LARGEST_HEAD


def _obstacle(graph: Graph, group: Group, nodes: Sequence[Node], machine: Machine) -> str | None:
    if _weight_bytes(nodes) and not machine.has_microkernels:
        return "the target tiles only contractions without weights"
    if not machine.has_microkernels and any(map(_is_large_product, _primitives(nodes))):
        return "the product needs larger tiles than a band of rows has"
    if _weight_bytes(nodes) > machine.cache_bytes * 5 // 8:
        return "the weights would not stay in the cache"
    if _weight_bytes(nodes) and not _spares_memory(graph, group, nodes[-1], machine):
        return "no large tensor would be spared its trip to memory"
    if len(_primitives(nodes)) > _MOST_PRIMITIVES:
        return "the kernel would be too large"
    if _common_rows(nodes, machine) is None:
        return "they have no blocks of rows in common that fit the cache"
    return None if group.is_open else "another node needs the result first"


def _spares_memory(graph: Graph, group: Group, node: Node, machine: Machine) -> bool:
    """Every block reads all the weights, which pays only if a large tensor never leaves it."""
    passed = [value for value in node.inputs if graph.producers.get(value) in group.nodes]
    return all(
        typical(dims.product(value.shape[1:])) * value.dtype.itemsize >= machine.cache_bytes // 5
        and graph.readers(value) == [node]
        for value in passed
    )


def _common_rows(nodes: Sequence[Node], machine: Machine) -> Size | None:
    """Return the most rows that the nodes can be cut into, leaving each product its columns."""
    primitives = _primitives(nodes)
    made = {value for node in primitives for value in node.outputs}
    if any(access.source in made for op in _contractions(nodes) for access in op.right.loads):
        return None
    shape = primitives[-1].outputs[0].shape
    for count in reversed(range(1, len(shape))):
        rows = dims.product(shape[:count])
        if rows == 0 or not can_cut(primitives, rows):
            continue
        if (sharing := sharing_rows(primitives, rows)) == 1:
            continue
        sizes = {v: dims.product(v.shape[row_axes(v.shape, rows) :]) for v in made}
        if all(sizes[node.output] != 1 for node in primitives if isinstance(node.op, Contract)):
            longest = machine.cache_bytes // 128
            if machine.has_microkernels and not _weight_bytes(nodes):
                # A few long rows of attention stay in some cache, where all its scores would not.
                longest = max(longest, _WIDEST_SCORES * typical(sharing))
            return rows if max(map(typical, sizes.values())) <= longest else None
    return None
