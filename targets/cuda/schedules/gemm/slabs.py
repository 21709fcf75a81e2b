"""Slabs of the operands in shared memory: their layout, and how they get there."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from onnxc.codegen.kernels.nests import extent_of
from onnxc.ir.dtypes import BOOL, INT32, DType
from onnxc.ir.expr import Const, Expr, const
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Index, Size
from onnxc.ir.symbolic.indexing import unravel
from onnxc.ir.symbolic.polynomial import variables_of
from onnxc.targets.cuda.arch import WIDEST_ACCESS
from onnxc.targets.cuda.schedules.gemm.matching import TF32
from onnxc.targets.cuda.schedules.gemm.operands import WORD
from onnxc.targets.cuda.schedules.gemm.plans import Block, SlabShape
from onnxc.targets.cuda.schedules.lanes import ThreadEmitter
from onnxc.targets.cuda.schedules.source import BlockSource

_BANK_BYTES = 128  # all the banks together


class Swizzled:
    """A matrix in shared memory, whose successive rows have each column in different banks.

    Chunks of so many bytes trade places within a row, by an exclusive or with the row's number.
    Unlike padding, that takes no room. Sides are powers of two.
    """

    def __init__(
        self, source: BlockSource, stem: str, dtype: DType, rows: int, columns: int, chunk: int
    ) -> None:
        self._source, self._columns = source, columns
        self._name = source.buffer(source.shared(stem, dtype, rows * columns))
        self._chunk, self._banks = chunk // dtype.itemsize, _BANK_BYTES // dtype.itemsize

    def at(self, row: Size, column: Size) -> str:
        """Return the array and the offset, as the arguments of a load or a store."""
        size, span = self._source.size, min(self._columns, self._banks)
        key = row // (self._banks // span) % max(span // self._chunk, 1) * self._chunk
        if key == 0:
            return f"{self._name}, {size(row * self._columns + column)}"
        start = row * self._columns + column // span * span
        return f"{self._name}, {size(start)} + ({size(column % span)} ^ {size(key)})"


class Slabs:
    """A ring of slabs of one operand, and each thread's share in filling it.

    Neighbouring threads move neighbouring runs. A thread keeps to the same lines, so it works out
    once where they are. Slabs are numbered from the block's `first`, and it has `count` of them.
    """

    def __init__(
        self,
        source: BlockSource,
        block: Block,
        shape: SlabShape,
        corner: Size,
        first: Size,
        count: Size,
    ) -> None:
        self._source, self._shape, self._corner = source, shape, corner
        self._first, self._count = first, count
        self.operand = operand = shape.operand
        self._stages, self._pieces = block.stages(operand), block.pieces(shape)
        self._piece = dims.index("piece", self._pieces)
        self._rows, columns = shape.lines, shape.depth
        if not operand.along_steps:
            self._rows, columns = columns, self._rows
        # Without `ldmatrix`, a warp reads eight lines of each of four steps.
        is_gathered = block.product.mma == TF32 and not operand.along_steps
        sides = self._stages * self._rows, columns, WIDEST_ACCESS * (2 if is_gathered else 1)
        self._parts = [Swizzled(source, "slabs", operand.dtype, *sides) for _ in operand.parts]
        self._run = self._piece * source.threads + source.thread
        row, column = self._run // (columns // operand.run), self._run % (columns // operand.run)
        self._line, self._step = (row, column) if operand.along_steps else (column, row)
        self._find_lines()
        self._held = {
            x: source.assign("held", self._zeros(x, self._pieces)) for x in operand.fetched
        }

    def at(self, slab: Size, line: Size, step: Size, part: int = 0) -> str:
        row, column = (line, step) if self.operand.along_steps else (step, line)
        return self._parts[part].at(slab % self._stages * self._rows + row, column)

    def _find_lines(self) -> None:
        """Where a line takes divisions to find, keep the indices of each piece's in a vector."""
        source, operand = self._source, self.operand
        self._position = self._corner // (1 if operand.along_steps else operand.run) + self._line
        self._indices: dict[Index, str] = {}
        if variables_of(self._piece).isdisjoint(variables_of(self._line)):
            self._position = source.let(source.fresh("line"), self._position)
            source.locate(operand.lines, self._position)
        elif len(operand.lines) > 1:
            zeros = f"spread(i64(0), {self._pieces})"
            self._indices = {loop: source.assign(f"{loop}s", zeros) for loop in operand.lines}
            with source.unrolled(self._piece):
                indices = unravel(self._position, tuple(loop.extent for loop in operand.lines))
                for name, index in zip(self._indices.values(), indices):
                    source.line(f"{name} = with_part({name}, piece, i64({source.size(index)}))")

    @contextmanager
    def _each_piece(self, slab: Size) -> Iterator[list[tuple[Size, Size]]]:
        """Define the operand's loops for each of this thread's runs. Yield the limits on it."""
        source, operand, depth = self._source, self.operand, self._shape.depth
        depth //= operand.run if operand.along_steps else 1
        with source.unrolled(self._piece), source.below((self._run, self._shape.runs)):
            for loop, name in self._indices.items():
                source.named(loop, 0, f"lane_of({name}, piece)")
            if not self._indices and variables_of(self._piece) & variables_of(self._position):
                source.locate(operand.lines, self._position)
            step = (self._first + slab) * depth + self._step
            source.locate(operand.steps, step)
            limits = [(slab, self._count), (self._position, extent_of(operand.lines))]
            if extent_of(operand.steps) % depth != 0:
                limits.append((step, extent_of(operand.steps)))
            yield limits

    def _own_place(self, slab: Size, part: int = 0) -> str:
        along_steps, run = self.operand.along_steps, self.operand.run
        line, step = (
            (self._line, self._step * run) if along_steps else (self._line * run, self._step)
        )
        return self.at(slab, line, step, part)

    def copy(self, slab: Size) -> None:
        """Start to copy a slab. What lies outside the operand becomes zeros, without a branch."""
        assert self.operand.copy
        source, (access, condition) = self._source, self.operand.copy
        with self._each_piece(slab) as limits:
            emitter = ThreadEmitter(source, self.operand.lanes)
            tests = [f"({test})" for test in source.tests(*limits)]
            if not isinstance(condition, Const):
                tests += [f"some({text})" for text in emitter.values([condition])]
            origin = f"{source.buffer(access.source)}, {emitter.offset(access.indices[0])}"
            exists = source.assign("exists", " & ".join(tests)) if tests else "1"
            source.line(
                f"copy_async({self._own_place(slab)}, {origin}, {self.operand.run}, {exists})"
            )

    def fetch(self, slab: Size) -> None:
        """Load into registers what a slab is computed from."""
        source = self._source
        with self._each_piece(slab) as limits:
            values = self._evaluated(self.operand.fetched, limits)
            for name, value in zip(self._held.values(), values):
                source.line(f"{name} = with_part({name}, {source.size(self._piece)}, {value})")

    def deposit(self, slab: Size) -> None:
        """Compute the slab that was fetched, and store it."""
        source, parts = self._source, self.operand.parts
        with self._each_piece(slab) as limits:
            held = {
                x: f"part({name}, {source.size(self._piece)}, {self._registers(x)[1]})"
                for x, name in self._held.items()
            }
            if tuple(held) == parts:
                values = list(held.values())
            else:
                for x, value in held.items():
                    source.remember(x, source.assign("t", self._unpacked(x, value)))
                values = self._evaluated(parts, limits)
            for number, (x, value) in enumerate(zip(parts, values)):
                place = self._own_place(slab, number)
                source.line(f"store({place}, {self.operand.run}, {self._unpacked(x, value)})")

    def _evaluated(self, exprs: tuple[Expr, ...], limits: list[tuple[Size, Size]]) -> list[str]:
        """Return variables with the expressions' registers, which are zero beyond the limits."""
        source = self._source
        names = [source.assign("run", self._zeros(x)) for x in exprs]
        with source.below(*limits):
            texts = ThreadEmitter(source, self.operand.lanes).values(exprs)
            for name, x, text in zip(names, exprs, texts):
                source.line(f"{name} = packed({text})" if self._packs(x) else f"{name} = {text}")
        return names

    def _packs(self, expr: Expr) -> bool:
        """Apart, narrow elements would move four at most at a time, and take a register each."""
        size = expr.dtype.itemsize
        return size < WORD <= size * self.operand.lanes_of(expr) and expr.dtype != BOOL

    def _registers(self, expr: Expr) -> tuple[DType, int]:
        lanes = self.operand.lanes_of(expr)
        return (
            (INT32, lanes * expr.dtype.itemsize // WORD)
            if self._packs(expr)
            else (expr.dtype, lanes)
        )

    def _zeros(self, expr: Expr, runs: int = 1) -> str:
        dtype, count = self._registers(expr)
        return f"spread({self._zero(dtype)}, {count * runs})"

    def _unpacked(self, expr: Expr, registers: str) -> str:
        return (
            f"unpacked({registers}, {self._zero(expr.dtype)})" if self._packs(expr) else registers
        )

    def _zero(self, dtype: DType) -> str:
        return ThreadEmitter(self._source).values([const(0, dtype)])[0]
