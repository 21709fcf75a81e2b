"""The `python_step` service of a model that has native operators on strings."""

import ctypes
from collections.abc import Sequence
from functools import cache

from onnxc.runtime.native.compiling import host_code
from onnxc.runtime.native.linking import Library
from onnxc.runtime.strings.operators import NativeCall, Words
from onnxc.runtime.strings.table import StringTable, library

# A service has no argument for its own state, so each links a copy of this closure.
_CLOSURE = """
@captured = global { ptr, ptr } zeroinitializer ; a function, and its first argument

define i32 @closure(ptr %call, i64 %number, ptr %inputs, ptr %outputs) {
  %both = load { ptr, ptr }, ptr @captured
  %function = extractvalue { ptr, ptr } %both, 0
  %state = extractvalue { ptr, ptr } %both, 1
  %stop = call i32 %function(ptr %state, ptr %call, i64 %number, ptr %inputs, ptr %outputs)
  ret i32 %stop
}
"""


@cache
def _closure_code() -> bytes:
    return host_code(_CLOSURE)


class NativeService:
    """It runs without the GIL, and passes the steps that are None on to another service."""

    def __init__(self, table: StringTable, steps: Sequence[NativeCall | None], other: int) -> None:
        listed = Words(*(word for step in steps for word in step or (0, 0, 0, 0)))
        self._state, self._closure = Words(table, listed, other), Library([_closure_code()])
        captured = (ctypes.c_void_p * 2).from_address(self._closure["captured"])
        captured[:] = [library()["onnxc_step"], self._state.address]
        self.address = self._closure["closure"]
