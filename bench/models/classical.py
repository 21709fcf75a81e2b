"""Classical machine learning."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import onnx

from feeds import (
    Feeds,
)


def fit(estimator: Any, features: np.ndarray, labels: np.ndarray) -> Feeds:
    """Fit an estimator, and return one and a hundred rows it has not seen."""
    order = np.random.default_rng(0).permutation(len(labels))
    rows = features[order].astype(np.float32)
    estimator.fit(rows[101:], labels[order][101:])
    return {"input": rows[:1]}, {"input": rows[1:101]}


def sklearn_logistic(path: Path) -> Feeds:
    """A scaler and logistic regression with string labels and a ZipMap output."""
    from skl2onnx import to_onnx
    from sklearn.datasets import load_breast_cancer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    data = load_breast_cancer()
    pipeline = make_pipeline(StandardScaler(), LogisticRegression())
    feeds = fit(pipeline, data.data, data.target_names[data.target])
    onnx.save(
        to_onnx(pipeline, name="logistic", initial_types=table_input(data.data.shape[1])), path
    )
    return feeds


def sklearn_forest(path: Path) -> Feeds:
    """A 100-tree random forest over ten classes, without ZipMap."""
    from skl2onnx import to_onnx
    from sklearn.datasets import load_digits
    from sklearn.ensemble import RandomForestClassifier

    forest = RandomForestClassifier(100, random_state=0)
    feeds = fit(forest, *load_digits(return_X_y=True))
    # A tied vote is decided by rounding, so a row with one is replaced.
    rows = feeds[1]["input"]
    votes = np.sort(forest.predict_proba(rows))
    rows[votes[:, -1] - votes[:, -2] < 1e-3] = feeds[0]["input"]
    onnx.save(to_onnx(forest, initial_types=table_input(64), options={"zipmap": False}), path)
    return feeds


def lightgbm_regressor(path: Path) -> Feeds:
    """A 200-tree LightGBM regressor on a table with missing values."""
    from lightgbm import LGBMRegressor
    from onnxmltools import convert_lightgbm
    from onnxmltools.convert.common.data_types import FloatTensorType
    from sklearn.datasets import load_diabetes

    features, target = load_diabetes(return_X_y=True)
    features[np.random.default_rng(0).random(features.shape) < 0.05] = np.nan
    booster = LGBMRegressor(
        n_estimators=200, min_child_samples=5, random_state=0, n_jobs=1, verbose=-1
    )
    feeds = fit(booster, features, target)
    types = [("input", FloatTensorType([None, features.shape[1]]))]
    onnx.save(convert_lightgbm(booster, name="booster", initial_types=types), path)
    return feeds


def table_pipeline(encoder: Any, estimator: Any, path: Path) -> Feeds:
    """Fit and export a pipeline over eight columns of numbers and four of strings."""
    from skl2onnx import convert_sklearn
    from skl2onnx.common.data_types import FloatTensorType, StringTensorType
    from sklearn.compose import ColumnTransformer
    from sklearn.impute import SimpleImputer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    rng, rows = np.random.default_rng(0), 10_000
    numbers = {f"number{n}": rng.normal(size=(rows, 1)).astype(np.float32) for n in range(8)}
    words = {
        name: np.char.add(f"{name} ", rng.integers(0, count, (rows, 1)).astype(str))
        for name, count in {"city": 200, "plan": 4, "device": 12, "country": 40}.items()
    }
    score = numbers["number0"] + (words["plan"] == "plan 1") + rng.normal(size=(rows, 1))
    numbers["number1"][::17] = np.nan
    columns = numbers | words
    scaling = make_pipeline(SimpleImputer(), StandardScaler())
    steps = [("numbers", scaling, list(range(8))), ("words", encoder, list(range(8, 12)))]
    pipeline = make_pipeline(ColumnTransformer(steps), estimator)
    table = np.hstack([column.astype(object) for column in columns.values()])
    pipeline.fit(table, np.where(score[:, 0] > 0.5, "leaves", "stays"))
    types = [
        (x, (FloatTensorType if x in numbers else StringTensorType)([None, 1])) for x in columns
    ]
    onnx.save(convert_sklearn(pipeline, initial_types=types), path)
    return {name: column[:1] for name, column in columns.items()}, columns


def table_logistic(path: Path) -> Feeds:
    """Imputing, scaling and one-hot strings before a logistic regression, with ZipMap."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import OneHotEncoder

    encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    return table_pipeline(encoder, LogisticRegression(), path)


def text_logistic(path: Path) -> Feeds:
    """TF-IDF of words and word pairs before a logistic regression."""
    from skl2onnx import convert_sklearn
    from skl2onnx.common.data_types import StringTensorType
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    rng = np.random.default_rng(0)
    words = np.array(["".join(rng.choice(list("abcdefghijklmnop"), 6)) for _ in range(8000)])
    texts = np.array([" ".join(words[rng.zipf(1.2, 60) % len(words)]) for _ in range(2000)])
    counts = TfidfVectorizer(ngram_range=(1, 2), max_features=20_000)
    pipeline = make_pipeline(counts, LogisticRegression()).fit(texts, rng.integers(0, 2, 2000))
    types = [("text", StringTensorType([None, 1]))]
    options = {id(counts): {"locale": "C"}}
    onnx.save(convert_sklearn(pipeline, initial_types=types, options=options), path)
    return {"text": texts[:1, None]}, {"text": texts[:300, None]}


def table_input(columns: int) -> list[tuple[str, Any]]:
    """Return skl2onnx's declaration of a float table named "input"."""
    from skl2onnx.common.data_types import FloatTensorType

    return [("input", FloatTensorType([None, columns]))]
