"""Turn a kernel's Python into LLVM IR. These calls are private to Numba, so they stay here.

Left to itself Numba would optimize for the host, and link the result into this process.
"""

from typing import Any

from numba import types
from numba.core import codegen, compiler, registry

from onnxc.codegen.kernel import Function
from onnxc.targets.cpu.arch import Arch
from onnxc.targets.cpu.intrinsics import NAMESPACE
from onnxc.targets.cpu.numba_types import VECTORS, Buffer
from onnxc.targets.cpu.vectors import Vectors


class _Collector(codegen.JITCodeLibrary):  # type: ignore[misc]
    def add_ir_module(self, module: Any) -> None:
        self.text = str(module)


def lower(function: Function, arch: Arch) -> str:
    """Return a module that defines the function's symbol, as the runtime calls it."""
    scope = {**NAMESPACE, "__name__": __name__, "__builtins__": {"range": range}}
    exec(function.source, scope)
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.no_rewrites = flags.noalias = flags.forceinline = True
    flags.error_model = "numpy"  # division by zero gives zero
    arguments = (*map(Buffer, function.buffers), *[types.int64] * (function.sizes + 2))
    typing, target = registry.cpu_target.typing_context, registry.cpu_target.target_context
    library = _Collector(target.codegen(), function.name)
    token = VECTORS.set(lambda builder, lanes: Vectors(builder, arch, lanes))
    try:
        result = compiler.compile_extra(
            typing, target, scope[function.name], arguments, types.int64, flags, {}, library=library
        )
    finally:
        VECTORS.reset(token)
    return library.text.replace(result.fndesc.mangled_name, "body") + _entry(function)


def _entry(function: Function) -> str:
    """Unpack the arguments, as `Kernel` describes them, for Numba's calling convention."""
    buffers, count = len(function.buffers), len(function.buffers) + function.sizes
    lines = ["%result = alloca i64", "%exception = alloca ptr"]
    for n in range(count + 1):
        lines.append(f"%at{n} = getelementptr i64, ptr %arguments, i64 {n}")
        lines.append(f"%word{n} = load {'ptr' if n < buffers else 'i64'}, ptr %at{n}")
    lines.append(f"%own = mul i64 %word{count}, %worker")
    words = [f"{'ptr' if n < buffers else 'i64'} %word{n}" for n in range(count)]
    for n in range(buffers - function.scratch, buffers):
        lines.append(f"%scratch{n} = getelementptr i8, ptr %word{n}, i64 %own")
        words[n] = f"ptr %scratch{n}"
    arguments = ", ".join(["ptr %result", "ptr %exception", *words, "i64 %first", "i64 %last"])
    lines += [f"call i32 @body({arguments})", "%fault = load i64, ptr %result"]
    lines += ["%status = trunc i64 %fault to i32", "ret i32 %status"]
    head = f"define i32 @{function.symbol}(ptr %arguments, i64 %first, i64 %last, i64 %worker)"
    return "\n  ".join([f"\n{head} {{", *lines]) + "\n}\n"
