"""Activation functions."""

from onnxc.frontend.registry import operator
from onnxc.ir import dims
from onnxc.ir.arithmetic import exp, larger
from onnxc.ir.tensor import Tensor


@operator("Relu")
def relu(x: Tensor) -> Tensor:
    return larger(x, 0)


@operator("Sigmoid", widen=True)
def sigmoid(x: Tensor) -> Tensor:
    return 1 / (1 + exp(-x))


@operator("Softmax", since=13, widen=True)
def softmax(x: Tensor, *, axis: int) -> Tensor:
    weights = exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


@operator("Softmax", widen=True)
def flattened_softmax(x: Tensor, *, axis: int) -> Tensor:
    """Before opset 13, every axis from `axis` on counted as one."""
    axis = x.axis(axis)
    rows = x.reshape([*x.shape[:axis], dims.product(x.shape[axis:])])
    return softmax(rows, axis=-1).reshape(x.shape)
