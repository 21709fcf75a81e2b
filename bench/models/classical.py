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


def table_input(columns: int) -> list[tuple[str, Any]]:
    """Return skl2onnx's declaration of a float table named "input"."""
    from skl2onnx.common.data_types import FloatTensorType

    return [("input", FloatTensorType([None, columns]))]
