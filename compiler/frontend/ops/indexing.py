"""Reading and finding elements by index."""

from onnxc.frontend.registry import operator
from onnxc.ir import dims
from onnxc.ir.dims import Shape
from onnxc.ir.dtypes import BOOL, INT64
from onnxc.ir.expr import Expr, lookup, scalar
from onnxc.ir.indexing import unravel
from onnxc.ir.tensor import Tensor, checked_index, full, listed, scan, scatter, tabulate


@operator("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    axis = x.axis(axis)
    stop = axis + indices.rank

    def element(i: Shape) -> Expr:
        return x[*i[:axis], checked_index(indices[i[axis:stop]], x.shape[axis]), *i[stop:]]

    return tabulate(x.shape[:axis] + indices.shape + x.shape[axis + 1 :], element)


def true_positions(mask: Tensor) -> Tensor:
    """Return the row-major positions of the true elements: count them, then fill."""
    flat = mask.reshape([mask.size])
    ones = flat.cast(INT64)
    count, ranks = ones.sum().count("the number of elements found"), scan("add", ones, 0)
    return scatter(
        full([count], 0, INT64),
        flat.shape,
        lambda k: [lookup(ranks[k] - 1, count)],
        lambda k: scalar(k[0]),
        when=lambda k: flat[k],
    )


@operator("NonZero")
def non_zero(x: Tensor) -> Tensor:
    positions, shape = true_positions(x.cast(BOOL)), x.shape or (1,)

    def coordinate(i: Shape) -> Expr:
        place = lookup(positions[i[1]], dims.product(shape))
        return listed([scalar(index) for index in unravel(place, shape)], i[0])

    return tabulate([len(shape), positions.shape[0]], coordinate)
