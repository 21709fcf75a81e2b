"""Complete a lowered kernel for a GPU: its entry point, and the functions that it calls."""

import re
from collections.abc import Callable
from pathlib import Path

from onnxc.ir.dtypes import BOOL, FLOAT32, FLOAT64, DType
from onnxc.targets.cuda.schedules.source import BlockFunction

_DEFINED = re.compile(r"^define .*?@([\w.]+)\(", re.MULTILINE)
_DECLARED = re.compile(r'^declare .*?@"([\w.]+)"\(.*', re.MULTILINE)
_HINT = re.compile(r'call void @"onnxc\.(unroll|keep_rolled)"\(\)\s+(br label .*)')
_LOOPS = {"unroll": "!9002", "keep_rolled": "!9004"}
_BYTES = {"u8": "u8", "i8": "s8"}  # as PTX names them
_MMA_OPERANDS = "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13}"

# The first index that is out of range is reported. Tensors are rubbish from then on, so a kernel
# that takes indices from them must not run. The others are spared the wait for the fault word.
_ENTRY = """
define {linkage}void @{symbol}(i64* %fault, i64 %failures{parameters}) {{
entry:
  %earlier = load i64, i64* %fault
  %is_too_late = icmp ne i64 %earlier, 0
  %leaves = and i1 %is_too_late, {looks_up}
  br i1 %leaves, label %done, label %run
run:
  %following = getelementptr i64, i64* %fault, i64 1
  %counters = bitcast i64* %following to i32*
  %number = call i64 @body({arguments})
  %has_failed = icmp ne i64 %number, 0
  br i1 %has_failed, label %report, label %done
report:
  %failure = add i64 %failures, %number
  store i64 %failure, i64* %fault
  br label %done
done:
  ret void
}}
"""


def parameter_types(function: BlockFunction) -> list[str]:
    """Return the types of the buffers and the sizes."""
    return [*(f"{_stored(dtype)}*" for dtype in function.buffers), *["i64"] * function.sizes]


def variants(lowered: str) -> list[tuple[str, list[str]]]:
    """Return the variants of instructions that a module declares, such as ("mma", ["u8", "i8"])."""
    pattern = rf'^declare .*@"onnxc\.({"|".join(_VARIANTS)})(\w*)"'
    return [
        (name, rest.split("_")[1:]) for name, rest in re.findall(pattern, lowered, re.MULTILINE)
    ]


def _stored(dtype: DType) -> str:
    return {FLOAT32: "float", FLOAT64: "double", BOOL: "i8"}.get(dtype, f"i{8 * dtype.itemsize}")


def linked(
    lowered: str, function: BlockFunction, support: str, symbol: str, linkage: str = ""
) -> str:
    """Return one module, with an entry point that takes the fault word and the first failure."""
    defined = set(_DEFINED.findall(support))
    source = _DECLARED.sub(lambda line: "" if line[1] in defined else line[0], lowered)
    kinds = list(enumerate(parameter_types(function)))
    # LLVM would move accesses to a `noalias` buffer across barriers, so a written one is not.
    promises = dict.fromkeys(function.read_only, " noalias readonly")
    arguments = [f"{kind} %word{n}" for n, kind in kinds]
    entry = _ENTRY.format(
        linkage=linkage,
        symbol=symbol,
        looks_up=int(function.looks_up),
        parameters="".join(f", {kind}{promises.get(n, '')} %word{n}" for n, kind in kinds),
        arguments=", ".join(arguments + ["i32* %counters"] * function.has_counters),
    )
    return source + "\n" + support + entry


def for_gpu(lowered: str, function: BlockFunction) -> str:
    support = [Path(__file__).with_name("nvvm.ll").read_text()]
    support += [_VARIANTS[name](*rest) for name, rest in variants(lowered)]
    kernel = f"void ({', '.join(['i64*', 'i64', *parameter_types(function)])})* @{function.symbol}"
    lowered = _HINT.sub(lambda hint: f"{hint[2]}, !llvm.loop {_LOOPS[hint[1]]}", lowered)
    return linked(lowered, function, "".join(support), function.symbol) + (
        "!nvvm.annotations = !{!9000, !9001}\n"
        f'!9000 = !{{{kernel}, !"kernel", i32 1}}\n'
        f'!9001 = !{{{kernel}, !"maxntidx", i32 {function.threads}}}\n'
        "!9002 = distinct !{!9002, !9003}\n"
        '!9003 = !{!"llvm.loop.unroll.full"}\n'
        "!9004 = distinct !{!9004, !9005}\n"
        '!9005 = !{!"llvm.loop.unroll.disable"}\n'
    )


def _warp_instruction(
    name: str, parameters: str, element: str, before: list[str], call: str
) -> str:
    """Return a function that makes a vector of the four results of an instruction."""
    vector, results = f"<4 x {element}>", f"{{{', '.join([element] * 4)}}}"
    lines = [*before, f"%results = call {results} asm sideeffect {call} convergent"]
    for n in range(4):
        lines.append(f"%r{n} = extractvalue {results} %results, {n}")
        partial = f"%v{n - 1}" if n else "undef"
        lines.append(f"%v{n} = insertelement {vector} {partial}, {element} %r{n}, i32 {n}")
    head = f"define internal {vector} @onnxc.{name}({parameters}) alwaysinline convergent {{"
    return "\n  ".join([f"\n{head}", *lines, f"ret {vector} %v3"]) + "\n}\n"


def _copy(size: str) -> str:
    """Only copies of 16 bytes can bypass the first-level cache. An empty source gives zeros."""
    text = f"cp.async.{'cg' if size == '16' else 'ca'}.shared.global [$0], [$1], {size}, $2;"
    return f"""
define internal void @onnxc.copy_async_{size}(i8* %target, i8* %source, i1 %exists) alwaysinline {{
  %shared = addrspacecast i8* %target to i8 addrspace(3)*
  %to = ptrtoint i8 addrspace(3)* %shared to i32
  %from = addrspacecast i8* %source to i8 addrspace(1)*
  %bytes = select i1 %exists, i32 {size}, i32 0
  call void asm sideeffect "{text}", "r,l,r,~{{memory}}"
    (i32 %to, i8 addrspace(1)* %from, i32 %bytes)
  ret void
}}
"""


def _wait(pending: str) -> str:
    return f"""
define internal void @onnxc.wait_copies_{pending}() alwaysinline {{
  call void asm sideeffect "cp.async.wait_group {pending};", "~{{memory}}"()
  ret void
}}
"""


def _matrix_load(*suffix: str) -> str:
    qualifier = ".trans" if suffix else ""
    before = [
        "%shared = addrspacecast i8* %generic to i8 addrspace(3)*",
        "%address = ptrtoint i8 addrspace(3)* %shared to i32",
    ]
    text = f"ldmatrix.sync.aligned.m8n8.x4{qualifier}.shared.b16 {{$0, $1, $2, $3}}, [$4];"
    call = f'"{text}", "=r,=r,=r,=r,r,~{{memory}}"(i32 %address)'
    return _warp_instruction(
        "_".join(["load_matrices", *suffix]), "i8* %generic", "i32", before, call
    )


def _mma(left: str, right: str) -> str:
    is_bytes = left in _BYTES
    total, held = ("i32", "r") if is_bytes else ("float", "f")
    fragments = ("a", 4, "i32"), ("b", 2, "i32"), ("c", 4, total)
    parameters = ", ".join(f"<{count} x {element}> %{name}" for name, count, element in fragments)
    registers = [
        (name, count, element, n) for name, count, element in fragments for n in range(count)
    ]
    before = [f"%{x}{n} = extractelement <{c} x {e}> %{x}, i32 {n}" for x, c, e, n in registers]
    operands = ", ".join(f"{element} %{name}{n}" for name, _, element, n in registers)
    if is_bytes:
        variant = f"m16n8k32.row.col.s32.{_BYTES[left]}.{_BYTES[right]}.s32"
    else:
        variant = f"m16n8k{8 if left == 'tf32' else 16}.row.col.f32.{left}.{right}.f32"
    text = f"mma.sync.aligned.{variant} {_MMA_OPERANDS};"
    constraints = ",".join([*[f"={held}"] * 4, *["r"] * 6, *[held] * 4])
    call = f'"{text}", "{constraints}"({operands})'
    return _warp_instruction(f"mma_{left}_{right}", parameters, total, before, call)


_VARIANTS: dict[str, Callable[..., str]] = {
    "copy_async": _copy,
    "wait_copies": _wait,
    "load_matrices": _matrix_load,
    "mma": _mma,
}
