"""Data frames whose columns are a model's inputs."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import onnxc

from support.models import assert_same, parse, reference

TABLE = parse(
    """(float[N, 1] age__years_, int64[N] _1st, string[N, 1] city) => (older, second, code) {
        older = Neg(age__years_)
        second = Neg(_1st)
        code = ai.onnx.ml.LabelEncoder<keys_strings = ["Köln"], values_int64s = [7]>(city)
    }"""
)
COLUMNS = {"city": ["Rome", "Köln"], "id": [8, 9], "1st": [3, 4], "age (years)": [1.5, None]}
FEED = {
    "age__years_": np.float32([[1.5], [np.nan]]),
    "_1st": np.array([3, 4], np.int64),
    "city": np.array([["Rome"], ["Köln"]], object),
}

frames = pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame])


@pytest.fixture(scope="module")
def session():
    return onnxc.InferenceSession(TABLE.SerializeToString())


@frames
def test_columns_are_found_by_name(session, make):
    frame, model, expected = make(COLUMNS), session._sess.model, reference(TABLE, FEED)
    for outputs in session.run(None, frame), model.run(None, frame), model(frame):
        assert_same(outputs, expected)
    assert model(frame, _1st=[5, 6])[1].tolist() == [-5, -6]


def test_categories_and_nullable_numbers(session):
    kinds = {"city": "category", "1st": "Int32", "age (years)": "Float64"}
    assert_same(session.run(None, pd.DataFrame(COLUMNS).astype(kinds)), reference(TABLE, FEED))
    frame = pl.DataFrame(COLUMNS).cast({"city": pl.Categorical})
    assert_same(session.run(None, frame), reference(TABLE, FEED))


@frames
@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"age (years)": [1.0], "1st": [1]}, "'city' is missing"),
        (COLUMNS | {"city": ["Rome", None]}, "'city'.*which holds a"),
        (COLUMNS | {"age [years]": [1.0, 2.0]}, "'age__years_' is missing"),
    ],
)
def test_bad_frames(session, make, columns, message):
    with pytest.raises(onnxc.InputError, match=message):
        session.run(None, make(columns))


@frames
def test_an_only_input_takes_its_column_or_all(make):
    model = onnxc.compile(parse("(float[N, M] x) => (y) { y = Neg(x) }"))
    assert model(make({"a": [1], "b": [2.5]})).tolist() == [[-1, -2.5]]
    assert model.run(None, make({"a": [1], "x": [2.5]}))[0].tolist() == [[-2.5]]


@pytest.fixture(scope="module")
def three_columns():
    return onnxc.compile(parse("(float[N, 3] x) => (y) { y = Neg(x) }"))


@frames
def test_one_column_cannot_be_a_wider_input(three_columns, make):
    assert three_columns(make({"x": [1.0], "y": [2.0], "z": [3.0]})).tolist() == [[-1, -2, -3]]


def test_a_matrix_of_booleans_and_nullable_numbers(three_columns):
    frame = pd.DataFrame({"a": [True, False], "b": [2.5, None], "c": [3, 4]})
    expected = np.float32([[-1, -2.5, -3], [0, np.nan, -4]])
    for given in frame, frame.convert_dtypes():
        np.testing.assert_array_equal(three_columns(given), expected)
    with pytest.raises(onnxc.InputError, match="cannot be converted"):
        three_columns(frame.assign(c=["3", "4"]))
