"""What a kernel's source may call, beyond the arithmetic that it has in common with the CPU's."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

from llvmlite import ir
from numba import types

from onnxc.codegen.language.types import Site, Vector, literal
from onnxc.codegen.language.vectors import I8, I32, I64, element_type
from onnxc.ir.dtypes import BOOL, FLOAT32, INT32, DType, is_float
from onnxc.targets.cuda.lowering.memory import LANGUAGE, address, define

__all__ = ["LANGUAGE"]


def _define_register(name: str, register: str) -> None:
    @define(name, lambda: types.int64)
    def _(site: Site) -> Any:
        return site.builder.zext(site.vectors.call(f"llvm.nvvm.read.ptx.sreg.{register}", I32), I64)


_define_register("thread_index", "tid.x")
_define_register("block_index", "ctaid.x")


@define("barrier", lambda: types.none)
def _barrier(site: Site) -> None:
    site.vectors.call("llvm.nvvm.barrier0", ir.VoidType())


def _define_hint(name: str) -> None:
    """It is the last statement of a loop, and `linking.py` turns it into that loop's metadata."""
    define(name, lambda: types.none)(lambda site: site.vectors.call(f"onnxc.{name}", ir.VoidType()))


_define_hint("unroll")
_define_hint("keep_rolled")


def _define_division(name: str, instruction: str, bits: int) -> None:
    """Both operands fit an unsigned integer of this many bits. Dividing by zero gives zero."""

    @define(f"{name}{bits}", lambda dividend, divisor: types.int64)
    def _(site: Site) -> Any:
        builder, word = site.builder, ir.IntType(bits)
        dividend, divisor = (builder.trunc(site.integer(n), word) for n in range(2))
        is_zero = builder.icmp_unsigned("==", divisor, word(0))
        result = getattr(builder, instruction)(dividend, builder.select(is_zero, word(1), divisor))
        return builder.zext(builder.select(is_zero, word(0), result), I64)


for _bits in 32, 64:
    _define_division("div", "udiv", _bits)
    _define_division("mod", "urem", _bits)


@define("part", lambda x, number, lanes: literal(lanes) and Vector(x.element, literal(lanes)))
def _part(site: Site) -> Any:
    """Return the nth run of lanes. Registers have no addresses, so this selects among them all."""
    builder, whole, count = site.builder, site.arguments[0], site.result.lanes
    starts = range(0, whole.type.count, count)
    if (fixed := literal(site.kinds[1])) is not None:
        starts = starts[fixed : fixed + 1]
    result, *others = (site.vectors.shuffle(whole, whole, range(n, n + count)) for n in starts)
    for number, other in enumerate(others, 1):
        result = builder.select(
            builder.icmp_signed("==", site.integer(1), I64(number)), other, result
        )
    return result


@define("every", lambda x, first, stride: Vector(x.element, x.lanes // literal(stride)))
def _every(site: Site) -> Any:
    whole, (first, stride) = site.arguments[0], map(literal, site.kinds[1:])
    return site.vectors.shuffle(whole, whole, range(first, whole.type.count, stride))


@define("with_part", lambda x, number, value: x)
def _with_part(site: Site) -> Any:
    builder, vectors = site.builder, site.vectors
    whole, _, value = site.arguments
    count, lanes = value.type.count, range(vectors.lanes)
    repeated = vectors.shuffle(value, value, [lane % count for lane in lanes])
    numbers = vectors.of(I64)([I64(lane // count) for lane in lanes])
    return builder.select(
        builder.icmp_signed("==", numbers, vectors.spread(site.integer(1))), repeated, whole
    )


@define("joined", lambda *parts: Vector(parts[0].element, sum(x.lanes for x in parts)))
def _joined(site: Site) -> Any:
    return _concatenated(site.vectors, site.arguments)


def _concatenated(vectors: Any, parts: Sequence[Any]) -> Any:
    """Halves of one length take a single instruction, which spares the compilers much time."""
    if len(parts) == 1:
        return parts[0]
    middle = len(parts) // 2
    low, high = _concatenated(vectors, parts[:middle]), _concatenated(vectors, parts[middle:])
    if low.type == high.type:
        return vectors.shuffle(low, high, range(2 * low.type.count))
    return vectors.gathered(vectors.elements(low) + vectors.elements(high))


@define("highest", lambda *parts: Vector(FLOAT32, 1))
def _highest(site: Site) -> Any:
    """Return the largest of all the lanes. Unlike `maximum`, it ignores NaNs."""
    vectors: Any = site.vectors
    lanes = (x for part in site.arguments for x in vectors.elements(part))
    return vectors.gathered([reduce(partial(vectors.call, "onnxc.larger", ir.FloatType()), lanes)])


@define("quick_exp", lambda x: x)
def _quick_exp(site: Site) -> Any:
    """It takes two instructions. Its error grows with the argument, and it has no subnormals."""
    vectors: Any = site.vectors
    powers = site.builder.fmul(site.arguments[0], vectors.constant(ir.FloatType(), 1 / math.log(2)))
    exp2 = partial(vectors.call, "onnxc.exp2", ir.FloatType())
    return vectors.gathered(list(map(exp2, vectors.elements(powers))))


def _define_pairs(name: str) -> None:
    @define(f"{name}_pairs", lambda x: Vector(INT32, x.lanes // 2))
    def _(site: Site) -> Any:
        """Round float32 to words that each hold two neighbouring lanes."""
        vectors: Any = site.vectors
        lanes = vectors.elements(site.arguments[0])
        pair = partial(vectors.call, f"onnxc.pair_{name}", I32)
        return vectors.gathered(list(map(pair, lanes[::2], lanes[1::2])))


_define_pairs("f16")
_define_pairs("bf16")


def _recut(x: Any, element: DType) -> Vector:
    return Vector(element, x.lanes * x.element.itemsize // element.itemsize)


def _same_bits(site: Site) -> Any:
    kind = ir.VectorType(element_type(site.result.element), site.result.lanes)
    return site.builder.bitcast(site.arguments[0], kind)


define("packed", lambda x: _recut(x, INT32))(_same_bits)
define("unpacked", lambda words, like: _recut(words, like.element))(_same_bits)


@define("tf32", lambda x: Vector(INT32, x.lanes))
def _tf32(site: Site) -> Any:
    """Round float32, or words that hold it, to the words that `mma` takes as TensorFloat-32."""
    vectors: Any = site.vectors
    floats = vectors.elements(site.builder.bitcast(site.arguments[0], vectors.of(ir.FloatType())))
    return vectors.gathered([vectors.call("onnxc.round_to_tf32", I32, x) for x in floats])


@define("add_outer", lambda sums, column, row: sums)
def _add_outer(site: Site) -> Any:
    vectors, dtype = site.vectors, site.result.element
    sums, column, row = site.arguments
    width, lanes = row.type.count, range(vectors.lanes)
    column = vectors.shuffle(column, column, [lane // width for lane in lanes])
    row = vectors.shuffle(row, row, [lane % width for lane in lanes])
    if is_float(dtype):
        return vectors.intrinsic("fma", column, row, sums)
    return vectors.apply("fma", dtype, column, row, sums)


@define("shuffle", lambda x, lane: x)
def _shuffle(site: Site) -> Any:
    """Return `x` as another lane of the warp has it. Only the low five bits of `lane` count."""
    builder, value, dtype = site.builder, site.arguments[0], site.result.element
    vectors: Any = site.vectors
    if dtype == BOOL or dtype.itemsize < 4:
        words = builder.zext(value, vectors.of(I32))
    else:
        words = builder.bitcast(value, ir.VectorType(I32, vectors.lanes * dtype.itemsize // 4))
    lane = builder.trunc(site.integer(1), I32)
    moved = [vectors.call("onnxc.shuffle", I32, word, lane) for word in vectors.elements(words)]
    return (builder.trunc if dtype.itemsize < 4 else builder.bitcast)(
        vectors.gathered(moved), value.type
    )


def _define_matrix_load(name: str) -> None:
    """Each lane points at a row of 16 bytes, and gets a word of each of four matrices of 8 rows."""

    @define(name, lambda slabs, at: Vector(INT32, 4))
    def _(site: Site) -> Any:
        row, _ = address(site, site.integer(1), 16 // site.kinds[0].element.itemsize)
        pointer = site.builder.bitcast(row, I8.as_pointer())
        return site.vectors.call(f"onnxc.{name}", ir.VectorType(I32, 4), pointer)


_define_matrix_load("load_matrices")
_define_matrix_load("load_matrices_transposed")


@define("mma", lambda factors, a, b, sums: literal(factors) and sums)
def _mma(site: Site) -> Any:
    """Return sums + a @ b, for the warp's fragments of 16 rows and 8 columns of 32 bytes each.

    `b` and `sums` may hold several fragments, for as many times 8 columns.
    `factors` names the types that the words of `a` and `b` hold, as in "u8_i8" or "tf32_tf32".
    """
    vectors: Any = site.vectors
    (_, a, b, sums), name, results = site.arguments, f"onnxc.mma_{literal(site.kinds[0])}", []
    for n in range(0, b.type.count, 2):
        columns = vectors.shuffle(b, b, range(n, n + 2))
        old = vectors.shuffle(sums, sums, range(2 * n, 2 * n + 4))
        results.append(vectors.call(name, old.type, a, columns, old))
    return _concatenated(vectors, results)
