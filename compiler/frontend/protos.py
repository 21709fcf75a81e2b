"""Turn ONNX's files and messages into Python values."""

import os
from functools import cache
from typing import Any, TypeAlias

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import AttributeProto, helper, numpy_helper

from onnxc.errors import ModelError, UnsupportedError
from onnxc.ir.dtypes import Array, DType

Source: TypeAlias = str | os.PathLike[str] | bytes | onnx.ModelProto
StoredTensor: TypeAlias = onnx.TensorProto | onnx.SparseTensorProto


def read_model(source: Source) -> onnx.ModelProto:
    label = repr(os.fspath(source)) if isinstance(source, str | os.PathLike) else "the model"
    try:
        if isinstance(source, onnx.ModelProto):
            model = source
        elif isinstance(source, str | os.PathLike):
            model = onnx.load(source)
        elif isinstance(source, bytes | bytearray | memoryview):
            model = onnx.load_from_string(bytes(source))
        else:
            raise ModelError(f"expected a path, bytes or a ModelProto, got {type(source).__name__}")
    except OSError as error:
        raise ModelError(f"cannot read {label}: {error.strerror or error}") from error
    except (DecodeError, ValueError, onnx.checker.ValidationError) as error:
        raise ModelError(f"{label} is not a readable ONNX model: {error}") from error
    if not model.graph.output:
        raise ModelError(f"{label} is empty, or is not an ONNX model: it has no outputs")
    return model


def element_type(code: int) -> DType:
    try:
        dtype: DType = np.dtype(helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise ModelError(f"unknown element type {code}") from None
    if dtype.kind == "c":
        raise UnsupportedError(
            f"tensors of type {onnx.TensorProto.DataType.Name(code)} are not supported"
        )
    return dtype


def initializers(graph: onnx.GraphProto) -> dict[str, StoredTensor]:
    sparse = {tensor.values.name: tensor for tensor in graph.sparse_initializer}
    return {**{tensor.name: tensor for tensor in graph.initializer}, **sparse}


def tensor_data(tensor: StoredTensor) -> Array:
    if isinstance(tensor, onnx.SparseTensorProto):
        return _densified(tensor)
    element_type(tensor.data_type)
    try:
        return numpy_helper.to_array(tensor)
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise ModelError(f"cannot read the tensor {tensor.name!r}: {error}") from error


def _densified(tensor: onnx.SparseTensorProto) -> Array:
    """The indices are either row-major positions, or rows of coordinates."""
    values = tensor_data(tensor.values)
    try:
        dense = np.zeros(tuple(tensor.dims), values.dtype)
        if values.size:
            indices = tensor_data(tensor.indices)
            shape = (dense.size,) if indices.ndim == 1 else dense.shape
            positions = np.ravel_multi_index(tuple(np.atleast_2d(indices.T)), shape)
            dense.reshape(-1)[positions] = values
    except (TypeError, ValueError) as error:
        raise ModelError(f"cannot read the tensor {tensor.values.name!r}: {error}") from error
    return dense


def attribute_value(attribute: AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if attribute.type == AttributeProto.STRING:
        return value.decode(errors="replace")
    if attribute.type == AttributeProto.STRINGS:
        return [text.decode(errors="replace") for text in value]
    return tensor_data(value) if isinstance(value, StoredTensor) else value


@cache
def find_schema(domain: str, op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except onnx.defs.SchemaError:
        return None


@cache
def default_attributes(domain: str, op_type: str, opset: int) -> dict[str, Any]:
    schema = find_schema(domain, op_type, opset)
    declared = schema.attributes.items() if schema else ()
    return {name: attribute_value(a.default_value) for name, a in declared if a.default_value.type}


def canonical_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == AttributeProto.GRAPH]
