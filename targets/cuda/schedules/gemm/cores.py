"""The inner loops of a GEMM: multiply slabs in shared memory into each thread's registers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from onnxc.codegen.kernels.expressions import type_name
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Size
from onnxc.runtime.cuda.device import WARP
from onnxc.targets.cuda.arch import WIDEST_ACCESS
from onnxc.targets.cuda.schedules.gemm.matching import TF32
from onnxc.targets.cuda.schedules.gemm.operands import Operand
from onnxc.targets.cuda.schedules.gemm.plans import FRAGMENT, Block
from onnxc.targets.cuda.schedules.gemm.slabs import Slabs, Swizzled
from onnxc.targets.cuda.schedules.source import BlockSource

_MOST_UNROLLED = 512  # additions of a thread. Unrolled, a turn's loads overlap the turn before.
Side = Sequence[Slabs]  # those of an operand, and then those of its scales if it has any


class Core:
    """A worker's `sums`. `chunk` is the swizzle in which it can `store` them without conflicts."""

    chunk: int
    sums: list[str]

    def __init__(self, source: BlockSource, block: Block) -> None:
        self._source, self._product, self._plan = source, block.product, block.plan
        worker = source.thread // WARP if block.product.mma else source.thread
        self._slice = source.let("own_slice", worker // block.plan.workers)
        self._worker = worker % block.plan.workers
        self._is_short = block.sums * block.additions <= _MOST_UNROLLED

    def multiply(self, left: Side, right: Side, slab: Size) -> None:
        raise NotImplementedError

    def store(self, results: Swizzled, band: Size, rows: int) -> None:
        """Store this thread's sums of a band of rows. Each slice has so many rows of `results`."""
        raise NotImplementedError

    @contextmanager
    def _each_turn(self) -> Iterator[Size]:
        """Yield the first step of each of this slice's turns in a slab."""
        steps, turn = self._plan.depth // self._plan.slices, self._product.turn
        loop = self._source.unrolled if self._is_short else self._source.rolled
        with loop(number := dims.index("k", steps // turn)):
            yield self._slice * steps + number * turn

    def _zeros(self, count: int) -> str:
        return f"spread({type_name(self._product.dtype)}(0), {count})"


def _joined(texts: Sequence[str]) -> str:
    return f"joined({', '.join(texts)})" if len(texts) > 1 else texts[0]


class OuterProducts(Core):
    """Each thread adds an outer product to its sums for each step.

    Its lines are dealt out in runs as long as its loads, so neighbours read different banks.
    """

    chunk = 4 * WIDEST_ACCESS

    def __init__(self, source: BlockSource, block: Block) -> None:
        super().__init__(source, block)
        product, plan = block.product, block.plan
        # Four threads make a square, since lanes that read the same address share a transfer.
        square, corner, across = (
            self._worker // 4,
            self._worker % 4,
            plan.columns // plan.width // 2,
        )
        row = source.let("own_row", square // across * 2 + corner // 2)
        column = source.let("own_column", square % across * 2 + corner % 2)
        self._rows = _Lines(product.left, row, plan.height, plan.rows, product.turn)
        self._columns = _Lines(product.right, column, plan.width, plan.columns, product.turn)
        self.sums = [source.assign("sums", self._zeros(block.sums))]

    def multiply(self, left: Side, right: Side, slab: Size) -> None:
        source, [sums] = self._source, self.sums
        with self._each_turn() as step:
            columns = self._rows.factors(source, left[0], slab, step)
            for column, row in zip(columns, self._columns.factors(source, right[0], slab, step)):
                source.line(f"{sums} = add_outer({sums}, {column}, {row})")

    def store(self, results: Swizzled, band: Size, rows: int) -> None:
        source, columns, [sums] = self._source, self._columns, self.sums
        with source.unrolled(down := dims.index("down", self._plan.height)):
            own = source.assign("t", f"part({sums}, {source.size(down)}, {columns.count})")
            for n in range(0, columns.count, columns.run):
                place = results.at(self._slice * rows + self._rows.nth(down), columns.nth(n))
                run = f"part({own}, {n // columns.run}, {columns.run})"
                source.line(f"store({place}, {columns.run}, {run})")


class _Lines:
    """The `count` rows or columns that one thread has, of a tile's `total`."""

    def __init__(self, operand: Operand, own: Size, count: int, total: int, turn: int) -> None:
        self._own, self._turn, self._threads = own, turn, total // count
        self.count, self.run = count, 1 if operand.along_steps else min(turn, count)

    def nth(self, number: Size) -> Size:
        return (number // self.run * self._threads + self._own) * self.run + number % self.run

    def factors(self, source: BlockSource, slabs: Slabs, slab: Size, step: Size) -> list[str]:
        """Return a vector over the lines, for each step of a turn."""
        at, lines = slabs.at, [self.nth(n) for n in range(0, self.count, self.run)]
        if slabs.operand.along_steps:
            runs = [f"load({at(slab, line, step)}, {self._turn})" for line in lines]
            name = source.assign("runs", _joined(runs))
            return [f"every({name}, {n}, {self._turn})" for n in range(self._turn)]
        return [
            _joined([f"load({at(slab, line, step + n)}, {self.run})" for line in lines])
            for n in range(self._turn)
        ]


class TensorCores(Core):
    """Each warp has a rectangle of sums, in the fragments of `mma`. A variable holds 16 rows."""

    chunk = 2 * WIDEST_ACCESS

    def __init__(self, source: BlockSource, block: Block) -> None:
        super().__init__(source, block)
        plan, self._lane = block.plan, source.thread % WARP
        self._down = source.let("warp_row", self._worker // (plan.columns // plan.width))
        self._column = source.let("warp_column", self._worker % (plan.columns // plan.width))
        self._column *= plan.width
        self._rows = [self._down * plan.height + n for n in range(0, plan.height, FRAGMENT)]
        self.sums = [source.assign("sums", self._zeros(plan.width // 2)) for _ in self._rows]

    def multiply(self, left: Side, right: Side, slab: Size) -> None:
        with self._each_turn() as step:
            columns = self._load_columns(right[0], slab, step)
            rows = [self._load_rows(left[0], slab, row, step) for row in self._rows]
            for sums, fragment in zip(self.sums, rows):
                self._add_product(sums, fragment, columns)

    def _add_product(self, sums: str, rows: str, columns: str) -> None:
        self._source.line(f'{sums} = mma("{self._product.mma}", {rows}, {columns}, {sums})')

    def _load_rows(self, slabs: Slabs, slab: Size, row: Size, step: Size, part: int = 0) -> str:
        return self._source.assign("a", self._fragment(slabs, slab, row, step, part))

    def _load_columns(self, slabs: Slabs, slab: Size, step: Size) -> str:
        columns = (self._column + n for n in range(0, self._plan.width, FRAGMENT))
        fragments = [self._fragment(slabs, slab, column, step) for column in columns]
        return self._source.assign("b", _joined(fragments))

    def _fragment(self, slabs: Slabs, slab: Size, line: Size, step: Size, part: int = 0) -> str:
        """Load 16 lines by 32 bytes, as four matrices of 8 lines by 16 bytes."""
        lane, run = self._lane, WIDEST_ACCESS // slabs.operand.dtype.itemsize

        def at(matrix: Size, own_line: Size, own_step: Size) -> str:
            """A's matrices go along the lines first, and B's along the steps."""
            is_left = slabs.operand is self._product.left
            down, along = (matrix % 2, matrix // 2) if is_left else (matrix // 2, matrix % 2)
            return slabs.at(slab, line + down * 8 + own_line, step + along * run + own_step, part)

        is_tf32 = self._product.mma == TF32
        if slabs.operand.along_steps:
            text = f"load_matrices({at(lane // 8, lane % 8, 0)})"
        elif is_tf32:  # `ldmatrix` transposes only halves
            text = _joined([f"load({at(n, lane // 4, lane % 4)}, 1)" for n in range(4)])
        else:
            text = f"load_matrices_transposed({at(lane // 8, 0, lane % 8)})"
        return f"tf32({text})" if is_tf32 else text

    def store(self, results: Swizzled, band: Size, rows: int) -> None:
        source, plan = self._source, self._plan
        first = self._slice * rows + self._down * plan.height % rows + self._lane // 4
        is_own = f"if {source.size(self._down)} == {source.size(band)}"
        with (
            source.block(is_own) if rows < plan.rows else source.scope(),
            source.unrolled(across := dims.index("across", plan.width // 8)),
        ):
            column = self._column + across * 8 + self._lane % 4 * 2
            for number, sums in enumerate(self.sums):
                own = source.assign("t", f"part({sums}, {source.size(across)}, 4)")
                for half in range(2):
                    place = results.at(first + number * FRAGMENT + half * 8, column)
                    source.line(f"store({place}, 2, part({own}, {half}, 2))")


class ScaledTensorCores(TensorCores):
    """Tensor cores multiply the codes of one span, and then that product is scaled and added."""

    def multiply(self, left: Side, right: Side, slab: Size) -> None:
        source, product, width = self._source, self._product, self._plan.width
        with self._each_turn() as first:
            steps, span = [first + n for n in range(0, product.span, 16)], first // product.span
            columns = [self._load_columns(right[0], slab, step) for step in steps]
            across = self._scales_across(right[1], slab, span) if product.scales[1] else None
            for sums, row in zip(self.sums, self._rows):
                codes = source.assign("codes", self._zeros(width // 2))
                for part in range(len(product.left.parts)):
                    for step, fragments in zip(steps, columns):
                        self._add_product(
                            codes, self._load_rows(left[0], slab, row, step, part), fragments
                        )
                if product.scales[0]:
                    codes += f" * {self._scales_down(left[1], slab, row, span)}"
                total = f"fma({codes}, {across}, {sums})" if across else f"{sums} + {codes}"
                source.line(f"{sums} = {total}")

    def _scales_across(self, scales: Slabs, slab: Size, span: Size) -> str:
        """A thread has two neighbouring columns of each eight, in an upper and a lower row."""
        columns = (self._column + n + self._lane % 4 * 2 for n in range(0, self._plan.width, 8))
        pairs = [self._source.assign("t", f"load({scales.at(slab, n, span)}, 2)") for n in columns]
        return self._source.assign("scales", _joined([pair for pair in pairs for _ in range(2)]))

    def _scales_down(self, scales: Slabs, slab: Size, row: Size, span: Size) -> str:
        places = (scales.at(slab, row + n + self._lane // 4, span) for n in (0, 8))
        four = self._source.assign("t", _joined([f"spread(load({x}, 1), 2)" for x in places]))
        return _joined([four] * (self._plan.width // 8))


def core_of(source: BlockSource, block: Block) -> Core:
    product = block.product
    kind = ScaledTensorCores if product.span else TensorCores if product.mma else OuterProducts
    return kind(source, block)
