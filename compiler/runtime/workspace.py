"""What one running call needs for itself. A model keeps one for each call that ran at once."""

import ctypes
from collections.abc import Callable
from ctypes import addressof, c_int64, c_void_p
from functools import cache, partial
from typing import Any

from onnxc.runtime import abi
from onnxc.runtime.artifact import Artifact
from onnxc.runtime.native import linking, system

_SLOT_WORDS = 4
_METH_FASTCALL = 0x80


class _Port(ctypes.Structure):
    _fields_ = (("dtype", ctypes.py_object), ("rank", c_int64))


class _Binding(ctypes.Structure):
    """The first argument of `onnxc_invoke`, in `python.ll`."""

    _fields_ = (
        *((name, c_void_p) for name in ("call", "entry", "weights")),
        *((name, c_int64) for name in ("input_count", "output_count")),
        *((name, c_void_p) for name in ("ports", "tensors", "slots")),
        *((name, c_int64) for name in ("slot_count", "header_size")),
        ("private", c_int64 * 3),
    )


class _Method(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


@cache
def _invoke_method() -> _Method:
    return _Method(b"invoke", linking.service("invoke"), _METH_FASTCALL, None)


class Workspace:
    """`invoke(*inputs)` returns the list of outputs, or else a status."""

    def __init__(
        self, artifact: Artifact, library: linking.Library, threads: int, draws: c_int64
    ) -> None:
        system.keep_freed_pages()
        tensors = (*artifact.inputs, *artifact.outputs)
        self._ports = (_Port * len(tensors))(*(_Port(x.dtype, len(x.shape)) for x in tensors))
        self._shapes = [(c_int64 * len(x.shape))() for x in tensors]
        blanks = (abi.Tensor(None, addressof(shape)) for shape in self._shapes)
        self._tensors = (abi.Tensor * len(tensors))(*blanks)
        words = ctypes.sizeof(_Binding) // 8 + _SLOT_WORDS * artifact.slots
        self._memory = (c_int64 * words)()
        slots = addressof(self._memory) + ctypes.sizeof(_Binding)
        services = {
            name: linking.service(name) for name in ("reserve", "parallel_for", "cancelled")
        }
        self.call = abi.Call(
            abi.SERVICES_VERSION, threads, state=slots, draws=addressof(draws), **services
        )
        self.call.cores = max(threads, system.default_threads())
        _Binding.from_buffer(self._memory).__init__(  # type: ignore[misc]
            addressof(self.call),
            library[abi.ENTRY],
            artifact.weights.ctypes.data,
            len(artifact.inputs),
            len(artifact.outputs),
            addressof(self._ports),
            addressof(self._tensors),
            slots,
            artifact.slots,
            object.__basicsize__,
        )
        trim = ctypes.PYFUNCTYPE(None, c_void_p, c_int64)(linking.service("trim"))
        self._keeps = artifact, library, draws, _invoke_method()
        self._trim = partial(trim, slots, artifact.slots)
        new_function = linking.python_function(
            "PyCFunction_NewEx", ctypes.py_object, c_void_p, ctypes.py_object, c_void_p
        )
        self.invoke: Callable[..., Any] = new_function(
            addressof(_invoke_method()), addressof(self._memory), None
        )

    def __del__(self) -> None:
        self._trim()
        self._trim()  # nothing was asked for since the first, so this frees every slot
