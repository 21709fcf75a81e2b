"""Choose fixed codes for the inputs of layers, from the values that they take on samples."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from onnxc.ir.dtypes import FLOAT32, FLOAT64, Array
from onnxc.ir.evaluator import Frame
from onnxc.ir.graph import Graph, Node
from onnxc.ir.polynomial import Atom
from onnxc.ir.values import Value
from onnxc.passes.precision.activations import HIGHEST_CODE, SMALLEST_SCALE, Grid
from onnxc.passes.precision.layers import Layer
from onnxc.runtime.handles import Table

_BINS = 1 << 16  # by the high half of a float32, so each is under 1% wide
_SHARES = np.geomspace(1, 0.25, 17)  # of either end of the range, to try


@dataclass(frozen=True)
class Sample:
    """What the evaluator needs for one call."""

    symbols: Mapping[Atom, int]
    inputs: Sequence[Array]
    table: Table


def calibrate(
    graph: Graph, layers: Iterable[Layer], samples: Iterable[Sample]
) -> dict[Value, Grid]:
    """A tensor gets no grid if the samples never reach it, or give it nothing but zeros."""
    watched = {layer.node: layer.input.source for layer in layers if layer.input}
    counts = {value: np.zeros(_BINS, np.int64) for value in watched.values()}

    class Counter(Frame):
        def run_node(self, node: Node) -> list[Array]:
            if value := watched.get(node):
                bits = np.ravel(self[value]).astype(FLOAT32, copy=False).view(np.uint32)
                counts[value] += np.bincount(bits >> 16, minlength=_BINS)
            return super().run_node(node)

    for sample in samples:
        Counter(sample.symbols, table=sample.table).run(graph, sample.inputs)
    return {value: grid for value, found in counts.items() if (grid := _fitted(found))}


def _fitted(counts: Array) -> Grid | None:
    """Return the grid with the least squared error: clipping rare values refines all the others."""
    bins = np.flatnonzero(counts)
    with np.errstate(invalid="ignore"):
        values = (bins.astype(np.uint32) << 16 | 0x8000).view(FLOAT32).astype(FLOAT64)
    matters = np.isfinite(values) & (np.abs(values) > SMALLEST_SCALE * 4 * HIGHEST_CODE)
    if not matters.any():
        return None
    values, weights = values[matters], counts[bins[matters]]

    def error(ends: tuple[float, float]) -> float:
        clipped = np.abs(values - np.clip(values, *ends))
        rounding = (ends[1] - ends[0]) / HIGHEST_CODE / np.sqrt(12)
        return float(weights @ np.maximum(clipped, np.minimum(rounding, np.abs(values))) ** 2)

    lows, highs = (
        np.unique(end * _SHARES) for end in (values.min(initial=0), values.max(initial=0))
    )
    low, high = min(((low, high) for low in lows for high in highs), key=error)
    scale = (high - low) / HIGHEST_CODE
    return Grid(scale, round(-low / scale))
