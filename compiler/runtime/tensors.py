"""The types of a model's inputs and outputs, and the conversion of what users pass."""

from array import array as PackedNumbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from importlib import import_module
from typing import Any

import numpy as np

from onnxc.errors import InputError

Array = np.ndarray[Any, Any]
LONGEST_AXIS = 2**31 - 1
STRING: np.dtype[Any] = np.dtype(object)
HANDLE: np.dtype[Any] = np.dtype(np.int64)
SEQUENCE, OPTIONAL, INT_MAP, STRING_MAP = "seq", "optional", "map<int64>", "map<string>"
MAPS = (INT_MAP, STRING_MAP)


@dataclass(frozen=True)
class TensorInfo:
    """A dynamic axis has the name that the model gave it, or None. Strings have the dtype object.

    A sequence, map or optional has an empty shape, and the dtype of the tensors in it.
    """

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str | None, ...]
    _containers: tuple[str, ...] = field(default=(), repr=False)  # outermost first

    def __str__(self) -> str:
        element = "string" if self.dtype == STRING else str(self.dtype)
        if self._containers:
            return " of ".join([*self._containers, element])
        axes = ("?" if size is None else ascii(size).strip("'") for size in self.shape)
        return f"{element}[{', '.join(axes)}]"


def containers(info: TensorInfo) -> tuple[str, ...]:
    return info._containers


def is_numeric(info: TensorInfo) -> bool:
    return not containers(info) and info.dtype != STRING


def native_form(info: TensorInfo) -> TensorInfo:
    """Return the tensor that compiled code sees, which `handles.py` explains."""
    if is_numeric(info):
        return info
    is_list = containers(info) and containers(info)[0] not in MAPS
    return TensorInfo(info.name, HANDLE, (None,) if is_list else info.shape)


def onnx_type(info: TensorInfo) -> str:
    """Return the type as ONNX Runtime spells it, such as "seq(map(string,tensor(float)))"."""
    names = {"float32": "float", "float64": "double", "object": "string"}
    text = f"tensor({names.get(info.dtype.name, info.dtype.name.replace('_', ''))})"
    openings = {INT_MAP: "map(int64,", STRING_MAP: "map(string,"}
    for container in reversed(containers(info)):
        text = f"{openings.get(container, container + '(')}{text})"
    return text


def described(info: TensorInfo) -> dict[str, Any]:
    fields = {"name": info.name, "dtype": info.dtype.name, "shape": info.shape}
    return {**fields, "containers": containers(info)} if containers(info) else fields


def read_info(fields: Mapping[str, Any]) -> TensorInfo:
    dtype, shape = dtype_named(fields["dtype"]), tuple(fields["shape"])
    return TensorInfo(fields["name"], dtype, shape, tuple(fields.get("containers", ())))


def dtype_named(name: str) -> np.dtype[Any]:
    if name == STRING.name:
        return STRING
    dtype: np.dtype[Any] = np.dtype(
        getattr(np if hasattr(np, name) else import_module("ml_dtypes"), name)
    )
    return dtype


class _MismatchError(Exception):
    """Describes a value that will not do. Most do, so no message is written beforehand."""


def converted(
    given: Any, expected: TensorInfo, role: str = "input", any_shape: bool = False
) -> Any:
    """Return an aligned row-major array of the expected type and shape, copying only if needed.

    A sequence is a list, a map is a dictionary, and an empty optional is None.
    """
    try:
        if containers(expected):
            return _contents(given, containers(expected), expected.dtype)
        return _tensor(given, expected.dtype, None if any_shape else expected.shape)
    except _MismatchError as got:
        raise InputError(f"{role} {expected.name!r}: expected {expected}, got {got}") from None


def _contents(given: Any, nesting: tuple[str, ...], dtype: np.dtype[Any]) -> Any:
    if not nesting:
        return _tensor(given, dtype, None)
    if nesting[0] == OPTIONAL:
        return None if given is None else _contents(given, nesting[1:], dtype)
    if nesting[0] == SEQUENCE and isinstance(given, list | tuple):
        return [_contents(item, nesting[1:], dtype) for item in given]
    if nesting[0] == SEQUENCE or not isinstance(given, Mapping):
        raise _MismatchError(f"a {type(given).__name__} in place of the {nesting[0]}")
    keys = _keys(given, nesting[0])
    if not nesting[1:] and dtype.char in "fd" and set(map(type, given.values())) <= {float}:
        return dict(zip(keys, PackedNumbers(dtype.char, given.values())))  # far faster than NumPy
    if not nesting[1:] and set(map(type, given.values())) <= {int, float, str}:
        return dict(zip(keys, _tensor(list(given.values()), dtype, None).tolist()))
    items = (_contents(value, nesting[1:], dtype) for value in given.values())
    return dict(zip(keys, (x.item() if getattr(x, "ndim", 1) == 0 else x for x in items)))


def _keys(given: Mapping[Any, Any], container: str) -> Iterable[Any]:
    if container == STRING_MAP and set(map(type, given)) <= {str}:
        return given
    try:
        keys = _tensor(list(given), HANDLE if container == INT_MAP else STRING, (None,))
    except _MismatchError as got:
        raise _MismatchError(f"keys {got}") from None
    return list(keys.tolist())


def _tensor(given: Any, dtype: np.dtype[Any], shape: tuple[int | str | None, ...] | None) -> Array:
    try:
        if not isinstance(given, np.ndarray) and hasattr(given, "__dlpack__"):
            given = _shared(given)
        array = original = np.asarray(given, STRING if dtype == STRING else None)
    except (RuntimeError, TypeError, ValueError) as error:
        raise _MismatchError(f"a {type(given).__name__} that is not an array ({error})") from None
    if shape == () and array.size == 1:  # callers pass scalars that way to ONNX Runtime
        array = array.reshape(())
    try:
        _check_shape(array, shape)
        if dtype == STRING:
            array = _strings(array)
        elif array.dtype != dtype:
            array = _cast(array, dtype, array.size == 0 and not isinstance(given, np.ndarray))
    except _MismatchError as fault:
        got = f"{getattr(given, 'dtype', original.dtype)}{list(original.shape)}"
        raise _MismatchError(f"{got}, {fault}") from None
    if array.dtype is not dtype and dtype != STRING:  # such as long long for long
        array = array.view(dtype)
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else array.copy()


def _check_shape(array: Array, shape: tuple[int | str | None, ...] | None) -> None:
    if shape is not None and array.ndim != len(shape):
        raise _MismatchError(f"of rank {array.ndim} instead of {len(shape)}{_hint(array, shape)}")
    for axis, (size, wanted) in enumerate(zip(array.shape, shape or array.shape)):
        if size != wanted and isinstance(wanted, int):
            hint = _hint(array, shape or ())
            raise _MismatchError(f"whose axis {axis} is {size} instead of {wanted}{hint}")
        if size > LONGEST_AXIS:
            raise _MismatchError(f"whose axis {axis} is longer than {LONGEST_AXIS}")


def _cast(array: Array, dtype: np.dtype[Any], is_typeless: bool) -> Array:
    if not is_typeless and _kind(array.dtype) not in _ACCEPTED[_kind(dtype)]:
        raise _MismatchError("which cannot be converted without changing its meaning")
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
    if _kind(dtype) != "float" and not np.array_equal(array, result):
        raise _MismatchError(f"with values that {dtype} cannot hold")
    return result


def _shared(tensor: Any) -> Any:
    """DLPack lacks some types, such as strings, that the tensor may have other ways to give."""
    try:
        return np.from_dlpack(tensor)
    except (BufferError, RuntimeError, TypeError):
        if hasattr(tensor, "__array__"):
            return tensor
        raise ValueError("NumPy cannot read it through DLPack: is it on the CPU?") from None


def _hint(array: Array, shape: tuple[int | str | None, ...]) -> str:
    """Say which of the usual slips would explain the array's shape."""

    def fits(sizes: tuple[int, ...]) -> bool:
        agree = (size == wanted for size, wanted in zip(sizes, shape) if isinstance(wanted, int))
        return len(sizes) == len(shape) and all(agree)

    cures = {"add a batch axis with x[None]": (1, *array.shape)}
    sizes, x = ((1, *array.shape), "x[None]") if array.ndim == 3 else (array.shape, "x")
    if len(sizes) == 4:
        for change, order in ("NHWC to NCHW", (0, 3, 1, 2)), ("NCHW to NHWC", (0, 2, 3, 1)):
            cures[f"change {change} with {x}.transpose{order}"] = tuple(sizes[n] for n in order)
    return next((f": {cure}" for cure, result in cures.items() if fits(result)), "")


def _strings(array: Array) -> Array:
    def text(item: object) -> str:
        if not isinstance(item, str | bytes):
            raise _MismatchError(f"which holds a {type(item).__name__}")
        return item.decode(errors="surrogateescape") if isinstance(item, bytes) else str(item)

    items = array.ravel().tolist()
    if set(map(type, items)) <= {str}:
        return array
    return np.array(list(map(text, items)), STRING).reshape(array.shape)


_ACCEPTED = {"float": ("float", "int", "bool"), "int": ("int", "bool"), "bool": ("int", "bool")}


@lru_cache  # a dtype is slow to give its name
def _kind(dtype: np.dtype[Any]) -> str:
    return next((kind for kind in _ACCEPTED if kind in dtype.name), "other")
