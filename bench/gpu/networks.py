"""Networks for a GPU, as ONNX models and as PyTorch functions, with weights from a seed.

Each has a full size for timing, and a small one that the emulator and a sanitizer get through.
"""

from contextlib import contextmanager
from functools import partial

import numpy as np


class Network:
    """`kind` is a type, or "tf32". PyTorch has one of its `steps` for a few of ONNX's `nodes`."""

    def __init__(self, kind):
        self.precision = kind if kind == "tf32" else None
        self._random, self._dtype = np.random.default_rng(0), "float32" if self.precision else kind
        self.feed, self.weights, self.nodes, self.steps = {}, {}, [], []

    def _normal(self, shape, scale=1):
        return (self._random.standard_normal(shape, np.float32) * scale).astype(self._dtype)

    def input(self, *shape):
        self.feed[name := f"x{len(self.feed)}"] = self._normal(shape)
        return name

    def constant(self, array):
        self.weights[name := f"w{len(self.weights)}"] = array
        return name

    def weight(self, *shape, inputs=1):
        return self.constant(self._normal(shape, inputs**-0.5))

    def __call__(self, op, *inputs, **attributes):
        self.nodes.append((op, inputs, name := f"t{len(self.nodes)}", attributes))
        self.steps.append(self.nodes[-1])
        return name

    @contextmanager
    def _as_one_step(self, op, *inputs):
        start = len(self.steps)
        yield
        self.steps[start:] = [(op, inputs, self.nodes[-1][2], {})]

    def dense(self, x, inputs, outputs):
        weight, bias = self.weight(inputs, outputs, inputs=inputs), self.weight(outputs, inputs=9)
        with self._as_one_step("Linear", x, weight, bias):
            return self("Add", self("MatMul", x, weight), bias)

    def attention(self, q, k, v, depth):
        scale = self.constant(np.array(depth**-0.5, self._dtype))
        with self._as_one_step("Attention", q, k, v):
            products = self("MatMul", q, self("Transpose", k, perm=[0, 1, 3, 2]))
            return self("MatMul", self("Softmax", self("Mul", products, scale)), v)

    def conv(self, x, inputs, outputs, size, stride=1):
        kernel = self.weight(outputs, inputs, size, size, inputs=inputs * size * size)
        window = {"strides": [stride] * 2, "pads": [size // 2] * 4}
        return self("Conv", x, kernel, self.weight(outputs, inputs=9), **window)

    def as_onnx(self):
        from onnx import helper, numpy_helper

        kind = helper.np_dtype_to_tensor_dtype(np.dtype(self._dtype))
        graph = helper.make_graph(
            [helper.make_node(op, inputs, [name], **rest) for op, inputs, name, rest in self.nodes],
            "network",
            [helper.make_tensor_value_info(name, kind, x.shape) for name, x in self.feed.items()],
            [helper.make_tensor_value_info(self.nodes[-1][2], kind, None)],
            [numpy_helper.from_array(array, name) for name, array in self.weights.items()],
        )
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 17)])

    def as_torch(self, device):
        """Return a function from a feed of tensors to the output. It is PyTorch's eager mode."""
        import torch
        from torch.nn import functional

        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = bool(
            self.precision
        )
        torch.backends.cudnn.benchmark = True
        ops = {
            "Add": torch.add,
            "Attention": functional.scaled_dot_product_attention,
            "Concat": lambda *parts, axis: torch.cat(parts, axis),
            "Conv": lambda *args, strides, pads: functional.conv2d(*args, strides, pads[:2]),
            "GlobalAveragePool": lambda x: x.mean((2, 3), keepdim=True),
            "LayerNormalization": lambda x, scale: functional.layer_norm(x, scale.shape, scale),
            "Linear": lambda x, weight, bias: functional.linear(x, weight.T, bias),
            "MatMul": torch.matmul,
            "MaxPool": lambda x, **_: functional.max_pool2d(x, 3, 2, 1),
            "Relu": torch.relu,
            "Reshape": torch.reshape,
            "Transpose": lambda x, perm: x.permute(perm),
        }
        constants = {
            name: array.tolist() if array.dtype == np.int64 else torch.from_numpy(array).to(device)
            for name, array in self.weights.items()
        }

        @torch.inference_mode()
        def run(feed):
            values = constants | feed
            for op, inputs, name, attributes in self.steps:
                values[name] = ops[op](*map(values.get, inputs), **attributes)
            return values[name]

        return run


def product(kind, *, is_small):
    net, size = Network(kind), 136 if is_small else 4096
    net("MatMul", net.input(size, size), net.input(size, size))
    return net


def attention(kind, *, is_small):
    net, shape = Network(kind), (1, 2, 150, 64) if is_small else (2, 16, 4096, 64)
    net.attention(*(net.input(*shape) for _ in range(3)), shape[-1])
    return net


def _transformer(net, batch, tokens, layers, heads, depth, past=0):
    width = heads * depth
    x = net.input(batch, tokens, width)
    split, joined = (net.constant(np.array([batch, tokens, *rest])) for rest in ([heads, -1], [-1]))
    for _ in range(layers):
        q, k, v = (
            net("Transpose", net("Reshape", net.dense(x, width, width), split), perm=[0, 2, 1, 3])
            for _ in range(3)
        )
        if past:
            k, v = (net("Concat", net.input(batch, heads, past, depth), y, axis=2) for y in (k, v))
        mixed = net("Transpose", net.attention(q, k, v, depth), perm=[0, 2, 1, 3])
        x = net("Add", x, net.dense(net("Reshape", mixed, joined), width, width))
        x = net("LayerNormalization", x, net.weight(width))
        x = net("Add", x, net.dense(net("Relu", net.dense(x, width, 4 * width)), 4 * width, width))
        x = net("LayerNormalization", x, net.weight(width))
    return net


def encoder(kind, batch, *, is_small):
    """MiniLM's sizes, on 128 tokens."""
    sizes = (min(batch, 3), 20, 1, 2, 32) if is_small else (batch, 128, 6, 12, 32)
    return _transformer(Network(kind), *sizes)


def decoder_step(kind, *, is_small):
    """GPT-2's layers, on one token after 1,023. Both engines copy the past to append to it."""
    sizes = (1, 2, 32, 300) if is_small else (12, 12, 64, 1023)
    return _transformer(Network(kind), 1, 1, *sizes)


def resnet(kind, batch, *, is_small):
    """ResNet-50, with its normalizations folded and no classifier."""
    net = Network(kind)
    batch, side, channels = (min(batch, 3), 32, 16) if is_small else (batch, 224, 64)
    x = net("Relu", net.conv(net.input(batch, 3, side, side), 3, channels, 7, stride=2))
    x, inner = net("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), channels
    for stage, blocks in enumerate([1] if is_small else [3, 4, 6, 3]):
        for block in range(blocks):
            stride = 2 if stage and not block else 1
            y = net("Relu", net.conv(x, channels, inner, 1))
            y = net.conv(net("Relu", net.conv(y, inner, inner, 3, stride)), inner, 4 * inner, 1)
            shortcut = x if block else net.conv(x, channels, 4 * inner, 1, stride)
            x, channels = net("Relu", net("Add", shortcut, y)), 4 * inner
        inner *= 2
    net("GlobalAveragePool", x)
    return net


KERNELS = {
    f"{make.__name__}-{kind}": partial(make, kind)
    for make in (product, attention)
    for kind in ("float32", "tf32", "float16")
}
NETWORKS = {
    f"{make.__name__}-{kind}-{batch}": partial(make, kind, batch)
    for make in (encoder, resnet)
    for kind in ("float32", "float16")
    for batch in (1, 32)
} | {"decoder-float16": partial(decoder_step, "float16")}
