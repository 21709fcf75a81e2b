"""Lay out a small graph in layers."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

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
    for places, links in sorted(
        _parts(count, edges), key=lambda part: min(~n for n in part[0] if n < 0)
    ):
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
    """Box n is the vertex ~n, as the library gives positive numbers to the bends that it adds."""
    connected = {box for edge in edges for box in edge}
    yield from (({~box: (0.0, 0.0)}, []) for box in range(count) if box not in connected)
    if edges:
        vertices = [(~source, ~target) for source, target in edges]
        layouts = from_edges(
            vertices, vertex_spacing=_COLUMN, dummy_vertices=True, dummy_size=_BEND_WIDTH
        )
        for places, _, _, links in layouts:
            yield {int(v): at for v, at in places}, [(int(a), int(b)) for a, b in links or ()]
