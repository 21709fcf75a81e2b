"""The operators on strings that `operators.ll` runs. Each is made from a step's attributes."""

from __future__ import annotations

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable
from ctypes import addressof, c_int64, c_void_p
from functools import cache
from typing import Any, ClassVar

import numpy as np

from onnxc.runtime.strings.automata import automaton_of
from onnxc.runtime.strings.table import StringTable, library
from onnxc.runtime.tensors import HANDLE, STRING, Array

Shape = tuple[int, ...]

_Function = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_void_p, c_void_p, c_int64, c_void_p)
_MOST_SEPARATORS = 256  # each takes a frame of the stack
_CASED_CHARACTERS = 0x1F000  # no later one has two cases
_ANY_CHARACTER = "(?s)."


class Words:
    """A structure of 64-bit words. An array or another structure in it is kept, by its address."""

    def __init__(self, *fields: int | Array | Words | StringTable | None) -> None:
        self._fields = fields
        self._words = (c_int64 * len(fields))(*map(_word, fields))
        self.address = addressof(self._words)


def _word(field: int | Array | Words | StringTable | None) -> int:
    if isinstance(field, np.ndarray):
        return int(field.ctypes.data)
    return field.address if isinstance(field, Words | StringTable) else field or 0


NativeCall = tuple[int, Words, int, int]  # a `%Step`


class NativeOperator(ABC):
    """A compiled model runs it on handles, through `step`. Called, it takes and gives an array."""

    function: ClassVar[str]
    dtype: ClassVar[np.dtype[Any]] = STRING

    @abstractmethod
    def attributes(self) -> Words: ...

    @abstractmethod
    def shape(self, given: Shape, last_axis: int) -> Shape: ...

    def step(self, input_rank: int, output_rank: int) -> NativeCall:
        return library()[self.function], self.attributes(), input_rank, output_rank

    def __call__(self, x: Array) -> Array:
        table, attributes, size = StringTable(StringTable.of([""])), self.attributes(), c_int64()
        handles, function = table.encode(x), _Function(library()[self.function])
        data = function(
            table.address, attributes.address, handles.ctypes.data, x.size, addressof(size)
        )
        table.check_memory()
        is_text = self.dtype == STRING
        result = np.empty(self.shape(x.shape, size.value), HANDLE if is_text else self.dtype)
        ctypes.memmove(result.ctypes.data, data, result.nbytes)
        return table.decode(result) if is_text else result


class StringNormalizer(NativeOperator):
    """Each character changes case on its own, as in C. The locale "C" changes only ASCII."""

    function = "onnxc_normalize"

    def __init__(
        self,
        case_change_action: str,
        is_case_sensitive: int,
        stopwords: list[str],
        locale: str = "",
    ) -> None:
        self._change = {"LOWER": _lower, "UPPER": _upper, "NONE": None}[case_change_action]
        self._fold = None if is_case_sensitive or not stopwords else _lower
        self._count = 128 if locale in ("C", "POSIX") else _CASED_CHARACTERS
        self._stop_words = stopwords

    def attributes(self) -> Words:
        change, fold = (_case_map(case, self._count) for case in (self._change, self._fold))
        codes = fold.tolist()
        folded = [word.translate(codes) for word in self._stop_words]
        return Words(change, len(change), fold, len(fold), StringTable.of(folded) if folded else 0)

    def shape(self, given: Shape, last_axis: int) -> Shape:
        return (*given[:-1], last_axis)


def _lower(character: str) -> str:
    return character.lower()[0]


def _upper(character: str) -> str:
    """Some capitals are several characters, as those of "ß" are."""
    return next(x for x in (character.upper(), character.title(), character) if len(x) == 1)


@cache
def _case_map(case: Callable[[str], str] | None, count: int) -> Array:
    return np.array([ord(case(chr(code))) for code in range(count)] if case else [], np.int32)


class Tokenizer(NativeOperator):
    function = "onnxc_tokenize"

    def __init__(
        self, mark: int, mincharnum: int, pad_value: str, separators: list[str], tokenexp: str
    ) -> None:
        if tokenexp == "." or separators == [""]:  # ONNX Runtime's two ways to ask for characters
            tokenexp, separators = _ANY_CHARACTER, []
        if len(separators) > _MOST_SEPARATORS:
            raise ValueError(f"it has more than {_MOST_SEPARATORS} separators")
        self._automata = list(map(automaton_of, separators or [tokenexp]))
        self._settings = len(separators), mincharnum, int(bool(mark))
        self._padding = pad_value.encode(errors="surrogatepass")

    def attributes(self) -> Words:
        tables = ((x.classes, len(x.classes) - 1, x.starts, x.moves) for x in self._automata)
        automata = Words(*(word for words in tables for word in words))
        texts = np.frombuffer(bytes(8) + b"\2\3" + self._padding + bytes(8), np.uint8)[8:]
        return Words(automata, *self._settings, texts, len(self._padding))

    def shape(self, given: Shape, last_axis: int) -> Shape:
        return (*given, last_axis)


class MurmurHash3(NativeOperator):
    function, dtype = "onnxc_murmur", np.dtype(np.uint32)

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def attributes(self) -> Words:
        return Words(self._seed % 2**32)

    def shape(self, given: Shape, last_axis: int) -> Shape:
        return given
