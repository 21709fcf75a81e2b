from itertools import starmap

import ml_dtypes
import numpy as np
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

from onnxc.frontend.importer import import_model
from onnxc.frontend.ops.quantized.gguf import FORMATS as GGUF_FORMATS
from onnxc.ir.primitives import Contract

from support.models import floats, reference
from support.single_node import check, check_model, codes, engine, fixed, ints, node_model, run

BYTES = [np.uint8, np.int8]


def scales(*shape, size=0.02):
    return np.asarray((1 + np.abs(floats(*shape))) * size, np.float32)


def grid(dtype, size=0.02, seed=0):
    """Return a scale and a zero point that is near the middle of the type's range."""
    return np.float32(size), dtype((np.iinfo(dtype).min + np.iinfo(dtype).max) // 2 + seed)


def check_codes(op_type, *operands, attributes=None, **options):
    """A result that is nearly halfway between two codes may round to either."""
    model, feed = node_model(op_type, operands, **options)
    model.graph.node[0].attribute.extend(starmap(helper.make_attribute, (attributes or {}).items()))
    [ours], [theirs] = engine(model)(feed), reference(model, feed)
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    errors = np.abs(ours.astype(np.int64) - theirs)
    assert errors.max() <= 1 and errors.mean() < 0.05


@pytest.mark.parametrize("dtype", [*BYTES, np.int16, np.uint16])
@pytest.mark.parametrize(
    ("shape", "attributes"),
    [((), {}), ((7,), {"axis": -1}), ((2, 3, 3), {"axis": 2, "block_size": 3})],
)
def test_granularities(dtype, shape, attributes):
    parameters = scales(*shape), codes(dtype, *shape)
    check("QuantizeLinear", floats(2, 3, 7) * 4, *parameters, **attributes)
    check("DequantizeLinear", codes(dtype, 2, 3, 7), *parameters, **attributes)


def test_conversion_forms():
    check("QuantizeLinear", np.float32([0.5, 1.5, 2.5, -np.inf, np.inf]), np.float32(1), opset=10)
    check("DequantizeLinear", codes(np.int32, 5), scales(), opset=10)
    check("com.microsoft.QuantizeLinear", floats(3, 4), scales(3), codes(np.int8, 3), axis=0)
    check("com.microsoft.DequantizeLinear", codes(np.int16, 3, 4), scales(), np.int16(9))


@pytest.mark.parametrize("x", [floats(3, 9), np.abs(floats(5)), np.zeros(4, np.float32)])
def test_dynamic_quantization(x):
    check("DynamicQuantizeLinear", x, outputs=3)


@pytest.mark.parametrize("left", BYTES)
@pytest.mark.parametrize("right", BYTES)
@pytest.mark.parametrize("zeros", [((), ()), ((3,), (5,)), ((2, 3, 1), (2, 1, 5))])
def test_matmul_integer(left, right, zeros):
    a, b = codes(left, 2, 3, 70), codes(right, 2, 70, 5)
    a_zero, b_zero = codes(left, *zeros[0]), codes(right, *zeros[1])
    rows = a_zero[:, None] if a_zero.ndim == 1 else a_zero
    expected = (a.astype(np.int32) - rows) @ (b.astype(np.int32) - b_zero)
    check("MatMulInteger", a, fixed(b), a_zero, fixed(b_zero), expected=[expected])


def test_integer_products_read_the_bytes():
    model, _ = node_model(
        "ConvInteger", [codes(np.uint8, 1, 2, 5), fixed(codes(np.int8, 3, 2, 3))], pads=[1, 1]
    )
    [product] = [node for node in import_model(model).graph.walk() if isinstance(node.op, Contract)]
    assert [value.dtype for value in product.inputs] == BYTES
    assert product.output.dtype == np.int32


def test_conv_integer():
    x, weights = codes(np.uint8, 2, 4, 6, 7), fixed(codes(np.uint8, 6, 2, 3, 2))
    check(
        "ConvInteger",
        x,
        weights,
        np.uint8(77),
        np.uint8(3),
        group=2,
        pads=[1, 0, 2, 1],
        strides=[2, 1],
    )


@pytest.mark.parametrize("dtype", BYTES)
def test_qlinear_products(dtype):
    def weights(*shape, channels):
        small = codes(np.int8, *shape) // 2  # ONNX Runtime saturates on larger ones without VNNI
        return map(fixed, (small, scales(channels), np.zeros(channels, np.int8)))

    x, y, bias = (
        grid(dtype, seed=5),
        grid(dtype, 0.3),
        fixed(ints(-900, 0, 50, 4000, dtype=np.int32)),
    )
    check_codes("QLinearMatMul", codes(dtype, 2, 9, 16), *x, *weights(16, 4, channels=4), *y)
    image, window = codes(dtype, 2, 4, 5, 4), {"auto_pad": "SAME_UPPER", "group": 2}
    operands = image, *x, *weights(4, 2, 3, 3, channels=4), *y, bias
    check_codes("QLinearConv", *operands, **window)
    check_codes("com.microsoft.QLinearConv", *operands, channels_last=1, **window)
    operands = codes(dtype, 16, 9), *x, *weights(4, 16, channels=4), bias
    check_codes("com.microsoft.QGemm", *operands, *y, transA=1, transB=1, alpha=0.5)
    check("com.microsoft.QGemm", *operands, transA=1, transB=1)


def test_products_with_float_results():
    b, scale, zero, bias = map(
        fixed, (codes(np.uint8, 8, 5), scales(5), codes(np.uint8, 5), floats(5))
    )
    check("com.microsoft.DynamicQuantizeMatMul", floats(2, 3, 8), b, scale, zero, bias)
    a = codes(np.uint8, 2, 3, 8)
    check("com.microsoft.MatMulIntegerToFloat", a, b, scales(), scale, np.uint8(9), zero, bias)


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("Sigmoid", {}),
        ("LeakyRelu", {"alpha": 0.2}),
        ("Softmax", {"opset": 13, "axis": 1}),
        ("GlobalAveragePool", {"channels_last": 1}),
        ("AveragePool", {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1], "count_include_pad": 1}),
        (
            "AveragePool",
            {"kernel_shape": [2, 3], "strides": [2, 3], "ceil_mode": 1, "count_include_pad": 1},
        ),
    ],
)
def test_qlinear_unary(dtype, op, attributes):
    operands = codes(dtype, 2, 3, 5, 7), *map(fixed, (*grid(dtype, seed=3), *grid(dtype, 1 / 128)))
    check_codes(f"com.microsoft.QLinear{op}", *operands, attributes=attributes)


@pytest.mark.parametrize("dtype", BYTES)
def test_qlinear_combinations(dtype):
    a, b = (codes(dtype, 9, 7), *grid(dtype, seed=4)), (codes(dtype, 1, 7), *grid(dtype, 0.013))
    y = grid(dtype, 0.031, seed=-6)
    check_codes("com.microsoft.QLinearAdd", *a, *b, *y)
    check_codes("com.microsoft.QLinearMul", *a, *b, *y)
    check_codes("com.microsoft.QLinearConcat", *y, *a, *b, axis=0)
    check_codes("com.microsoft.QLinearWhere", floats(9, 7) > 0, *a, *b, *y)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_matmul_n_bits(bits, has_zeros):
    zeros = fixed(codes(np.uint8, 5, -(-3 * bits // 8))) if has_zeros else None
    operands = (
        floats(2, 3, 40),
        fixed(codes(np.uint8, 5, 3, 2 * bits)),
        fixed(scales(5, 3)),
        zeros,
    )
    check(
        "com.microsoft.MatMulNBits", *operands, None, floats(5), K=40, N=5, bits=bits, block_size=16
    )


def test_matmul_n_bits_forms():
    operands = floats(3, 32), fixed(codes(np.uint8, 5, 2, 8)), fixed(scales(10))
    sizes = {"K": 32, "N": 5, "block_size": 16}
    check("com.microsoft.MatMulNBits", *operands, fixed(floats(5, 2) + 8), **sizes)
    groups = fixed((floats(32) > 0).astype(np.int32))
    check("com.microsoft.MatMulNBits", *operands, None, groups, **sizes)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_gather_packed_bytes(bits, has_zeros):
    zeros = fixed(codes(np.uint8, 6, -(-3 * bits // 8))) if has_zeros else None
    operands = (
        fixed(codes(np.uint8, 6, 6 * bits)),
        ints([5, -2], [0, 6]),
        fixed(scales(6, 3)),
        zeros,
    )
    check("com.microsoft.GatherBlockQuantized", *operands, bits=bits, block_size=16)


def test_gather_int4():
    data, zeros = (fixed((codes(np.int8, n, 4) >> 4).astype(ml_dtypes.int4)) for n in (20, 2))
    operands = data, ints(3, 0, -1), fixed(scales(2, 4)), zeros
    check(
        "com.microsoft.GatherBlockQuantized",
        *operands,
        block_size=16,
        gather_axis=1,
        quantize_axis=0,
    )


def test_attention():
    weights = map(
        fixed, (codes(np.uint8, 8, 24), floats(24), scales(size=0.004), scales(24, size=0.004))
    )
    operands = codes(np.uint8, 2, 5, 8), *weights, ints(5, 3, dtype=np.int32), np.uint8(120)
    check("com.microsoft.QAttention", *operands, fixed(codes(np.uint8, 24)), num_heads=2)


def test_embedding():
    tables = [fixed(codes(np.uint8, *shape)) for shape in [(9, 8), (4, 8), (2, 8), (8,), (8,)]]
    ids, steps = ints([8, 0, 3], [1, 1, 5], dtype=np.int32), list(map(fixed, scales(5)))
    operands = ids, ids % 2, *tables, np.ones_like(ids), *steps, *map(fixed, codes(np.uint8, 5))
    check("com.microsoft.QEmbedLayerNormalization", *operands, outputs=2)


@pytest.mark.parametrize("shape", [(2,), (2, 12)])
def test_lstm(shape):
    """Without VNNI, ONNX Runtime saturates on weights of more than 7 bits."""
    matrices, scale = [codes(np.int8, 2, n, 12) // 2 for n in (4, 3)], scales(*shape, size=0.004)
    settings = {"direction": "bidirectional", "hidden_size": 3, "outputs": 3}
    parameters = [fixed(scale), fixed(np.zeros(shape, np.int8))] * 2
    operands = floats(5, 2, 4), *map(fixed, matrices), floats(2, 24), *[None] * 4, *parameters
    check("com.microsoft.DynamicQuantizeLSTM", *operands, **settings)


@pytest.mark.parametrize("name", GGUF_FORMATS)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_gguf_formats(name):
    count, length, _ = GGUF_FORMATS[name]
    settings = {"format": f"gguf:{name}", "shape": [16, 4 * count], "opset": 29}
    model, feed = node_model("DequantizePacked", [codes(np.uint8, 64 * length)], **settings)
    [expected] = ReferenceEvaluator(model).run(None, feed)
    np.testing.assert_allclose(engine(model)(feed)[0], expected, rtol=1e-6)


def test_microsoft_conversions_default_to_axis_one():
    scales, zeros = np.float32([0.01, 0.02, 0.003]), codes("int16", 3) // 8
    check("com.microsoft.QuantizeLinear", floats(2, 3, 4), scales, zeros)
    check("com.microsoft.DequantizeLinear", codes("int16", 2, 3, 4), scales, zeros)


@pytest.mark.parametrize("kind", [0, 1])
@pytest.mark.parametrize(("depth", "columns"), [(64, 20), (7, 5)])
def test_bitsandbytes_weights(depth, columns, kind):
    op, count = "com.microsoft.MatMulBnb4", depth * columns
    weights = fixed(codes("uint8", -(-count // 2))), fixed(abs(floats(-(-count // 16))))
    options = {"K": depth, "N": columns, "quant_type": kind, "block_size": 16}
    check(op, floats(2, 3, depth), *weights, **options)
    [matrix], a = run(op, np.eye(depth, dtype="f4"), *weights, **options), floats(3, columns)
    check(op, a, *weights, transB=0, expected=[a @ matrix.T], **options)


def test_qlinear_softmax_makes_one_a_whole_number_of_steps():
    operands = codes("uint8", 8, 5), *map(fixed, (*grid(np.uint8), np.float32(0.3), np.uint8(0)))
    model, feed = node_model("com.microsoft.QLinearSoftmax", operands)
    model.graph.node[0].attribute.append(helper.make_attribute("opset", 13))
    check_model(model, feed)
