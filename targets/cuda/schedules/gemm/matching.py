"""Recognize a contraction as a GEMM, and find the instruction that can multiply its operands."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from onnxc.codegen.kernels.expressions import type_name
from onnxc.codegen.kernels.nests import Nest, extent_of
from onnxc.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, INT32, UINT8, DType
from onnxc.ir.expr import Expr, Rewriter, lookups_in
from onnxc.ir.patterns import stored_as
from onnxc.ir.primitives import Contract
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Index, Size
from onnxc.ir.symbolic.indexing import loop_variables
from onnxc.ir.symbolic.polynomial import Atom, as_atom
from onnxc.ir.values import Value
from onnxc.targets.cuda.arch import WIDEST_ACCESS, Arch
from onnxc.targets.cuda.schedules.gemm.operands import WORD, Operand, as_operand, as_scales
from onnxc.targets.cuda.schedules.gemm.quantized import as_quantized
from onnxc.targets.cuda.schedules.lanes import offsets_of

FEW_ROWS = 4  # up to this many, a product is better done as matrix times vector
TF32 = "tf32_tf32"
_MMA_BYTES = 32  # of each row and column, that one instruction multiplies
_NARROW = {  # the factors that tensor cores take, for each type of sum
    FLOAT32: [(FLOAT16, FLOAT16), (BFLOAT16, BFLOAT16)],
    INT32: [(UINT8, INT8), (INT8, UINT8)],
}


@dataclass(frozen=True)
class Product:
    """A contraction's loops, by the operands that vary along them.

    `mma` names the factors of the tensor cores' instruction, if they are used. A quantized product
    has a `span`: so many steps are summed at a time, and then multiplied by the operands' `scales`.
    """

    nest: Nest
    batch: tuple[Index, ...]
    rows: tuple[Index, ...]
    columns: tuple[Index, ...]
    left: Operand
    right: Operand
    mma: str = ""
    span: int = 0
    scales: tuple[Operand | None, Operand | None] = (None, None)

    @cached_property
    def dtype(self) -> DType:
        """The type of the sums."""
        return self.nest.terms[0].dtype

    @cached_property
    def depth(self) -> Size:
        return extent_of(self.nest.steps)

    @cached_property
    def turn(self) -> int:
        """How many steps a warp multiplies between two loads from shared memory."""
        return self.span or (_MMA_BYTES if self.mma else WIDEST_ACCESS) // self.left.dtype.itemsize

    @cached_property
    def steps_per_addition(self) -> int:
        return self.turn if self.mma else 1


def as_product(nest: Nest, arch: Arch, tensors: Container[Value]) -> Product | None:
    """Return the contraction as a matrix product, unless a plain reduction suits it better.

    `tensors` are the buffers that are known to be in global memory.
    """
    if not isinstance(nest.fold, Contract) or not nest.axes or nest.terms[0].dtype.itemsize < 4:
        return None
    last = nest.axes[-1]
    nest = nest.simplified(may_split=lambda loop: loop is not last)
    left, right = sorted(nest.terms, key=lambda operand: nest.axes[-1] in operand.variables)
    rows = tuple(axis for axis in nest.axes if axis in left.variables - right.variables)
    columns = tuple(axis for axis in nest.axes if axis in right.variables - left.variables)
    batch = tuple(axis for axis in nest.axes if axis not in rows + columns)
    is_thin = any(dims.at_most(extent_of(loops), FEW_ROWS) for loops in (rows, columns, nest.steps))
    if is_thin or nest.axes[-1] not in columns:
        return None
    copyable = tensors if arch.has_tensor_cores else ()  # `cp.async` came with them

    def product(of_rows: Sequence[Expr], of_columns: Expr, mma: str = "") -> Product:
        a = as_operand(of_rows, rows, nest.steps, copyable)
        b = as_operand([of_columns], columns, nest.steps, copyable)
        return Product(nest, batch, rows, columns, a, b, mma)

    # A thread that meets a bad index leaves, and tensor cores need the whole warp.
    can_fault = any(found.blame for found in lookups_in(*offsets_of(nest.terms)))
    if can_fault or not arch.has_tensor_cores:
        return product([left], right)
    for types in _NARROW.get(left.dtype, ()):
        narrow_left, narrow_right = map(stored_as, (left, right), types)
        if narrow_left is not None and narrow_right is not None:
            return product([narrow_left], narrow_right, "_".join(map(type_name, types)))
    if found := as_quantized(left, right, nest.steps):
        codes = product(found.left, found.right, "_".join([type_name(found.right.dtype)] * 2))
        left_scale, right_scale = (
            None if scale is None else as_scales(scale, lines, found.spans, copyable)
            for scale, lines in zip(found.scales, (rows, columns))
        )
        return replace(codes, span=found.span, scales=(left_scale, right_scale))
    return product([left], right, TF32 if arch.rounds_to_tf32 and left.dtype == FLOAT32 else "")


def by_alignment(
    product: Product, arch: Arch, tensors: Container[Value]
) -> list[tuple[Product, Size]]:
    """Return forms of a product, each with a size that is 1 when it is the one to take.

    Narrow elements are only copied in aligned runs, which a dynamic length may or may not allow.
    """
    whole: dict[Atom, Size] = {}
    for operand in product.left, product.right:
        if operand.lanes or operand.dtype.itemsize >= WORD:
            continue
        if length := as_atom((operand.steps if operand.along_steps else operand.lines)[-1].extent):
            run = WIDEST_ACCESS // operand.dtype.itemsize
            whole[length] = length.dim // run * run
    if not whole:
        return [(product, 1)]
    rewrite, nest = Rewriter(whole), product.nest
    axes, steps = (
        tuple(loop_variables(rewrite.size(loop.dim) for loop in loops))
        for loops in (nest.axes, nest.steps)
    )
    aligned = as_product(replace(nest.rewritten(rewrite), axes=axes, steps=steps), arch, tensors)
    if not aligned or not (aligned.left.copy and aligned.right.copy):
        return [(product, 1)]
    holds = dims.is_less(sum(length.dim - size for length, size in whole.items()), 1)
    return [(aligned, holds), (product, 1 - holds)]
