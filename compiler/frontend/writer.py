"""Write a graph of operators as ONNX."""

import math
import os
from pathlib import Path

import onnx
from onnx import helper

_LARGEST_INLINE_BYTES = 2**31 - 2**27  # protobuf's limit, less room for the graph itself


def save_model(model: onnx.ModelProto, path: str | os.PathLike[str]) -> None:
    """Weights that are too large for one file move out of `model`, to `PATH.data`."""
    weights = model.graph.initializer
    size = sum(
        math.prod(w.dims) * helper.tensor_dtype_to_np_dtype(w.data_type).itemsize for w in weights
    )
    data = Path(f"{os.fspath(path)}.data")
    if is_large := size > _LARGEST_INLINE_BYTES:
        data.unlink(missing_ok=True)  # or onnx would append to it
    onnx.save(model, path, "protobuf", save_as_external_data=is_large, location=data.name)
