"""Compiled sorts and random draws."""

import numpy as np
import pytest

import onnxc

from support.models import assert_same, floats
from support.single_node import codes, fixed, ints, node_model


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_selection_is_stable(dtype):
    x = np.zeros((1, 1), dtype)
    model = onnxc.compile(node_model("TopK", [x, ints(1)], outputs=2, largest=0, dynamic=True)[0])
    extremes = ints(np.iinfo(dtype).min, -1, 0, np.iinfo(dtype).max, dtype=dtype)
    for length, count in (0, 0), (1, 1), (9, 0), (17, 17), (100, 1), (100, 90), (5000, 33):
        for x in codes(dtype, 3, length), extremes[codes(np.uint8, 3, length) % 4]:
            order = np.argsort(x, kind="stable")[:, :count]
            assert_same(model(x, ints(count)), [np.take_along_axis(x, order, 1), order])


def test_whole_sort_is_stable():
    model = onnxc.compile(node_model("Unique", [floats(1)], outputs=4, dynamic=True)[0])
    for length in 0, 1, 2, 15, 16, 17, 63, 64, 1000:
        x = np.rint(floats(length) * 9)
        assert_same(
            model(x), np.unique(x, return_index=True, return_inverse=True, return_counts=True)
        )


def test_long_rows_of_wide_keys():
    extremes = ints(np.iinfo(np.int64).min, -1, 0, np.iinfo(np.int64).max)
    x = np.stack([codes(np.int64, 300), extremes[codes(np.uint8, 300) % 4], np.full(300, 7)])
    model = onnxc.compile(node_model("TopK", [x, fixed(ints(300))], outputs=2, largest=0)[0])
    np.testing.assert_array_equal(model(x)[1], np.argsort(x, kind="stable"))


def test_sort_of_most_of_a_row():
    x = floats(4, 37)
    model = onnxc.compile(node_model("TopK", [x, fixed(ints(20))], outputs=2)[0])
    np.testing.assert_array_equal(model(x)[1], np.argsort(-x)[:, :20])


@pytest.mark.parametrize("seed", [None, 3.0])
def test_only_a_seed_repeats_the_series_of_draws(seed):
    source, _ = node_model("RandomUniform", [], shape=[8], seed=seed)
    first, second = ([model(), model()] for model in (onnxc.compile(source) for _ in range(2)))
    assert not np.array_equal(*first)
    assert np.array_equal(first, second) == (seed is not None)
