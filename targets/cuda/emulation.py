"""Complete a lowered kernel for the emulator: the IR that NVVM would get, on a CPU.

The warps' matrix instructions follow the formulas of NVIDIA's PTX ISA, in its sections "Matrix
Fragments for mma.m16n8k16 with floating point type" and "Warp-level matrix load instruction".
"""

import itertools
import re
from collections.abc import Callable
from pathlib import Path

from onnxc.codegen.assembler import Assembler
from onnxc.runtime.cuda.device import WARP
from onnxc.targets.cuda.linking import linked, parameter_types
from onnxc.targets.cuda.source import BlockFunction

_MEETING = re.compile(
    r'^.*call .*@"(nvvm\.barrier0|onnxc\.(?:shuffle|load_matrices|mma)\w*)".*', re.MULTILINE
)


def a_element(lane: int, i: int) -> tuple[int, int]:
    """Return the row and the column of the element a_i of a lane's fragment."""
    group, thread_in_group = lane >> 2, lane % 4
    row = group if 0 <= i < 2 or 4 <= i < 6 else group + 8
    return row, thread_in_group * 2 + (i & 1) + (0 if i < 4 else 8)


def b_element(lane: int, i: int) -> tuple[int, int]:
    group, thread_in_group = lane >> 2, lane % 4
    return thread_in_group * 2 + (i & 1) + (0 if i < 2 else 8), group


def c_element(lane: int, i: int) -> tuple[int, int]:
    group, thread_in_group = lane >> 2, lane % 4
    return group if i < 2 else group + 8, thread_in_group * 2 + (i & 1)


def loaded_element(lane: int, i: int, is_transposed: bool) -> tuple[int, int]:
    """Return which lane gave the address of the ith element that a lane loads, and its place there.

    Lanes 8n to 8n + 7 point at the rows of matrix n, which goes to register n. Each group of four
    lanes gets one row, or if transposed, one column.
    """
    row, column = lane // 4, lane % 4 * 2 + i % 2
    row, column = (column, row) if is_transposed else (row, column)
    return i // 2 * 8 + row, column


def for_emulator(lowered: str, function: BlockFunction) -> str:
    """Return a module whose function of the kernel's symbol takes its arguments as an array."""
    source = re.sub(r"^target .*", "", lowered, flags=re.MULTILINE)
    source = source.replace('@"llvm.nvvm.', '@"nvvm.').replace('@"__nv_', '@"')
    sites = itertools.count(1)

    def numbered(call: re.Match[str]) -> str:
        """A block's barriers are positive, and a warp's instructions negative."""
        site = next(sites) * (1 if call[1].startswith("nvvm") else -1)
        return f"  store i32 {site}, ptr @emulator_site\n{call[0]}"

    source = _MEETING.sub(numbered, source)
    support = Path(__file__).with_name("emulated.ll").read_text()
    if "onnxc.mma" in source or "onnxc.load_matrices" in source:
        support += _matrix_load("", False) + _matrix_load("_transposed", True)
        support += _mma("f16") + _mma("bf16") + _SUM
    code = Assembler()
    kinds = ["ptr", "i64", *(k if k == "i64" else "ptr" for k in parameter_types(function))]
    words = [
        f"{k} " + code.value(f"load {k}, ptr {code.word('%words', n)}") for n, k in enumerate(kinds)
    ]
    code.line(f"call void @entry({', '.join(words)})")
    thread = f"define void @{function.symbol}(ptr %words) {{\n{code.body()}\n  ret void\n}}\n"
    return linked(source, function, support, "entry", "internal ") + thread


_SUM = "\ndeclare float @llvm.vector.reduce.fadd.v16f32(float, <16 x float>)\n"


class _WarpFunction(Assembler):
    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name
        self._tables: list[str] = []
        self._table = self.value("load ptr, ptr @emulator_table")
        self._lane = self.value("call i64 @lane()")

    def place(self, kind: str, position: Callable[[int], int]) -> str:
        """Return a place on the table, given its position for each lane."""
        name, array = f"@{self._name}.{len(self._tables)}", f"[{WARP} x i32]"
        positions = ", ".join(f"i32 {position(lane)}" for lane in range(WARP))
        self._tables.append(f"{name} = private constant {array} [{positions}]\n")
        entry = self.value(f"getelementptr i32, ptr {name}, i64 {self._lane}")
        own = self.value(f"load i32, ptr {entry}")
        return self.value(f"getelementptr {kind}, ptr {self._table}, i32 {own}")

    def finish(self, parameters: str, result: str, value: str) -> str:
        head = f"define internal {result} @onnxc.{self._name}({parameters}) noinline {{"
        return f"{''.join(self._tables)}{head}\n{self.body()}\n  ret {result} {value}\n}}\n"


def _matrix_load(suffix: str, is_transposed: bool) -> str:
    code = _WarpFunction(f"load_matrices{suffix}")
    row = code.value("load <8 x i16>, ptr %row")
    code.line(f"store <8 x i16> {row}, ptr {code.place('<8 x i16>', lambda lane: lane)}")
    code.line("call void @emulator_wait()")
    loaded = "poison"
    for i in range(8):
        places = [loaded_element(lane, i, is_transposed) for lane in range(WARP)]
        at = code.place("i16", [giver * 8 + column for giver, column in places].__getitem__)
        element = code.value(f"load i16, ptr {at}")
        loaded = code.value(f"insertelement <8 x i16> {loaded}, i16 {element}, i32 {i}")
    return code.finish(
        "ptr %row", "<4 x i32>", code.value(f"bitcast <8 x i16> {loaded} to <4 x i32>")
    )


def _mma(kind: str) -> str:
    """The table holds the 16 rows of A, and then the 8 columns of B."""
    code, half = _WarpFunction(f"mma_{kind}"), "half" if kind == "f16" else "bfloat"
    a_places = [[a_element(lane, i) for lane in range(WARP)] for i in range(8)]
    b_places = [
        [(16 + n, k) for k, n in (b_element(lane, i) for lane in range(WARP))] for i in range(4)
    ]
    for name, places in ("a", a_places), ("b", b_places):
        count = len(places)
        narrow = code.value(f"bitcast <{count // 2} x i32> %{name} to <{count} x {half}>")
        wide = code.value(f"fpext <{count} x {half}> {narrow} to <{count} x float>")
        for i, by_lane in enumerate(places):
            element = code.value(f"extractelement <{count} x float> {wide}, i32 {i}")
            at = code.place("float", [line * 16 + k for line, k in by_lane].__getitem__)
            code.line(f"store float {element}, ptr {at}")
    code.line("call void @emulator_wait()")
    sums, line = "%c", "<16 x float>"
    for i in range(4):
        rows, columns = zip(*(c_element(lane, i) for lane in range(WARP)))
        starts = (
            code.place(line, rows.__getitem__),
            code.place(line, [16 + n for n in columns].__getitem__),
        )
        a, b = (code.value(f"load {line}, ptr {start}") for start in starts)
        old, products = (
            code.value(f"extractelement <4 x float> %c, i32 {i}"),
            code.value(f"fmul {line} {a}, {b}"),
        )
        new = code.value(
            f"call reassoc float @llvm.vector.reduce.fadd.v16f32(float {old}, {line} {products})"
        )
        sums = code.value(f"insertelement <4 x float> {sums}, float {new}, i32 {i}")
    return code.finish("<4 x i32> %a, <2 x i32> %b, <4 x float> %c", "<4 x float>", sums)
