"""Extensions of Python that are written in LLVM IR, and compiled when a model first needs them."""

import ctypes
from collections.abc import Callable
from typing import Any

from onnxc.runtime.native import linking
from onnxc.runtime.native.compiling import host_code


def extension(source: str, *, optimize: bool) -> linking.Library:
    """Link code that may call Python's and NumPy's functions. It lasts until the process ends."""
    table = linking._numpy_table()
    imports = {name: table[n] for name, n in linking._NUMPY_FUNCTIONS.items()}
    library = linking.Library([host_code(source, optimize=optimize)], imports=imports)
    linking.python_function("Py_IncRef", None, ctypes.py_object)(library)
    return library


def builtin(method: int) -> Callable[..., Any]:
    """Return the function that a `PyMethodDef` at this address describes."""
    new = linking.python_function("PyCFunction_NewEx", ctypes.py_object, *[ctypes.c_void_p] * 3)
    function: Callable[..., Any] = new(method, None, None)
    return function
