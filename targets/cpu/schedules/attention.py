"""The schedule of attention over a cache: blocks of keys stream past some queries (FlashAttention).

A task takes some of one head's queries through one part of the keys. Each block of keys and values
serves all those queries while it is in the nearest cache, a strip of them at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from onnxc.codegen.kernels.expressions import Emitter, Lanes
from onnxc.codegen.kernels.nests import Nest, Store
from onnxc.codegen.kernels.source import Source
from onnxc.ir.dtypes import FLOAT32, INT64, lowest
from onnxc.ir.expr import Const, Expr, Rewriter, binding, const, guard, load, scalar
from onnxc.ir.primitives import Attention
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Index, Size
from onnxc.ir.symbolic.indexing import loop_variables
from onnxc.ir.values import Value
from onnxc.targets.cpu.machine import Cpu
from onnxc.targets.cpu.microkernels.tiles import TALLEST_TILE, Tile, Variants
from onnxc.targets.cpu.schedules.gemm.planning import block_size
from onnxc.targets.cpu.schedules.gemm.streaming import CACHE_LINE
from onnxc.targets.cpu.schedules.loops import plan_nest, write_nest

_BLOCK = Attention.BLOCK
_MOST_TASK_ROWS = 48
_ZERO = const(0, FLOAT32)


def write_attention(
    source: Source, op: Attention, outputs: Sequence[Value], machine: Cpu
) -> tuple[Size, Size]:
    """Return the number of tasks, and their cycles."""
    tasks = _Writer(source, op, outputs, machine).write()
    batch, heads, rows, depth = op.queries.shape
    vectors = dims.ceil_div(depth + outputs[2].shape[-1], machine.lanes(FLOAT32))
    return tasks, batch * heads * op.length * vectors * (rows + 4)  # with few rows, memory decides


@dataclass(frozen=True)
class _Rows:
    """The left operand of a product: `depth` elements of each row, in a flat buffer."""

    buffer: Value
    start: Size
    stride: Size
    depth: Size


@dataclass(frozen=True)
class _Block:
    """The right operand of a product: `size` elements of a cache, in panels of `columns` in all."""

    buffer: Value
    start: Size
    size: Size
    columns: Size


@dataclass(frozen=True)
class _Strip:
    """`height` queries from `top`, and the `width` keys that exist in a `block`.

    `earlier` queries of the task have met that block already.
    """

    top: Size
    height: Size
    block: Size
    width: Size
    earlier: Size


class _Writer:
    def __init__(
        self, source: Source, op: Attention, outputs: Sequence[Value], machine: Cpu
    ) -> None:
        self._source, self._op, self._machine = source, op, machine
        names = "queries", "keys", "values", "peaks", "totals", "sums"
        twins = map(source.parameter, (*op.arguments(), *outputs), names)
        self._queries, self._keys, self._values, self._peaks, self._totals, self._sums = twins
        self._shape = batch, heads, parts, rows = outputs[0].shape
        self._rows = source.size_parameter(rows, "rows")
        self._parts = source.size_parameter(parts, "parts")
        self._room = source.size_parameter(op.values.shape[2], "cache_blocks")
        self._sequence, self._head = dims.index("sequence", batch), dims.index("head", heads)
        self._part = dims.index("part", self._parts)
        self._cache = self._sequence * heads + self._head
        self._features = outputs[2].shape[-1]
        self._height = min(self._tile(columns).height for columns in (_BLOCK, self._features))
        self._scores = source.scratch("scores", FLOAT32, self._height * _BLOCK)
        self._fades = source.scratch("fades", FLOAT32, self._height)

    def write(self) -> Size:
        source, op, (batch, heads, parts, rows) = self._source, self._op, self._shape
        length = source.size_parameter(op.length, "length")
        span = source.size_parameter(op.span // _BLOCK, "part_blocks")
        most = block_size(rows, _MOST_TASK_ROWS, self._height, batch * heads * parts)
        runs, task_rows = dims.ceil_div(rows, most), source.size_parameter(most, "task_rows")
        run = dims.index("run", source.size_parameter(runs, "runs"))
        with source.tasks(self._sequence, self._head, self._part, run):
            top = source.let("top", run * task_rows)
            count = source.let("count", dims.minimum(self._rows - top, task_rows))
            self._start(top, count)
            left = dims.ceil_div(length, _BLOCK) - self._part * span
            step = dims.index("step", source.let("blocks", dims.minimum(left, span)))
            with source.loop(step):
                block = source.let("block", self._part * span + step)
                width = source.let("live_keys", dims.minimum(length - block * _BLOCK, _BLOCK))
                with source.loop(first := dims.index("strip", count), 0, count, self._height):
                    height = source.let("height", dims.minimum(count - first, self._height))
                    with self._unless_hidden(
                        strip := _Strip(top + first, height, block, width, first)
                    ):
                        self._score(strip)
                        self._weigh(strip)
                        self._mix(strip)
        return batch * heads * parts * runs

    def _result(self, row: Size) -> Size:
        """Return where a query's peak and total are."""
        return (self._cache * self._parts + self._part) * self._rows + row

    def _start(self, top: Size, count: Size) -> None:
        self._source.comment("start with no keys seen")
        row, width = dims.index("query", count), self._features
        feature, at = dims.index("feature", width), self._result(top + row)
        peak = Store(self._peaks, at, const(Attention.FLOOR, FLOAT32))
        self._write([row], peak, Store(self._totals, at, _ZERO))
        self._write([row, feature], Store(self._sums, at * width + feature, _ZERO))

    def _score_of(self, strip: _Strip, row: Size, key: Size, product: Expr) -> Expr:
        """A block may end before a key, and what lies there then has no effect."""
        op, own = self._op, (self._sequence, self._head, self._part, strip.top + row)
        place = binding(dims.indices(self._shape), own)
        place |= binding([dims.index("k0", op.length)], [strip.block * _BLOCK + key])
        score = Rewriter(place, replaced={op.PRODUCT: product})(self._source.flatten(op.score))
        return guard(scalar(key) < strip.width, score, lowest(FLOAT32))

    @contextmanager
    def _unless_hidden(self, strip: _Strip) -> Iterator[None]:
        source, key = self._source, Index("key", _BLOCK)
        if isinstance(Rewriter(replaced={Attention.PRODUCT: _ZERO})(self._op.score), Const):
            yield
            return
        source.comment("skip the block if the mask hides all of it")
        source.line("seen = 0")
        with source.loop(row := dims.index("query", strip.height)), source.block("if seen == 0"):
            source.remember(key, "0")
            is_seen = ~(self._score_of(strip, row, key.dim, _ZERO) <= Attention.HIDDEN)
            [test] = Emitter(source, Lanes(key, _BLOCK)).values([is_seen])
            with source.block(f"if some({test})"):
                source.line("seen = 1")
        with source.block("if seen"):
            yield

    def _key_block(self, block: Size) -> _Block:
        size = _BLOCK * self._op.queries.shape[3]
        return _Block(self._keys, (self._cache * self._room + block) * size, size, _BLOCK)

    def _value_block(self, block: Size) -> _Block:
        size = dims.product(self._op.values.shape[3:])
        return _Block(self._values, (self._cache * self._room + block) * size, size, self._features)

    def _score(self, strip: _Strip) -> None:
        def store(row: Size, key: Size, product: Expr) -> Store:
            score = self._score_of(strip, row, key, product)
            return Store(self._scores, row * _BLOCK + key, score)

        self._source.comment("scores = queries @ keys, while the values are fetched")
        depth, row = self._op.queries.shape[3], self._cache * self._rows + strip.top
        queries = _Rows(self._queries, row * depth, depth, depth)
        keys, values = self._key_block(strip.block), self._value_block(strip.block)
        self._multiply(strip, queries, keys, store, ahead=values)

    def _weigh(self, strip: _Strip) -> None:
        """Turn the scores into weights under the new peak. What came before fades to match."""
        source, buffers = self._source, (self._scores, self._fades, self._peaks, self._totals)
        scores, fades, peaks, totals = map(source.buffer, buffers)
        source.comment("a step of the running softmax")
        with source.loop(row := dims.index("query", strip.height)):
            start = source.size(row * _BLOCK)
            at = source.size(source.let("result", self._result(strip.top + row)))
            source.line(f"score = load({scores}, {start}, {_BLOCK})")
            source.line(f"peak = maximum(fold_max(score), {peaks}[{at}])")
            source.line(f"weight, fade = exp(score - peak), exp({peaks}[{at}] - peak)")
            source.line(f"store({scores}, {start}, {_BLOCK}, weight)")
            source.line(f"{totals}[{at}] = {totals}[{at}] * fade + fold_add(weight)")
            source.line(f"{peaks}[{at}] = peak")
            source.line(f"{fades}[{source.size(row)}] = fade")

    def _mix(self, strip: _Strip) -> None:
        def store(row: Size, feature: Size, product: Expr) -> Store:
            at = self._result(strip.top + row) * self._features + feature
            faded = load(self._sums, [at]) * load(self._fades, [row])
            return Store(self._sums, at, faded + product)

        self._source.comment("sums = sums * fade + weights @ values, while more keys are fetched")
        weights = _Rows(self._scores, 0, _BLOCK, strip.width)
        values, keys = self._value_block(strip.block), self._key_block(strip.block + 1)
        self._multiply(strip, weights, values, store, ahead=keys)

    def _tile(self, columns: Size) -> Tile:
        return self._machine.microkernel(_ZERO, _ZERO, Index("column", columns), 1, ())

    def _multiply(
        self,
        strip: _Strip,
        left: _Rows,
        right: _Block,
        store: Callable[[Size, Size, Expr], Store],
        ahead: _Block,
    ) -> None:
        """Write a call of the microkernel for each panel, and `store` each of its sums."""
        source, size, item = self._source, self._source.size, FLOAT32.itemsize
        right, tile = self._widened(right), self._tile(right.columns)
        source.needs.append(Variants.all_of(tile))
        products = source.scratch("products", FLOAT32, self._height * tile.width)
        table, sums = (
            source.buffer(source.scratch("starts", INT64, TALLEST_TILE)),
            source.buffer(products),
        )
        slot = Index("slot", TALLEST_TILE)
        with source.scope():
            source.remember(slot, "0")
            emitter = Emitter(source, Lanes(slot, TALLEST_TILE))
            [offsets] = emitter.values([scalar(left.start + slot.dim * left.stride)])
            starts = f"address({source.buffer(left.buffer)}, {offsets})"
            source.line(f"store({table}, 0, {TALLEST_TILE}, {starts})")
        panels = dims.ceil_div(right.columns, tile.width)
        with source.loop(panel := dims.index("panel", panels)):
            with source.block(f"if {size(strip.earlier)} == 0"):
                self._fetch(ahead, panel, panels)
            width = source.let(
                "width", dims.minimum(right.columns - panel * tile.width, tile.width)
            )
            start = right.start + panel * (right.size // panels)
            others = self._rows - strip.height
            results = f"({sums}, 0, {size(strip.height)}, {size(width)}, 0, {size(others)})"
            rows = f"({table}, 0, 1, {size(left.depth)}), (0, {item})"
            columns = f"({source.buffer(right.buffer)}, {size(start)}, {tile.row_bytes})"
            source.line(f'multiply_tile("{tile.name}", {results}, {rows},')
            source.line(f"              {columns}, (address({sums}, 0), 0))")
            row, lane = dims.index("query", strip.height), dims.index("lane", width)
            product = load(products, [row * tile.width + lane])
            self._write([row, lane], store(row, panel * tile.width + lane, product))

    def _widened(self, block: _Block) -> _Block:
        if block.buffer.dtype == FLOAT32:
            return block
        copy, at = (
            self._source.scratch("widened", FLOAT32, block.size),
            dims.index("at", block.size),
        )
        self._write([at], Store(copy, at, load(block.buffer, [block.start + at]).cast(FLOAT32)))
        return replace(block, buffer=copy, start=0)

    def _fetch(self, block: _Block, share: Size, shares: Size) -> None:
        """Prefetch a share of a block. The hardware loses track of two streams that take turns."""
        source, items = self._source, CACHE_LINE // block.buffer.dtype.itemsize
        lines = dims.ceil_div(block.size, items * shares)
        with source.loop(line := dims.index("line", lines)):
            at = source.size(block.start + (share * lines + line) * items)
            source.line(f"prefetch({source.buffer(block.buffer)}, {at})")

    def _write(self, axes: Sequence[Size], *stores: Store) -> None:
        nest = Nest(tuple(loop_variables(axes)), stores)
        write_nest(self._source, nest, plan_nest(nest, self._machine))
