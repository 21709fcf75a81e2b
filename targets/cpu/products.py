"""The schedule of contractions: register tiles, over blocks of rows and panels of columns.

The operand that varies along the output's innermost loop is read in panels, and the other in rows.
An operand that a tile cannot read where it lies is first copied to scratch memory.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np

from onnxc.codegen.expressions import Emitter, Lanes
from onnxc.codegen.kernel import THREADS
from onnxc.codegen.nests import Nest, Store, extent_of
from onnxc.codegen.source import Source
from onnxc.ir import dims
from onnxc.ir.dims import Index, Size, typical
from onnxc.ir.dtypes import INT64
from onnxc.ir.expr import Expr, Load, Rewriter, guard, load, lookups_in, scalar
from onnxc.ir.indexing import loop_variables, ravel, stride_along, unravel
from onnxc.ir.machine import TALLEST_TILE, Machine
from onnxc.ir.patterns import PaddedLoad, as_padded_load
from onnxc.ir.polynomial import Atom, variables_of
from onnxc.ir.primitives import Contract, accumulator
from onnxc.ir.values import Value
from onnxc.targets.cpu.loops import plan_nest, write_nest
from onnxc.targets.cpu.tiles import Tile, tile_library

_CACHE_LINE = 64
_TASKS_PER_THREAD = 4


@dataclass(frozen=True)
class Product:
    """A contraction's loops, by the operands that vary along them."""

    nest: Nest
    batch: tuple[Index, ...]
    rows: tuple[Index, ...]
    column: Index
    row_operand: Expr
    panel_operand: Expr

    @property
    def depth(self) -> Size:
        return extent_of(self.nest.steps)

    def at_row(self, row: Size) -> dict[Atom, Size]:
        return dict(zip(self.rows, unravel(row, tuple(loop.extent for loop in self.rows))))


def as_product(nest: Nest, machine: Machine) -> Product | None:
    """Return the contraction as a matrix product, unless a plain reduction suits it better."""
    if not isinstance(nest.fold, Contract) or not nest.axes or nest.terms[0].dtype.itemsize < 4:
        return None
    last = nest.axes[-1]
    nest = nest.simplified(may_split=lambda loop: loop is not last)
    column = nest.axes[-1]
    operands = sorted(nest.terms, key=lambda operand: column in operand.variables)
    if column in operands[0].variables or not nest.steps:
        return None
    batch = tuple(loop for loop in nest.axes[:-1] if loop in operands[1].variables)
    rows = tuple(loop for loop in nest.axes[:-1] if loop not in batch)
    product = Product(nest, batch, rows, column, *operands)
    if 0 in (product.depth, column.extent):
        return None
    return product if rows or _Panels(product, machine).in_place is not None else None


class _Panels:
    """The columns of a product, cut into panels."""

    def __init__(self, product: Product, machine: Machine) -> None:
        self.product, columns = product, product.column.extent
        dtype = product.panel_operand.dtype
        self.width = machine.panel_width(columns, dtype)
        self.count = dims.ceil_div(columns, self.width)
        self.panel, self.lane = dims.index("panel", self.count), Index("lane", self.width)
        self.column = self.panel * self.width + self.lane.dim
        self.operand = Rewriter({product.column: self.column})(product.panel_operand)
        self._fills_vectors = columns % machine.lanes(dtype) == 0

    @cached_property
    def in_place(self) -> Load | None:
        """Return the operand, if whole vectors of it lie at even distances."""
        access, steps = self.operand, self.product.nest.steps
        if not isinstance(access, Load) or lookups_in(*access.indices):
            return None
        [offset] = access.indices
        strides = [stride_along(offset, loop) for loop in steps]
        if stride_along(offset, self.lane) != 1 or strides[-1] is None:
            return None
        if strides != [strides[-1] * extent_of(steps[n + 1 :]) for n in range(len(steps))]:
            return None
        return access if self._fills_vectors or dims.in_range(offset, access.source.size) else None


class ProductWriter:
    def __init__(self, source: Source, product: Product, machine: Machine) -> None:
        self._source, self._product, self._machine = source, product, machine
        self._panels = _Panels(product, machine)
        self._dtype = product.row_operand.dtype
        self._height = machine.tile_height(self._panels.width, self._dtype)
        self._rows = extent_of(product.rows)

    @property
    def cycles(self) -> Size:
        """With few rows, the time goes to reading the panels."""
        panels = extent_of(self._product.batch) * self._panels.count * self._product.depth
        vectors = self._panels.width // self._machine.lanes(self._dtype)
        return panels * vectors * (self._rows + 4) // 2

    def write_tasks(self) -> Size:
        """Write the product, with one block and one panel in each task. Return their number."""
        source, panels, product = self._source, self._panels, self._product
        block_rows = self._block_rows()
        blocks = dims.ceil_div(self._rows, block_rows)
        block = dims.index("block", blocks)
        batch = [loop.dim for loop in product.batch]
        # Neighbouring tasks share whichever operand is dearer to fetch.
        order = [block, panels.panel] if panels.in_place is not None else [panels.panel, block]
        copied = {"rows": not self._rows_in_place(), "panel": panels.in_place is None}
        for name in filter(copied.get, copied):
            source.line(f"copied_{name} = -1")
        with source.tasks(*batch, *order):
            top = source.let("top", block * block_rows)
            count = source.let("count", dims.minimum(block_rows, self._rows - top))
            row_operand, panel_operand = None, panels.in_place
            if copied["rows"]:
                with self._once("rows", block, blocks):
                    row_operand = self._copy_rows(top, count, block_rows)
            if panel_operand is None:
                with self._once("panel", panels.panel, panels.count):
                    panel_operand = self._copy_panel()
            self._write_block(_Block(top, count, block_rows, row_operand, panel_operand))
        return extent_of(product.batch) * blocks * panels.count

    def _block_rows(self) -> Size:
        """A block stays in the cache while the panels pass, or the other way round."""
        product, cache = self._product, self._machine.cache_bytes
        row_bytes = max(typical(product.depth), 1) * self._dtype.itemsize
        panels_fit = row_bytes * typical(product.column.extent) <= cache // 2
        if panels_fit and self._panels.in_place is not None:
            most = self._height * max(min(cache // 64 // row_bytes // self._height, 8), 1)
        else:
            most = self._height * min(max(cache // 2 // row_bytes // self._height, 32), 64)
        if dims.at_most(self._rows, self._height):
            return self._height
        others = extent_of(product.batch) * self._panels.count
        sharing = dims.ceil_div((THREADS.dim - 1) * _TASKS_PER_THREAD, others)
        blocks = dims.maximum(dims.ceil_div(self._rows, most), sharing, 1)
        return dims.maximum(dims.ceil_div(self._rows, blocks * self._height), 1) * self._height

    def _rows_in_place(self) -> bool:
        padded, depth = as_padded_load(self._product.row_operand), self._product.nest.steps[-1]
        if padded is None or any(depth in test.variables for test in padded.conditions):
            return False
        stride = stride_along(padded.access.indices[0], depth)
        if padded.conditions:  # the padding is a row of zeros
            return stride == 1 and isinstance(depth.extent, int)
        return stride is not None and variables_of(stride).isdisjoint(self._loops)

    @property
    def _loops(self) -> tuple[Index, ...]:
        return (*self._product.nest.axes, *self._product.nest.steps)

    @contextmanager
    def _once(self, name: str, position: Size, count: Size) -> Iterator[None]:
        """Skip a copy that the last task made."""
        batch = self._product.batch
        place = ravel((*(b.dim for b in batch), position), (*(b.extent for b in batch), count))
        key = self._source.size(place)
        with self._source.block(f"if copied_{name} != {key}"):
            self._source.line(f"copied_{name} = {key}")
            yield

    def _step_offset(self) -> Size:
        steps = self._product.nest.steps
        return ravel(tuple(k.dim for k in steps), tuple(k.extent for k in steps))

    def _write(self, axes: Sequence[Size], stores: Sequence[Store]) -> None:
        nest = Nest(tuple(loop_variables(axes)), tuple(stores))
        write_nest(self._source, nest, plan_nest(nest, self._machine))

    def _copy_rows(self, top: Size, count: Size, block_rows: Size) -> Value:
        product, row = self._product, dims.index("row", count)
        copy = self._source.scratch("rows", self._dtype, block_rows * product.depth)
        element = Rewriter(product.at_row(top + row))(product.row_operand)
        store = Store(copy, row * product.depth + self._step_offset(), element)
        self._write([row, *(k.dim for k in product.nest.steps)], [store])
        return copy

    def _copy_panel(self) -> Load:
        product, panels = self._product, self._panels
        copy = self._source.scratch("columns", self._dtype, product.depth * panels.width)
        offset = self._step_offset() * panels.width + panels.lane.dim
        element = panels.operand
        if product.column.extent % panels.width != 0:  # stray bits could be slow subnormals
            element = guard(scalar(panels.column) < product.column.extent, element, 0)
        steps = [k.dim for k in product.nest.steps]
        self._write([*steps, panels.lane.dim], [Store(copy, offset, element)])
        access = load(copy, [offset])
        assert isinstance(access, Load)
        return access

    def _write_block(self, block: _Block) -> None:
        """A deep panel is taken in parts that fit the cache, each by all the block's tiles."""
        source, panels, height = self._source, self._panels, self._height
        outermost, *inner = self._product.nest.steps
        parts, length = self._parts(outermost.extent)
        part, tiles = dims.index("part", parts), dims.ceil_div(block.count, height)
        width: Size = panels.width
        if self._product.column.extent % panels.width != 0:
            left = self._product.column.extent - panels.panel * panels.width
            width = source.let("width", dims.minimum(width, left))
        kept_rows = height if parts == 1 else block.most
        sums = source.scratch("sums", self._dtype, kept_rows * panels.width)
        with source.loop(part):
            taken = length
            if length * parts != outermost.extent:
                taken = source.let("length", dims.minimum(length, outermost.extent - part * length))
            first = outermost if parts == 1 else Index("k", taken)
            window: dict[Atom, Size] = {outermost: part * length + first.dim} if parts > 1 else {}
            tile = dims.index("tile", source.let("tiles", tiles))
            with source.loop(tile):
                rows = source.let("height", dims.minimum(height, block.count - tile * height))
                at = 0 if parts == 1 else tile * height * panels.width
                call = _TileCall(block, tile, tiles, (first, *inner), window, rows, width, sums, at)
                self._multiply(call, resume=part)
                with ExitStack() as stack:
                    if parts > 1:
                        stack.enter_context(source.block(f"if {source.size(part)} == {parts - 1}"))
                    self._finish(call)

    def _parts(self, extent: Size) -> tuple[int, Size]:
        depth = self._product.depth
        if not isinstance(extent, int) or not isinstance(depth, int):
            return 1, extent
        panel_bytes = depth * self._panels.width * self._dtype.itemsize
        length = -(-extent // -(-panel_bytes // (self._machine.cache_bytes // 4)))
        return -(-extent // length), length

    def _multiply(self, call: _TileCall, resume: Size) -> None:
        source, panels, size = self._source, self._panels, self._source.size
        *taps, depth = call.steps
        table, row_step = self._write_addresses(call)
        [offset] = call.block.panel.indices
        offset = Rewriter(call.window).size(offset)
        panel_step = stride_along(offset, depth)
        assert panel_step is not None
        start = Rewriter(dict.fromkeys((*call.steps, panels.lane), 0)).size(offset)
        lanes = self._machine.lanes(self._dtype)
        is_dense = row_step == 1 and panel_step == panels.width
        tile = Tile(self._dtype, lanes, panels.width // lanes, self._height, is_dense)
        source.libraries[tile_library(tile)] = None
        ahead, ahead_step = self._prefetch(call, start)
        panel = source.buffer(call.block.panel.source)
        groups = (
            [source.buffer(call.sums), size(call.at)],
            [size(call.height), size(call.width)],
            [table, "0", size(extent_of(tuple(taps))), size(depth.extent), size(row_step)],
            [panel, size(start), size(panel_step)],
            [panel, size(ahead), size(ahead_step)],
        )
        texts = [f"({', '.join(group)})" for group in groups]
        source.line(f'multiply_tile("{tile.name}", {", ".join(texts[:3])},')
        source.line(f"              {', '.join(texts[3:])}, {size(resume)})")

    def _prefetch(self, call: _TileCall, start: Size) -> tuple[Size, Size]:
        """Each tile fetches its share of the weights that the next pass over the tiles reads."""
        product, width, itemsize = self._product, self._panels.width, self._dtype.itemsize
        original = self._source.flatten.originals.get(call.block.panel.source)
        size = typical(product.depth * product.column.extent) * itemsize
        if original is None or original.data is None or size < self._machine.cache_bytes // 16:
            return start, 0
        depth, most = extent_of(call.steps), min(_CACHE_LINE, width * itemsize // 4) // itemsize
        share = dims.minimum(dims.ceil_div(width, call.tiles), most)
        return start + depth * width + call.tile * share * depth, share * itemsize

    def _write_addresses(self, call: _TileCall) -> tuple[str, Size]:
        """Fill in where each row of the tile starts, for each tap. Also return the rows' step."""
        source, product, block = self._source, self._product, call.block
        *taps, depth = call.steps
        slot = Index("slot", TALLEST_TILE)
        row = call.tile * self._height + slot.dim
        if block.rows is None:
            operand = Rewriter(product.at_row(block.top + row))(product.row_operand)
        else:
            operand = load(block.rows, [row * product.depth + self._step_offset()])
        padded = as_padded_load(Rewriter(call.window)(operand))
        assert padded is not None
        [offset] = padded.access.indices
        step = stride_along(offset, depth)
        assert step is not None
        most_taps = extent_of(product.nest.steps[:-1])
        table = source.buffer(source.scratch("starts", INT64, most_taps * TALLEST_TILE))
        with ExitStack() as stack:
            stack.enter_context(source.scope())
            source.remember(slot, "0")
            emitter = Emitter(source, Lanes(slot, TALLEST_TILE))
            for tap in taps:
                stack.enter_context(source.loop(tap.dim))
            starts = self._starts(emitter, padded, offset - step * depth.dim)
            at = ravel(tuple(k.dim for k in taps), tuple(k.extent for k in taps)) * TALLEST_TILE
            source.line(f"store({table}, {source.size(at)}, {TALLEST_TILE}, {starts})")
        return table, step

    def _starts(self, emitter: Emitter, padded: PaddedLoad, offset: Size) -> str:
        source = self._source
        [offsets] = emitter.values([scalar(offset)])
        starts = f"addresses({source.buffer(padded.access.source)}, {offsets})"
        if not padded.conditions:
            return starts
        depth = typical(self._product.nest.steps[-1].extent)
        zeros = source.flatten.twin(Value.constant(np.zeros(depth, self._dtype)))
        [inside] = emitter.values([reduce(Expr.__and__, padded.conditions)])
        return f"where({inside}, {starts}, addresses({source.buffer(zeros)}, 0))"

    def _finish(self, call: _TileCall) -> None:
        """Apply the epilogue to the tile's sums."""
        product, panels = self._product, self._panels
        row, lane = dims.index("row", call.height), dims.index("lane", call.width)
        place = product.at_row(call.block.top + call.tile * self._height + row)
        place[product.column] = panels.panel * panels.width + lane
        total = load(call.sums, [call.at + row * panels.width + lane])
        rewrite = Rewriter(place, replaced={accumulator(0, self._dtype): total})
        self._write([row, lane], replace(product.nest, fold=None).rewritten(rewrite).stores)


@dataclass(frozen=True)
class _Block:
    """`count` rows from `top`, of at `most` so many. `rows` is their copy, if they have one."""

    top: Size
    count: Size
    most: Size
    rows: Value | None
    panel: Load


@dataclass(frozen=True)
class _TileCall:
    """One tile's pass over `steps`, which `window` places in the whole. Its sums start `at`."""

    block: _Block
    tile: Size
    tiles: Size
    steps: tuple[Index, ...]
    window: dict[Atom, Size]
    height: Size
    width: Size
    sums: Value
    at: Size
