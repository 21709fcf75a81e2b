"""Complete a lowered kernel for the emulator: the IR that NVVM would get, on a CPU.

The warps' matrix instructions follow the formulas of NVIDIA's PTX ISA, in its sections "Matrix
Fragments for mma.m16n8k16 with floating point type", "Matrix Fragments for mma.m16n8k32",
"Matrix Fragments for mma.m16n8k8" and "Warp-level matrix load instruction". The three shapes differ
in how many elements fill a register.
"""

import itertools
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from onnxc.codegen.program.assembler import Assembler
from onnxc.runtime.cuda.device import WARP
from onnxc.targets.cuda.lowering.linking import linked, parameter_types, variants
from onnxc.targets.cuda.schedules.source import BlockFunction

_MEETING = re.compile(
    r'^.*call .*@"(nvvm\.barrier0|onnxc\.(?:shuffle|load_matrices|mma)\w*)".*', re.MULTILINE
)


def a_element(lane: int, i: int, per_register: int) -> tuple[int, int]:
    """Return the row and the column of the element a_i of a lane's fragment."""
    group, thread_in_group, register = lane >> 2, lane % 4, i // per_register
    column = thread_in_group * per_register + i % per_register
    return group + 8 * (register in (1, 3)), column + 4 * per_register * (register >= 2)


def b_element(lane: int, i: int, per_register: int) -> tuple[int, int]:
    group, thread_in_group, register = lane >> 2, lane % 4, i // per_register
    return thread_in_group * per_register + i % per_register + 4 * per_register * register, group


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
    source = lowered.replace('@"llvm.nvvm.', '@"nvvm.').replace('@"__nv_', '@"')
    sites = itertools.count(1)

    def numbered(call: re.Match[str]) -> str:
        """A block's barriers are positive, and a warp's instructions negative."""
        site = next(sites) * (1 if call[1].startswith("nvvm") else -1)
        return f"  store i32 {site}, ptr @emulator_site\n{call[0]}"

    source = _MEETING.sub(numbered, source)
    support = Path(__file__).with_name("emulated.ll").read_text()
    support += _SUMS + "".join(_VARIANTS[name](*rest) for name, rest in variants(source))
    code = Assembler()
    kinds = ["ptr", "i64", *(k if k == "i64" else "ptr" for k in parameter_types(function))]
    words = [
        f"{k} " + code.value(f"load {k}, ptr {code.word('%words', n)}") for n, k in enumerate(kinds)
    ]
    code.line(f"call void @entry({', '.join(words)})")
    thread = f"define void @{function.symbol}(ptr %words) {{\n{code.body()}\n  ret void\n}}\n"
    return linked(source, function, support, "entry", "internal ") + thread


_SUMS = """
declare float @llvm.vector.reduce.fadd.v16f32(float, <16 x float>)
declare float @llvm.vector.reduce.fadd.v8f32(float, <8 x float>)
declare i32 @llvm.vector.reduce.add.v32i32(<32 x i32>)
"""
_FACTORS = {  # LLVM's type, and how it is widened
    "f16": ("half", "fpext"),
    "bf16": ("bfloat", "fpext"),
    "tf32": ("float", "bitcast"),
    "u8": ("i8", "zext"),
    "i8": ("i8", "sext"),
}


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


def _copy(size: str) -> str:
    return f"""
define internal void @onnxc.copy_async_{size}(ptr %target, ptr %source, i1 %exists) alwaysinline {{
  call void @copy_async(ptr %target, ptr %source, i32 {size}, i1 %exists)
  ret void
}}
"""


def _wait(pending: str) -> str:
    return f"""
define internal void @onnxc.wait_copies_{pending}() alwaysinline {{
  call void @emulator_wait_copies(i32 {pending})
  ret void
}}
"""


def _matrix_load(*suffix: str) -> str:
    code, is_transposed = _WarpFunction("_".join(["load_matrices", *suffix])), bool(suffix)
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


def _mma(left: str, right: str) -> str:
    """The table holds the 16 rows of A, and then the 8 columns of B."""
    code, element = _WarpFunction(f"mma_{left}_{right}"), _FACTORS[left][0]
    total, per_register = {"i8": ("i32", 4), "float": ("float", 1)}.get(element, ("float", 2))
    depth = 8 * per_register

    def in_a(i: int, lane: int) -> int:
        row, k = a_element(lane, i, per_register)
        return row * depth + k

    def in_b(i: int, lane: int) -> int:
        k, column = b_element(lane, i, per_register)
        return (16 + column) * depth + k

    for name, registers, position in ("a", 4, in_a), ("b", 2, in_b):
        kind = f"<{registers * per_register} x {element}>"
        words = f"%{name}"
        if left == "tf32":  # the instruction ignores the low bits of a float32
            words = code.value(f"and <{registers} x i32> {words}, splat (i32 -8192)")
        fragment = code.value(f"bitcast <{registers} x i32> {words} to {kind}")
        for i in range(registers * per_register):
            own = code.value(f"extractelement {kind} {fragment}, i32 {i}")
            code.line(f"store {element} {own}, ptr {code.place(element, partial(position, i))}")
    code.line("call void @emulator_wait()")
    sums, narrow, wide = "%c", f"<{depth} x {element}>", f"<{depth} x {total}>"

    def line(numbers: Sequence[int], factor: str) -> str:
        loaded = code.value(f"load {narrow}, ptr {code.place(narrow, numbers.__getitem__)}")
        return code.value(f"{_FACTORS[factor][1]} {narrow} {loaded} to {wide}")

    for i in range(4):
        rows, columns = zip(*(c_element(lane, i) for lane in range(WARP)))
        factors = f"{wide} {line(rows, left)}, {line([16 + n for n in columns], right)}"
        old = f"{total} " + code.value(f"extractelement <4 x {total}> %c, i32 {i}")
        if total == "float":
            terms = f"{old}, {wide} {code.value(f'fmul {factors}')}"
            new = code.value(f"call reassoc float @llvm.vector.reduce.fadd.v{depth}f32({terms})")
        else:
            terms = f"{wide} {code.value(f'mul {factors}')}"
            added = code.value(f"call i32 @llvm.vector.reduce.add.v32i32({terms})")
            new = code.value(f"add {old}, {added}")
        sums = code.value(f"insertelement <4 x {total}> {sums}, {total} {new}, i32 {i}")
    return code.finish(f"<4 x i32> %a, <2 x i32> %b, <4 x {total}> %c", f"<4 x {total}>", sums)


_VARIANTS: dict[str, Callable[..., str]] = {
    "copy_async": _copy,
    "wait_copies": _wait,
    "load_matrices": _matrix_load,
    "mma": _mma,
}
