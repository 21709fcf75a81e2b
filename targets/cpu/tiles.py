"""Register tiles: the inner loops of every matrix product and convolution.

They are LLVM functions, compiled once and shared by all kernels, which call them as

    multiply_tile(name, (sums, at), (height, width), (rows, at, taps, depth, step),
                  (panel, at, step), (panel, ahead, bytes), resume)

`rows` holds addresses, `TALLEST_TILE` for each tap. From each, `depth` elements that lie `step`
apart multiply as many rows of the panel. The sums start from zero unless `resume` is set. The
panel that comes next is prefetched from `ahead`, so many bytes at each step.
"""

from dataclasses import dataclass
from functools import cache
from itertools import product

from onnxc.ir.dtypes import FLOAT32, DType, is_float
from onnxc.ir.machine import TALLEST_TILE
from onnxc.ir.printer import short_type

PREFIX = "onnxc_tile_"
_UNROLL = 4
_PARAMETERS = (
    "ptr noalias %sums, i64 %height, i64 %width, ptr %rows, i64 %taps, i64 %depth, i64 %row_step,"
    " ptr %panel, i64 %panel_step, ptr %ahead, i64 %ahead_step, i64 %resume"
)


@dataclass(frozen=True)
class Tile:
    """In a `dense` tile, both operands' elements follow each other without gaps."""

    dtype: DType
    lanes: int
    vectors: int
    height: int
    dense: bool

    @property
    def name(self) -> str:
        size = f"{self.height}x{self.vectors * self.lanes}"
        return f"{short_type(self.dtype)}_{size}{'' if self.dense else '_strided'}"


@cache
def tile_library(tile: Tile) -> str:
    """Return a module whose one function runs the loop for the height and width that it gets."""
    shapes = list(product(range(1, tile.height + 1), range(1, tile.vectors + 1)))
    arguments = _PARAMETERS.replace(" noalias", "")
    cases = (
        f"i64 {height * 8 + vectors}, label %tile{height}x{vectors}" for height, vectors in shapes
    )
    lines = [
        "declare void @llvm.prefetch.p0(ptr, i32, i32, i32)",
        *(_Loop(tile, *shape).function() for shape in shapes),
        f"define void @{PREFIX}{tile.name}({_PARAMETERS}) {{",
        f"  %rounded = add i64 %width, {tile.lanes - 1}",
        f"  %vectors = udiv i64 %rounded, {tile.lanes}",
        "  %scaled = mul i64 %height, 8",
        "  %shape = add i64 %scaled, %vectors",
        f"  switch i64 %shape, label %empty [{' '.join(cases)}]",
        "empty:\n  ret void",
        *(
            f"tile{h}x{v}:\n  tail call void @multiply{h}x{v}({arguments})\n  ret void"
            for h, v in shapes
        ),
        "}",
    ]
    return "\n".join(lines)


class _Loop:
    """Writes variables as stack cells, which LLVM turns into registers."""

    def __init__(self, tile: Tile, height: int, vectors: int) -> None:
        self._tile, self._height, self._vectors = tile, height, vectors
        floats = "float" if tile.dtype == FLOAT32 else "double"
        self._element = floats if is_float(tile.dtype) else f"i{8 * tile.dtype.itemsize}"
        self._vector = f"<{tile.lanes} x {self._element}>"
        self._width = tile.vectors * tile.lanes
        self._lines: list[str] = []

    def _value(self, instruction: str) -> str:
        self._lines.append(f"  %v{len(self._lines)} = {instruction}")
        return f"%v{len(self._lines) - 1}"

    def _line(self, text: str) -> None:
        self._lines.append(text if text.endswith(":") else f"  {text}")

    def _at(self, base: str, offset: int | str) -> str:
        return self._value(f"getelementptr {self._element}, ptr {base}, i64 {offset}")

    def _get(self, kind: str, cell: str) -> str:
        return self._value(f"load {kind}, ptr {cell}, align 1")

    def _set(self, kind: str, cell: str, value: str) -> None:
        self._line(f"store {kind} {value}, ptr {cell}, align 1")

    def _branch(self, test: str, then: str, otherwise: str) -> None:
        self._line(f"br i1 {self._value(test)}, label %{then}, label %{otherwise}")

    def function(self) -> str:
        vector, places = self._vector, list(product(range(self._height), range(self._vectors)))
        for name in "tap", "left", "offset", "b", "next":
            self._line(f"%{name} = alloca i64")
        for row, column in places:
            self._line(f"%sum{row}.{column} = alloca {vector}")
            self._set(vector, f"%sum{row}.{column}", "zeroinitializer")
        spills = [self._at("%sums", r * self._width + c * self._tile.lanes) for r, c in places]
        for kind, cell, value in (
            ("i64", "%tap", "0"),
            ("ptr", "%b", "%panel"),
            ("ptr", "%next", "%ahead"),
        ):
            self._set(kind, cell, value)
        self._branch("icmp ne i64 %resume, 0", "reload", "taps.test")
        self._line("reload:")
        for (row, column), spill in zip(places, spills):
            self._set(vector, f"%sum{row}.{column}", self._get(vector, spill))
        self._line("br label %taps.test")
        self._taps()
        for (row, column), spill in zip(places, spills):
            self._set(vector, spill, self._get(vector, f"%sum{row}.{column}"))
        head = f"define internal void @multiply{self._height}x{self._vectors}({_PARAMETERS})"
        return "\n".join([f"{head} noinline {{", *self._lines, "  ret void\n}"])

    def _taps(self) -> None:
        self._line("taps.test:")
        tap = self._get("i64", "%tap")
        self._branch(f"icmp slt i64 {tap}, %taps", "taps.body", "done")
        self._line("taps.body:")
        self._set("i64", "%tap", self._value(f"add i64 {tap}, 1"))
        table = self._value(f"getelementptr [{TALLEST_TILE} x ptr], ptr %rows, i64 {tap}")
        cells = (
            self._value(f"getelementptr ptr, ptr {table}, i64 {r}") for r in range(self._height)
        )
        rows = [self._get("ptr", cell) for cell in cells]
        self._set("i64", "%left", "%depth")
        self._set("i64", "%offset", "0")
        self._line("br label %many.test")
        self._steps("many", _UNROLL if self._tile.dense else 1, rows, "one.test")
        self._steps("one", 1, rows, "taps.test")
        self._line("done:")

    def _steps(self, label: str, count: int, rows: list[str], following: str) -> None:
        tile, vector = self._tile, self._vector
        self._line(f"{label}.test:")
        left = self._get("i64", "%left")
        self._branch(f"icmp sge i64 {left}, {count}", f"{label}.body", following)
        self._line(f"{label}.body:")
        self._set("i64", "%left", self._value(f"sub i64 {left}, {count}"))
        for step in range(count):
            offset, panel = self._get("i64", "%offset"), self._get("ptr", "%b")
            ahead = self._get("ptr", "%next")
            if tile.dense and step * self._width * tile.dtype.itemsize % 256 == 0:
                self._line(f"call void @llvm.prefetch.p0(ptr {ahead}, i32 0, i32 2, i32 1)")
            self._set(
                "ptr", "%next", self._value(f"getelementptr i8, ptr {ahead}, i64 %ahead_step")
            )
            columns = [
                self._get(vector, self._at(panel, c * tile.lanes)) for c in range(self._vectors)
            ]
            for row, start in enumerate(rows):
                factor = self._broadcast(self._get(self._element, self._at(start, offset)))
                for column, other in enumerate(columns):
                    self._accumulate(f"%sum{row}.{column}", factor, other)
            row_step, panel_step = (1, self._width) if tile.dense else ("%row_step", "%panel_step")
            self._set("i64", "%offset", self._value(f"add i64 {offset}, {row_step}"))
            self._set("ptr", "%b", self._at(panel, panel_step))
        self._line(f"br label %{label}.test")

    def _broadcast(self, element: str) -> str:
        vector, lanes = self._vector, f"<{self._tile.lanes} x i32> zeroinitializer"
        first = self._value(f"insertelement {vector} poison, {self._element} {element}, i32 0")
        return self._value(f"shufflevector {vector} {first}, {vector} poison, {lanes}")

    def _accumulate(self, cell: str, left: str, right: str) -> None:
        vector = self._vector
        multiply, add = (
            ("fmul contract", "fadd contract") if is_float(self._tile.dtype) else ("mul", "add")
        )
        term = self._value(f"{multiply} {vector} {left}, {right}")
        self._set(vector, cell, self._value(f"{add} {vector} {self._get(vector, cell)}, {term}"))
