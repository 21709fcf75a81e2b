"""Find the leaves that rows reach by walking down the trees, with hardly any branches.

Every node becomes one test, `column <= threshold`, which NaN fails. The columns are the features,
then one for each set that a node tests for, then the negations of all those where needed. A node's
two children lie side by side, and a leaf fails its test and is its own first child, so a walk
can take more steps than it needs.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from onnxc.frontend.ops.ml.forest import EQ, GT, GTE, LT, MEMBER, NEQ, Forest, Reached, grouped
from onnxc.ir.arithmetic import is_nan, where
from onnxc.ir.dtypes import INT32, INT64, Array
from onnxc.ir.expr import Expr, guard, lookup, scalar
from onnxc.ir.symbolic.dims import Shape, Size
from onnxc.ir.tracing.tensor import Formula, Tensor, constant, reduce, tabulate

# A processor overlaps the walks of several trees, if each is a short chain of loads.
_FEWEST_LEVELS, _MOST_LEVELS = 2, 12
_USUAL_STAGES = 16
_LOPSIDED_DEPTH = 16  # few walks go on past it, so a branch that skips the others is predictable


def walked(forest: Forest, x: Tensor, depths: Array, owners: Array, groups: int) -> Reached:
    """`owners` has each tree's group."""
    layout = grouped(depths, owners, groups)
    walker = _Walker(forest, x, np.append(forest.roots, ~forest.leaf_count)[layout])
    slot = walker.walk(np.append(depths, 0)[layout].max(0))
    return Reached(groups, layout.shape[1], slot, walker.leaves)


class _Walker:
    """Slots 2b and 2b + 1 of the tables hold branch b's children. The roots follow those."""

    def __init__(self, forest: Forest, x: Tensor, roots: Array) -> None:
        self.shape = (x.shape[0], *roots.shape)
        self._columns, features, thresholds, children = _single_tests(forest, x)
        self._first_root = children.size
        nodes = np.concatenate([children.ravel(), roots.ravel()])
        self.leaves = np.where(nodes < 0, ~nodes, forest.leaf_count)
        # One load gives both a node's first child and its column.
        self._column_bits = int(features.max(initial=0)).bit_length()
        branch = np.where(nodes < 0, len(features), nodes)
        next_slots = np.where(nodes < 0, np.arange(len(nodes)), 2 * nodes)
        links = next_slots << self._column_bits | np.append(features, 0)[branch]
        self._links = constant(links, INT32 if links.max(initial=0) < 1 << 31 else INT64)
        self._thresholds = constant(np.append(thresholds, np.nan)[branch], x.dtype)

    def walk(self, depths: Array) -> Callable[[Shape], Size]:
        """Return the function from a row, a group and a tree to the slot that the walk ends in.

        Each stage goes a few levels down, in only those trees that are still deeper.
        """
        rows, groups, width = self.shape
        depth = int(depths.max())
        levels = min(max(-(-depth // _USUAL_STAGES), _FEWEST_LEVELS), _MOST_LEVELS)
        roots = Formula(self.shape, lambda i: scalar(self._first_root + i[1] * width + i[2]))
        stages: list[Tensor] = [roots.cast(self._links.dtype)]
        for done in range(0, depth, levels):
            step = self._descend_unless_done if done >= _LOPSIDED_DEPTH else self._descend
            descend = partial(step, stages[-1], min(levels, depth - done))
            stages.append(tabulate([rows, groups, int(np.sum(depths > done))], descend))
        last = {stage.shape[2]: stage for stage in stages}

        def slot(i: Shape) -> Size:
            result = last[width][i]
            for count, stage in last.items():
                result = guard(scalar(i[2]) < count, stage[i], result)
            return lookup(result, self._links.size)

        return slot

    def _descend_unless_done(self, slots: Tensor, levels: int, i: Shape) -> Expr:
        first_child = self._links[lookup(slots[i], self._links.size)] >> self._column_bits
        return guard(first_child.differs(slots[i]), self._descend(slots, levels, i), slots[i])

    def _descend(self, slots: Tensor, levels: int, i: Shape) -> Expr:
        slot = slots[i]
        for _ in range(levels):
            at = lookup(slot, self._links.size)
            link = self._links[at]
            column = lookup(link & (1 << self._column_bits) - 1, self._columns.shape[1])
            passes = self._columns[i[0], column] <= self._thresholds[at]
            slot = (link >> self._column_bits) + passes.cast(link.dtype)
        return slot


def _single_tests(forest: Forest, x: Tensor) -> tuple[Tensor, Array, Array, Array]:
    """Return the columns, and each branch's column, threshold and children."""
    used = int(forest.features.max(initial=-1)) + 1
    modes, features = forest.modes, forest.features.copy()
    with np.errstate(over="ignore"):
        thresholds = forest.thresholds.astype(x.dtype)
    sets: dict[tuple[int, tuple[float, ...]], int] = {}
    for branch in np.flatnonzero(modes >= EQ).tolist():
        members = forest.members[branch] if modes[branch] == MEMBER else [thresholds[branch]]
        key = (int(features[branch]), tuple(map(float, members)))
        features[branch], thresholds[branch] = used + sets.setdefault(key, len(sets)), 0.5

    def below(limits: Array) -> Array:
        with np.errstate(over="ignore"):
            return np.where(limits == -np.inf, np.nan, np.nextafter(limits, -np.inf))

    is_swapped = np.isin(modes, (GTE, GT, NEQ))
    # Nothing compares with a NaN threshold, so its test is false however it is turned.
    is_swapped &= ~np.isnan(thresholds)
    thresholds = np.where(np.isin(modes, (LT, GTE)), below(thresholds), thresholds)
    # A test that NaN must pass is the failure of the opposite test, on the negated column.
    is_negated = (forest.nan_is_true | (modes == NEQ)) != is_swapped
    opposite = np.where(np.isnan(thresholds), np.inf, below(-thresholds))
    thresholds = np.where(is_negated, opposite, thresholds)
    children = np.where(
        (is_swapped != is_negated)[:, None], forest.children[:, ::-1], forest.children
    )
    columns, width = _with_sets(x, used, list(sets)), used + len(sets)
    if is_negated.any():
        features += width * is_negated
        columns = _joined(columns, width, Formula([x.shape[0], width], _negation(columns)))
    return columns, features, thresholds, children


def _negation(x: Tensor) -> Callable[[Shape], Expr]:
    return lambda i: -x[i]


def _joined(left: Tensor, width: int, right: Tensor) -> Tensor:
    """Return the first columns of one matrix, followed by those of another."""
    return tabulate(
        [left.shape[0], width + right.shape[1]],
        lambda i: guard(scalar(i[1]) < width, left[i], right[i[0], i[1] - width]),
    )


def _with_sets(x: Tensor, used: int, sets: list[tuple[int, tuple[float, ...]]]) -> Tensor:
    """A set's column is 0 for a member, 1 for another number, and NaN for NaN."""
    if not sets:
        return x
    longest = max(len(members) for _, members in sets)
    padded = [[*members, *[np.nan] * (longest - len(members))] for _, members in sets]
    table, features = constant(padded, x.dtype), constant([feature for feature, _ in sets], INT32)
    values = Formula([x.shape[0], len(sets)], lambda i: x[i[0], lookup(features[i[1]], used)])
    is_other = reduce(
        "and", values.shape, [longest], lambda i, k: values[i].differs(table[i[1], *k])
    )
    return _joined(x, used, where(is_nan(values), values, is_other.cast(x.dtype)))
