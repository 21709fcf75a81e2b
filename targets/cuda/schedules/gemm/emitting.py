"""Write a GEMM's plan down: a block for each tile, and slabs of the operands in shared memory.

While one slab is multiplied, the next ones are on their way. A slab is copied asynchronously, or
else its expression is evaluated on the way, so a convolution needs no im2col copy. The sums leave
through shared memory too, so that the epilogue reads and writes in order.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from onnxc.codegen.kernels.nests import Nest, extent_of
from onnxc.codegen.kernels.totals import BlockedSums
from onnxc.ir.primitives import accumulator
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Shape, Size
from onnxc.ir.symbolic.indexing import ravel
from onnxc.targets.cuda.arch import WIDEST_ACCESS
from onnxc.targets.cuda.schedules.gemm.cores import Core, core_of
from onnxc.targets.cuda.schedules.gemm.matching import Product
from onnxc.targets.cuda.schedules.gemm.plans import Block, Plan
from onnxc.targets.cuda.schedules.gemm.slabs import Slabs, Swizzled
from onnxc.targets.cuda.schedules.lanes import ThreadEmitter, widened
from onnxc.targets.cuda.schedules.source import BlockSource
from onnxc.targets.cuda.schedules.splits import WHOLE, Split

_STRIP = 8  # rows of tiles


def write_product(source: BlockSource, product: Product, plan: Plan) -> None:
    block, batch = Block(product, plan), tuple(axis.dim for axis in product.batch)
    down = dims.ceil_div(extent_of(product.rows), plan.rows)
    across = dims.ceil_div(extent_of(product.columns), plan.columns)
    tile = dims.index("tile", down * across)
    shape = *(axis.extent for axis in product.batch), down * across
    split = Split.of(ravel((*batch, tile), shape), dims.product(shape), plan.splits)
    source.open_grid(block.threads, split.part, *batch, tile)
    row, column = _tile_position(source, tile, down, across)
    write_tile(source, block, row * plan.rows, column * plan.columns, split)


def _tile_position(source: BlockSource, tile: Size, down: Size, across: Size) -> tuple[Size, Size]:
    """Tiles go down a strip before they go across. Then those that run at once share operands."""
    if dims.at_most(across, _STRIP) or dims.at_most(down, 1):
        return source.let("tile_row", tile // across), source.let("tile_column", tile % across)
    size = source.size
    top = source.named("strip", down, f"div32({size(tile)}, {size(across * _STRIP)}) * {_STRIP}")
    place = f"{size(tile - top * across)}, minimum({size(down - top)}, {_STRIP})"
    row = source.named("tile_row", down, f"{size(top)} + mod32({place})")
    return row, source.named("tile_column", across, f"div32({place})")


def write_tile(
    source: BlockSource, block: Block, top: Size, left: Size, split: Split = WHOLE
) -> None:
    """Compute and store the tile that has this corner."""
    product, plan = block.product, block.plan
    sizes = map(extent_of, (product.batch, product.rows, product.columns, product.nest.steps))
    source.plans.append(
        "GEMM: batch {}, M {}, N {}, K {}; ".format(*sizes)
        + f"{plan}; {block.threads} threads"
        + f"; tensor cores for {product.mma}" * bool(product.mma)
        + f", scaled every {product.span} steps" * bool(product.span)
    )
    core = core_of(source, block)
    with source.borrowing():
        _multiply(source, block, core, (top, left), split)
    rows = block.band
    with source.borrowing():
        results = Swizzled(
            source, "results", product.dtype, plan.slices * rows, plan.columns, core.chunk
        )
        with source.rolled(band := dims.index("rows", plan.rows // rows)):
            source.comment("epilogue")
            core.store(results, band, rows)
            source.barrier()
            first = top + band * rows
            height = source.let("height", dims.clamp(extent_of(product.rows) - first, 0, rows))
            _join(source, block, results, height, split)
            _write_epilogue(source, block, results, height, first, left)
            if rows < plan.rows:
                source.barrier()


def _multiply(source: BlockSource, block: Block, core: Core, corner: Shape, split: Split) -> None:
    """Write the pipeline of slabs, which has one barrier for each."""
    product, plan = block.product, block.plan
    total = dims.ceil_div(product.depth, plan.depth)
    first = source.let("first", total * split.part // split.count)
    count = source.let("count", total * (split.part + 1) // split.count - first)
    left, right = (
        [Slabs(source, block, shape, line, first, count) for shape in side]
        for side, line in zip(block.sides, corner)
    )
    most = dims.ceil_div(total, split.count)
    sums = BlockedSums(source, core.sums, product.dtype, most, block.additions)
    copied = [slabs for slabs in left + right if slabs.operand.copy]
    computed = [slabs for slabs in left + right if not slabs.operand.copy]
    # The first turn only fills a slab, if any has to pass through registers.
    lag = int(bool(computed))
    ahead = plan.stages - 1 - lag

    def copy(slab: Size) -> None:
        for each in copied:
            each.copy(slab)
        source.line("commit_copies()")

    source.comment("slabs")
    if copied and ahead:
        with source.rolled(early := dims.index("early", ahead)):
            copy(early)
    with source.rolled(turn := dims.index("slab", count + lag)):
        if copied:
            source.line(f"wait_copies({plan.stages - 2})")
        source.barrier()
        if copied:
            copy(turn + ahead)
        for each in computed:
            each.fetch(turn)
        with source.below((lag, turn + 1)):
            core.multiply(left, right, source.let("current", turn - lag) if lag else turn)
            sums.count_addition()
        for each in computed:
            each.deposit(turn)
    if copied:
        source.line("wait_copies(0)")
    source.barrier()
    sums.finish()


@contextmanager
def _each_run(
    source: BlockSource, height: Size, columns: int, run: int
) -> Iterator[tuple[Size, Size]]:
    """Yield the row and the column of each run of sums that is this thread's."""
    across = columns // run
    with source.in_turns("cell", height * across, source.thread, source.threads) as cell:
        yield cell // across, cell % across * run


def _join(source: BlockSource, block: Block, results: Swizzled, height: Size, split: Split) -> None:
    """Add the sums of the slices, and then those of the splits, always in the same order."""
    plan, dtype = block.plan, block.product.dtype
    run = WIDEST_ACCESS // dtype.itemsize
    if plan.slices > 1:
        with _each_run(source, height, plan.columns, run) as (row, column):
            rows = (n * plan.rows + row for n in range(plan.slices))
            total = " + ".join(f"load({results.at(n, column)}, {run})" for n in rows)
            source.line(f"store({results.at(row, column)}, {run}, {total})")
    if split.count != 1:
        with source.below((1, split.count)):
            partials = split.partials(source, dtype, plan.rows * plan.columns)
            with _each_run(source, height, plan.columns, run) as (row, column):
                place = partials(split.part, row * plan.columns + column)
                source.line(f"store({place}, {run}, load({results.at(row, column)}, {run}))")
            split.leave_unless_last(source)
            with _each_run(source, height, plan.columns, run) as (row, column):
                offset = row * plan.columns + column
                total = source.assign("total", f"load({partials(0, offset)}, {run})")
                with source.loop(other := dims.index("other", split.count), 1, split.count):
                    source.line(f"{total} += load({partials(other, offset)}, {run})")
                source.line(f"store({results.at(row, column)}, {run}, {total})")
    if plan.slices > 1 or split.count != 1:
        source.barrier()


def _write_epilogue(
    source: BlockSource, block: Block, results: Swizzled, height: Size, top: Size, left: Size
) -> None:
    product = block.product
    # The stores may walk as one some loops that the operands do not, which saves divisions.
    merged = Nest(product.columns, product.nest.stores, product.rows).simplified(lambda _: False)
    (nest, lanes), rows = widened(merged), merged.steps
    run = lanes.count if lanes else 1
    with _each_run(source, height, block.plan.columns, run) as (row, column):
        position = source.let("column", (left + column) // run)
        with source.below((position, extent_of(nest.axes))):
            source.locate(rows, source.let("row", top + row))
            source.locate(nest.axes, position)
            total = source.assign("total", f"load({results.at(row, column)}, {run})")
            source.remember(accumulator(0, product.dtype), total)
            ThreadEmitter(source, lanes).store(nest.stores)
