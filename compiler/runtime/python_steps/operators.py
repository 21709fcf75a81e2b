"""The ONNX operators that Python runs, on arrays, lists, dictionaries and None.

Each function takes a step's attributes, and returns the function from its inputs to its outputs.
A `NativeOperator` is such a function too, which compiled code can call without Python.
Saved artifacts call these, so the attributes of one may grow but never change their meaning.
"""

import io
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from onnxc.errors import UnsupportedError
from onnxc.runtime.native.linking import builtin, extension
from onnxc.runtime.strings.operators import MurmurHash3, StringNormalizer, Tokenizer
from onnxc.runtime.strings.regex import compile_re2
from onnxc.runtime.tensors import STRING, Array, dtype_named

Run = Callable[..., Any]
Implementation = TypeVar("Implementation", bound=Callable[..., Run])

IMPLEMENTATIONS: dict[tuple[str, str], Callable[..., Run]] = {
    ("", "StringNormalizer"): StringNormalizer,
    ("com.microsoft", "MurmurHash3"): MurmurHash3,
}
_ML = "ai.onnx.ml"
_KEYS_OF_A_NEW_DICT = 5  # for more, copying a template is faster than growing


def _implements(op_type: str, domain: str = "") -> Callable[[Implementation], Implementation]:
    def register(function: Implementation) -> Implementation:
        IMPLEMENTATIONS[domain, op_type] = function
        return function

    return register


def _each(function: Callable[[Any], Any], x: Array, dtype: Any) -> Array:
    return np.array(list(map(function, x.ravel().tolist())), dtype).reshape(x.shape)


def _padded(rows: Sequence[list[str]], shape: tuple[int, ...], fill: str = "") -> Array:
    width = max(map(len, rows), default=0)
    full = [row + [fill] * (width - len(row)) for row in rows]
    return np.array(full, STRING).reshape(*shape, width)


@_implements("Constant")
def _constant(value: Any) -> Run:
    return lambda: value


@_implements("SequenceConstruct")
def _sequence_construct() -> Run:
    return lambda *items: list(items)


@_implements("SequenceAt")
def _sequence_at() -> Run:
    return lambda sequence, position: sequence[position]


@_implements("SplitToSequence")
def _split_to_sequence(axis: int, keepdims: int) -> Run:
    def run(x: Array, split: Array) -> list[Array]:
        total = x.shape[axis]
        if split.ndim and (split.min(initial=0) < 0 or split.sum() != total):
            raise ValueError(f"parts of {split.tolist()} do not make an axis of {total}")
        ends = np.cumsum(split) if split.ndim else range(split, total + split, split)
        parts = np.split(x, ends, axis)[:-1]
        return parts if keepdims else [part.squeeze(axis) for part in parts]

    return run


@_implements("ConcatFromSequence")
def _concat_from_sequence(axis: int, new_axis: int) -> Run:
    return lambda items: np.stack(items, axis) if new_axis else np.concatenate(items, axis)


@_implements("Optional")
def _optional() -> Run:
    return lambda value: value


@_implements("OptionalGetElement")
def _optional_get_element() -> Run:
    def run(value: Any) -> Any:
        if value is None:
            raise ValueError("the optional is empty")
        return value

    return run


@_implements("Cast")
def _cast(to: str) -> Run:
    """Between strings and the widest numbers. Compiled code does the rest of a cast."""
    dtype = dtype_named(to)
    convert = _as_text if dtype == STRING else float if dtype.kind == "f" else _as_integer
    return lambda x: _each(convert, x, dtype)


def _as_text(number: float) -> str:
    if not isinstance(number, float):
        return str(int(number))
    return "NaN" if math.isnan(number) else f"{number:.8g}".replace("inf", "INF")


def _as_integer(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        return int(float(text))


@_implements("Unique")
def _unique() -> Run:
    """Return the distinct strings in order, and the place of each element among them."""

    def run(x: Array) -> tuple[Array, Array]:
        distinct, places = np.unique(x.ravel(), return_inverse=True)
        return distinct, places.reshape(x.shape)

    return run


@_implements("StringConcat")
def _string_concat() -> Run:
    return lambda x, y: np.asarray(x + y, STRING)


@_implements("StringSplit")
def _string_split(delimiter: str, maxsplit: int) -> Run:
    def run(x: Array) -> tuple[Array, Array]:
        rows = [text.split(delimiter or None, maxsplit) for text in x.flat]
        return _padded(rows, x.shape), np.array(list(map(len, rows)), np.int64).reshape(x.shape)

    return run


@_implements("RegexFullMatch")
def _regex_full_match(pattern: str) -> Run:
    match = compile_re2(pattern).fullmatch
    return lambda x: _each(lambda text: match(text) is not None, x, np.bool_)


@_implements("Tokenizer", "com.microsoft")
def _tokenizer(
    mark: int, mincharnum: int, pad_value: str, separators: list[str], tokenexp: str
) -> Run:
    """Python's `re` takes the patterns that have no automaton, such as those that look ahead."""
    with suppress(ValueError):
        return Tokenizer(mark, mincharnum, pad_value, separators, tokenexp)
    token, gaps = compile_re2(tokenexp), list(map(compile_re2, separators))

    def tokens(text: str) -> list[str]:
        parts = [match[0] for match in token.finditer(text)] if tokenexp else [text]
        for gap in gaps:
            parts = [piece for part in parts for piece in gap.split(part)]
        kept = [part for part in parts if len(part) >= mincharnum]
        return ["\x02", *kept, "\x03"] if mark else kept

    return lambda x: _padded(list(map(tokens, x.flat)), x.shape, pad_value)


@_implements("ImageDecoder")
def _image_decoder(pixel_format: str) -> Run:
    try:
        pillow = import_module("PIL.Image")
    except ImportError:
        raise UnsupportedError("ImageDecoder needs Pillow: install onnxc[image]") from None
    mode = {"RGB": "RGB", "BGR": "RGB", "Grayscale": "L"}[pixel_format]
    formats = ["BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM"]

    def run(stream: Array) -> Array:
        try:
            pixels = np.asarray(pillow.open(io.BytesIO(stream.data), formats=formats).convert(mode))
        except (OSError, SyntaxError, ValueError, pillow.DecompressionBombError):
            return np.zeros((0, 0, len(mode)), np.uint8)  # as the specification asks
        return np.atleast_3d(pixels)[..., :: -1 if pixel_format == "BGR" else 1]

    return run


@_implements("ZipMap", _ML)
def _zip_map(classlabels: list[int] | list[str]) -> Run:
    """The keys are in order, as in ONNX Runtime."""
    labels = tuple(classlabels)
    needs_none = len(labels) <= _KEYS_OF_A_NEW_DICT and classlabels == sorted(classlabels)
    template = {} if needs_none else dict.fromkeys(sorted(classlabels))
    return lambda x: _native_zip_map()(template, labels, x)


@cache
def _native_zip_map() -> Run:
    source = Path(__file__).with_name("zip_map.ll").read_text("utf-8")
    return builtin(extension(source, optimize=False)["onnxc_zip_map"])


@_implements("DictVectorizer", _ML)
def _dict_vectorizer(vocabulary: list[int | str], absent: int | str, dtype: str = "") -> Run:
    """It takes time for each item of the map, and next to none for the rest of the vocabulary.

    Earlier releases gave no `dtype`.
    """
    columns: dict[int | str, list[int]] = {}
    for column, key in enumerate(vocabulary):
        columns.setdefault(key, []).append(column)
    blank = np.full(len(vocabulary), absent, dtype_named(dtype) if dtype else STRING)

    def run(x: dict[int | str, Any]) -> Any:
        row = blank.copy()
        for key, value in x.items():
            for column in columns.get(key, ()):
                row[column] = value
        return row[None] if dtype else [row.tolist()]

    return run


@_implements("CastMap", _ML)
def _cast_map(cast_to: str, map_form: str, max_map: int) -> Run:
    """Strings are parsed, and floats are printed with six decimals, as in ONNX Runtime."""
    casts: dict[str, tuple[Run, object]] = {
        "TO_FLOAT": (float, 0.0),
        "TO_INT64": (_as_integer, 0),
        "TO_STRING": (lambda value: value if isinstance(value, str) else f"{value:f}", "0.f"),
    }
    convert, absent = casts[cast_to]
    is_sparse = {"DENSE": False, "SPARSE": True}[map_form]

    def run(x: dict[int, Any]) -> list[list[Any]]:
        if is_sparse and min(x, default=0) < 0:
            raise ValueError(f"the key {min(x)} is negative")
        keys = range(max_map) if is_sparse else sorted(x)
        return [[convert(x[key]) if key in x else absent for key in keys]]

    return run
