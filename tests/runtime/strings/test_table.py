"""The native table of strings."""

import sys

import numpy as np
import pytest

from onnxc.runtime.native.compiling import object_code
from onnxc.runtime.native.image import Image
from onnxc.runtime.native.triples import SYSTEMS
from onnxc.runtime.strings.table import StringTable, library_source


@pytest.mark.parametrize("triple", [triple for own in SYSTEMS.values() for triple in own.values()])
def test_the_code_links_for_every_system(triple):
    image = Image([object_code(library_source(), triple, optimize=True)])
    imports = {name for name in image.table if isinstance(name, str) and name[:2] != "Py"}
    assert imports <= {"malloc", "free", "memcpy", "memset", "bzero"}


def test_handles_are_those_of_a_dictionary():
    random = np.random.default_rng(0)
    letters = ["a", "b", "\0", "é", "\ud800", "\U0010ffff"]
    words = ["".join(letters[n] for n in random.integers(0, 6, n % 20)) for n in range(5000)]
    words += ["x" * 100_000, "x" * 99_999 + "y"]
    own = list(dict.fromkeys(words[:300]))
    table = StringTable(StringTable.of(own))
    for given in words, words[::-1]:
        numbers = {word: n for n, word in enumerate(dict.fromkeys([*own, *given]))}
        handles = table.encode(np.array(given, object).reshape(2, -1))
        assert handles.ravel().tolist() == [numbers[word] for word in given]
        assert table.decode(handles.T).T.ravel().tolist() == given
        table.clear()


WORDS = [["", "é"], ["中文", "a\0b"], ["😀", ""]]


@pytest.mark.parametrize("dtype", [object, str])
def test_arrays_that_need_no_converting(dtype):
    table, x = StringTable(), np.array(WORDS, dtype)
    for given in x, x[:, 1], x[::-1, :1], x[:0], x[1, 0, ...]:
        [handles, other] = table.encode_marked(b"\1\0", given, x)
        assert other is x
        assert table.decode(handles).tolist() == given.tolist()


@pytest.mark.parametrize(
    "given",
    [
        WORDS,
        np.array(WORDS).T,
        np.array(WORDS, ">U3"),
        np.array([b"a"]),
        np.array([1]),
        np.array(["a", None]),
        np.uint32([0x110000]).view("U1"),
    ],
)
def test_values_that_do(given):
    assert StringTable().encode_marked(b"\1", given) is False


def test_no_references_are_kept():
    word, number = "é" * 9, np.zeros(1)
    table, x = StringTable(), np.array([word], object)
    before = [sys.getrefcount(value) for value in (word, number, x)]
    for _ in range(10):
        table.encode_marked(b"\0\1", number, x)
        table.encode_marked(b"\0\1\1", number, x, number)
    assert [sys.getrefcount(value) for value in (word, number, x)] == before
