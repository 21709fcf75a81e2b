"""Decision trees as flat tables."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from onnxc.ir.dtypes import INT64, Array
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Shape, Size

MODES = ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER")
LEQ, LT, GTE, GT, EQ, NEQ, MEMBER = range(len(MODES))


@dataclass(frozen=True)
class Forest:
    """A reference to a node is the number of a branch, or the bitwise inverse of a leaf's.

    `features` to `children` have an entry for each branch, and `children` has the false side
    first. `leaves`, `targets` and `weights` have one for each contribution to a target.
    """

    roots: Array
    features: Array
    modes: Array
    thresholds: Array
    nan_is_true: Array
    children: Array
    members: Mapping[int, Array]
    leaves: Array
    targets: Array
    weights: Array
    leaf_count: int
    target_count: int


@dataclass(frozen=True)
class Reached:
    """Where rows end up: `slot` maps a row, a group and a position in it to an index of `leaves`.

    A leaf of `leaf_count` stands for none.
    """

    groups: int
    width: int
    slot: Callable[[Shape], Size]
    leaves: Array


def validate(forest: Forest) -> None:
    branches = len(forest.modes)
    per_branch = (forest.features, forest.thresholds, forest.nan_is_true, forest.children)
    if any(len(table) != branches for table in per_branch):
        raise ValueError("the nodes' attributes differ in length")
    if not len(forest.leaves) == len(forest.targets) == len(forest.weights):
        raise ValueError("the leaves' attributes differ in length")
    ranges = {
        "child": (forest.children, -forest.leaf_count, branches),
        "root": (forest.roots, -forest.leaf_count, branches),
        "feature": (forest.features, 0, dims.LONGEST_AXIS),
        "mode": (forest.modes, 0, len(MODES)),
        "target": (forest.targets, 0, forest.target_count),
    }
    for meaning, (numbers, low, high) in ranges.items():
        if np.any((numbers < low) | (numbers >= high)):
            raise ValueError(f"a {meaning} is out of range")


def survey(forest: Forest) -> tuple[Array, Array, Array]:
    """Return each tree's depth, and each pair of a tree and one of its leaves."""
    trees, nodes = np.arange(len(forest.roots)), forest.roots
    branches, depths = len(forest.modes), np.zeros(len(forest.roots), INT64)
    found = []
    for depth in range(branches + 1):
        depths[trees] = depth
        found.append(np.stack([trees, ~nodes])[:, nodes < 0])
        distinct = np.unique((trees * branches + nodes)[nodes >= 0])  # subtrees may be shared
        if not distinct.size:
            trees, leaves = np.hstack(found)
            return depths, trees, leaves
        trees = np.repeat(distinct // branches, 2)
        nodes = forest.children[distinct % branches].ravel()
    raise ValueError("a tree has a cycle")


def grouped(depths: Array, groups: Array, count: int) -> Array:
    """Return a row of trees for each group, the deepest first, padded with -1."""
    layout = np.full((count, np.bincount(groups).max(initial=1)), -1)
    order = np.argsort(-depths, kind="stable")
    for group in np.unique(groups):
        own = order[groups[order] == group]
        layout[group, : len(own)] = own
    return layout
