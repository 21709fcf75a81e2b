"""Arrays over memory that belongs to others: at an address, or through DLPack."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxc.runtime.cuda.dlpack import TYPES
from onnxc.runtime.tensors import Array, dtype_named

HOST = 1, 0  # DLPack's device type and number

_UNSIGNED = 1
# DLPack's codes for the types that NumPy cannot exchange. They pass through it as unsigned.
_NARROW_CODES = {name: code for name, (code, _) in TYPES.items() if not hasattr(np, name)}
_CODE_OFFSET = 20  # in a DLTensor, after the address, the device and the rank
_contents = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def array_at(
    address: int, dtype: np.dtype[Any], shape: Sequence[int], owner: object = None
) -> Array:
    """Return a writable row-major array, which keeps `owner` alive."""
    memory = (ctypes.c_byte * (math.prod(shape) * dtype.itemsize)).from_address(address)
    memory.owner = owner  # type: ignore[attr-defined]
    return np.frombuffer(memoryview(memory), dtype).reshape(shape)


def to_dlpack(array: Array, **request: Any) -> Any:
    if array.dtype.name not in _NARROW_CODES:
        return array.__dlpack__(**request)
    capsule = array.view(f"u{array.itemsize}").__dlpack__(copy=request.get("copy"))
    _type_code(capsule).value = _NARROW_CODES[array.dtype.name]
    return capsule


def from_dlpack(capsule: Any) -> Array:
    """Take over a capsule of a row-major tensor in the host's memory."""
    code = _type_code(capsule)
    narrow = next((name for name, known in _NARROW_CODES.items() if known == code.value), None)
    if narrow:
        code.value = _UNSIGNED
    shared = np.from_dlpack(_Producer(capsule))
    if not shared.flags.c_contiguous:
        raise BufferError("it is not contiguous")
    # NumPy's own array is read-only, since such a capsule does not say whether it may be written.
    dtype = dtype_named(narrow) if narrow else shared.dtype
    return array_at(shared.ctypes.data, dtype, shared.shape, shared)


class _Producer:
    """NumPy takes only an object that makes a capsule."""

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **request: Any) -> Any:
        return self._capsule


def _type_code(capsule: Any) -> ctypes.c_uint8:
    return ctypes.c_uint8.from_address(_contents(capsule, b"dltensor") + _CODE_OFFSET)
