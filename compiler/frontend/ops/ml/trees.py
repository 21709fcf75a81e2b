"""The tree ensembles of ai.onnx.ml, read into one form."""

from dataclasses import replace
from typing import Any

import numpy as np

from onnxc.frontend.ops.ml.aggregation import aggregate
from onnxc.frontend.ops.ml.forest import MODES, Forest
from onnxc.frontend.ops.ml.scores import (
    ML,
    TRANSFORMS,
    best_class,
    class_labels,
    labelled,
    samples,
    transformed,
    two_classes,
)
from onnxc.frontend.registry import operator
from onnxc.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT64, Array, DType
from onnxc.ir.tracing.tensor import Tensor, constant

Attributes = dict[str, Any]

_AGGREGATES = {"AVERAGE": "add", "SUM": "add", "MIN": "min", "MAX": "max"}
_MODE_NUMBERS = {f"BRANCH_{mode}": number for number, mode in enumerate(MODES[:-1])} | {"LEAF": -1}


def _table(attributes: Attributes, name: str, dtype: DType = INT64) -> Array:
    return np.asarray(attributes.get(f"{name}_as_tensor", attributes.get(name, ())), dtype).ravel()


def _nan_is_true(attributes: Attributes, count: int) -> Array:
    flags = _table(attributes, "nodes_missing_value_tracks_true", BOOL)
    return flags if flags.size else np.zeros(count, BOOL)


def _scores(forest: Forest, x: Tensor, function: str) -> Tensor:
    if function not in _AGGREGATES:
        raise ValueError(f"unknown aggregate_function {function!r}")
    totals = aggregate(forest, samples(x), _AGGREGATES[function])
    return totals / len(forest.roots) if function == "AVERAGE" else totals


@operator("TreeEnsemble", domain=ML, since=5)
def tree_ensemble(
    x: Tensor,
    *,
    attributes: Attributes,
    aggregate_function: int,
    post_transform: int,
    n_targets: int | None,
) -> Tensor:
    def side(name: str) -> Array:
        numbers = _table(attributes, f"nodes_{name}nodeids")
        if np.any(numbers < 0):
            raise ValueError("a child is out of range")
        return np.where(_table(attributes, f"nodes_{name}leafs"), ~numbers, numbers)

    modes, targets = _table(attributes, "nodes_modes"), _table(attributes, "leaf_targetids")
    listed = _table(attributes, "membership_values", FLOAT64)
    sets = (part[~np.isnan(part)] for part in np.split(listed, np.flatnonzero(np.isnan(listed))))
    forest = Forest(
        roots=_table(attributes, "tree_roots"),
        features=_table(attributes, "nodes_featureids"),
        modes=modes,
        thresholds=_table(attributes, "nodes_splits", FLOAT64),
        nan_is_true=_nan_is_true(attributes, len(modes)),
        children=np.stack([side("false"), side("true")], axis=1),
        members=dict(zip(np.flatnonzero(modes == MODES.index("MEMBER")).tolist(), sets)),
        leaves=np.arange(len(targets)),
        targets=targets,
        weights=_table(attributes, "leaf_weights", FLOAT64),
        leaf_count=len(targets),
        target_count=n_targets or int(targets.max(initial=0)) + 1,
    )
    scores = _scores(forest, x, list(_AGGREGATES)[aggregate_function])
    return transformed(scores, TRANSFORMS[post_transform]).cast(x.dtype)


def _forest_by_ids(attributes: Attributes, prefix: str, target_count: int) -> Forest:
    """The older operators name a node by its tree and an id. A tree's first node is its root."""
    trees = _table(attributes, "nodes_treeids")
    modes = np.array([_MODE_NUMBERS[mode] for mode in attributes.get("nodes_modes", ())], INT64)
    is_branch = modes >= 0
    references = np.where(is_branch, np.cumsum(is_branch) - 1, -np.cumsum(~is_branch, dtype=INT64))
    keys = (trees << 32) + _table(attributes, "nodes_nodeids")
    order = np.argsort(keys)

    def find(tree_ids: Array, node_ids: Array) -> Array:
        wanted = (tree_ids << 32) + node_ids
        found = order[np.searchsorted(keys, wanted, sorter=order).clip(max=len(keys) - 1)]
        if np.any(keys[found] != wanted):
            raise ValueError("it refers to a node that it does not have")
        return np.asarray(references[found])

    children = [
        find(trees[is_branch], _table(attributes, f"nodes_{side}nodeids")[is_branch])
        for side in ("false", "true")
    ]
    weighted = find(
        _table(attributes, f"{prefix}_treeids"), _table(attributes, f"{prefix}_nodeids")
    )
    is_used = weighted < 0  # some converters also list weights for branches
    if target_count == 1:  # ONNX Runtime then reads only the first weight of each leaf
        is_used &= np.isin(np.arange(len(weighted)), np.unique(weighted, return_index=True)[1])
    return Forest(
        roots=references[np.unique(trees, return_index=True)[1]],
        features=_table(attributes, "nodes_featureids")[is_branch],
        modes=modes[is_branch],
        thresholds=_table(attributes, "nodes_values", FLOAT64)[is_branch],
        nan_is_true=_nan_is_true(attributes, len(modes))[is_branch],
        children=np.stack(children, axis=1),
        members={},
        leaves=~weighted[is_used],
        targets=_table(attributes, f"{prefix}_ids")[is_used],
        weights=_table(attributes, f"{prefix}_weights", FLOAT64)[is_used],
        leaf_count=int(np.sum(~is_branch)),
        target_count=target_count,
    )


def _shifted(scores: Tensor, base: Array) -> Tensor:
    return scores + constant(base, scores.dtype).expand(scores.shape) if base.size else scores


@operator("TreeEnsembleRegressor", domain=ML)
def tree_regressor(
    x: Tensor,
    *,
    attributes: Attributes,
    aggregate_function: str,
    post_transform: str,
    n_targets: int = 1,
) -> Tensor:
    scores = _scores(_forest_by_ids(attributes, "target", n_targets), x, aggregate_function)
    scores = _shifted(scores, _table(attributes, "base_values", FLOAT64))
    return transformed(scores, post_transform).cast(FLOAT32)


@operator("TreeEnsembleClassifier", domain=ML)
def tree_classifier(
    x: Tensor,
    *,
    attributes: Attributes,
    classlabels_int64s: list[int] | None,
    classlabels_strings: list[str] | None,
    post_transform: str,
) -> tuple[Tensor, Tensor]:
    labels = class_labels(classlabels_int64s, classlabels_strings)
    base = _table(attributes, "base_values", FLOAT64)
    forest = _forest_by_ids(attributes, "class", len(labels.array()))
    weighted = np.unique(forest.targets)
    if forest.target_count == 2 and len(weighted) == 1:  # the weights are the second class's
        forest = replace(forest, targets=np.zeros_like(forest.targets), target_count=1)
        score = _shifted(_scores(forest, x, "SUM"), base[weighted] if base.size > 1 else base)
        is_probability = post_transform in ("NONE", "PROBIT") and bool(np.all(forest.weights >= 0))
        scores, classes = two_classes(score, is_probability), score > (0.5 if is_probability else 0)
    else:
        scores = _shifted(_scores(forest, x, "SUM"), base)
        classes = best_class(scores)
    return labelled(labels, classes), transformed(scores, post_transform).cast(FLOAT32)
