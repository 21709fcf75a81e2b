"""Matrix products."""

from onnxc.frontend.registry import operator
from onnxc.ir import dims
from onnxc.ir.builder import current
from onnxc.ir.dims import Shape
from onnxc.ir.expr import Expr
from onnxc.ir.tensor import Tensor, broadcast_shapes, contract


@operator("MatMul", widen=True)
def matmul(a: Tensor, b: Tensor) -> Tensor:
    """A vector operand has no rows, or no columns, in the result."""
    rows, columns = a.shape[-2:-1], b.shape[1:][-1:]
    depth = current().equal(a.shape[-1], b.shape[-2:][0], "the inner sizes of the matrices differ")
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])

    def batch_of(x: Tensor, i: Shape) -> Shape:
        return tuple(map(dims.stretch, i[len(batch) - len(x.shape[:-2]) :], x.shape[:-2]))

    def left(i: Shape, k: Shape) -> Expr:
        return a[*batch_of(a, i), *i[len(batch) :][: len(rows)], *k]

    def right(i: Shape, k: Shape) -> Expr:
        return b[*batch_of(b, i), *k, *i[len(batch) + len(rows) :]]

    return contract([*batch, *rows, *columns], [depth], left, right)


@operator("Gemm", widen=True)
def gemm(
    a: Tensor, b: Tensor, c: Tensor | None, *, alpha: float, beta: float, transA: int, transB: int
) -> Tensor:
    if (a.rank, b.rank) != (2, 2):
        raise ValueError("both factors must be matrices")
    y = matmul(a.transpose([1, 0]) if transA else a, b.transpose([1, 0]) if transB else b)
    y = y if alpha == 1 else y * alpha
    if c is None or beta == 0:
        return y
    return y + (c if beta == 1 else c * beta).expand(y.shape)
