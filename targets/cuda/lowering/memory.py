"""The intrinsics that read and write a device's memory, global or shared.

Each access first calls `onnxc.check`, which is empty on a GPU and tests the bounds in the emulator.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types

from onnxc.codegen.language.intrinsics import COMMON, DTYPES
from onnxc.codegen.language.types import Buffer, Language, Site, Vector, literal
from onnxc.codegen.language.vectors import I8, I32, I64, stored_type
from onnxc.ir.dtypes import BOOL, UINT8, DType, is_float
from onnxc.targets.cuda.arch import WIDEST_ACCESS
from onnxc.targets.cuda.schedules.scatters import ATOMIC_OPS

LANGUAGE = Language(COMMON)
SHARED = -1
define = LANGUAGE.define


class Memory(Buffer):
    """The kernel's buffer of this number, or else a `SHARED` one with a `size` in elements."""

    def __init__(self, element: DType, number: int, size: int = 0) -> None:
        self.number, self.size = number, size
        super().__init__(element, f"{number}*{size}")


def address(site: Site, offset: Any, count: int, argument: int = 0) -> tuple[Any, int]:
    """Return a pointer to some elements of an argument, and its alignment."""
    builder, memory = site.builder, site.kinds[argument]
    width, pointer = memory.element.itemsize, builder.gep(site.arguments[argument], [offset])
    alignment = min(count * width, WIDEST_ACCESS)
    site.vectors.call(
        "onnxc.check",
        ir.VoidType(),
        builder.bitcast(pointer, I8.as_pointer()),
        I64(alignment),
        builder.mul(offset, I64(width)),
        I64(count * width),
        I64(memory.number),
        I64(memory.size * width),
    )
    return pointer, alignment


def _runs(site: Site, count: int, is_strided: bool) -> list[tuple[Any, int, int]]:
    """Return the pointer, the alignment and the length of each run that one instruction moves."""
    builder, start = site.builder, site.integer(1)
    offsets = [start]
    if is_strided:
        offsets = [builder.add(start, builder.mul(site.integer(2), I64(n))) for n in range(count)]
    return [
        (*address(site, offset, count // len(offsets)), count // len(offsets)) for offset in offsets
    ]


def _typed(site: Site, pointer: Any, length: int) -> Any:
    return site.builder.bitcast(pointer, ir.VectorType(pointer.type.pointee, length).as_pointer())


def _load(site: Site, is_strided: bool = False) -> Any:
    vectors: Any = site.vectors
    runs = _runs(site, site.result.lanes, is_strided)
    loaded = [site.builder.load(_typed(site, at, n), align=alignment) for at, alignment, n in runs]
    whole = (
        vectors.gathered([e for run in loaded for e in vectors.elements(run)])
        if is_strided
        else loaded[0]
    )
    return vectors.cast(whole, UINT8, BOOL) if site.result.element == BOOL else whole


def _store(site: Site, count: int, is_strided: bool = False) -> None:
    vectors: Any = site.widened(count)
    value = site.vector(-1, dtype := site.kinds[0].element, vectors)
    value = vectors.cast(value, BOOL, UINT8) if dtype == BOOL else value
    parts = [vectors.gathered([e]) for e in vectors.elements(value)] if is_strided else [value]
    for (at, alignment, length), part in zip(_runs(site, count, is_strided), parts):
        site.builder.store(part, _typed(site, at, length), align=alignment)


def _loaded(memory: Any, lanes: Any) -> Any:
    return literal(lanes) and Vector(memory.element, literal(lanes))


def _void(lanes: Any) -> Any:
    return literal(lanes) and types.none


define("load", lambda memory, at, lanes: _loaded(memory, lanes))(_load)
define("load_strided", lambda memory, at, stride, lanes: _loaded(memory, lanes))(
    lambda site: _load(site, is_strided=True)
)
define("store", lambda memory, at, lanes, value: _void(lanes))(
    lambda site: _store(site, literal(site.kinds[-2]))
)
define("store_strided", lambda memory, at, stride, lanes, value: _void(lanes))(
    lambda site: _store(site, literal(site.kinds[-2]), is_strided=True)
)
define(operator.getitem, lambda memory, at: Vector(memory.element, 1))(_load)
define(operator.setitem, lambda memory, at, value: types.none)(lambda site: _store(site, 1))


@define(
    "shared_array", lambda name, size, start: Memory(DTYPES[literal(name)], SHARED, literal(size))
)
def _shared_array(site: Site) -> Any:
    """`start` counts bytes from the start of the block's shared memory."""
    base = site.vectors.call("onnxc.shared_memory", I8.as_pointer())
    start = site.builder.gep(base, [site.integer(2)])
    return site.builder.bitcast(start, stored_type(site.result.element).as_pointer())


@define("copy_async", lambda shared, to, memory, at, lanes, exists: _void(lanes))
def _copy_async(site: Site) -> None:
    """Start to copy 4, 8 or 16 bytes to shared memory. Unless they `exist`, they are zeros.

    They have landed, for this thread alone, once it has committed them and waited for their group.
    """
    builder, count = site.builder, literal(site.kinds[4])
    exists = builder.icmp_unsigned("!=", site.integer(5), I64(0))
    target, size = address(site, site.integer(1), count)
    with builder.if_then(exists):
        address(site, site.integer(3), count, argument=2)
    source = builder.gep(site.arguments[2], [site.integer(3)])
    pointers = (builder.bitcast(pointer, I8.as_pointer()) for pointer in (target, source))
    site.vectors.call(f"onnxc.copy_async_{size}", ir.VoidType(), *pointers, exists)


@define("commit_copies", lambda: types.none)
def _commit_copies(site: Site) -> None:
    """Make a group of this thread's copies since the last one. It may be empty."""
    site.vectors.call("onnxc.commit_copies", ir.VoidType())


@define("wait_copies", lambda pending: types.none)
def _wait_copies(site: Site) -> None:
    """Wait for all this thread's groups of copies, except the `pending` latest."""
    site.vectors.call(f"onnxc.wait_copies_{literal(site.kinds[0])}", ir.VoidType())


@define("arrives_last", lambda counters, at, count: Vector(BOOL, 1))
def _arrives_last(site: Site) -> Any:
    """Count one of `count` arrivals. The last one clears the counter.

    It releases the stores that this block made before its last barrier, and acquires others'.
    """
    builder, vectors = site.builder, site.vectors
    pointer, _ = address(site, site.integer(1), 1)
    last = builder.trunc(builder.sub(site.integer(2), I64(1)), I32)
    earlier = vectors.call("onnxc.increment", I32, pointer, last)
    return vectors.spread(builder.icmp_unsigned("==", earlier, last))


def _define_atomic(op: str) -> None:
    @define(f"atomic_{op}", lambda memory, at, value: types.none)
    def _(site: Site) -> None:
        builder, dtype = site.builder, site.kinds[0].element
        pointer, _ = address(site, site.integer(1), 1)
        term, word = site.arguments[2], ir.IntType(8 * dtype.itemsize)
        if not is_float(dtype) and op != "mul":
            instruction = "u" + op if dtype.kind == "u" and op != "add" else op
            builder.atomic_rmw(instruction, pointer, builder.bitcast(term, word), "monotonic")
            return
        pointer = builder.bitcast(pointer, word.as_pointer())
        first, before = builder.load(pointer), builder.block
        attempt, done = builder.append_basic_block("attempt"), builder.append_basic_block("done")
        builder.branch(attempt)
        builder.position_at_end(attempt)
        old = builder.phi(word)
        new = site.vectors.apply(op, dtype, builder.bitcast(old, term.type), term)
        outcome = builder.cmpxchg(pointer, old, builder.bitcast(new, word), "monotonic")
        old.add_incoming(first, before)
        old.add_incoming(builder.extract_value(outcome, 0), attempt)
        builder.cbranch(builder.extract_value(outcome, 1), done, attempt)
        builder.position_at_end(done)


for _op in ATOMIC_OPS:
    _define_atomic(_op)
