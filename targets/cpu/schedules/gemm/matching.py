"""Recognize the contractions that microkernels can compute, and sort their loops.

The operand that varies along the output's innermost loop is read in panels, and the other in rows.
In a depthwise convolution both vary along it, and the weights make the panels.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from onnxc.codegen.kernels.nests import Nest, extent_of
from onnxc.ir.dtypes import INT32, DType
from onnxc.ir.expr import Expr, Load, Rewriter, guard, scalar
from onnxc.ir.primitives import Contract
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Index, Size
from onnxc.ir.symbolic.indexing import loop_variables, ravel, stride_along, unravel
from onnxc.ir.symbolic.polynomial import Atom
from onnxc.targets.cpu.machine import Cpu
from onnxc.targets.cpu.microkernels.tiles import Tile


@dataclass(frozen=True)
class Product:
    """A contraction as a GEMM for each point of `batch`, with the microkernel for its types.

    Where one instruction sums a group of narrow products, a step stands for such a group. The
    operands then have their stored types, and `member` counts within the group.
    """

    nest: Nest
    tile: Tile
    batch: tuple[Index, ...]
    rows: tuple[Index, ...]
    column: Index
    steps: tuple[Index, ...]
    row_operand: Expr
    panel_operand: Expr
    member: Index | None = None

    @property
    def dtype(self) -> DType:
        return self.tile.dtype

    @property
    def group(self) -> int:
        return self.tile.group

    @property
    def width(self) -> int:
        return self.tile.width

    @property
    def depth(self) -> Size:
        return extent_of(self.steps)

    @property
    def step(self) -> Size:
        """The number of the current step."""
        return ravel(tuple(k.dim for k in self.steps), tuple(k.extent for k in self.steps))

    @property
    def panels(self) -> Size:
        return dims.ceil_div(self.column.extent, self.width)

    @cached_property
    def panel(self) -> Size:
        return dims.index("panel", self.panels)

    @cached_property
    def lane(self) -> Index:
        return Index("lane", self.width)

    @property
    def fills_vectors(self) -> bool:
        return self.column.extent % self.tile.lanes == 0

    @cached_property
    def taps(self) -> tuple[Index, ...]:
        """The steps for which each row has an address of its own. The others run along it."""
        if self.tile.form == "amx":
            return ()
        if self.tile.is_depthwise:
            return self.steps
        rows = self.row_operand
        is_one_run = isinstance(rows, Load) and even_stride(rows.indices[0], self.steps) is not None
        return () if is_one_run else self.steps[:-1]

    @property
    def inner_loop(self) -> Index:
        return self.column if self.tile.is_depthwise else self.steps[-1]

    @property
    def panel_word(self) -> Expr:
        """What a panel holds for one step and column."""
        operand = self.panel_operand
        if not self.member:
            return operand
        bits = operand.bitcast(np.dtype(f"u{operand.dtype.itemsize}")).cast(INT32)
        first, *others = (self.at_member(bits, member) for member in range(self.group))
        return sum((x << 32 // self.group * n for n, x in enumerate(others, 1)), first)

    def at_member(self, operand: Expr, member: int) -> Expr:
        return Rewriter({self.member: member})(operand) if self.member else operand

    def at_row(self, row: Size) -> dict[Atom, Size]:
        return dict(zip(self.rows, unravel(row, tuple(loop.extent for loop in self.rows))))

    def by_lane(self, expr: Expr) -> Expr:
        return Rewriter({self.column: self.panel * self.width + self.lane.dim})(expr)


def even_stride(offset: Size, steps: tuple[Index, ...]) -> Size | None:
    """Return how far an offset moves from each step to the next, if that is always the same."""
    strides = [stride_along(offset, loop) for loop in steps]
    if (last := strides[-1]) is None:
        return None
    is_even = strides == [last * extent_of(steps[n + 1 :]) for n in range(len(steps))]
    return last if is_even else None


def as_product(nest: Nest, cpu: Cpu) -> Product | None:
    if not isinstance(nest.fold, Contract) or not nest.axes or nest.terms[0].dtype.itemsize < 4:
        return None
    whole = {nest.axes[-1], *_decoding_steps(nest, cpu)}
    nest = nest.simplified(may_split=lambda loop: loop not in whole)
    if not nest.steps or 0 in (extent_of(nest.steps), extent_of(nest.axes)):
        return None
    *outer, column = nest.axes
    left, right = sorted(nest.terms, key=lambda x: column in x.variables)
    batch = tuple(loop for loop in outer if loop in right.variables)
    rows = tuple(loop for loop in outer if loop not in batch)
    tile = cpu.microkernel(left, right, column, extent_of(rows), nest.steps)
    if operands := cpu.narrow_operands(left, right) if tile.is_narrow else None:
        left, right = operands
    product = Product(nest, tile, batch, rows, column, nest.steps, left, right)
    return _in_words(product) if tile.group > 1 else product


def _decoding_steps(nest: Nest, cpu: Cpu) -> list[Index]:
    """Return the steps that are divided only to decode weights, which tiles know nothing of."""
    left, right = nest.terms
    if isinstance(right, Load) or cpu.narrow_operands(left, right):
        return []
    offsets = [access.indices[0] for access in left.loads]
    return [k for k in nest.steps if all(stride_along(at, k) is not None for at in offsets)]


def _in_words(product: Product) -> Product:
    """Return the product with its innermost step cut into words."""
    *steps, inner = product.steps
    word = dims.index(f"{inner}w", dims.ceil_div(inner.extent, product.group))
    member = Index("member", product.group)
    position = word * product.group + member.dim
    left, right = (
        guard(scalar(position) < inner.extent, Rewriter({inner: position})(operand), 0)
        for operand in (product.row_operand, product.panel_operand)
    )
    steps += loop_variables([word])
    return replace(
        product, steps=tuple(steps), row_operand=left, panel_operand=right, member=member
    )
