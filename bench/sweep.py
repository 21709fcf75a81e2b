"""The kinds of kernel that real models use, each as a small model with its inputs."""

from collections.abc import Callable
from functools import partial

import numpy as np

from support.models import floats, parse

CASES: dict[str, Callable] = {}
# ONNX Runtime's own transforms are too inexact to check against, at some lengths.
TRANSFORMS = "DFT", "STFT"


def _model(body, inputs, opset=18, result="float", **weights):
    feed = {k: floats(*x) if isinstance(x, tuple) else x for k, x in inputs.items()}
    kinds = {"float32": "float", "int64": "int64"}
    declared = ", ".join(f"{kinds[x.dtype.name]}{list(x.shape)} {k}" for k, x in feed.items())
    stored = {k: floats(*w) / 16 if isinstance(w, tuple) else w for k, w in weights.items()}
    return parse(f"({declared}) => ({result}[] y) {{ {body} }}", opset, **stored), feed


def case(name, body, x, **weights):
    CASES[name] = partial(_model, body, x if isinstance(x, dict) else {"x": x}, **weights)


def conv(name, x, w, op="Conv", **attributes):
    listed = ", ".join(f"{key}={value}" for key, value in attributes.items())
    case(name, f"c = {op}{f'<{listed}>' if listed else ''}(x, w) y = Relu(c)", x, w=w)


ONE, TWO, THREE = ([pad] * 4 for pad in (1, 2, 3))
conv("conv 3x3", (1, 64, 56, 56), (64, 64, 3, 3), pads=ONE)
conv("conv 1x1", (1, 256, 28, 28), (128, 256, 1, 1))
conv("conv strided", (1, 64, 56, 56), (128, 64, 3, 3), pads=ONE, strides=[2, 2])
conv("conv dilated", (1, 128, 33, 33), (128, 128, 3, 3), pads=TWO, dilations=[2, 2])
conv("conv grouped", (1, 256, 28, 28), (256, 8, 3, 3), pads=ONE, group=32)
conv("conv odd channels", (1, 37, 40, 40), (51, 37, 3, 3), pads=ONE)
conv("conv stem", (1, 3, 224, 224), (32, 3, 3, 3), pads=ONE, strides=[2, 2])
conv("conv to 3 channels", (1, 32, 128, 128), (3, 32, 3, 3), pads=ONE)
conv("conv patches", (1, 3, 224, 224), (384, 3, 16, 16), strides=[16, 16])
conv("conv 1-D", (1, 80, 1000), (256, 80, 5), pads=[2, 2])
conv("conv over audio", (1, 1, 16000), (512, 1, 10), strides=[5])
conv("conv over audio, long filters", (1, 1, 16000), (258, 1, 256), strides=[128])
conv("conv 1-D strided", (1, 256, 1599), (256, 256, 3), strides=[2])
conv("conv 3-D", (1, 16, 8, 28, 28), (32, 16, 3, 3, 3), pads=[1] * 6)
conv("depthwise 3x3", (1, 144, 56, 56), (144, 1, 3, 3), pads=ONE, group=144)
conv("depthwise strided", (1, 96, 112, 112), (96, 1, 3, 3), pads=ONE, group=96, strides=[2, 2])
conv("depthwise 7x7", (1, 192, 28, 28), (192, 1, 7, 7), pads=THREE, group=192)
conv("depthwise 1-D", (1, 256, 500), (256, 1, 31), pads=[15, 15], group=256)
conv("transposed 2x2", (1, 128, 28, 28), (128, 64, 2, 2), "ConvTranspose", strides=[2, 2])
conv("transposed 4x4", (1, 64, 32, 32), (64, 32, 4, 4), "ConvTranspose", strides=[2, 2], pads=ONE)
conv("transposed 3x3", (1, 64, 32, 32), (64, 32, 3, 3), "ConvTranspose", strides=[2, 2], pads=ONE)

IMAGE = (1, 64, 112, 112)
case("max pool", f"y = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads={ONE}>(x)", IMAGE)
case("average pool", "y = AveragePool<kernel_shape=[2, 2], strides=[2, 2]>(x)", IMAGE)
case("average pool 3x3", f"y = AveragePool<kernel_shape=[3, 3], pads={ONE}>(x)", (1, 192, 35, 35))
case("global average pool", "y = GlobalAveragePool(x)", (1, 1024, 7, 7))
for mode in "nearest", "linear", "cubic":
    text = f'y = Resize<mode="{mode}">(x, , scales)'
    case(f"resize {mode}", text, (1, 32, 64, 64), scales=np.float32([1, 1, 2, 2]))
case("concat channels", "y = Concat<axis=1>(x, z)", {"x": (1, 64, 56, 56), "z": (1, 32, 56, 56)})
case("concat last axis", "y = Concat<axis=1>(x, z)", {"x": (2000, 100), "z": (2000, 28)})
COLUMNS = {f"x{n}": (2000, 1 + n % 3) for n in range(100)}
case("concat 100 inputs", f"y = Concat<axis=1>({', '.join(COLUMNS)})", COLUMNS)
case("pad", "y = Pad(x, pads)", IMAGE, pads=[0, 0, 1, 1] * 2)
case("slice every other", "y = Slice(x, a, b, c, d)", IMAGE, a=[0], b=[112], c=[3], d=[2])
case("transpose matrix", "y = Transpose(x)", (768, 512))
case("transpose heads", "y = Transpose<perm=[0, 2, 1, 3]>(x)", (2, 128, 12, 64))
case("transpose to channels last", "y = Transpose<perm=[0, 2, 3, 1]>(x)", (1, 64, 56, 56))
case("pixel shuffle", 'y = DepthToSpace<blocksize=2, mode="CRD">(x)', (1, 64, 56, 56))
PLACES = np.random.default_rng(0).integers(0, 1000, 512)
case("gather rows", "y = Gather(w, x)", {"x": PLACES}, w=(1000, 384))
case("gather columns", "y = Gather<axis=1>(x, at)", (256, 1000), at=PLACES)
for op in "ReduceSum", "ReduceMax":
    case(f"{op} inner", f"y = {op}(x, axes)", (512, 768), axes=[1])
    case(f"{op} outer", f"y = {op}(x, axes)", (512, 768), axes=[0])
case("ReduceMean middle", "y = ReduceMean(x, axes)", (8, 128, 384), axes=[1])
case("ArgMax", "y = ArgMax<axis=1>(x)", (16, 30000), result="int64")
case("softmax", "y = Softmax(x)", (12, 197, 197))
case("softmax over channels", "y = Softmax<axis=1>(x)", (1, 21, 128, 128))
case("log softmax", "y = LogSoftmax(x)", (16, 30000))
case("layer norm", "y = LayerNormalization(x, a, b)", (197, 768), a=(768,), b=(768,))
case("instance norm", "y = InstanceNormalization(x, a, b)", IMAGE, a=(64,), b=(64,))
for op in "Sigmoid", "Elu", "Softplus", "Sin":
    case(op.lower(), f"y = {op}(x)", (256, 768))
case("log", "a = Abs(x) y = Log(a)", (256, 768))
case("running sum", "y = CumSum(x, axis)", (256, 768), axis=np.int64(1))
case("product of activations", "y = MatMul(x, z)", {"x": (12, 128, 64), "z": (12, 64, 128)})
case("product, transposed", "y = Gemm<transB=1>(x, z)", {"x": (200, 256), "z": (300, 256)})
case("product of small matrices", "y = MatMul(x, z)", {"x": (512, 7, 32), "z": (512, 32, 7)})
case("matrix times vector", "y = MatMul(x, z)", {"x": (1024, 512), "z": (512,)})
case("vector times weights", "y = MatMul(x, w)", (1, 1024), w=(1024, 1024))
case("square product", "y = MatMul(x, w)", (1024, 1024), w=(1024, 1024))
case("top 5", "y, at = TopK(x, k)", (64, 1000), k=[5])
case("top 300", "y, at = TopK(x, k)", (1, 25000), k=[300])
for count, length in (100, 400), (100, 512), (1, 65521), (1, 2**20):
    case(f"DFT of {length}", "y = DFT<onesided=1>(x)", (count, length, 1))
case("DFT of complex numbers", "y = DFT<inverse=1>(x)", (100, 512, 2))
for length in 400, 512:
    window = np.hanning(length).astype(np.float32)
    case(f"STFT of {length}", "y = STFT(x, hop, w)", (1, 16000, 1), hop=np.int64(160), w=window)
case("one node", "y = Relu(x)", (1, 8))
for length in 16, 128, 1500:
    heads = dict.fromkeys("xkv", (1, length, 6, 64))
    text = """a = Transpose<perm=[0, 2, 1, 3]>(x) b = Transpose<perm=[0, 2, 3, 1]>(k)
        c = Transpose<perm=[0, 2, 1, 3]>(v) s = MatMul(a, b) t = Mul(s, scale) p = Softmax(t)
        o = MatMul(p, c) y = Transpose<perm=[0, 2, 1, 3]>(o)"""
    case(f"attention over {length}", text, heads, scale=np.float32(1 / 8))
