"""How a microkernel may legally reach a product's operands. Whether it should is for the plan."""

from __future__ import annotations

from typing import cast

from onnxc.codegen.kernels.nests import extent_of
from onnxc.ir.expr import Load, lookups_in
from onnxc.ir.patterns import PaddedLoad, as_filled_load
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Size, Symbol
from onnxc.ir.symbolic.indexing import stride_along
from onnxc.ir.symbolic.polynomial import variables_of
from onnxc.targets.cpu.schedules.gemm.matching import Product, even_stride


def panels_in_place(product: Product) -> Load | None:
    """Return the panel operand by panel and lane, if whole vectors of it lie at even distances."""
    access, steps = product.by_lane(product.panel_operand), product.steps
    if not isinstance(access, Load) or lookups_in(*access.indices):
        return None
    if not _holds_words(product, access):
        return None
    access = cast(Load, product.at_member(access, 0))
    [offset] = access.indices
    if stride_along(offset, product.lane) != product.group or even_stride(offset, steps) is None:
        return None
    return access if product.fills_vectors or dims.in_range(offset, access.source.size) else None


def panel_codes(product: Product) -> Load | None:
    """Return the largest load of a panel operand that is computed from whole panels of weights."""
    operand = product.by_lane(product.panel_operand)
    if product.member or product.tile.is_depthwise or isinstance(operand, Load):
        return None
    if not dims.is_static([product.depth, product.panels, extent_of(product.batch)]):
        return None
    wide = [access for access in operand.loads if product.lane in access.variables]
    for access in wide:
        [offset], size = access.indices, access.source.size
        if stride_along(offset, product.lane) != 1 or lookups_in(offset):
            return None
        if not isinstance(size, int) or not dims.in_range(offset, size):
            return None
    return max(wide, key=lambda access: dims.typical(access.source.nbytes), default=None)


def rows_in_place(product: Product) -> PaddedLoad | None:
    """Return the row operand, if its innermost loop has a fixed stride and never meets padding."""
    padded, inner = as_filled_load(product.row_operand), product.inner_loop
    if padded is None or not _holds_words(product, padded.access):
        return None
    if any(test.variables & {inner, product.member} for test in padded.conditions):
        return None
    [offset] = padded.access.indices
    stride = stride_along(offset, inner)
    if product.tile.form == "amx":
        is_matrix = len(product.rows) == len(product.steps) == 1 and not padded.conditions
        is_even = is_matrix and _is_fixed(stride_along(offset, product.rows[0]))
        return padded if is_even and stride == product.group else None
    if padded.conditions or product.tile.is_depthwise:
        return padded if stride == product.group else None
    return padded if _is_fixed(stride) else None


def group_stride(product: Product, rows: PaddedLoad) -> int:
    """Return how far apart the groups of a convolution lie within each row, or else 0."""
    if len(product.batch) != 1 or not product.rows or product.tile.form == "amx":
        return 0
    [group], [offset] = product.batch, rows.access.indices
    stride, length = stride_along(offset, group), product.inner_loop.extent * product.group
    if not isinstance(stride, int) or any(group in test.variables for test in rows.conditions):
        return 0
    return stride if stride == length else 0


def _holds_words(product: Product, access: Load) -> bool:
    return not product.member or stride_along(access.indices[0], product.member) == 1


def _is_fixed(stride: Size | None) -> bool:
    return stride is not None and all(isinstance(v, Symbol) for v in variables_of(stride))
