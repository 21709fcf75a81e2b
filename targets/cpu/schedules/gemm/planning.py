"""Decide how a product is computed. All the heuristics are here, and the result is plain data."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from onnxc.codegen.kernels.kernel import THREADS
from onnxc.codegen.kernels.nests import Nest, extent_of
from onnxc.ir.expr import Load
from onnxc.ir.patterns import PaddedLoad
from onnxc.ir.printer import short_type
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Size
from onnxc.ir.symbolic.indexing import stride_along
from onnxc.targets.cpu.machine import Cpu, prefers_dots
from onnxc.targets.cpu.microkernels.tiles import MATRIX_SIDE, SUMS_IN_FLIGHT, Tile, Variants
from onnxc.targets.cpu.schedules.gemm import operands
from onnxc.targets.cpu.schedules.gemm.blocks import Block
from onnxc.targets.cpu.schedules.gemm.matching import Product, as_product
from onnxc.targets.cpu.schedules.gemm.quantized import QuantizedProduct, as_quantized_product

_FEW_ROWS = 16  # up to this many, panels are read where they lie, however far apart their rows are
_MOST_STREAMED_ROWS = 3
_BAND_BYTES = 16 << 10  # half of a first-level cache
_DEEP = 256  # steps, beside which a tile's index arithmetic costs nothing
_LEAST_WINDOW = 4  # of taps: with fewer, sliding saves no time
_MOST_PARTS = 256  # their sums are added one after another
_TASKS_PER_THREAD = 4


@dataclass(frozen=True)
class Plan:
    """How one product is computed.

    `rows` is where the microkernel reads them, or None if each block copies them (im2col). Panels
    are read in place, or made in scratch memory by a copy or by decoding. `panel_load` is then the
    load that is read in place, or the codes. Up to `direct_rows` rows skip the microkernel and that
    memory. The outermost step is cut into `parts` of `part_length`, whose panels fit the cache.
    If all the panels together do, they are `resident`. A task has at most `block` rows,
    and each tile of them passes over a `band` of panels. If the batch is the groups of a
    convolution, these lie `group_stride` apart in each row, and share one table of addresses.
    A block's last tile takes rows from the one before, until it has the `least_height`.
    """

    product: Product
    tile: Tile
    rows: PaddedLoad | None
    panels: Literal["in place", "copied", "decoded"]
    panel_load: Load | None
    direct_rows: int
    parts: int
    part_length: Size
    resident: bool
    block: int
    band: int = 1
    group_stride: int = 0
    least_height: int = 1

    @property
    def bands(self) -> Size:
        return dims.ceil_div(self.product.panels, self.band)

    @property
    def cycles(self) -> Size:
        """With few rows, the time goes to reading the panels."""
        product = self.product
        steps = extent_of(product.batch) * product.panels * (product.depth + 4)
        per_cycle = 4 if isinstance(product, QuantizedProduct) else 2
        return steps * self.tile.vectors * (extent_of(product.rows) + 4) // per_cycle

    def variants(self, rows: Size) -> Variants:
        """Return the shapes of tile that can occur, where blocks cut `rows` at whole tiles."""
        tile, columns = self.tile, self.product.column.extent
        widths = (-(-count // tile.lanes) for count in _pieces(columns, tile.width))
        heights = _pieces(rows, tile.height)
        if len(heights) > 1 and (lent := self.least_height - min(heights)) > 0:
            heights |= {self.least_height, tile.height - lent}
        return Variants(tile, frozenset(heights), frozenset(widths))

    def tile_rows(self, number: Size, block: Block) -> tuple[Size, Size]:
        """Return a tile's first row within its block, and its height."""
        height, count = self.tile.height, block.count
        first, stop = number * height, number * height + height
        if self.least_height == 1:
            return first, dims.minimum(height, count - first)
        last = dims.maximum(count - self.least_height, 0)
        stop = dims.choose(dims.is_less(stop, count), dims.minimum(stop, last), count)
        return dims.minimum(first, last), stop - dims.minimum(first, last)

    def __str__(self) -> str:
        product = self.product
        sizes = (extent_of(product.batch), extent_of(product.rows), product.column.extent)
        facts = [
            "GEMM: batch {}, M {}, N {}, K {}".format(*sizes, product.depth * product.group),
            f"microkernel {self.tile.name}, summing in {short_type(product.dtype)}",
            f"rows {'in place' if self.rows else 'copied'}",
            f"panels {self.panels}" + ", resident in the cache" * self.resident,
            f"bands of {self.band} panels" * (self.band > 1),
            f"K in {self.parts} parts" * (self.parts > 1),
            f"no microkernel while M <= {self.direct_rows}" * bool(self.direct_rows),
        ]
        return "; ".join(filter(None, facts))


def _pieces(total: Size, most: int) -> set[int]:
    """Return the sizes that the pieces can have, if all but the last have the `most`."""
    if total % most == 0:
        return {most}
    if isinstance(total, int):
        return {total % most, *[most] * (total > most)}
    return set(range(1, most + 1))


def plan_product(nest: Nest, cpu: Cpu) -> Plan | None:
    """Return the plan of a contraction, unless a plain reduction suits it better."""
    if quantized := as_quantized_product(nest, cpu):
        return _plan_quantized(quantized, cpu)
    if (product := as_product(nest, cpu)) is None:
        return None
    rows = operands.rows_in_place(product)
    in_place, codes = _worth_reading_in_place(product), operands.panel_codes(product)
    tile, is_copied = product.tile, in_place is None and codes is None
    if tile.is_depthwise:
        if not (product.rows and rows and cpu.suits_depthwise(tile, product.column, product.steps)):
            return None
    elif _suits_dots(product) or (not product.rows and is_copied):
        return None
    row_bytes = max(dims.typical(product.depth), 1) * product.dtype.itemsize
    panel_bytes = row_bytes * dims.typical(product.column.extent)
    resident = in_place is not None and panel_bytes <= cpu.cache_bytes // 2
    all_bytes = panel_bytes * dims.typical(extent_of(product.batch))
    has_small_groups = resident and all_bytes <= cpu.cache_bytes // 2  # each block reads them all
    parts, part_length = _parts(product, cpu)
    return Plan(
        product,
        _for_operands(product, rows, in_place),
        rows,
        "in place" if in_place is not None else "copied" if is_copied else "decoded",
        codes if in_place is None else in_place,
        0 if in_place is not None else 1 if codes is None else _MOST_STREAMED_ROWS,
        parts,
        part_length,
        resident,
        _tallest_block(tile, row_bytes, resident, cpu),
        _band(product, row_bytes) if parts == 1 and (tile.is_depthwise or is_copied) else 1,
        operands.group_stride(product, rows) if rows and has_small_groups else 0,
        1 if resident else _least_height(product),
    )


def _suits_dots(product: Product) -> bool:
    """Both operands must be contiguous along the sum."""
    loads = (*product.row_operand.loads, *product.panel_operand.loads)
    is_dense = all(stride_along(access.indices[0], product.steps[-1]) == 1 for access in loads)
    return is_dense and prefers_dots(product.tile, product.column, product.steps)


def _plan_quantized(product: QuantizedProduct, cpu: Cpu) -> Plan:
    """Each panel stays in the first cache while a block of rows comes from the second."""
    tile = product.tile
    tile_bytes = dims.typical(product.depth) * tile.row_type.itemsize * tile.height
    return Plan(
        product,
        tile,
        rows=None,
        panels="in place",
        panel_load=product.words,
        direct_rows=0,
        parts=1,
        part_length=product.depth,
        resident=False,
        block=min(max(cpu.cache_bytes // 4 // tile_bytes, 8), 32) * tile.height,
    )


def _worth_reading_in_place(product: Product) -> Load | None:
    """Far-apart rows of a panel would crowd a few sets of the cache."""
    if (access := operands.panels_in_place(product)) is None:
        return None
    is_brief = dims.at_most(extent_of(product.rows), _FEW_ROWS) and product.tile.form != "amx"
    is_packed = _is_packed(product, access)
    return access if is_packed or is_brief or product.tile.is_depthwise else None


def _is_packed(product: Product, access: Load) -> bool:
    return stride_along(access.indices[0], product.steps[-1]) == product.width * product.group


def _for_operands(product: Product, rows: PaddedLoad | None, panels: Load | None) -> Tile:
    """Return the microkernel that suits how the operands lie."""
    has_dense_panels = panels is None or _is_packed(product, panels)
    if product.tile.is_depthwise:
        return _sliding(product, rows) if rows and has_dense_panels else product.tile
    has_dense_rows = not rows or (
        stride_along(rows.access.indices[0], product.inner_loop) == product.group
    )
    is_dense = has_dense_rows and has_dense_panels
    return product.tile if is_dense else replace(product.tile, form="strided")


def _sliding(product: Product, rows: PaddedLoad) -> Tile:
    """Take a line of a depthwise window at once, or as much of it as the spare registers hold."""
    tile, line, tap = product.tile, product.rows[-1], product.steps[-1]
    [offset] = rows.access.indices
    if tile.is_narrow or not isinstance(tap.extent, int):
        return tile
    if stride_along(offset, line) != stride_along(offset, tap):
        return tile
    if dims.typical(line.extent) < 2 * tile.height:  # most tiles would cross its end
        return tile
    spare = tile.registers.count - tile.height * tile.vectors - 1  # beside the sums and a pixel
    windows = (tap.extent // pieces for pieces in range(1, tap.extent // _LEAST_WINDOW + 1))
    # Taps that one line leaves over would put the windows of the next across two lines.
    whole = (x for x in windows if tap.extent % x == 0 or len(product.steps) == 1)
    return replace(tile, window=next((x for x in whole if x <= spare), 1))


def _parts(product: Product, cpu: Cpu) -> tuple[int, Size]:
    extent = product.steps[0].extent
    if not isinstance(extent, int) or not isinstance(product.depth, int):
        return 1, extent
    panel_bytes = product.depth * product.width * product.dtype.itemsize
    length = -(-extent // min(-(-panel_bytes // (cpu.cache_bytes // 4)), _MOST_PARTS))
    if product.tile.form == "amx" and len(product.steps) == 1:
        length += -length % MATRIX_SIDE
    return -(-extent // length), min(length, extent)


def _band(product: Product, column_bytes: int) -> int:
    """Shallow products wait for memory, which is fastest when each row is walked from end to end.

    With few rows, the panels must make the tasks instead.
    """
    tile, panels = product.tile, product.panels
    if tile.has_marks or tile.form == "amx" or dims.at_most(extent_of(product.rows), _FEW_ROWS):
        return 1
    most = max(_BAND_BYTES // (column_bytes * tile.width), 1)
    if not isinstance(panels, int):
        return most
    return -(-panels // -(-panels // most))


def _least_height(product: Product) -> int:
    """A tile with few sums waits for each step's results, and takes as long as a taller one."""
    tile = product.tile
    if tile.method != "native" or tile.form != "dense" or dims.typical(product.depth) < _DEEP:
        return 1
    least = min(-(-SUMS_IN_FLIGHT // tile.vectors), tile.height - 2)
    return least if min(_pieces(extent_of(product.rows), tile.height)) < least else 1


def _tallest_block(tile: Tile, row_bytes: int, resident: bool, cpu: Cpu) -> int:
    """Panels that stay in the cache can be passed over for every few rows."""
    if resident and not tile.has_marks:  # each block marks its panel anew
        return max(min(cpu.cache_bytes // 64 // row_bytes // tile.height, 8), 1) * tile.height
    return min(max(cpu.cache_bytes // 2 // row_bytes // tile.height, 32), 64) * tile.height


def block_size(rows: Size, most: Size, unit: int, others: Size) -> Size:
    """Return an even block size, small enough that with `others` every thread has tasks."""
    if dims.at_most(rows, unit):
        return unit
    threads, fewest = THREADS.dim, dims.ceil_div(rows, most)
    if others == 1:  # each block reads all the weights, so a thread gets few, and all get as many
        blocks = threads * dims.maximum(dims.ceil_div(fewest, threads), dims.minimum(threads, 2))
    else:
        blocks = dims.maximum(fewest, dims.ceil_div((threads - 1) * _TASKS_PER_THREAD, others), 1)
    return dims.maximum(dims.ceil_div(rows, blocks * unit), 1) * unit
