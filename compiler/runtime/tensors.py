"""The types of a model's inputs and outputs, and the conversion of what users pass."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np

from onnxc.errors import InputError

Array = np.ndarray[Any, Any]
LONGEST_AXIS = 2**31 - 1


@dataclass(frozen=True)
class TensorInfo:
    """A dynamic axis has the name that the model gave it, or None."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str | None, ...]

    def __str__(self) -> str:
        axes = ("?" if size is None else ascii(size).strip("'") for size in self.shape)
        return f"{self.dtype}[{', '.join(axes)}]"


def dtype_named(name: str) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype(
        getattr(np if hasattr(np, name) else import_module("ml_dtypes"), name)
    )
    return dtype


def converted(given: Any, expected: TensorInfo) -> Array:
    """Return an aligned row-major array of the expected type and shape, copying only if needed."""

    def refusal(got: str) -> InputError:
        return InputError(f"input {expected.name!r}: expected {expected}, got {got}")

    try:
        array = np.asarray(given)
    except (TypeError, ValueError) as error:
        raise refusal(f"a {type(given).__name__} that is not an array ({error})") from None
    got = f"{array.dtype}{list(array.shape)}"
    if array.ndim != len(expected.shape):
        raise refusal(f"{got}, of rank {array.ndim} instead of {len(expected.shape)}")
    for axis, (size, wanted) in enumerate(zip(array.shape, expected.shape)):
        if isinstance(wanted, int) and size != wanted:
            raise refusal(f"{got}, whose axis {axis} is {size} instead of {wanted}")
        if size > LONGEST_AXIS:
            raise refusal(f"{got}, whose axis {axis} is longer than {LONGEST_AXIS}")
    if array.dtype != expected.dtype:
        is_typeless = array.size == 0 and not isinstance(given, np.ndarray)
        if not is_typeless and _kind(array.dtype) not in _ACCEPTED[_kind(expected.dtype)]:
            raise refusal(f"{got}, which cannot be converted without changing its meaning")
        with np.errstate(all="ignore"):
            original, array = array, array.astype(expected.dtype)
        if _kind(expected.dtype) != "float" and not np.array_equal(original, array):
            raise refusal(f"{got}, with values that {expected.dtype} cannot hold")
    if array.dtype is not expected.dtype:  # such as long long for long
        array = array.view(expected.dtype)
    return array if array.flags.c_contiguous and array.flags.aligned else array.copy()


_ACCEPTED = {"float": ("float", "int", "bool"), "int": ("int", "bool"), "bool": ("int", "bool")}


def _kind(dtype: np.dtype[Any]) -> str:
    return next((kind for kind in _ACCEPTED if kind in dtype.name), "other")
