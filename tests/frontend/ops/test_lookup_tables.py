"""Dictionaries of every size and spread, through LabelEncoder."""

import numpy as np
import pytest

import onnxc

from support.models import assert_same
from support.single_node import check, codes, node_model

LOWEST, HIGHEST = np.iinfo(np.int64).min, np.iinfo(np.int64).max
KEYS = {
    "compact": np.arange(-5, 300, 3),
    "highest": np.array([HIGHEST - 1, HIGHEST]),
    "extremes": np.array([LOWEST, 0, HIGHEST]),
    "random": codes(np.int64, 3000),
    "strided": np.arange(3000) << 40,
    "grid": (np.arange(60)[:, None] * 7001 + np.arange(50)).ravel(),
}


def case(keys):
    x = np.concatenate([keys, keys + 1, keys - 1, [LOWEST, HIGHEST, 0]])
    return x, {"keys_int64s": keys.tolist(), "values_int64s": range(len(keys)), "default_int64": -7}


@pytest.mark.parametrize("name", KEYS)
def test_integer_keys(name):
    x, attributes = case(KEYS[name])
    check("ai.onnx.ml.LabelEncoder", x, **attributes)


@pytest.mark.parametrize("name", ["highest", "random"])
def test_compiled_arithmetic_wraps(name):
    x, attributes = case(KEYS[name])
    places = {key: place for place, key in enumerate(attributes["keys_int64s"])}
    model = onnxc.compile(node_model("ai.onnx.ml.LabelEncoder", [x], **attributes)[0])
    assert_same([model(x)], [np.array([places.get(key, -7) for key in x.tolist()])])
