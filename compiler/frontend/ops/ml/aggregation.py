"""The scores of a forest, from the leaves that each row reaches."""

from typing import Any

import numpy as np

from onnxc.frontend.ops.ml.forest import Forest, survey, validate
from onnxc.frontend.ops.ml.leaf_masks import masked, masks_are_faster
from onnxc.frontend.ops.ml.walking import walked
from onnxc.ir.arithmetic import where
from onnxc.ir.dtypes import INT32, INT64, Array, DType
from onnxc.ir.expr import lookup
from onnxc.ir.tracing.builder import current
from onnxc.ir.tracing.tensor import Tensor, constant, reduce, tabulate

_NOTHING = {"add": 0.0, "min": np.inf, "max": -np.inf}


def aggregate(forest: Forest, x: Tensor, op: str) -> Tensor:
    """Combine with "add", "min" or "max" the weights that each row reaches, for each target."""
    validate(forest)
    rows, used = x.shape[0], int(forest.features.max(initial=-1)) + 1
    current().require(used, "<=", x.shape[1], "the number of features that the trees use")
    depths, trees, leaves = survey(forest)
    values, owners = _leaf_values(forest, op, x.dtype), _owners(forest, trees, leaves)
    grouping = (np.zeros_like(depths), 1) if owners is None else (owners, forest.target_count)
    sizes = np.bincount(trees, minlength=len(depths))
    if masks_are_faster(forest, sizes, depths):
        reached = masked(forest, x, sizes, *grouping)
    else:
        reached = walked(forest, x, depths, *grouping)
    shape, width = [rows, forest.target_count], reached.width
    if owners is not None:
        weights = constant(getattr(values, "sum" if op == "add" else op)(1)[reached.leaves])
        totals = reduce(op, shape, [width], lambda i, k: weights[reached.slot((*i, *k))])
    else:
        distinct, choices = np.unique(values, axis=0, return_inverse=True)
        table, kinds = constant(distinct), constant(choices.ravel()[reached.leaves], INT32)
        found = tabulate([rows, width], lambda i: kinds[reached.slot((i[0], 0, i[1]))])
        totals = reduce(
            op, shape, [width], lambda i, k: table[lookup(found[i[0], *k], len(distinct)), i[1]]
        )
    return totals if op == "add" else where(totals.equals(_NOTHING[op]), 0, totals)


def _leaf_values(forest: Forest, op: str, dtype: DType) -> Array:
    """The extra last leaf contributes nothing."""
    values = np.full((forest.leaf_count + 1, forest.target_count), _NOTHING[op], dtype)
    combine: Any = {"add": np.add, "min": np.minimum, "max": np.maximum}[op]
    combine.at(values, (forest.leaves, forest.targets), forest.weights.astype(dtype))
    return values


def _owners(forest: Forest, trees: Array, leaves: Array) -> Array | None:
    """Return each tree's target, if none contributes to two, as in boosting."""
    first, last = np.full(forest.leaf_count, forest.target_count), np.full(forest.leaf_count, -1)
    np.minimum.at(first, forest.leaves, forest.targets)
    np.maximum.at(last, forest.leaves, forest.targets)
    owners = np.zeros(len(forest.roots), INT64)
    np.maximum.at(owners, trees, last[leaves])
    return None if np.any(first[leaves] < owners[trees]) else owners
