"""Small networks, built node by node."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from feeds import (
    Feeds,
)


class Chain:
    """A straight line of ONNX nodes with seeded weights, from "input" to "output"."""

    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []

    def add(self, op: str, *weights: np.ndarray, **attributes: Any) -> None:
        """Append a node that reads the previous node's result."""
        name = f"{op.lower()}_{len(self.nodes)}"
        inputs = [self.nodes[-1].output[0] if self.nodes else "input"]
        for index, weight in enumerate(weights):
            inputs.append(f"{name}_weight_{index}")
            self.weights.append(numpy_helper.from_array(weight.astype(np.float32), inputs[-1]))
        self.nodes.append(helper.make_node(op, inputs, [f"{name}_out"], name, **attributes))

    def weight_and_bias(self, *shape: int) -> tuple[np.ndarray, np.ndarray]:
        """Return He-scaled weights and a small bias; outputs are the first axis."""
        scale = np.sqrt(2 / np.prod(shape[1:]))
        return self.rng.normal(0, scale, shape), self.rng.normal(0, 0.1, shape[0])

    def save(self, path: Path, input_shape: Sequence[int], output_size: int) -> None:
        """Write the model, giving its input and output a dynamic batch."""
        self.nodes[-1].output[0] = "output"
        graph = helper.make_graph(
            self.nodes,
            "chain",
            [helper.make_tensor_value_info("input", TensorProto.FLOAT, ["batch", *input_shape])],
            [helper.make_tensor_value_info("output", TensorProto.FLOAT, ["batch", output_size])],
            self.weights,
        )
        opsets = [helper.make_opsetid("", 17)]
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)


def small_cnn(path: Path) -> Feeds:
    """A seeded two-block CNN on 28x28 digits, with BatchNormalization unfolded."""
    from scipy.ndimage import zoom
    from sklearn.datasets import load_digits

    chain = Chain()
    for channels_in, channels in ((1, 32), (32, 64)):
        weights = chain.weight_and_bias(channels, channels_in, 3, 3)
        chain.add("Conv", *weights, kernel_shape=[3, 3], pads=[1, 1, 1, 1])
        scale, variance = chain.rng.uniform(0.5, 1.5, (2, channels))
        shift, mean = chain.rng.normal(0, 0.2, (2, channels))
        chain.add("BatchNormalization", scale, shift, mean, variance)
        chain.add("Relu")
    chain.add("GlobalAveragePool")
    chain.add("Flatten")
    chain.add("Gemm", *chain.weight_and_bias(128, 64), transB=1)
    chain.add("Relu")
    chain.add("Gemm", *chain.weight_and_bias(10, 128), transB=1)
    chain.save(path, [1, 28, 28], 10)
    digits = zoom(load_digits().images[:33, None] / 16, (1, 1, 3.5, 3.5), order=1)
    return {"input": digits[:1].astype(np.float32)}, {"input": digits[1:].astype(np.float32)}


def small_mlp(path: Path) -> Feeds:
    """A seeded 100-256-784 generator with Relu and Tanh."""
    chain = Chain()
    chain.add("Gemm", *chain.weight_and_bias(256, 100), transB=1)
    chain.add("Relu")
    chain.add("Gemm", *chain.weight_and_bias(784, 256), transB=1)
    chain.add("Tanh")
    chain.save(path, [100], 784)
    noise = chain.rng.standard_normal((33, 100), np.float32)
    return {"input": noise[:1]}, {"input": noise[1:]}
