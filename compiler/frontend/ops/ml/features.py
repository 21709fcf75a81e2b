"""The operators of ai.onnx.ml that prepare features."""

from typing import Any

import numpy as np

from onnxc.frontend.kinds import as_kind, handles_of, is_text, kind_of, literal
from onnxc.frontend.ops.lookup_tables import translated
from onnxc.frontend.ops.ml.scores import ML
from onnxc.frontend.ops.padding import padded
from onnxc.frontend.ops.slicing import concat
from onnxc.frontend.registry import operator
from onnxc.ir.arithmetic import is_nan, sqrt, where
from onnxc.ir.dtypes import FLOAT32, INT32, INT64, Array, is_float
from onnxc.ir.expr import const, lookup
from onnxc.ir.symbolic import dims
from onnxc.ir.tracing.builder import current
from onnxc.ir.tracing.tensor import Tensor, constant, tabulate
from onnxc.runtime.tensors import STRING


@operator("Scaler", domain=ML)
def scaler(x: Tensor, *, offset: list[float] | None, scale: list[float] | None) -> Tensor:
    wide = x if is_float(x.dtype) else x.cast(FLOAT32)
    offsets, scales = (constant(v, wide.dtype).expand(x.shape) for v in (offset or 0, scale or 1))
    return ((wide - offsets) * scales).cast(FLOAT32)


@operator("Normalizer", domain=ML)
def normalizer(x: Tensor, *, norm: str) -> Tensor:
    x = x.cast(FLOAT32)
    if norm == "MAX":
        divisor = x.max(-1, keepdims=True)
    elif norm == "L1":
        divisor = abs(x).sum(-1, keepdims=True)
    elif norm == "L2":
        divisor = sqrt((x * x).sum(-1, keepdims=True))
    else:
        raise ValueError(f"unknown norm {norm!r}")
    return where(divisor.equals(0), x, x / divisor)


@operator("Binarizer", domain=ML)
def binarizer(x: Tensor, *, threshold: float) -> Tensor:
    return (x > (threshold if is_float(x.dtype) else int(np.floor(threshold)))).cast(x.dtype)


@operator("Imputer", domain=ML)
def imputer(
    x: Tensor,
    *,
    imputed_value_floats: list[float] | None,
    imputed_value_int64s: list[int] | None,
    replaced_value_float: float,
    replaced_value_int64: int,
) -> Tensor:
    imputed = imputed_value_floats or imputed_value_int64s
    if not imputed:
        raise ValueError("it has no values to impute")
    replaced = replaced_value_float if imputed_value_floats else replaced_value_int64
    is_missing = is_nan(x) if np.isnan(replaced) else x.equals(replaced)
    return where(is_missing, constant(imputed, x.dtype).expand(x.shape), x)


@operator("ArrayFeatureExtractor", domain=ML)
def array_feature_extractor(x: Tensor, indices: Tensor) -> Tensor:
    *outer, length = x.shape
    chosen = indices.reshape([indices.size])
    return tabulate(
        [*(outer or [1]), indices.size],
        lambda i: x[*i[: len(outer)], lookup(chosen[i[-1]], length, current().origin)],
    )


@operator("FeatureVectorizer", domain=ML)
def feature_vectorizer(*parts: Tensor, inputdimensions: list[int]) -> Tensor:
    """Each part is cut, or padded with zeros, to its stated width."""

    def fitted(x: Tensor, width: int) -> Tensor:
        shape = (x.shape[0], dims.product(x.shape[1:])) if x.rank > 1 else (1, x.size)
        matrix = x.reshape(shape).cast(FLOAT32)
        return padded(matrix, [0, 0], [0, width - shape[1]], "constant", const(0, FLOAT32))

    return concat(*(fitted(*part) for part in zip(parts, inputdimensions, strict=True)), axis=1)


@operator("OneHotEncoder", domain=ML)
def one_hot_encoder(
    x: Tensor, *, cats_int64s: list[int] | None, cats_strings: list[str] | None, zeros: int
) -> Tensor:
    categories = (
        handles_of(cats_strings or []) if is_text(x) else np.array(cats_int64s or [], INT64)
    )
    if not categories.size:
        raise ValueError("it has no categories of its input's type")
    places = translated(x.cast(INT64), categories, np.arange(len(categories), dtype=INT32), -1)
    if not zeros:
        unknown = (places < 0).cast(INT64).sum().count("the unknown categories")
        current().require(unknown, "==", 0, "the number of values that are in no category")
    return tabulate(
        [*x.shape, len(categories)], lambda i: places[i[:-1]].equals(i[-1]).cast(FLOAT32)
    )


def _listed(attributes: dict[str, Any], prefix: str) -> Array:
    forms = ("tensor", None), ("int64s", INT64), ("floats", FLOAT32), ("strings", STRING)
    for suffix, dtype in forms:
        if f"{prefix}_{suffix}" in attributes:
            return np.asarray(attributes[f"{prefix}_{suffix}"], dtype).ravel()
    raise ValueError(f"it has no {prefix}")


def _encoded(x: Tensor, keys: Array, values: Array, default: Any) -> Tensor:
    if len(keys) != len(values) or keys.dtype != kind_of(x).dtype:
        raise ValueError("the keys must have the input's type, and a value each")
    results, fallback = literal(values), literal(np.array(default, values.dtype))
    found = translated(x, literal(keys).array(), results.array(), fallback.array())
    return as_kind(found, kind_of(results))


@operator("LabelEncoder", domain=ML, since=2)
def label_encoder(
    x: Tensor,
    *,
    attributes: dict[str, Any],
    default_float: float,
    default_int64: int,
    default_string: str,
    default_tensor: Array | None,
) -> Tensor:
    keys, values = _listed(attributes, "keys"), _listed(attributes, "values")
    number = default_float if is_float(values.dtype) else default_int64
    default = default_string if values.dtype == STRING else number
    return _encoded(x, keys, values, default if default_tensor is None else default_tensor.flat[0])


@operator("LabelEncoder", domain=ML)
def label_encoder_by_position(
    x: Tensor, *, classes_strings: list[str], default_int64: int, default_string: str
) -> Tensor:
    return category_mapper(
        x,
        cats_int64s=list(range(len(classes_strings))),
        cats_strings=classes_strings,
        default_int64=default_int64,
        default_string=default_string,
    )


@operator("CategoryMapper", domain=ML)
def category_mapper(
    x: Tensor,
    *,
    cats_int64s: list[int],
    cats_strings: list[str],
    default_int64: int,
    default_string: str,
) -> Tensor:
    numbers, strings = np.array(cats_int64s, INT64), np.array(cats_strings, STRING)
    if is_text(x):
        return _encoded(x, strings, numbers, default_int64)
    return _encoded(x, numbers, strings, default_string)
