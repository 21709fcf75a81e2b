"""Reductions along axes."""

from collections.abc import Callable

from onnxc.frontend.registry import operator
from onnxc.ir.tensor import Tensor

Reduction = Callable[[Tensor, list[int], bool], Tensor]

_REDUCTIONS: dict[str, Reduction] = {
    "ReduceSum": lambda x, axes, keep: x.sum(axes, keepdims=keep),
    "ReduceMean": lambda x, axes, keep: x.mean(axes, keepdims=keep),
    "ReduceMax": lambda x, axes, keep: x.max(axes, keepdims=keep),
    "ReduceMin": lambda x, axes, keep: x.reduced("min", axes, keepdims=keep),
    "ReduceProd": lambda x, axes, keep: x.reduced("mul", axes, keepdims=keep),
}


def _define(op_type: str, reduction: Reduction) -> None:
    @operator(op_type, widen=True)
    def definition(
        x: Tensor,
        axes_input: Tensor | None,
        *,
        axes: list[int] | None,
        keepdims: int,
        noop_with_empty_axes: int = 0,
    ) -> Tensor:
        chosen = (axes or []) if axes_input is None else axes_input.ints()
        if not chosen and not noop_with_empty_axes:
            chosen = list(range(x.rank))
        return reduction(x, chosen, bool(keepdims))


for _op_type, _reduction in _REDUCTIONS.items():
    _define(_op_type, _reduction)
