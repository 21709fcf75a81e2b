"""The table that gives each string a handle. `table.ll` and `arrays.ll` do the work."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from ctypes import c_int64, c_void_p, py_object
from functools import cache, partial
from pathlib import Path

import numpy as np

from onnxc.runtime.native.linking import Library, builtin, extension
from onnxc.runtime.tensors import HANDLE, STRING, Array

_SEED = int.from_bytes(os.urandom(7))  # so that nobody can choose inputs that collide


class _Facts(ctypes.Structure):
    _fields_ = (("header_size", c_int64), ("array_type", py_object), ("handle_dtype", py_object))


class _Table(ctypes.Structure):
    _fields_ = (
        ("parent", c_void_p),
        *((name, c_int64) for name in ("inherited", "seed", "entries", "count")),
        ("private", c_int64 * 6),
        ("is_exhausted", c_int64),
    )


def library_source() -> str:
    files = (Path(__file__).with_name(f"{name}.ll") for name in ("table", "arrays", "operators"))
    return "\n".join(file.read_text("utf-8") for file in files)


@cache
def library() -> Library:
    """Only a model that reads strings needs this, so it is not among the runtime's services."""
    linked = extension(library_source(), optimize=True)
    facts = _Facts.from_address(linked["onnxc_facts"])
    facts.header_size, facts.array_type = object.__basicsize__, np.ndarray
    facts.handle_dtype = HANDLE
    return linked


class StringTable:
    """Distinct strings, numbered in the order that they come, after those of the `parent`.

    A parent has no parent of its own and gets no more strings, so that threads can share it.
    `encode_marked(is_text, *values)` is the builtin `encode`, and `clear()` forgets the strings.
    """

    def __init__(self, parent: StringTable | None = None) -> None:
        self._parent, self._fields = parent, _Table(seed=_SEED)
        self.address: int = ctypes.addressof(self._fields)
        if parent and parent._fields.count:
            self._fields.parent, self._fields.inherited = parent.address, parent._fields.count
        self.encode_marked, self._decode, self.clear = (
            partial(builtin(library()[f"onnxc_{name}"]), self.address)
            for name in ("encode", "decode", "clear")
        )

    @staticmethod
    def of(strings: Sequence[str] | Array) -> StringTable:
        table = StringTable()
        table.encode(np.array(strings, STRING))
        return table

    def encode(self, strings: Array) -> Array:
        """Return the handles of a row-major array of `str`."""
        encoded: list[Array] = self.encode_marked(b"\1", strings)
        self.check_memory()
        return encoded[0]

    def decode(self, handles: Array) -> Array:
        strings: Array = self._decode(
            np.require(handles, HANDLE, ["C", "A"]), np.empty(handles.shape, STRING)
        )
        return strings

    def check_memory(self) -> None:
        if self._fields.is_exhausted:
            raise MemoryError("there is not enough memory for the model's strings")

    def __del__(self) -> None:
        if any(self._fields.private):  # it has memory
            self.clear()
