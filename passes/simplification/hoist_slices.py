"""Move slices up through the nodes before them, which then compute only the part that is read.

Going back from the outputs, a node is cropped along each axis where one window holds the indices of
all its readers. A window always lies inside its axis, so a cropped node loads nothing new.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from onnxc.ir.expr import Expr, Lookup, Rewriter, as_size, binding, load, lookup, scalar
from onnxc.ir.graph import Graph, Node
from onnxc.ir.machine import Machine
from onnxc.ir.patterns import loads_of
from onnxc.ir.primitives import Contract, Map, Reduce
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Index, Shape, Size, Symbol, typical
from onnxc.ir.symbolic.indexing import stride_along
from onnxc.ir.symbolic.polynomial import Atom, as_atom, variables_of
from onnxc.ir.values import Value

_MOST_KEPT = 0.75  # of an axis, for a crop to be worth a kernel of its own


def hoist_slices(graph: Graph, machine: Machine) -> Graph:
    """Compute only the part of a contraction that is read, as a classifier reads one token."""
    crops = _possible_crops(graph)
    cropped: dict[Value, tuple[Value, _Crop]] = {}

    def on_load(source: Value, at: Shape) -> Expr:
        if source not in cropped:
            return load(source, at)
        smaller, crop = cropped[source]
        return load(smaller, crop.inward(at))

    def rewrite(node: Node) -> list[Node]:
        follows = any(value in cropped for value in node.inputs)
        # What comes before every contraction is cheap, and `inline-maps` will slice most of it.
        if (crop := crops.get(node)) and (follows or isinstance(node.op, Contract)):
            outputs = tuple(Value(value.dtype, crop.shape) for value in node.outputs)
            cropped.update((old, (new, crop)) for old, new in zip(node.outputs, outputs))
            return [Node(node.op.with_exprs(crop.rewriter(on_load)), outputs, node.origins)]
        if follows:
            return [replace(node, op=node.op.with_exprs(Rewriter(on_load=on_load)))]
        return [node]

    return graph.rewritten(rewrite) if crops else graph


@dataclass(frozen=True)
class _FixedLookup:
    """An index that needs no data, but is checked since its axis may be too short."""

    check: Lookup
    position: Size

    @staticmethod
    def of(index: Size) -> _FixedLookup | None:
        atom = as_atom(index)
        if not isinstance(atom, Lookup) or (position := as_size(atom.position)) is None:
            return None
        is_fixed = all(isinstance(v, Symbol) for v in variables_of(position))
        return _FixedLookup(atom, position) if is_fixed else None


@dataclass(frozen=True)
class _Window:
    """`count` indices from `start`, in every run of `period` along an axis."""

    start: Size
    count: Size
    period: Size

    @staticmethod
    def within(start: Size, count: Size, period: Size) -> _Window:
        """Return the nearest window that fits, even where the axis is empty."""
        count = dims.minimum(count, period)
        return _Window(dims.clamp(start, 0, period - count), count, period)

    @staticmethod
    def walked_by(index: Size, extent: Size) -> _Window | None:
        """Return the window of an index that is fixed, or moves in even steps."""
        if fixed := _FixedLookup.of(index):
            return _Window.within(fixed.position, 1, extent)
        loops = [v for v in variables_of(index) if not isinstance(v, Symbol)]
        if not loops:
            return _Window.within(index, 1, extent)
        loop = loops.pop()
        if loops or not isinstance(loop, Index) or (stride := stride_along(index, loop)) is None:
            return None
        start = index - stride * loop.dim
        if stride == 1:
            return _Window.within(start, loop.extent, extent)
        return _Window.within(start, 1, stride) if dims.at_most(0, stride) else None

    @property
    def saves_work(self) -> bool:
        return 0 < typical(self.count) <= _MOST_KEPT * typical(self.period)

    def holds(self, index: Size) -> bool:
        """An index outside the axis has a guard, and stays outside the cropped one."""
        if fixed := _FixedLookup.of(index):
            return self == _Window.walked_by(index, fixed.check.extent)
        return dims.in_range((index - self.start) % self.period, self.count)

    def inward(self, index: Size) -> Size:
        if fixed := _FixedLookup.of(index):  # it fails in the window if it did in the whole axis
            return lookup(scalar(fixed.position - self.start), self.count, fixed.check.blame)
        shifted = index - self.start
        return shifted // self.period * self.count + shifted % self.period

    def outward(self, index: Size, runs: Size) -> Size:
        run, within = (0, index) if runs == 1 else (index // self.count, index % self.count)
        return run * self.period + self.start + within


@dataclass(frozen=True)
class _Crop:
    """The windows that some axes of a `whole` shape are cut to."""

    whole: Shape
    windows: dict[int, _Window]

    @property
    def shape(self) -> Shape:
        sizes = {n: self.whole[n] // w.period * w.count for n, w in self.windows.items()}
        return tuple(sizes.get(axis, extent) for axis, extent in enumerate(self.whole))

    def inward(self, at: Shape) -> Shape:
        return tuple(w.inward(x) if (w := self.windows.get(n)) else x for n, x in enumerate(at))

    def rewriter(self, on_load: Callable[[Value, Shape], Expr] = load) -> Rewriter:
        """Return what moves a node's expressions from the whole shape's loops to the smaller's."""
        at = list(dims.indices(self.shape))
        for axis, window in self.windows.items():
            at[axis] = window.outward(at[axis], self.whole[axis] // window.period)
        return Rewriter(binding(dims.indices(self.whole), at), on_load)


def _possible_crops(graph: Graph) -> dict[Node, _Crop]:
    """Readers come first, since one that is cropped reads less."""
    crops: dict[Node, _Crop] = {}
    returned, constants = set(graph.outputs), _constant_values(graph)
    for node in reversed(graph.nodes):
        readers = [reader for value in node.outputs for reader in graph.readers(value)]
        if not all(isinstance(x.op, Map | Reduce | Contract) for x in (node, *readers)):
            continue
        places = [
            crops[reader].rewriter().shape(access.indices) if reader in crops else access.indices
            for reader in readers
            for access in loads_of(reader)
            if access.source in node.outputs
        ]
        known = [window for r in readers if r in crops for window in crops[r].windows.values()]
        whole, uncut = node.outputs[0].shape, _weight_loops(node, constants)
        windows = {
            axis: window
            for axis, (extent, indices) in enumerate(zip(whole, zip(*places)))
            if (window := _window_of(indices, extent, known))
            if as_atom(dims.indices(whole)[axis]) not in uncut
        }
        if windows and returned.isdisjoint(node.outputs):
            crops[node] = _Crop(whole, windows)
    return crops


def _window_of(indices: Sequence[Size], extent: Size, known: Sequence[_Window]) -> _Window | None:
    """Return a window that holds all the indices. Past a reshape, only a `known` one may."""
    for window in *known, _Window.walked_by(indices[0], extent):
        if not window or not window.saves_work or extent % window.period != 0:
            continue
        if all(map(window.holds, indices)):
            return window
    return None


def _constant_values(graph: Graph) -> set[Value]:
    """Return the constants, and what is computed from those alone, as decoded weights are."""
    found = {value for value in graph.captures if value.data is not None}
    for node in graph:
        found.update(node.outputs if found.issuperset(node.inputs) else ())
    return found


def _weight_loops(node: Node, constants: set[Value]) -> set[Atom]:
    """Cropped weights could not be shared, nor packed if a call decides their size."""
    loads = loads_of(node) if isinstance(node.op, Contract) else []
    return {loop for access in loads if access.source in constants for loop in access.variables}
