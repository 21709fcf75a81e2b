"""The quantized forms of whole layers that ONNX Runtime's quantizer writes."""

from typing import Any

from onnxc.frontend.ops.microsoft.attention import packed_attention
from onnxc.frontend.ops.microsoft.fused import DOMAIN
from onnxc.frontend.ops.quantized.conversion import dequantize, quantize_dynamically
from onnxc.frontend.ops.quantized.integer_products import matmul_integer_to_float
from onnxc.frontend.ops.recurrent import recurrent_network
from onnxc.frontend.registry import call, operator
from onnxc.ir.dtypes import FLOAT32, INT32
from onnxc.ir.expr import Expr
from onnxc.ir.tracing.builder import current
from onnxc.ir.tracing.tensor import Formula, Tensor


@operator("QAttention", domain=DOMAIN)
def quantized_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    mask: Tensor | None,
    x_zero: Tensor | None,
    w_zero: Tensor | None,
    past: Tensor | None,
    *,
    attributes: dict[str, Any],
    output_count: int,
) -> list[Tensor]:
    packed = matmul_integer_to_float(x, weights, x_scale, w_scale, x_zero, w_zero, bias)
    return packed_attention(packed, mask, past, None, output_count=output_count, **attributes)


@operator("QEmbedLayerNormalization", domain=DOMAIN)
def quantized_embedding(
    ids: Tensor, segment_ids: Tensor | None, *operands: Any, attributes: dict[str, Any]
) -> list[Tensor]:
    """Five quantized tables come first, then the mask, their scales and their zero points."""
    tables = (
        None if codes is None else dequantize(codes, scale, zero)
        for codes, scale, zero in zip(operands[:5], operands[6:11], operands[11:])
    )
    operands = (ids, segment_ids, *tables, operands[5])
    return call("EmbedLayerNormalization", 1, *operands, domain=DOMAIN, **attributes)


@operator("DynamicQuantizeLSTM", domain=DOMAIN)
def quantized_lstm(
    x: Tensor,
    weights: Tensor,
    recurrence: Tensor,
    *operands: Any,
    activation_alpha: list[float] | None,
    activation_beta: list[float] | None,
    activations: list[str] | None,
    clip: float | None,
    hidden_size: int | None,
    direction: str = "forward",
    input_forget: int = 0,
) -> list[Tensor]:
    """The whole input is quantized at once, and the whole state anew at each step."""
    return recurrent_network("LSTM", _rounded_to_bytes)(
        x,
        _decoded_matrices(weights, *operands[5:7]),
        _decoded_matrices(recurrence, *operands[7:]),
        *operands[:5],
        activation_alpha=activation_alpha,
        activation_beta=activation_beta,
        activations=activations,
        clip=clip,
        direction=direction,
        hidden_size=hidden_size,
        input_forget=input_forget,
    )


def _rounded_to_bytes(x: Tensor) -> Tensor:
    codes, scale, zero = quantize_dynamically(x)
    return Formula(x.shape, lambda i: _decoded(codes[i], scale[()], zero[()]))


def _decoded_matrices(codes: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """Return them transposed. As a formula, they stay bytes for the product inside the loop."""
    directions, depth, features = codes.shape
    scale, zero = (p.reshape([*p.shape, 1][:2]) for p in (scale, zero))
    for parameter in scale, zero:
        for size, target in zip(parameter.shape, (directions, features), strict=True):
            current().require(size, "broadcasts to", target, "the number of scales or zero points")
    return Formula(
        [directions, features, depth],
        lambda i: _decoded(
            codes[i[0], i[2], i[1]], scale.broadcast_at(i[:2]), zero.broadcast_at(i[:2])
        ),
    )


def _decoded(code: Expr, scale: Expr, zero: Expr) -> Expr:
    return (code.cast(INT32) - zero.cast(INT32)).cast(FLOAT32) * scale
