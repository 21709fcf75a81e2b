"""Lower a kernel to the IR that both NVVM and the emulator start from."""

from numba import types

from onnxc.codegen.language import numba_bridge
from onnxc.ir.dtypes import INT32
from onnxc.runtime.cuda.device import COUNTERS
from onnxc.targets.cuda.lowering.instructions import ThreadVectors
from onnxc.targets.cuda.lowering.intrinsics import LANGUAGE
from onnxc.targets.cuda.lowering.memory import SHARED, Memory
from onnxc.targets.cuda.schedules.source import BlockFunction


def lower(function: BlockFunction) -> str:
    """Return a module that defines `i64 body(buffers..., sizes...)`."""
    buffers = (Memory(dtype, number) for number, dtype in enumerate(function.buffers))
    parameters = (*buffers, *[types.int64] * function.sizes)
    parameters += (Memory(INT32, SHARED, COUNTERS),) * function.has_counters  # of a known size
    module = numba_bridge.lower(function, parameters, LANGUAGE, ThreadVectors)
    return "\n".join(map(str, module.functions))
