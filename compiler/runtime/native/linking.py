"""Link object code into this process: the runtime's own, and that of artifacts."""

import ctypes
import struct
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from onnxc.runtime.native.compiling import host_code
from onnxc.runtime.native.forking import after_fork
from onnxc.runtime.native.image import Image, LinkError, Target
from onnxc.runtime.native.systems import host
from onnxc.runtime.native.triples import family_of, host_triple, system_of

# The services define these, which the system's libraries lack.
_SUPPLIED = {"__extendhfsf2", "__truncsfhf2", *["getentropy", "fabsf"] * (host.NAME == "windows")}
_NUMPY_FUNCTIONS = {
    "PyArray_NewFromDescr": 94,
    "PyArray_EquivTypes": 182,
    "PyArray_SetBaseObject": 282,
}
_NUMPY_ARRAY_TYPE = 2
_SPIN_HINTS = {"x86_64": ("x86.sse2.pause", "", ""), "aarch64": ("aarch64.isb", "i32", "15")}
_loaded: dict[str, "Library"] = {}


class Library:
    """Linked code, in one piece of memory that lasts as long as this object does.

    It must define the `exports`. The functions that it calls are the `imports`, or the system's.
    """

    def __init__(
        self,
        objects: Iterable[bytes],
        exports: Iterable[str] = (),
        imports: Mapping[str, int] | None = None,
    ) -> None:
        image = Image(objects)
        if missing := set(exports) - image.symbols.keys():
            raise LinkError(f"it does not define {', '.join(sorted(missing))}")
        table = len(image.contents) + -len(image.contents) % 8
        self._memory = memory = host.zeroed_pages(table + 8 * len(image.table))
        self._start, self._symbols = int(memory.ctypes.data), image.symbols

        def address(target: Target) -> int:
            if isinstance(target, int):
                return self._start + target
            return (imports or {}).get(target) or _system_function(target)

        memory.data[: len(image.contents)] = image.contents
        entries = {table + 8 * entry: target for target, entry in image.table.items()}
        for position, target in (entries | image.pointers).items():
            struct.pack_into("<Q", memory.data, position, address(target))
        for position, entry, addend in image.table_uses:
            struct.pack_into("<i", memory.data, position, table + 8 * entry + addend - position)
        try:
            host.make_executable(self._start + image.code_start, memory.size - image.code_start)
        except OSError as error:
            raise LinkError(f"the system does not let it run: {error.strerror}") from error

    def __getitem__(self, name: str) -> int:
        return self._start + self._symbols[name]


@cache
def _system_function(name: str) -> int:
    if name in _SUPPLIED:
        return _services()[name]
    for library in *host.c_libraries(), ctypes.pythonapi:
        with suppress(AttributeError):
            return address_of(library[name])
    raise LinkError(f"this system has no function {name!r}")


def services_source(triple: str, *parts: str) -> str:
    """Return the LLVM IR of the services that need no Python, and of any other parts."""
    threads = "systems/windows" if system_of(triple) == "windows" else "systems/posix"
    names = threads, "job", "callers", "pool", "slots", "halves", *parts
    files = (Path(__file__).parent / f"{name}.ll" for name in names)
    return "\n".join([*(file.read_text("utf-8") for file in files), _relax(family_of(triple))])


def _relax(family: str) -> str:
    """Return the LLVM IR of what a thread calls while it spins."""
    name, kind, operand = _SPIN_HINTS[family]
    body = f"call void @llvm.{name}({kind} {operand})\n  ret void"
    return f"declare void @llvm.{name}({kind})\ndefine internal void @relax() {{\n  {body}\n}}\n"


def service(name: str) -> int:
    """Return the address of one of the runtime's functions."""
    return _services()[f"onnxc_{name}"]


def _services() -> Library:
    """Threads that race here all get the first one's library, and need no lock for that."""
    return _loaded.get("services") or _loaded.setdefault("services", _linked_services())


def _linked_services() -> Library:
    # Without a cache, optimizing would add to every start-up, and gain nanoseconds.
    library = extension(services_source(host_triple(), "python"), optimize=False)
    array_type = _numpy_table()[_NUMPY_ARRAY_TYPE]
    ctypes.c_void_p.from_address(library["onnxc_array_type"]).value = array_type
    after_fork(ctypes.CFUNCTYPE(None)(library["onnxc_forget_workers"]))
    return library


def extension(source: str, *, optimize: bool) -> Library:
    """Compile and link LLVM IR that may call Python's and NumPy's functions."""
    table = _numpy_table()
    imports = {name: table[number] for name, number in _NUMPY_FUNCTIONS.items()}
    library = Library([host_code(source, optimize=optimize)], imports=imports)
    # Workers, builtins and the destructors of outputs may run this code until the process ends.
    python_function("Py_IncRef", None, ctypes.py_object)(library)
    return library


def builtin(method: int) -> Callable[..., Any]:
    """Return the function that a `PyMethodDef` at this address describes."""
    new = python_function("PyCFunction_NewEx", ctypes.py_object, *[ctypes.c_void_p] * 3)
    function: Callable[..., Any] = new(method, None, None)
    return function


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def python_function(name: str, result: Any, *arguments: Any) -> Any:
    """Return a function of Python's C API, without changing the prototype that others share."""
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


def _numpy_table() -> Any:
    capsule = import_module("numpy._core._multiarray_umath")._ARRAY_API
    pointers = ctypes.POINTER(ctypes.c_void_p)
    unwrap = python_function("PyCapsule_GetPointer", pointers, ctypes.py_object, ctypes.c_char_p)
    return unwrap(capsule, None)
