"""`OrtValue`: a tensor, or another value that a run returned."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxc.errors import InputError, UnsupportedError
from onnxc.ort.exceptions import also
from onnxc.ort.memory import gpus, host
from onnxc.ort.memory.gpus import Tensor
from onnxc.runtime.cuda import dlpack
from onnxc.runtime.cuda.device import CUDA
from onnxc.runtime.cuda.dlpack import DeviceTensor
from onnxc.runtime.executable import device_number
from onnxc.runtime.tensors import STRING, Array, TensorInfo, dtype_named, onnx_type

# NumPy's names for ONNX's element types, from 1 on. A session for an artifact has no onnx to ask.
_ELEMENT_TYPES = (
    *("float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "object", "bool"),
    *("float16", "float64", "uint32", "uint64", "complex64", "complex128", "bfloat16"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "uint4", "int4"),
    *("float4_e2m1fn", "float8_e8m0fnu", "uint2", "int2"),
)
_PACKED = ("uint4", "int4", "float4_e2m1fn", "uint2", "int2")


@dataclass(frozen=True)
class OrtDevice:
    """A GPU, or else the host."""

    _gpu: int | None = None

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        return OrtDevice(gpu_named(ort_device_name, device_id))

    def device_id(self) -> int:
        return self._gpu or 0

    def device_type(self) -> int:
        return int(self._gpu is not None)


class OrtValue:
    """A tensor shares the memory of what it was made from, unless it was sent to a GPU."""

    def __init__(self, contents: Any, info: TensorInfo | None = None) -> None:
        """`info` gives the type of a sequence, a map or an absent value."""
        self._contents = contents
        self._info = info if info and not self.is_tensor() else TensorInfo("", contents.dtype, ())

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        array, gpu = np.asarray(numpy_obj, order="C"), gpu_named(device_type, device_id)
        require_numeric(array.dtype, gpu)
        return cls(gpus.moved(array, gpu))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> OrtValue:
        """Reinterpret the array's bits."""
        dtype = memory_dtype(onnx_element_type)
        if dtype.itemsize != data.itemsize:
            raise misuse(f"an array of {data.dtype} cannot be read as {dtype}")
        return cls(np.asarray(data, order="C").view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        dtype, gpu = _dtype(element_type), gpu_named(device_type, device_id)
        require_numeric(dtype, gpu)
        if gpu is None:
            return cls(np.zeros(shape, dtype))
        with gpus.storage(gpu) as storage:
            return cls(storage.zeros(checked_shape(shape), dtype))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        """Take a tensor, or its capsule."""
        capsule = data.__dlpack__() if hasattr(data, "__dlpack__") else data
        try:
            gpu = dlpack.gpu_of(capsule)
            return cls(
                host.from_dlpack(capsule) if gpu is None else dlpack.from_capsule(capsule, gpu)
            )
        except (BufferError, RuntimeError, ValueError) as error:
            raise misuse(f"expected a row-major tensor on the host or a GPU: {error}") from error

    @property
    def _tensor(self) -> Tensor:
        if not self.is_tensor():
            raise misuse(f"the OrtValue holds no tensor: its type is {self.data_type()}")
        tensor: Tensor = self._contents
        return tensor

    def numpy(self) -> Array:
        """Of a tensor on a GPU, this is a copy."""
        array: Array = gpus.moved(self._tensor, None)
        return array

    def shape(self) -> list[int]:
        return list(self._tensor.shape)

    def data_type(self) -> str:
        return onnx_type(self._info)

    def element_type(self) -> int:
        dtype = STRING if self._info.dtype.kind in "SU" else self._info.dtype
        return _ELEMENT_TYPES.index(dtype.name) + 1

    def data_ptr(self) -> int:
        tensor = self._tensor
        if tensor.dtype.name in _PACKED:
            raise _no_shared_layout(tensor.dtype)
        return tensor.share() if isinstance(tensor, DeviceTensor) else int(tensor.ctypes.data)

    def tensor_size_in_bytes(self) -> int:
        return self._tensor.nbytes

    def device_name(self) -> str:
        return "cuda" if isinstance(self._contents, DeviceTensor) else "cpu"

    def has_value(self) -> bool:
        return self._contents is not None

    def is_tensor(self) -> bool:
        return isinstance(self._contents, np.ndarray | DeviceTensor)

    def is_tensor_sequence(self) -> bool:
        return self.has_value() and "seq(tensor" in self.data_type()

    def is_sparse_tensor(self) -> bool:
        return False

    def update_inplace(self, data: Array | OrtValue) -> None:
        target = self._tensor
        source = data._tensor if isinstance(data, OrtValue) else np.asarray(data)
        if (target.dtype, target.nbytes) != (source.dtype, source.nbytes):
            raise misfit("the OrtValue", target, source)
        gpus.fill([(target, source)])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **request: Any) -> Any:
        if isinstance(tensor := self._tensor, DeviceTensor):
            return tensor.__dlpack__(**request)
        return host.to_dlpack(tensor, **request)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._contents.__dlpack_device__() if self.device_name() == "cuda" else host.HOST

    def _get_c_value(self) -> OrtValue:
        """torch.onnx takes its DLPack capsules from ONNX Runtime's inner object."""
        return self


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: None = None) -> None:
    for source, target in zip(src, dst, strict=True):
        target.update_inplace(source)


def misuse(message: str) -> Exception:
    """ONNX Runtime raises a `RuntimeError` for what is wrong with a value or a binding."""
    return also(InputError(message), RuntimeError)


def misfit(subject: str, target: Tensor, source: Tensor) -> Exception:
    kinds = (f"{x.dtype}{list(x.shape)}" for x in (target, source))
    return misuse(f"{subject} is {', so it cannot hold '.join(kinds)}")


def gpu_named(device_type: str, device_id: int) -> int | None:
    """Return a GPU's number, or None for the host."""
    if device_type.lower() == "cpu":
        return None
    if device_type.lower() not in ("cuda", "gpu"):
        refusal = UnsupportedError(f"a value cannot be in {device_type} memory: use cpu or cuda")
        raise also(refusal, RuntimeError)
    try:
        return device_number(device_id, CUDA)
    except InputError as error:
        raise also(error, RuntimeError) from None


def require_numeric(dtype: np.dtype[Any], gpu: int | None) -> None:
    if gpu is not None and dtype.kind in "OSU":
        raise misuse("a tensor of strings cannot be on a GPU")


def checked_shape(shape: Sequence[int]) -> tuple[int, ...]:
    if min(sizes := tuple(map(operator.index, shape)), default=0) < 0:
        raise misuse(f"a tensor cannot have the shape {list(sizes)}")
    return sizes


def memory_dtype(element: Any) -> np.dtype[Any]:
    """Return a type that lies in memory as it does for ONNX Runtime."""
    dtype = _dtype(element)
    if dtype.name in _PACKED or dtype.kind in "OSU":
        raise _no_shared_layout(dtype)
    return dtype


def _no_shared_layout(dtype: np.dtype[Any]) -> Exception:
    text = f"onnxc stores {dtype} unlike ONNX Runtime, so it cannot share raw memory: use an array"
    return also(UnsupportedError(text), RuntimeError)


def _dtype(element: Any) -> np.dtype[Any]:
    """An integer is one of ONNX's element types."""
    if not isinstance(element, int):
        dtype: np.dtype[Any] = np.dtype(element)
        return dtype
    if not 1 <= element <= len(_ELEMENT_TYPES):
        raise misuse(f"unknown element type {element}")
    return dtype_named(_ELEMENT_TYPES[element - 1])
