"""Choose a product's tile, and among how many blocks to split its steps, by estimating the time.

The constants are rough figures for a data-centre GPU, and not the result of tuning on one.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from onnxc.codegen.kernels.nests import extent_of
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Size
from onnxc.runtime.cuda.device import DEFAULT_SHARED_BYTES, WARP
from onnxc.targets.cuda.schedules.lanes import LANES
from onnxc.targets.cuda.schedules.loops import BUSY_BLOCKS
from onnxc.targets.cuda.schedules.products import Product
from onnxc.targets.cuda.schedules.source import parallelism
from onnxc.targets.cuda.schedules.tiles import Slab, Tile

_SHAPES = (128, 64, 256), (64, 64, 256), (64, 64, 128), (32, 64, 128), (64, 32, 128), (32, 32, 64)
_MOST_SPLITS = 16
_GROWTHS = (2, 4, 8, 16, 32, 64)

_SCHEDULERS = 4  # of a multiprocessor: each issues one warp's instruction in a cycle
_FETCH_CYCLES = 600
_LAUNCH_CYCLES = 4000
_BYTES_PER_CYCLE = 24  # between a multiprocessor and the L2 cache


@dataclass(frozen=True)
class Tiling:
    tile: Tile
    splits: int


def tilings(product: Product) -> list[tuple[Tiling, Size]]:
    """Return tilings, each with a size that is 1 when it is the one to take.

    What fills a GPU at batch 1 wastes it on large inputs, so dynamic sizes may get one for each.
    """
    extents = {"batch": product.batch, "rows": product.rows, "columns": product.columns}
    sizes = {name: extent_of(loops) for name, loops in extents.items()}
    guesses = {name: parallelism(size) for name, size in sizes.items()}
    guesses["batch"] = dims.evaluate(sizes["batch"], lambda _: 1) or 1
    small = _Problem(product, **guesses)
    first = small.fastest()
    if name := next((name for name, size in sizes.items() if not isinstance(size, int)), None):
        grown = [_Problem(product, **guesses | {name: guesses[name] * n}) for n in _GROWTHS]
        second = grown[-1].fastest()
        if turn := next((p for p in grown if p.cycles(second) < 0.85 * p.cycles(first)), None):
            is_small = dims.is_less(dims.product(sizes.values()), turn.points)
            return [(first, is_small), (second, 1 - is_small)]
    return [(first, 1)]


@dataclass(frozen=True)
class _Problem:
    product: Product
    batch: int
    rows: int
    columns: int

    @property
    def points(self) -> int:
        return self.batch * self.rows * self.columns

    def fastest(self) -> Tiling:
        return min(self._candidates(), key=self.cycles)

    def _candidates(self) -> Iterator[Tiling]:
        product = self.product
        most_splits = _MOST_SPLITS if isinstance(extent_of(product.nest.steps), int) else 1
        for shape in _SHAPES:
            shallow = Tile(*shape, product.shallowest)
            for tile in shallow, replace(shallow, depth=2 * shallow.depth):
                if self._shared_bytes(tile) <= DEFAULT_SHARED_BYTES:
                    yield from (Tiling(tile, splits + 1) for splits in range(most_splits))

    def _shared_bytes(self, tile: Tile) -> int:
        """Two slabs of each operand, whichever way they lie, and later the sums."""
        dtype, depth = self.product.left.dtype, tile.depth
        ways = [(n * Slab.pitch(depth, dtype), depth * Slab.pitch(n, dtype)) for n in tile.sides]
        slabs = 2 * sum(map(max, ways)) * dtype.itemsize
        return max(slabs, tile.rows * (tile.columns + LANES) * self._sum_bytes)

    @property
    def _sum_bytes(self) -> int:
        return int(self.product.nest.terms[0].dtype.itemsize)

    def cycles(self, tiling: Tiling) -> float:
        """Blocks that share a multiprocessor hide each other's waits, and compete for the rest."""
        product, tile, splits = self.product, tiling.tile, tiling.splits
        blocks = self.batch * -(-self.rows // tile.rows) * -(-self.columns // tile.columns) * splits
        resident = -(-blocks // BUSY_BLOCKS)
        warps = -(-resident * tile.threads // (WARP * _SCHEDULERS))
        slabs = -(-dims.typical(extent_of(product.nest.steps)) // (tile.depth * splits))
        factor = product.left.dtype
        slab_bytes = sum(tile.sides) * tile.depth * factor.itemsize
        instructions = product.core.cycles(tile, factor) + slab_bytes // tile.threads + 40
        each = max(_FETCH_CYCLES, warps * instructions, resident * slab_bytes / _BYTES_PER_CYCLE)
        total = slabs * each + warps * (100 + 10 * tile.sums)
        partials = 2 * splits * self.points * self._sum_bytes / (BUSY_BLOCKS * _BYTES_PER_CYCLE)
        return total + (_LAUNCH_CYCLES + partials if splits > 1 else 0)
