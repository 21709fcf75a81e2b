"""Write a planned product: calls of its microkernel, over blocks of rows and panels of columns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace

from onnxc.codegen.kernels.expressions import Emitter, Lanes
from onnxc.codegen.kernels.nests import Nest, Store, extent_of
from onnxc.codegen.kernels.source import Source
from onnxc.ir.dtypes import INT32, INT64, UINT8
from onnxc.ir.expr import Expr, Rewriter, const, load, scalar, subexpressions
from onnxc.ir.machine import Machine
from onnxc.ir.patterns import PaddedLoad, all_of, as_filled_load
from onnxc.ir.primitives import accumulator
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Index, Size
from onnxc.ir.symbolic.indexing import loop_variables, ravel, stride_along
from onnxc.ir.symbolic.polynomial import Atom
from onnxc.ir.values import Value
from onnxc.targets.cpu.microkernels.tiles import TALLEST_TILE
from onnxc.targets.cpu.schedules.gemm.blocks import Block, TileCall
from onnxc.targets.cpu.schedules.gemm.planning import Plan, block_size
from onnxc.targets.cpu.schedules.gemm.prefetching import fetch_ahead
from onnxc.targets.cpu.schedules.gemm.quantized import QuantizedOperands, QuantizedProduct
from onnxc.targets.cpu.schedules.gemm.streaming import write_decoded, write_stream
from onnxc.targets.cpu.schedules.loops import plan_nest, write_nest


@dataclass(frozen=True)
class _Operands:
    """Where tiles find their operands: a table of row addresses, and a panel by lane and step."""

    table: Value
    row_step: Size
    panels: Value
    offset: Size


class ProductWriter:
    def __init__(self, source: Source, plan: Plan, machine: Machine) -> None:
        self._source, self._plan, self._product, self._machine = source, plan, plan.product, machine
        self._dtype, self._height = plan.tile.dtype, plan.tile.height
        self._rows, self._taps = extent_of(plan.product.rows), plan.product.taps
        self._band = plan.product.panel if plan.band == 1 else dims.index("band", plan.bands)
        source.plans.append(str(plan))

    def write_tasks(self) -> Size:
        """Write the product, with one block and one band in each task. Return their number."""
        source, plan, product = self._source, self._plan, self._product
        others = extent_of(product.batch) * plan.bands
        size = block_size(self._rows, plan.block, self._height, others)
        blocks = dims.ceil_div(self._rows, size)
        number = dims.index("block", blocks)
        with source.tasks(*self._task_order(number)):
            if plan.panels == "decoded" and dims.at_most(self._rows, plan.direct_rows):
                self._write_directly()
                return others
            source.needs.append(plan.variants(self._rows))
            with self._unless_few_rows(self._rows, self._write_directly):
                top = source.let("top", number * size)
                count = source.let("count", dims.minimum(size, self._rows - top))
                block = Block(top, count, size, self._rows)
                if isinstance(product, QuantizedProduct):
                    operands = QuantizedOperands(source, product, size)
                    with self._once("rows", self._with_batch(number, blocks)):
                        operands.copy_rows(block)
                    self._write_quantized_tiles(block, operands, self._width())
                    return others * blocks
                with self._once("rows", self._table_key(number, blocks)):
                    table, row_step = self._locate_rows(block)
                within_band = product.panel - self._band * plan.band
                place = self._panels_in_place() or self._panel_scratch(plan.band, within_band)
                if plan.panels != "in place":
                    key = self._with_batch(self._band, plan.bands)
                    with self._once("panel", key), self._each_panel():
                        self._copy_panel(*place, self._width())
                self._write_tiles(block, _Operands(table, row_step, *place))
        return others * blocks

    def _task_order(self, block: Size) -> list[Size]:
        """Neighbouring tasks share whichever operand is dearer to fetch."""
        batch = [loop.dim for loop in self._product.batch]
        if self._plan.group_stride:
            return [block, *batch, self._band]
        return [*batch, *[block, self._band][:: -1 if self._plan.panels == "copied" else 1]]

    def _table_key(self, block: Size, blocks: Size) -> Size:
        """Return a number that tasks share if they list the same addresses."""
        has_same_rows = self._product.row_operand.variables.isdisjoint(self._product.batch)
        is_shared = has_same_rows or self._plan.group_stride
        return block if is_shared else self._with_batch(block, blocks)

    def _each_panel(self) -> AbstractContextManager[None]:
        """Loop over the panels of the current band."""
        product, count = self._product, self._plan.band
        if count == 1:
            return self._source.scope()
        start = self._band * count
        return self._source.loop(product.panel, start, dims.minimum(start + count, product.panels))

    def write_block(self, most: Size, rows: Size, key: Size) -> None:
        """Write a product that is one block of `rows`. Blocks of one `key` have equal panels."""
        source, plan, product = self._source, self._plan, self._product
        block = Block(0, self._rows, most, rows)
        # Only the last block may end within a tile, if the others have whole ones.
        is_whole = most % self._height == 0
        source.needs.append(plan.variants(rows if is_whole else self._rows))
        with ExitStack() as stack:
            stack.enter_context(source.scope())
            for loop in product.batch:
                stack.enter_context(source.loop(loop.dim))
            if isinstance(product, QuantizedProduct):
                operands = QuantizedOperands(source, product, most)
                operands.copy_rows(block)
                with source.loop(product.panel):
                    self._write_quantized_tiles(block, operands, self._width())
                return
            stack.enter_context(self._unless_few_rows(rows, self._write_all_directly))
            is_first = f"if {source.size(self._with_batch(0, 1))} == 0"
            with source.block(is_first) if plan.group_stride else source.scope():
                table, row_step = self._locate_rows(block)
            place = self._panels_in_place() or self._panel_scratch(product.panels, product.panel)
            if plan.panels != "in place":
                once = source.scope() if product.batch else self._once("panels", key)
                with once, source.loop(product.panel):
                    self._copy_panel(*place, self._width())
            with source.loop(self._band):
                self._write_tiles(block, _Operands(table, row_step, *place))

    def _width(self) -> Size:
        product = self._product
        if product.column.extent % product.width == 0:
            return product.width
        left = product.column.extent - product.panel * product.width
        return self._source.let("width", dims.minimum(product.width, left))

    def _with_batch(self, position: Size, count: Size) -> Size:
        batch = self._product.batch
        return ravel((*(b.dim for b in batch), position), (*(b.extent for b in batch), count))

    @contextmanager
    def _once(self, stem: str, key: Size) -> Iterator[None]:
        """Skip work that the last task did for the same key."""
        source = self._source
        name, text = source.declare(f"ready_{stem}", "-1"), source.size(key)
        with source.block(f"if {name} != {text}"):
            source.line(f"{name} = {text}")
            yield

    @contextmanager
    def _unless_few_rows(self, rows: Size, write: Callable[[], None]) -> Iterator[None]:
        """Copying a panel for very few rows would cost more than using it directly."""
        source, most = self._source, self._plan.direct_rows
        if not most or dims.at_most(most + 1, rows):
            yield
            return
        with source.branches(f"{source.size(rows)} <= {most}") as (few, otherwise):
            with few:
                source.comment("too few rows to share a panel")
                write()
            with otherwise:
                yield

    def _write_all_directly(self) -> None:
        if self._plan.panels == "decoded":
            with self._source.loop(self._product.panel):
                self._write_directly()
        else:
            self._write_plainly(0, self._product.column.extent)

    def _write_directly(self) -> None:
        source, product = self._source, self._product
        if self._plan.panels != "decoded":
            with self._each_panel():
                self._write_plainly(product.panel * product.width, self._width())
            return
        width = self._width()
        sums, row = source.scratch("sums", self._dtype, product.width), dims.index("at", self._rows)
        with source.loop(row):
            write_stream(source, product, row, sums)
            block = Block(row, 1, 1, self._rows)
            self._finish(TileCall(block, 0, 1, 0, 0, product.depth, 1, width, sums, 0))

    def _write_plainly(self, left: Size, width: Size) -> None:
        product, lane = self._product, dims.index("lane", width)
        place: dict[Atom, Size] = dict.fromkeys(product.rows, 0)
        nest = product.nest.rewritten(Rewriter(place | {product.column: left + lane}))
        nest = replace(nest, axes=tuple(loop_variables([lane]))).simplified()
        write_nest(self._source, nest, plan_nest(nest, self._machine))

    def _write(self, axes: Iterable[Size], stores: Sequence[Store]) -> None:
        nest = Nest(tuple(loop_variables(axes)), tuple(stores))
        write_nest(self._source, nest, plan_nest(nest, self._machine))

    def _panels_in_place(self) -> tuple[Value, Size] | None:
        access, is_in_place = self._plan.panel_load, self._plan.panels == "in place"
        return (access.source, access.indices[0]) if access is not None and is_in_place else None

    def _panel_scratch(self, count: Size, panel: Size) -> tuple[Value, Size]:
        product = self._product
        size = product.depth * product.width
        dtype = INT32 if product.member else product.panel_operand.dtype
        copy = self._source.scratch("columns", dtype, count * size)
        return copy, panel * size + product.step * product.width + product.lane.dim

    def _copy_panel(self, copy: Value, offset: Size, width: Size) -> None:
        product, lanes = self._product, self._plan.tile.lanes
        self._source.comment("pack the panel")
        if self._plan.panels == "decoded":
            write_decoded(self._source, product, copy, offset)
            return
        steps = [k.dim for k in product.steps]
        if not product.fills_vectors:  # stray bits in the last vector could be slow subnormals
            lane = dims.index("lane", lanes)
            last = Rewriter({product.lane: (width - 1) // lanes * lanes + lane}).size(offset)
            self._write([*steps, lane], [Store(copy, last, const(0, copy.dtype))])
        element = product.by_lane(product.panel_word)
        lane = dims.index("lane", width)
        placed = Rewriter({product.lane: lane})
        self._write([*steps, lane], [Store(copy, placed.size(offset), placed(element))])

    def _locate_rows(self, block: Block) -> tuple[Value, Size]:
        """Fill in where each row starts, for each tile and tap. Also return the rows' step."""
        source, product = self._source, self._product
        tile = dims.index("tile", dims.ceil_div(block.count, self._height))
        slot = Index("slot", TALLEST_TILE)
        row = self._plan.tile_rows(tile, block)[0] + slot.dim
        if self._plan.rows:
            first = product.at_member(product.row_operand, 0)
            first_group = dict.fromkeys(product.batch if self._plan.group_stride else (), 0)
            operand = Rewriter(product.at_row(block.top + row) | first_group)(first)
        else:
            operand = load(
                self._copy_rows(block), [(row * product.depth + product.step) * product.group]
            )
        padded = as_filled_load(operand)
        assert padded is not None
        [offset] = padded.access.indices
        step = stride_along(offset, product.inner_loop)
        assert step is not None
        taps = extent_of(self._taps)
        size = dims.ceil_div(block.most, self._height) * taps * TALLEST_TILE
        table, padding = source.scratch("starts", INT64, size), self._padding(padded)
        source.comment("list the address of each row" + ", for each tap" * bool(self._taps))
        with ExitStack() as stack:
            stack.enter_context(source.loop(tile))
            source.remember(slot, "0")
            emitter = Emitter(source, Lanes(slot, TALLEST_TILE))
            emitter.values(self._row_coordinates(operand, slot))
            for tap in self._taps:
                stack.enter_context(source.loop(tap.dim))
            along = (k for k in (*product.steps, product.inner_loop) if k not in self._taps)
            [offsets] = emitter.values([scalar(Rewriter(dict.fromkeys(along, 0)).size(offset))])
            starts = f"address({source.buffer(padded.access.source)}, {offsets})"
            if padding:
                [inside] = emitter.values([all_of(padded.conditions)])
                starts = f"where({inside}, {starts}, i64(address({source.buffer(padding)}, 0)))"
            tap_number = ravel(
                tuple(k.dim for k in self._taps), tuple(k.extent for k in self._taps)
            )
            at = source.size((tile * taps + tap_number) * TALLEST_TILE)
            source.line(f"store({source.buffer(table)}, {at}, {TALLEST_TILE}, {starts})")
        return table, step

    def _row_coordinates(self, operand: Expr, slot: Index) -> list[Expr]:
        """Return the divisions that all taps share. LLVM would not move them out of a loop."""
        steps = {*self._product.steps, self._product.inner_loop}
        sizes = (size for part in subexpressions(operand) for size in part.sizes)
        calls = (x for x in dims.nested_atoms(*sizes) if dims.as_call(x, "//", "%"))
        return [scalar(x.dim) for x in calls if slot in x.variables and not steps & x.variables]

    def _padding(self, padded: PaddedLoad) -> Value | None:
        """Return a row that stands for all those outside the input."""
        if not padded.conditions:
            return None
        product = self._product
        groups = extent_of(product.batch) if self._plan.group_stride else 1
        length = groups * product.inner_loop.extent * product.group
        row, at = (
            self._source.scratch("padding", padded.fill.dtype, length),
            dims.index("k", length),
        )
        with self._once("padding", 0):
            self._write([at], [Store(row, at, padded.fill)])
        return row

    def _copy_rows(self, block: Block) -> Value:
        product, row = self._product, dims.index("row", block.count)
        element = Rewriter(product.at_row(block.top + row))(product.row_operand)
        length, member = product.depth * product.group, product.member.dim if product.member else 0
        copy = self._source.scratch("rows", element.dtype, block.most * length)
        store = Store(copy, row * length + product.step * product.group + member, element)
        steps = loop_variables([*(k.dim for k in product.steps), member])
        nest = Nest(tuple(steps), (store,)).simplified()
        self._source.comment("copy the rows")
        self._write([row, *(k.dim for k in nest.axes)], nest.stores)
        return copy

    def _write_tiles(self, block: Block, operands: _Operands) -> None:
        """A deep panel is taken in parts that fit the cache, each by all the block's tiles."""
        source, product, height = self._source, self._product, self._height
        parts, length = self._plan.parts, self._plan.part_length
        part, extent = dims.index("part", parts), product.steps[0].extent
        kept_rows = height if parts == 1 else dims.round_up(block.most, height)
        sums = source.scratch("sums", self._dtype, kept_rows * product.width)
        tiles = source.let("tiles", dims.ceil_div(block.count, height))
        tile = dims.index("tile", tiles)
        with source.loop(part):
            start = part * length
            if length * parts != extent:
                length = source.let("length", dims.minimum(length, extent - start))
            with source.loop(tile):
                top, rows = self._plan.tile_rows(tile, block)
                rows = source.let("height", rows)
                at = 0 if parts == 1 else tile * height * product.width
                with self._each_panel():
                    width = self._width()
                    call = TileCall(block, tile, tiles, top, start, length, rows, width, sums, at)
                    self._multiply(call, operands, resume=part)
                    is_last = f"if {source.size(part)} == {parts - 1}"
                    with source.block(is_last) if parts > 1 else source.scope():
                        self._finish(call)

    def _write_quantized_tiles(
        self, block: Block, operands: QuantizedOperands, width: Size
    ) -> None:
        source, product, height = self._source, self._product, self._height
        operands.decode_factors()
        sums = source.scratch("sums", self._dtype, height * product.width)
        tiles = source.let("tiles", dims.ceil_div(block.count, height))
        tile = dims.index("tile", tiles)
        with source.loop(tile):
            top, rows = self._plan.tile_rows(tile, block)
            rows = source.let("height", rows)
            call = TileCall(block, tile, tiles, top, 0, product.depth, rows, width, sums, 0)
            operands.multiply(call)
            self._finish(call)

    def _multiply(self, call: TileCall, operands: _Operands, resume: Size) -> None:
        source, product, size = self._source, self._product, self._source.size
        outermost, all_taps = product.steps[0], extent_of(self._taps)
        first_tap: Size = 0
        inner = extent_of(product.steps[1:])
        taps, depth, skipped = all_taps, call.length * inner, call.start * inner
        if self._taps:  # the parts are runs of taps
            per_step = extent_of(self._taps[1:])
            first_tap, taps = call.start * per_step, call.length * per_step
            depth, skipped = product.steps[-1].extent, 0
        skipped *= operands.row_step
        if self._plan.tile.is_depthwise:
            depth, skipped = 1, product.panel * product.width
        skipped += self._plan.group_stride * self._with_batch(0, 1)
        panel_step = stride_along(operands.offset, product.steps[-1])
        assert panel_step is not None
        origin: dict[Atom, Size] = dict.fromkeys((*product.steps, product.lane), 0)
        start = Rewriter(origin | {outermost: call.start}).size(operands.offset)

        tile, item = self._plan.tile, product.row_operand.dtype.itemsize
        row_step, panel_step = operands.row_step * item, panel_step * operands.panels.dtype.itemsize
        table_at = (call.tile * all_taps + first_tap) * TALLEST_TILE
        ahead = fetch_ahead(source, self._plan, call, operands.panels, start, taps * depth)
        results = call.at, call.height, call.width, resume, call.block.total - call.height
        groups = [
            [source.buffer(call.sums), *map(size, results)],
            [source.buffer(operands.table), *map(size, (table_at, taps, depth))],
            [size(skipped * item), size(row_step)],
            [source.buffer(operands.panels), size(start), size(panel_step)],
            ahead,
        ]
        if tile.has_marks:
            marks = source.scratch("marks", UINT8, tile.marks_bytes(product.depth))
            groups.append([source.buffer(marks), "0", size(call.tile)])
        first, *others = (f"({', '.join(group)})" for group in groups)
        source.line(f'multiply_tile("{tile.name}", {first},')
        source.line(f"              {others[0]}, {others[1]},")
        source.line(f"              {', '.join(others[2:])})")

    def _finish(self, call: TileCall) -> None:
        """Apply the epilogue to the tile's sums."""
        product = self._product
        row, lane = dims.index("row", call.height), dims.index("lane", call.width)
        place = product.at_row(call.block.top + call.top + row)
        place[product.column] = product.panel * product.width + lane
        total = load(call.sums, [call.at + row * product.width + lane])
        self._source.comment("epilogue")
        rewrite = Rewriter(place, replaced={accumulator(0, self._dtype): total})
        self._write([row, lane], replace(product.nest, fold=None).rewritten(rewrite).stores)
