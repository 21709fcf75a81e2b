"""Register tiles: the inner loops of every matrix product and convolution.

They are LLVM functions, compiled once and shared by all kernels, which call them as

    multiply_tile(name, (sums, at, height, width, resume),
                  (table, at, taps, depth), (skipped, row_step),
                  (panel, at, panel_step), (ahead, ahead_step))

For each tap the table has the addresses of `TALLEST_TILE` rows. From `skipped` bytes into each,
`depth` elements multiply as many rows of the panel. Steps are in bytes. The sums start from zero
unless `resume` is set. Meanwhile the memory from the address `ahead` on is prefetched.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Literal

from onnxc.ir.dtypes import BFLOAT16, FLOAT32, DType, is_float
from onnxc.ir.machine import TALLEST_TILE, Machine
from onnxc.ir.printer import short_type

PREFIX = "onnxc_tile_"
_UNROLL = 4
_PARAMETERS = (
    "ptr noalias %sums, i64 %height, i64 %width, i64 %resume, ptr %table, i64 %taps, i64 %depth,"
    " i64 %skipped, i64 %row_step, ptr %panel, i64 %panel_step, i64 %ahead, i64 %ahead_step"
)


@dataclass(frozen=True)
class Tile:
    """Rows of type `stored` are summed as `dtype`. Narrow ones go a 32-bit word at a time.

    A dense tile's operands have no gaps. A depthwise one reads vectors from its rows.
    """

    machine: Machine
    stored: DType
    dtype: DType
    vectors: int
    height: int
    form: Literal["dense", "strided", "depthwise", "depthwise_masked"] = "dense"

    @staticmethod
    def fitted(machine: Machine, stored: DType, dtype: DType, vectors: int) -> Tile:
        """As many rows as fit beside one row of the panel and a broadcast, or their halves."""
        is_native = stored == dtype or stored.name in machine.dot_types
        spare = machine.registers - (vectors + 1 if is_native else 2 * vectors + 4)
        return Tile(machine, stored, dtype, vectors, min(spare // vectors, TALLEST_TILE))

    @property
    def lanes(self) -> int:
        return self.machine.lanes(self.dtype)

    @property
    def name(self) -> str:
        size = f"{self.height}x{self.vectors * self.lanes}"
        return f"{short_type(self.stored)}_{size}{'' if self.form == 'dense' else '_' + self.form}"


@cache
def tile_library(tile: Tile) -> str:
    """Return a module whose one function runs the loop for the height and width that it gets."""
    shapes = list(product(range(1, tile.height + 1), range(1, tile.vectors + 1)))
    arguments = _PARAMETERS.replace(" noalias", "")
    declarations: dict[str, None] = {}
    functions = [_Loop(tile, *shape, declarations).function() for shape in shapes]
    cases = " ".join(f"i64 {h * 8 + v}, label %tile{h}x{v}" for h, v in shapes)
    lines = [
        *declarations,
        *functions,
        f"define void @{PREFIX}{tile.name}({_PARAMETERS}) {{",
        f"  %rounded = add i64 %width, {tile.lanes - 1}",
        f"  %vectors = udiv i64 %rounded, {tile.lanes}",
        "  %scaled = mul i64 %height, 8",
        "  %shape = add i64 %scaled, %vectors",
        f"  switch i64 %shape, label %empty [{cases}]",
        "empty:\n  ret void",
        *(
            f"tile{h}x{v}:\n  call void @multiply{h}x{v}({arguments})\n  ret void"
            for h, v in shapes
        ),
        "}",
    ]
    return "\n".join(lines)


class _Loop:
    """Writes variables as stack cells, which LLVM turns into registers."""

    def __init__(self, tile: Tile, height: int, vectors: int, declarations: dict[str, None]):
        self._tile, self._height, self._vectors = tile, height, vectors
        self._declarations = declarations
        floats = "float" if tile.dtype == FLOAT32 else "double"
        total = floats if is_float(tile.dtype) else f"i{8 * tile.dtype.itemsize}"
        self._word = total if tile.stored == tile.dtype else "i32"
        self._sums, self._words = (f"<{tile.lanes} x {kind}>" for kind in (total, self._word))
        self._vector_bytes = tile.lanes * tile.dtype.itemsize
        self._row_bytes = tile.vectors * self._vector_bytes
        self._lines: list[str] = []

    def _value(self, instruction: str) -> str:
        self._lines.append(f"  %v{len(self._lines)} = {instruction}")
        return f"%v{len(self._lines) - 1}"

    def _line(self, text: str) -> None:
        self._lines.append(text if text.endswith(":") else f"  {text}")

    def _at(self, base: str, offset: int | str) -> str:
        return self._value(f"getelementptr i8, ptr {base}, i64 {offset}")

    def _get(self, kind: str, cell: str) -> str:
        return self._value(f"load {kind}, ptr {cell}, align 1")

    def _set(self, kind: str, cell: str, value: str) -> None:
        self._line(f"store {kind} {value}, ptr {cell}, align 1")

    def _branch(self, test: str, then: str, otherwise: str) -> None:
        self._line(f"br i1 {self._value(test)}, label %{then}, label %{otherwise}")

    def _call(self, result: str, name: str, *arguments: tuple[str, str]) -> str:
        self._declarations[f"declare {result} @{name}({', '.join(k for k, _ in arguments)})"] = None
        call = f"call {result} @{name}({', '.join(map(' '.join, arguments))})"
        if result != "void":
            return self._value(call)
        self._line(call)
        return ""

    def function(self) -> str:
        sums, places = self._sums, list(product(range(self._height), range(self._vectors)))
        for name in "tap", "left", "offset", "b", "next":
            self._line(f"%{name} = alloca i64")
        for row, column in places:
            self._line(f"%sum{row}.{column} = alloca {sums}")
            self._set(sums, f"%sum{row}.{column}", "zeroinitializer")
        spills = [
            self._at("%sums", r * self._row_bytes + c * self._vector_bytes) for r, c in places
        ]
        self._set("i64", "%tap", "0")
        self._set("ptr", "%b", "%panel")
        self._set("ptr", "%next", self._value("inttoptr i64 %ahead to ptr"))
        self._branch("icmp ne i64 %resume, 0", "reload", "taps.test")
        self._line("reload:")
        for (row, column), spill in zip(places, spills):
            self._set(sums, f"%sum{row}.{column}", self._get(sums, spill))
        self._line("br label %taps.test")
        self._taps()
        for (row, column), spill in zip(places, spills):
            self._set(sums, spill, self._get(sums, f"%sum{row}.{column}"))
        head = f"define internal void @multiply{self._height}x{self._vectors}({_PARAMETERS})"
        return "\n".join([f"{head} noinline {{", *self._lines, "  ret void\n}"])

    def _taps(self) -> None:
        self._line("taps.test:")
        tap = self._get("i64", "%tap")
        self._branch(f"icmp slt i64 {tap}, %taps", "taps.body", "done")
        self._line("taps.body:")
        self._set("i64", "%tap", self._value(f"add i64 {tap}, 1"))
        table = self._value(f"getelementptr [{TALLEST_TILE} x ptr], ptr %table, i64 {tap}")
        rows = [self._get("ptr", self._at(table, 8 * row)) for row in range(self._height)]
        self._set("i64", "%offset", "%skipped")
        if self._tile.form.startswith("depthwise"):
            self._step(rows, prefetches=True)
            self._line("br label %taps.test")
        else:
            self._set("i64", "%left", "%depth")
            self._line("br label %many.test")
            self._steps("many", _UNROLL if self._tile.form == "dense" else 1, rows, "one.test")
            self._steps("one", 1, rows, "taps.test")
        self._line("done:")

    def _steps(self, label: str, count: int, rows: list[str], following: str) -> None:
        self._line(f"{label}.test:")
        left = self._get("i64", "%left")
        self._branch(f"icmp sge i64 {left}, {count}", f"{label}.body", following)
        self._line(f"{label}.body:")
        self._set("i64", "%left", self._value(f"sub i64 {left}, {count}"))
        for step in range(count):
            self._step(rows, self._tile.form == "dense" and step * self._row_bytes % 256 == 0)
        self._line(f"br label %{label}.test")

    def _step(self, rows: list[str], prefetches: bool) -> None:
        tile, columns = self._tile, range(self._vectors)
        offset, panel, ahead = (
            self._get(kind, cell)
            for kind, cell in (("i64", "%offset"), ("ptr", "%b"), ("ptr", "%next"))
        )
        if prefetches:  # for reading, into the second-level cache
            hints = (("i32", hint) for hint in "021")
            self._call("void", "llvm.prefetch.p0", ("ptr", ahead), *hints)
        weights = [self._vector(panel, column, "sext") for column in columns]
        for row, start in enumerate(rows):
            address = self._at(start, offset)
            if tile.form.startswith("depthwise"):
                factors = [self._row_vector(address, column) for column in columns]
            else:
                factors = [self._broadcast(self._word, self._get(self._word, address))] * len(
                    columns
                )
            for column, factor, weight in zip(columns, factors, weights):
                cell = f"%sum{row}.{column}"
                self._set(
                    self._sums, cell, self._added(self._get(self._sums, cell), factor, weight)
                )
        steps = (tile.dtype.itemsize, self._row_bytes) if tile.form == "dense" else _RUN_TIME_STEPS
        self._set("i64", "%offset", self._value(f"add i64 {offset}, {steps[0]}"))
        self._set("ptr", "%b", self._at(panel, steps[1]))
        self._set("ptr", "%next", self._at(ahead, "%ahead_step"))

    def _row_vector(self, row: str, column: int) -> str:
        lanes = self._tile.lanes
        if self._tile.form == "depthwise" or column < self._vectors - 1:
            return self._vector(row, column, "zext")
        left = self._value(f"trunc i64 {self._value(f'sub i64 %width, {column * lanes}')} to i32")
        ramp = ", ".join(f"i32 {lane}" for lane in range(lanes))
        mask = self._value(f"icmp slt <{lanes} x i32> <{ramp}>, {self._broadcast('i32', left)}")
        return self._vector(row, column, "zext", mask)

    def _vector(self, start: str, column: int, extension: str, mask: str | None = None) -> str:
        """A depthwise tile puts each byte in a word of its own."""
        tile = self._tile
        is_byte = tile.stored != tile.dtype and tile.form.startswith("depthwise")
        kind = f"<{tile.lanes} x i8>" if is_byte else self._words
        address = self._at(start, column * (tile.lanes if is_byte else self._vector_bytes))
        if mask is None:
            vector = self._get(kind, address)
        else:
            name = f"llvm.masked.load.v{tile.lanes}{'i8' if is_byte else short_type(tile.dtype)}.p0"
            operands = ("ptr", address), ("i32", "1"), (f"<{tile.lanes} x i1>", mask)
            vector = self._call(kind, name, *operands, (kind, "zeroinitializer"))
        return self._value(f"{extension} {kind} {vector} to {self._words}") if is_byte else vector

    def _broadcast(self, kind: str, element: str) -> str:
        vector, order = (f"<{self._tile.lanes} x {k}>" for k in (kind, "i32"))
        first = self._value(f"insertelement {vector} poison, {kind} {element}, i32 0")
        return self._value(
            f"shufflevector {vector} {first}, {vector} poison, {order} zeroinitializer"
        )

    def _added(self, total: str, left: str, right: str) -> str:
        tile, sums = self._tile, self._sums
        if tile.stored == BFLOAT16:
            return self._bfloat16_dot(total, left, right)
        if tile.stored != tile.dtype:
            return self._byte_dot(total, left, right)
        if is_float(tile.dtype):
            return self._fused(total, left, right)
        return self._value(f"add {sums} {total}, {self._value(f'mul {sums} {left}, {right}')}")

    def _fused(self, total: str, left: str, right: str) -> str:
        term = self._value(f"fmul contract {self._sums} {left}, {right}")
        return self._value(f"fadd contract {self._sums} {total}, {term}")

    def _as(self, kind: str, words: str) -> tuple[str, str]:
        return kind, self._value(f"bitcast {self._words} {words} to {kind}")

    def _shifted(self, vector: tuple[str, str], lane: str, *shifts: tuple[str, int]) -> str:
        kind, value = vector
        for instruction, bits in shifts:
            value = self._value(f"{instruction} {kind} {value}, splat ({lane} {bits})")
        return value

    def _bfloat16_dot(self, total: str, left: str, right: str) -> str:
        tile, words = self._tile, self._words
        if tile.stored.name in tile.machine.dot_types:
            pairs = (self._as(f"<{2 * tile.lanes} x bfloat>", x) for x in (left, right))
            name = f"llvm.x86.avx512bf16.dpbf16ps.{32 * tile.lanes}"
            return self._call(self._sums, name, (self._sums, total), *pairs)
        for shifts in [("shl", 16)], [("lshr", 16), ("shl", 16)]:
            halves = (self._shifted((words, x), "i32", *shifts) for x in (left, right))
            total = self._fused(total, *(self._as(self._sums, half)[1] for half in halves))
        return total

    def _byte_dot(self, total: str, unsigned: str, signed: str) -> str:
        """Without the instruction, multiply 16-bit lanes: the 8-bit instruction saturates."""
        tile, words = self._tile, self._words
        if tile.stored.name in tile.machine.dot_types:
            quads = (self._as(f"<{4 * tile.lanes} x i8>", x) for x in (unsigned, signed))
            name = f"llvm.x86.avx512.vpdpbusd.{32 * tile.lanes}"
            return self._call(words, name, (words, total), *quads)
        shorts = f"<{2 * tile.lanes} x i16>"
        wide = f"<{2 * tile.lanes} x i32>"
        for first in 8, 0:
            factors = [
                self._shifted(self._as(shorts, x), "i16", ("shl", first), (down, 8))
                for x, down in ((unsigned, "lshr"), (signed, "ashr"))
            ]
            if instruction := _PAIR_SUMS.get((tile.machine.family, tile.lanes)):
                pairs = self._call(words, instruction, *((shorts, factor) for factor in factors))
            else:
                a, b = (self._value(f"sext {shorts} {factor} to {wide}") for factor in factors)
                pairs = self._neighbours_added(wide, self._value(f"mul {wide} {a}, {b}"))
            total = self._value(f"add {words} {total}, {pairs}")
        return total

    def _neighbours_added(self, wide: str, terms: str) -> str:
        halves = []
        for parity in 0, 1:
            order = ", ".join(f"i32 {2 * lane + parity}" for lane in range(self._tile.lanes))
            operands = f"{wide} {terms}, {wide} poison, {self._words} <{order}>"
            halves.append(self._value(f"shufflevector {operands}"))
        return self._value(f"add {self._words} {halves[0]}, {halves[1]}")


_RUN_TIME_STEPS = "%row_step", "%panel_step"
_PAIR_SUMS = {
    ("x86_64", 4): "llvm.x86.sse2.pmadd.wd",
    ("x86_64", 8): "llvm.x86.avx2.pmadd.wd",
    ("x86_64", 16): "llvm.x86.avx512.pmaddw.d.512",
}
