"""Data frames as inputs. Neither pandas nor Polars is imported: their methods are alike."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxc.runtime.tensors import STRING, TensorInfo


def is_frame(given: object) -> bool:
    return hasattr(given, "columns") and hasattr(given, "to_numpy")


def frame_feed(frame: Any, inputs: Sequence[TensorInfo]) -> dict[str, Any]:
    """Give each input the column of its name. An only input that none fits takes them all."""
    labels = {str(label): label for label in frame.columns}
    if any(x.name not in labels for x in inputs):
        labels = _by_exported_name(labels) | labels
    feed = {x.name: _column(frame[labels[x.name]], x) for x in inputs if x.name in labels}
    if len(inputs) == 1 and len(inputs[0].shape) == 2:
        [only] = inputs
        if not feed or (isinstance(only.shape[1], int) and only.shape[1] != 1):
            return {only.name: _matrix(frame, only)}
    return feed


def _matrix(frame: Any, info: TensorInfo) -> Any:
    """pandas makes objects of numbers that are nullable, or that have booleans beside them."""
    matrix = frame.to_numpy()
    if matrix.dtype == STRING and info.dtype != STRING and len({*frame.columns}) == matrix.shape[1]:
        return np.column_stack([frame[label].to_numpy() for label in frame.columns])
    return matrix


def _column(series: Any, info: TensorInfo) -> Any:
    array = series.to_numpy()
    return array[:, None] if (array.ndim, len(info.shape)) == (1, 2) else array


def _by_exported_name(labels: dict[str, Any]) -> dict[str, Any]:
    """skl2onnx names the input of a column "age (years)" `age__years_`, and of "1st" `_1st`."""
    groups: dict[str, list[Any]] = {}
    for text, label in labels.items():
        groups.setdefault(re.sub(r"[^\w+]|^(?=[0-9])", "_", text), []).append(label)
    return {name: group[0] for name, group in groups.items() if len(group) == 1}
