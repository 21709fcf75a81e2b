"""Element types. They are NumPy's, with the narrow ones from `ml_dtypes`, one per byte."""

from functools import cache
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, Any]

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
UINT8: DType = np.dtype(np.uint8)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT64: DType = np.dtype(np.uint64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)


@cache  # NumPy works out a name anew each time, in Python
def is_float(dtype: DType) -> bool:
    return "float" in dtype.name


@cache
def is_integer(dtype: DType) -> bool:
    return "int" in dtype.name


@cache
def is_signed(dtype: DType) -> bool:
    return dtype.name.startswith("int")


def arithmetic_type(dtype: DType) -> DType:
    """Return the type that computes on values stored as `dtype`."""
    if is_float(dtype) and dtype.itemsize < 4:
        return FLOAT32
    if is_integer(dtype) and dtype.kind not in "iu":
        return INT8 if is_signed(dtype) else UINT8
    return dtype


def lowest(dtype: DType) -> float:
    """Return the value that no other is below: the identity of `max`."""
    if dtype == BOOL:
        return False
    return -np.inf if is_float(dtype) else int(ml_dtypes.iinfo(dtype).min)


def highest(dtype: DType) -> float:
    if dtype == BOOL:
        return True
    return np.inf if is_float(dtype) else int(ml_dtypes.iinfo(dtype).max)
