"""Small networks for a GPU, as lists of ONNX nodes that PyTorch can run as well.

They come from a seed, so a machine with only NumPy can make the same inputs and weights.
"""

import numpy as np


class Network:
    def __init__(self, shape, dtype=np.float32):
        self._random, self.dtype = np.random.default_rng(0), dtype
        self.x = self._random.standard_normal(shape).astype(dtype)
        self.nodes, self.weights = [], {}

    def constant(self, array):
        self.weights[name := f"w{len(self.weights)}"] = array
        return name

    def weight(self, *shape, inputs=1):
        return self.constant((self._random.standard_normal(shape) / inputs**0.5).astype(self.dtype))

    def __call__(self, op, *inputs, **attributes):
        self.nodes.append((op, inputs, name := f"t{len(self.nodes)}", attributes))
        return name

    def dense(self, x, inputs, outputs):
        product = self("MatMul", x, self.weight(inputs, outputs, inputs=inputs))
        return self("Add", product, self.weight(outputs))

    def conv(self, x, inputs, outputs, size, stride=1):
        kernel = self.weight(outputs, inputs, size, size, inputs=inputs * size * size)
        window = {"strides": [stride] * 2, "pads": [size // 2] * 4}
        return self("Relu", self("Conv", x, kernel, self.weight(outputs), **window))

    def as_onnx(self):
        from onnx import helper, numpy_helper

        kind = helper.np_dtype_to_tensor_dtype(self.x.dtype)
        graph = helper.make_graph(
            [helper.make_node(op, inputs, [name], **rest) for op, inputs, name, rest in self.nodes],
            "network",
            [helper.make_tensor_value_info("x", kind, self.x.shape)],
            [helper.make_tensor_value_info(self.nodes[-1][2], kind, None)],
            [numpy_helper.from_array(array, name) for name, array in self.weights.items()],
        )
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 17)])

    def as_torch(self, device):
        """Return a function from a NumPy input to a NumPy output."""
        import torch
        from torch.nn import functional

        torch.backends.cudnn.allow_tf32 = False
        ops = {
            "Add": torch.add,
            "MatMul": torch.matmul,
            "Relu": torch.relu,
            "Reshape": torch.reshape,
            "Softmax": lambda x: x.softmax(-1),
            "Transpose": lambda x, perm: x.permute(perm),
            "GlobalAveragePool": lambda x: x.mean((2, 3), keepdim=True),
            "LayerNormalization": lambda x, scale: functional.layer_norm(x, scale.shape, scale),
            "Conv": lambda *args, strides, pads: functional.conv2d(*args, strides, pads[:2]),
        }
        constants = {
            name: array.tolist() if array.dtype == np.int64 else torch.from_numpy(array).to(device)
            for name, array in self.weights.items()
        }

        @torch.inference_mode()
        def run(x):
            values = {**constants, "x": torch.from_numpy(x).to(device)}
            for op, inputs, name, attributes in self.nodes:
                values[name] = ops[op](*map(values.get, inputs), **attributes)
            return values[name].cpu().numpy()

        return run


def perceptron():
    net, x = Network((1, 512)), "x"
    for _ in range(4):
        x = net("Relu", net.dense(x, 512, 512))
    return net


def residual_convolutions():
    net = Network((1, 3, 224, 224))
    x, channels = net.conv("x", 3, 32, 7, stride=2), 32
    for _ in range(3):
        x, channels = net.conv(x, channels, 2 * channels, 3, stride=2), 2 * channels
        inner = net.conv(net.conv(x, channels, channels, 3), channels, channels, 1)
        x = net("Add", x, inner)
    net("GlobalAveragePool", x)
    return net


def encoder(dtype, tokens=128, width=384, heads=6):
    net, x = Network((1, tokens, width), dtype), "x"
    split, joined = (net.constant(np.array([1, tokens, *rest])) for rest in ([heads, -1], [-1]))
    for _ in range(2):
        q, k, v = (
            net("Transpose", net("Reshape", net.dense(x, width, width), split), perm=order)
            for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        mixed = net("MatMul", net("Softmax", net("MatMul", q, k)), v)
        mixed = net("Reshape", net("Transpose", mixed, perm=[0, 2, 1, 3]), joined)
        x = net("Add", x, net.dense(mixed, width, width))
        x = net("Add", x, net.dense(net("Relu", net.dense(x, width, 4 * width)), 4 * width, width))
        x = net("LayerNormalization", x, net.weight(width, inputs=8))
    return net


NETWORKS = {
    "perceptron": perceptron,
    "residual-convolutions": residual_convolutions,
    "encoder": lambda: encoder(np.float32),
    "encoder-float16": lambda: encoder(np.float16),
}
