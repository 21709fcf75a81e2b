"""Exchange tensors in device memory with other libraries, by the DLPack protocol."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from ctypes import c_char_p, c_int, c_int32, c_int64, c_uint32, c_uint64, c_void_p, py_object
from typing import Any

import numpy as np

from onnxc.errors import InputError
from onnxc.runtime.cuda.pool import Block
from onnxc.runtime.native import linking
from onnxc.runtime.tensors import LONGEST_AXIS, TensorInfo, dtype_named

CUDA_MEMORY, MANAGED_MEMORY = 2, 13
_VERSION = 1, 0
_NAMES = {False: b"dltensor", True: b"dltensor_versioned"}
# DLPack's code and bits, by NumPy's name for a type.
TYPES = {
    **{f"int{bits}": (0, bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits) for bits in (16, 32, 64)},
    "bfloat16": (4, 16),
    "bool": (6, 8),
    "float8_e4m3fn": (10, 8),
    "float8_e4m3fnuz": (11, 8),
    "float8_e5m2": (12, 8),
    "float8_e5m2fnuz": (13, 8),
    "float8_e8m0fnu": (14, 8),
}
_TYPE_NAMES = {element: name for name, element in TYPES.items()}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", c_int32 * 2),
        ("rank", c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(c_int64)),
        ("strides", ctypes.POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Managed(ctypes.Structure):
    _fields_ = (("tensor", _Tensor), ("owner", c_void_p), ("deleter", c_void_p))


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", c_uint32 * 2),
        ("owner", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


_is_named = linking.python_function("PyCapsule_IsValid", c_int, py_object, c_char_p)
_contents = linking.python_function("PyCapsule_GetPointer", c_void_p, py_object, c_char_p)


def _described(capsule: Any) -> _Tensor:
    is_versioned = bool(_is_named(capsule, _NAMES[True]))
    address = _contents(capsule, _NAMES[is_versioned])
    if not is_versioned:
        return _Managed.from_address(address).tensor  # type: ignore[no-any-return]
    managed = _Versioned.from_address(address)
    if managed.version[0] != _VERSION[0]:
        raise BufferError(f"it is of DLPack version {managed.version[0]}")
    return managed.tensor  # type: ignore[no-any-return]


def is_on_gpu(given: Any) -> bool:
    if type(given) is np.ndarray or not hasattr(given, "__dlpack_device__"):
        return False
    return given.__dlpack_device__()[0] in (CUDA_MEMORY, MANAGED_MEMORY)


def borrowed(given: Any, expected: TensorInfo, ordinal: int, stream: int) -> DeviceTensor:
    """Return another library's tensor, ready for work on `stream`."""
    if (own := given.__dlpack_device__()[1]) != ordinal:
        raise _refusal(expected, f"a tensor on GPU {own}, and the model is on GPU {ordinal}")
    try:
        try:
            capsule = given.__dlpack__(stream=stream, max_version=_VERSION)
        except TypeError:  # a library from before there were versions
            capsule = given.__dlpack__(stream=stream)
        return from_capsule(capsule, ordinal, is_shared=False)
    except (BufferError, RuntimeError) as error:
        raise _refusal(expected, f"a tensor that cannot be shared ({error})") from error


def gpu_of(capsule: Any) -> int | None:
    """Return the number of the GPU that a capsule's tensor is on, if it is on one."""
    kind, ordinal = _described(capsule).device
    return ordinal if kind in (CUDA_MEMORY, MANAGED_MEMORY) else None


def from_capsule(capsule: Any, ordinal: int, is_shared: bool = True) -> DeviceTensor:
    """The capsule is never marked as used, so its own destructor gives the tensor back."""
    tensor = _described(capsule)
    shape = tuple(tensor.shape[: tensor.rank]) if tensor.rank else ()
    if (name := _TYPE_NAMES.get((tensor.code, tensor.bits))) is None or tensor.lanes != 1:
        raise BufferError(f"its type is unknown: DLPack's {tensor.code}, of {tensor.bits} bits")
    if tensor.strides and 0 not in shape:
        pairs = zip(shape, tensor.strides[: tensor.rank], _row_major(shape))
        if any(size > 1 and stride != wanted for size, stride, wanted in pairs):
            raise BufferError("it is not contiguous")
    address, identity = (tensor.data or 0) + tensor.byte_offset, (CUDA_MEMORY, ordinal)
    return DeviceTensor(address, dtype_named(name), shape, identity, capsule, is_shared)


def fitted(tensor: DeviceTensor, expected: TensorInfo) -> DeviceTensor:
    """Return a tensor as the input that is expected. On a device, nothing is converted."""
    if tensor.dtype != expected.dtype:
        raise _refusal(expected, f"{tensor.dtype} on a GPU, where it is not converted")
    if tensor.shape and not expected.shape and math.prod(tensor.shape) == 1:  # as on the host
        return DeviceTensor(
            tensor.address, tensor.dtype, (), tensor.identity, tensor, tensor.is_shared
        )
    fits = len(tensor.shape) == len(expected.shape)
    for size, wanted in zip(tensor.shape, expected.shape):
        fits &= size == wanted if isinstance(wanted, int) else size <= LONGEST_AXIS
    if not fits:
        raise _refusal(expected, f"{tensor.dtype}{list(tensor.shape)}")
    return tensor


def _refusal(expected: TensorInfo, got: str) -> InputError:
    return InputError(f"input {expected.name!r}: expected {expected}, got {got}")


def _row_major(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


class DeviceTensor:
    """A row-major tensor in a GPU's memory, for `torch.from_dlpack` or `cupy.from_dlpack`.

    Its memory lasts as long as `owner` does. If it `is_shared`, then another library can reach it,
    and may have work for it on the default stream.
    """

    def __init__(
        self,
        address: int,
        dtype: np.dtype[Any],
        shape: tuple[int, ...],
        identity: tuple[int, int] | None,
        owner: object = None,
        is_shared: bool = False,
    ) -> None:
        self.address, self.dtype, self.shape, self.identity = address, dtype, shape, identity
        self._owner, self.is_shared = owner, is_shared

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def share(self) -> int:
        """Return the address, for another library to use."""
        self.is_shared = True
        if isinstance(self._owner, Block):
            self._owner.share()
        return self.address

    def __repr__(self) -> str:
        place = f"GPU {self.identity[1]}" if self.identity else "the emulator"
        return f"<{self.dtype}{list(self.shape)} on {place}>"

    def __dlpack_device__(self) -> tuple[int, int]:
        assert self.identity
        return self.identity

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """The call that made this waited for it, so it is ready on any stream.

        A consumer may release the tensor from any thread, even while an exception is raised, and
        Python callbacks cannot bear that. So NumPy makes the capsule, of a stand-in array that
        keeps this object alive, and then the capsule is pointed at the device.
        """
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("the tensor can be shared on its own GPU, but not copied")
        if (element := TYPES.get(self.dtype.name)) is None:
            raise BufferError(f"DLPack cannot describe {self.dtype}")
        stand_in = np.asarray(_StandIn(self, self.share()))
        is_versioned = max_version is not None and max_version >= _VERSION
        capsule = stand_in.__dlpack__(**({"max_version": _VERSION} if is_versioned else {}))  # type: ignore[arg-type]
        tensor = _described(capsule)
        tensor.device[:] = self.__dlpack_device__()
        tensor.code, tensor.bits = element
        return capsule


class _StandIn:
    """Describes a tensor to NumPy, which never reads the data."""

    def __init__(self, tensor: DeviceTensor, address: int) -> None:
        self._tensor = tensor
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "shape": tensor.shape,
            "typestr": f"=u{tensor.dtype.itemsize}",
        }
