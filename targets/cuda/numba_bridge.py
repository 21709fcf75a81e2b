"""All contact with numba-cuda, which turns a kernel's Python into NVVM IR, and that into PTX.

One of these calls is private, so the `cuda` extra pins its version.
"""

from numba import cuda, types
from numba.cuda.compiler import _compile_pyfunc_with_fixup
from numba.cuda.cudadrv import nvvm

from onnxc.targets.cpu.numba_types import VECTORS
from onnxc.targets.cuda.instructions import ThreadVectors
from onnxc.targets.cuda.intrinsics import namespace
from onnxc.targets.cuda.memory import Memory
from onnxc.targets.cuda.source import BlockFunction

_ANY_CAPABILITY = (7, 5)  # Numba wants one, but nothing that kernels use depends on it


def lower(function: BlockFunction) -> str:
    """Return a module that defines `i64 body(buffers..., sizes...)`."""
    scope = {**namespace(), "cuda": cuda, "__name__": __name__, "__builtins__": {"range": range}}
    exec(function.source, scope)
    buffers = (Memory(dtype, number) for number, dtype in enumerate(function.buffers))
    signature = types.int64(*buffers, *[types.int64] * function.sizes)
    token = VECTORS.set(ThreadVectors)
    try:
        library, _ = _compile_pyfunc_with_fixup(
            scope[function.name],
            signature,
            cc=_ANY_CAPABILITY,
            abi_info={"abi_name": "body"},
            forceinline=True,
        )
    finally:
        VECTORS.reset(token)
    [source] = library.llvm_strs
    return str(source)


def to_ptx(source: str, capability: int) -> bytes:
    return bytes(nvvm.compile_ir(source, arch=f"compute_{capability}", opt=3)).rstrip(b"\0")
