"""Compiled code only moves numbers, so every other value is a tensor of handles into a table.

    a tensor of strings   a handle for each; equal strings have equal handles, and "" has 0
    a sequence            a vector with a handle for each item
    an optional           the same, of length 0 or 1
    a map                 one handle

Strings are numbered apart from the rest. The model's own come first, so their handles are known at
compile time.
"""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from functools import cache, partial
from typing import Any

import numpy as np

from onnxc.runtime.strings.table import StringTable
from onnxc.runtime.tensors import (
    HANDLE,
    MAPS,
    OPTIONAL,
    STRING,
    Array,
    TensorInfo,
    containers,
    is_numeric,
)


class Table:
    """The strings and the objects of one call. Native code is only linked if it meets strings."""

    def __init__(self, strings: Sequence[str]) -> None:
        self.constants = np.array(strings, STRING)
        self.objects: list[Any] = []
        self._native_constants = cache(partial(StringTable.of, self.constants))
        self._strings: StringTable | None = None

    def sibling(self) -> Table:
        """Return an empty table that shares the model's own strings with this one."""
        other = copy(self)
        other.objects, other._strings = [], None
        return other

    @property
    def strings(self) -> StringTable:
        self._strings = self._strings or StringTable(self._native_constants())
        return self._strings

    def encode(self, value: Any, info: TensorInfo) -> Any:
        if is_numeric(info):
            return value
        if not containers(info):
            return self.strings.encode(np.asarray(value, order="C"))
        start, container = len(self.objects), containers(info)[0]
        if container in MAPS:
            self.objects.append(value)
            return np.array(start, HANDLE)
        if value is not None:
            self.objects += [value] if container == OPTIONAL else value
        return np.arange(start, len(self.objects), dtype=HANDLE)

    def decode(self, handles: Array, info: TensorInfo) -> Any:
        if is_numeric(info):
            return handles
        if not containers(info):
            return self.decode_strings(handles)
        items = [self.objects[handle] for handle in handles.ravel().tolist()]
        if containers(info)[0] in (*MAPS, OPTIONAL):
            return items[0] if items else None
        return items

    def decode_strings(self, handles: Array) -> Array:
        try:  # most are class labels, which need no new objects
            return self.constants[handles] if handles.ndim else self.constants[handles, ...]
        except IndexError:
            return self.strings.decode(handles)
