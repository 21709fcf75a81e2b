"""The LLVM module of a tile that multiplies by AMX, 16 steps of 16 rows in each instruction.

Its rows are evenly spaced, so the table's first two addresses locate them all. The last few steps,
and calls of very few rows, are left to the tile of vectors, which lays out its sums the same way.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from onnxc.ir.dtypes import UINT8
from onnxc.targets.cpu.microkernels.tile_routines import Routine
from onnxc.targets.cpu.microkernels.tiles import (
    FEWEST_AMX_ROWS,
    MATRIX_SIDE,
    PREFIX,
    TALLEST_TILE,
    Tile,
)

# The first four registers hold sums. None is renamed, so operands alternate between two each.
_ROWS, _WEIGHTS = (4, 5), (6, 7)
_HEIGHTS_AT = 48  # in the configuration, after a header and each register's bytes per row


def of_vectors(tile: Tile) -> Tile:
    return replace(tile, form="dense")


def amx_library(tile: Tile) -> str:
    declarations: dict[str, None] = {}
    widths = range(1, tile.vectors + 1)
    functions = [_Matrices(tile, vectors, declarations).written() for vectors in widths]
    entry = _Entry(tile, declarations).written()
    return "\n".join([*declarations, *functions, entry])


class _Rows(Routine):
    def __init__(self, tile: Tile, declarations: dict[str, None]) -> None:
        super().__init__(tile, declarations)
        first, second = (self.load("i64", self.word("%table", row)) for row in (0, 1))
        self.first = self.value(f"inttoptr i64 {first} to ptr")
        self.spacing = self.value(f"sub i64 {second}, {first}")


class _Entry(_Rows):
    def written(self) -> str:
        tile = self.tile
        whole = self.value(f"and i64 %depth, -{MATRIX_SIDE}")
        done = self.select(self.compare("slt", "%height", FEWEST_AMX_ROWS), 0, whole)
        with self.unless(self.compare("eq", done, 0)):
            vectors = self.value(f"udiv i64 {self.value('sub i64 %width, 1')}, {tile.lanes}")
            for count in range(tile.vectors):
                with self.unless(self.compare("ne", vectors, count)):
                    self.line(f"call void @matrices{count + 1}({tile.arguments})")
        rest = self.value(f"sub i64 %depth, {done}")
        is_finished = f"and i1 {self.compare('eq', rest, 0)}, {self.compare('ne', done, 0)}"
        with self.unless(self.value(is_finished)):
            self._by_vectors(done, rest)
        return (
            f"define void @{PREFIX}{tile.name}({tile.parameters}) {{\n{self.body()}\n  ret void\n}}"
        )

    def _by_vectors(self, done: str, rest: str) -> None:
        tile, table = of_vectors(self.tile), self.cell(f"[{TALLEST_TILE} x ptr]")
        start = self.at(self.at(self.first, "%skipped"), done, tile.dtype.itemsize)
        for top in range(0, MATRIX_SIDE, tile.height):
            with self.unless(self.compare("sle", "%height", top)):
                for row in range(tile.height):
                    self.store(
                        "ptr", self.word(table, row), self.at(start, top + row, self.spacing)
                    )
                left = self.value(f"sub i64 %height, {top}")
                height = self.select(self.compare("slt", left, tile.height), left, tile.height)
                resume = self.value(f"or i64 %resume, {done}")
                self.call(
                    "void",
                    PREFIX + tile.name,
                    ("ptr", self.at("%sums", top * tile.row_bytes)),
                    *(("i64", x) for x in (height, "%width", resume, "%others")),
                    ("ptr", table),
                    *(("i64", x) for x in ("1", rest, "0", "%row_step")),
                    ("ptr", self.at("%panel", done, tile.row_bytes)),
                    *(("i64", x) for x in ("%panel_step", "%ahead", "%ahead_step")),
                )


class _Matrices(_Rows):
    def __init__(self, tile: Tile, vectors: int, declarations: dict[str, None]) -> None:
        super().__init__(tile, declarations)
        self._columns = range(vectors)
        self._rows = self.variable("ptr", self.at(self.first, "%skipped"))
        self._panel = self.variable("ptr", "%panel")
        self._ahead = self.variable("ptr", self.value("inttoptr i64 %ahead to ptr"))

    def written(self) -> str:
        with self._configured():
            self._multiply()
        return self.function(f"matrices{len(self._columns)}")

    def _multiply(self) -> None:
        tile = self.tile
        spills = [self.at("%sums", column * tile.vector_bytes) for column in self._columns]
        with self.unless(self.compare("ne", "%resume", 0)):
            for column in self._columns:
                self._instruction("tilezero", column)
        with self.unless(self.compare("eq", "%resume", 0)):
            for column, spill in enumerate(spills):
                self._move("tileloadd64", column, spill, tile.row_bytes)
        with self.counting(self.value(f"udiv i64 %depth, {2 * MATRIX_SIDE}")):
            for register in _ROWS:
                self._steps(register)
        with self.unless(self.compare("eq", self.value(f"and i64 %depth, {MATRIX_SIDE}"), 0)):
            self._steps(_ROWS[0])
        for column, spill in enumerate(spills):
            self._move("tilestored64", column, spill, tile.row_bytes)

    @contextmanager
    def _configured(self) -> Iterator[None]:
        """Give the registers their shapes, which is slow, unless they have them.

        Other libraries count on finding the shapes that they left, so those are put back. Only
        whole registers may stay where there were none: ONNX Runtime takes lower ones for its own.
        """
        kind, side = "<64 x i8>", MATRIX_SIDE
        fixed = [1, *[0] * 15, *[self.tile.vector_bytes, 0] * 8, *[0] * 16, *[side] * 8, *[0] * 8]
        wanted = f"<{', '.join(f'i8 {byte}' for byte in fixed)}>"
        height = self.value("trunc i64 %height to i8")
        for place in range(_HEIGHTS_AT, _HEIGHTS_AT + _WEIGHTS[0]):
            wanted = self.value(f"insertelement {kind} {wanted}, i8 {height}, i32 {place}")
        found, ours = self.cell(kind), self.cell(kind)
        self.call("void", "llvm.x86.sttilecfg", ("ptr", found))
        changes = self.value(f"icmp ne {kind} {self.load(kind, found)}, {wanted}")
        is_same = self.compare("eq", self.value(f"bitcast <64 x i1> {changes} to i64"), 0)
        with self.unless(is_same):
            self.store(kind, ours, wanted)
            self.call("void", "llvm.x86.ldtilecfg", ("ptr", ours))
        yield
        was_unused = self.compare("eq", self.load("i64", found), 0)
        may_stay = self.value(f"and i1 {was_unused}, {self.compare('eq', '%height', side)}")
        with self.unless(is_same), self.unless(may_stay):
            self.call("void", "llvm.x86.ldtilecfg", ("ptr", found))

    def _steps(self, rows: int) -> None:
        tile, count = self.tile, len(self._columns)
        self._move("tileloadd64", rows, self.advanced(self._rows, tile.vector_bytes), self.spacing)
        panel = self.advanced(self._panel, MATRIX_SIDE * tile.row_bytes)
        for column in self._columns:
            weights = _WEIGHTS[(rows * count + column) % 2]
            start = self.at(panel, column * tile.vector_bytes)
            self._move("tileloadd64", weights, start, tile.row_bytes)
            multiply = "tdpbusd" if tile.stored == UINT8 else "tdpbf16ps"
            self._instruction(multiply, column, rows, weights)
            for _ in range(column, MATRIX_SIDE, count):
                self.prefetch(self.advanced(self._ahead, "%ahead_step"))

    def _instruction(self, name: str, *registers: int) -> None:
        self.call("void", f"llvm.x86.{name}", *(("i8", str(number)) for number in registers))

    def _move(self, name: str, register: int, start: str, spacing: int | str) -> None:
        operands = ("i8", str(register)), ("ptr", start), ("i64", str(spacing))
        self.call("void", f"llvm.x86.{name}", *operands)
