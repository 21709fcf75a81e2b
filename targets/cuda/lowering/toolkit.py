"""NVIDIA's compilers: NVVM turns IR into PTX, and nvJitLink that into a cubin.

They may come from the `cuda` extra's wheels or from an installed CUDA toolkit.
"""

from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from onnxc.errors import TargetError

_LIBDEVICE = "nvvm/libdevice/libdevice.10.bc"
_HEADER = """\
target triple = "nvptx64-nvidia-cuda"
target datalayout = "e-p:64:64:64-i1:8:8-i8:8:8-i16:16:16-i32:32:32-i64:64:64-i128:128:128-\
f32:32:32-f64:64:64-v16:16:16-v32:32:32-v64:64:64-v128:128:128-n16:32:64"
!nvvmir.version = !{!9100}
!9100 = !{i32 2, i32 0}
"""


def _library(name: str) -> Any:
    return import_module(f"cuda.bindings.{name}")


@cache
def toolkit_version() -> tuple[object, ...]:
    try:
        return _library("nvvm").version(), _library("nvjitlink").version(), len(_libdevice())
    except (ImportError, RuntimeError) as error:
        raise TargetError(
            "compiling for CUDA needs NVIDIA's compilers: pip install 'onnxc[cuda]', or set"
            f" CUDA_HOME to a CUDA 13 toolkit ({error})"
        ) from None


@cache
def _libdevice() -> bytes:
    """Return the math library that came with the NVVM in use, wherever that was found."""
    nvvm = Path(import_module("cuda.pathfinder").load_nvidia_dynamic_lib("nvvm").abs_path).resolve()
    for folder in nvvm.parents:
        if (path := folder / _LIBDEVICE).is_file():
            return path.read_bytes()
    raise RuntimeError(f"there is no {_LIBDEVICE} beside {nvvm}")


def to_ptx(source: str, capability: int) -> bytes:
    nvvm, module = _library("nvvm"), (_HEADER + source).encode()
    # Without `-fma=0` any multiply and add may fuse. Kernels say `fma` where they mean it.
    options = [f"-arch=compute_{capability}", "-opt=3", "-fma=0"]
    program = nvvm.create_program()
    try:
        nvvm.add_module_to_program(program, module, len(module), "kernel")
        nvvm.lazy_add_module_to_program(program, _libdevice(), len(_libdevice()), "libdevice")
        nvvm.compile_program(program, len(options), options)
        ptx = bytearray(nvvm.get_compiled_result_size(program))
        nvvm.get_compiled_result(program, ptx)
    except nvvm.nvvmError as error:
        log = bytearray(nvvm.get_program_log_size(program))
        nvvm.get_program_log(program, log)
        error.add_note(log.decode())
        raise
    finally:
        nvvm.destroy_program(program)
    return bytes(ptx).rstrip(b"\0")


def assemble(ptx: bytes, capability: int) -> tuple[bytes, str]:
    """Return a cubin, and the assembler's report of registers and spills."""
    nvjitlink = _library("nvjitlink")
    options = [f"-arch=sm_{capability}", "-Xptxas=-v", "-verbose", "-no-cache"]
    linker = nvjitlink.create(len(options), options)
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, ptx, len(ptx), "kernel")
        nvjitlink.complete(linker)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, cubin)
        report = bytearray(nvjitlink.get_info_log_size(linker))
        nvjitlink.get_info_log(linker, report)
    finally:
        nvjitlink.destroy(linker)
    return bytes(cubin), report.decode().rstrip("\0")
