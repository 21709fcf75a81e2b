"""Operators that run nested graphs."""

from collections.abc import Callable

from onnxc.frontend.registry import operator
from onnxc.ir.control import branch, loop
from onnxc.ir.dims import LONGEST_AXIS, Size
from onnxc.ir.dtypes import BOOL, INT64
from onnxc.ir.tensor import Tensor, constant, full

Subgraph = Callable[..., list[Tensor]]


@operator("If")
def if_(condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Tensor]:
    [taken] = condition.reshape(()).sizes()
    return branch(taken, then_branch, else_branch)


@operator("Loop")
def loop_(
    trips: Tensor | None, condition: Tensor | None, *initial: Tensor, body: Subgraph
) -> list[Tensor]:
    [limit] = [LONGEST_AXIS] if trips is None else trips.reshape(()).sizes()
    going = constant(True, BOOL) if condition is None else condition.reshape(())

    def step(iteration: Size, carried: list[Tensor]) -> list[Tensor]:
        going, *results = body(full((), iteration, INT64), *carried)
        return [going.reshape(()), *results]

    return loop(limit, [going, *initial], step, conditional=True)[1:]
