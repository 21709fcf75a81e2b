"""The schedule of a "rows" kernel: a block takes one row through all the nodes."""

from dataclasses import replace

from onnxc.codegen.nests import Nest, Store, extent_of, nest_of
from onnxc.ir import dims
from onnxc.ir.dims import Shape, Size, typical
from onnxc.ir.expr import Expr, Rewriter, binding, load
from onnxc.ir.graph import Node
from onnxc.ir.indexing import unravel
from onnxc.ir.patterns import members, row_axes
from onnxc.ir.primitives import Fused
from onnxc.ir.values import Value
from onnxc.runtime.cuda.device import WARP
from onnxc.targets.cuda.lanes import LANES
from onnxc.targets.cuda.loops import THREADS, write_in_block
from onnxc.targets.cuda.source import BlockSource, power_of_two

_MOST_KEPT_BYTES = 16 << 10


def write_rows(source: BlockSource, op: Fused) -> None:
    row = dims.index("row", op.rows)
    nests = [_in_row(source, node, row, op.rows) for node in op.body]
    longest = max(typical(extent_of(nest.axes + nest.steps)) for nest in nests)
    source.open_grid(power_of_two(longest // LANES, WARP, THREADS), row)
    homes = _homes(source, op, row)

    def moved(buffer: Value, offset: Size) -> tuple[Value, Size]:
        home, start = homes.get(buffer, (buffer, 0))
        return home, dims.recombined(offset - start)

    def on_load(buffer: Value, at: Shape) -> Expr:
        buffer, offset = moved(buffer, at[0])
        return load(buffer, [offset])

    for nest in nests:
        nest = nest.rewritten(Rewriter(on_load=on_load))
        stores = (Store(*moved(s.buffer, s.offset), s.value) for s in nest.stores)
        write_in_block(source, replace(nest, stores=tuple(stores)).simplified())


def _in_row(source: BlockSource, node: Node, row: Size, rows: Size) -> Nest:
    shape = members(node)[0].outputs[0].shape
    leading = shape[: row_axes(shape, rows)]
    return nest_of(node, source.flatten).fixing(
        binding(dims.indices(leading), unravel(row, leading))
    )


def _homes(source: BlockSource, op: Fused, row: Size) -> dict[Value, tuple[Value, Size]]:
    """What only the nodes read stays in shared memory, if it is known to fit, or else in scratch.

    Return the buffer of each, and the offset of the element that it starts with.
    """
    homes: dict[Value, tuple[Value, Size]] = {}
    room = _MOST_KEPT_BYTES
    for value in (value for value in op.body.producers if value not in op.body.outputs):
        size = dims.product(value.shape[row_axes(value.shape, op.rows) :])
        twin = source.flatten.twin(value)
        if isinstance(size, int) and size * value.dtype.itemsize <= room:
            room -= size * value.dtype.itemsize
            homes[twin] = source.shared("kept", value.dtype, size), row * size
        else:
            homes[twin] = Value(value.dtype, twin.shape), 0
    return homes
