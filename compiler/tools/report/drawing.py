"""Lay out a small graph in layers."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import networkx as nx
from fast_sugiyama import from_edges

BOX_WIDTH, BOX_HEIGHT = 168, 38
_COLUMN, _ROW = BOX_WIDTH + 12, BOX_HEIGHT + 22
_BEND_WIDTH = 0.1  # of a column, for an edge that passes through a layer

Point = tuple[int, int]
Edge = tuple[int, int]


@dataclass(frozen=True)
class Layout:
    """The centre of each box, and for each edge the centres that it passes through."""

    centres: list[Point]
    paths: list[list[Point]]


@lru_cache(maxsize=1024)  # deep models repeat a few shapes
def lay_out(count: int, edges: tuple[Edge, ...]) -> Layout:
    """The boxes are numbered from 0. Unconnected parts lie below one another, in order."""
    centres: dict[int, Point] = {}
    paths: list[list[Point]] = []
    top = 0
    for places, links in _parts(count, edges):
        left = (min(x for x, _ in places.values()) + max(x for x, _ in places.values())) / 2
        highest = max(y for _, y in places.values())
        points = {
            vertex: (round(x - left), top + round((highest - y) / _COLUMN) * _ROW)
            for vertex, (x, y) in places.items()
        }
        centres |= {~vertex: point for vertex, point in points.items() if vertex < 0}
        onward = {source: target for source, target in links if source >= 0}
        for path in ([source, target] for source, target in links if source < 0):
            while path[-1] in onward:
                path.append(onward[path[-1]])
            paths.append([points[vertex] for vertex in path])
        top = max(y for _, y in points.values()) + _ROW
    return Layout([centres[box] for box in range(count)], paths)


def _parts(
    count: int, edges: tuple[Edge, ...]
) -> Iterator[tuple[dict[int, tuple[float, float]], list[Edge]]]:
    """Box n is the vertex ~n, as the library gives positive numbers to the bends that it adds.

    It gets one connected part at a time: given several, it takes some bends for boxes.
    """
    graph: nx.Graph[int] = nx.Graph(edges)
    graph.add_nodes_from(range(count))
    for boxes in sorted(nx.connected_components(graph), key=min):
        if not (own := [(~source, ~target) for source, target in edges if source in boxes]):
            yield {~min(boxes): (0.0, 0.0)}, []
            continue
        [(places, _, _, links)] = from_edges(
            own, vertex_spacing=_COLUMN, dummy_vertices=True, dummy_size=_BEND_WIDTH
        )
        yield {int(v): at for v, at in places}, [(int(a), int(b)) for a, b in links or ()]
