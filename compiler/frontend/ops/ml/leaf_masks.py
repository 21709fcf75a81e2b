"""Find the leaves of small trees by ruling out the others, a vector of trees at a time.

A feature's thresholds cut its values into bins, in each of which every test has one outcome. An
outcome rules out the leaves on the test's other side. A table has for each bin a mask of the leaves
that are left, and the masks of a row's bins have one leaf of each tree in common. This is
QuickScorer, with its masks combined beforehand. A tree with many leaves takes several words.
"""

import numpy as np

from onnxc.frontend.ops.ml.forest import EQ, GTE, LT, MEMBER, NEQ, Forest, Reached, grouped
from onnxc.ir.arithmetic import is_nan, larger, where
from onnxc.ir.dtypes import FLOAT32, INT32, INT64, Array, DType
from onnxc.ir.expr import lookup
from onnxc.ir.symbolic.dims import Shape, Size
from onnxc.ir.tracing.tensor import Formula, Tensor, constant, reduce, reduce_tuples, tabulate

_LARGEST_TABLE = 8 << 20
_MOST_LEAVES = 256
# In cycles, for one row.
_LEVEL_OF_A_WALK, _FEATURE, _WORD, _THRESHOLD, _BYTE_OF_MASKS = 4, 16, 3, 1 / 8, 1 / 16
_COMPARISONS = (np.less_equal, np.less, np.greater_equal, np.greater, np.equal, np.not_equal)


def _word_bits(sizes: Array) -> int:
    return next((bits for bits in (8, 16) if sizes.max() <= bits), 32)


def masks_are_faster(forest: Forest, sizes: Array, depths: Array) -> bool:
    """`sizes` are the trees' numbers of leaves."""
    references = np.concatenate([forest.children.ravel(), forest.roots])
    parents = np.bincount(references[references >= 0], minlength=len(forest.modes))
    if not len(forest.modes) or sizes.max() > _MOST_LEAVES or (parents != 1).any():
        return False
    bits = _word_bits(sizes)
    words = int(np.sum(-(-sizes // bits)))
    levels = np.unique(forest.thresholds, return_inverse=True)[1]
    tests = np.unique(forest.features * len(levels) + levels)
    counts = np.unique(tests // len(levels), return_counts=True)[1]
    bins = len(tests) + 2 * len(counts) + 2 * sum(map(len, forest.members.values()))
    each_feature = _FEATURE + counts.max() * _THRESHOLD + words * bits / 8 * _BYTE_OF_MASKS
    is_faster = len(counts) * each_feature + words * _WORD < depths.sum() * _LEVEL_OF_A_WALK
    return bool(is_faster) and bins * words * bits // 8 <= _LARGEST_TABLE


def masked(forest: Forest, x: Tensor, sizes: Array, owners: Array, groups: int) -> Reached:
    """`owners` has each tree's group."""
    bits = _word_bits(sizes)
    word_owners = np.repeat(owners, -(-sizes // bits))
    layout = grouped(np.zeros_like(word_owners), word_owners, groups)
    places = np.argsort(layout, axis=None)[-len(word_owners) :]  # of each word, in the layout
    spans, order = _numbered_leaves(forest, sizes, bits)
    leaves = np.full((layout.size, 1 + bits), forest.leaf_count)
    leaves[places, 1:] = order.reshape(-1, bits)
    present = _masks((leaves[:, 1:] < forest.leaf_count), bits)

    features, cuts, tables = np.unique(forest.features), [], []
    for feature in features:
        branches = np.flatnonzero(forest.features == feature)
        cuts.append(_cuts(forest, branches, x.dtype))
        samples = np.append(cuts[-1], np.array([np.inf, np.nan], x.dtype))
        tables.append(np.tile(present, (len(samples), 1)))
        _rule_out(tables[-1], _outcomes(forest, branches, samples), spans[branches], places, bits)
    bins, table = _bins(x, features, cuts), constant(np.concatenate(tables))
    [left] = reduce_tuples(
        [x.shape[0], layout.size],
        [len(features)],
        lambda i, k: [table[lookup(bins[i[0], *k], table.shape[0]), i[1]]],
        [2**bits - 1],
        lambda totals, masks: [totals[0] & masks[0]],
    )

    def slot(i: Shape) -> Size:
        word: Size = i[1] * layout.shape[1] + i[2]
        exponent = left[i[0], word].cast(INT32).cast(FLOAT32).bitcast(INT32) >> 23 & 255
        return word * (1 + bits) + lookup(larger(exponent - 126, 0), 1 + bits)

    return Reached(groups, layout.shape[1], slot, leaves.ravel())


def _numbered_leaves(forest: Forest, sizes: Array, bits: int) -> tuple[Array, Array]:
    """Give each tree's leaves the bits of whole words, in order.

    Return for each branch the bits at which its two sides start and stop, and the leaf of each bit.
    """
    children, order = forest.children.tolist(), list[int]()
    spans = np.zeros((len(children), 3), INT64)

    def visit(node: int) -> int:
        if node < 0:
            order.append(~node)
        else:
            spans[node] = len(order), *map(visit, children[node])
        return len(order)

    for root in forest.roots.tolist():
        order += [forest.leaf_count] * (-visit(root) % bits)
    return spans, np.array(order)


def _masks(flags: Array, bits: int) -> Array:
    return np.packbits(flags, axis=-1, bitorder="little").view(f"<u{bits // 8}")[..., 0]


def _cuts(forest: Forest, branches: Array, dtype: DType) -> Array:
    """Return the highest value of each bin but the last."""
    modes = forest.modes[branches]
    sets = [forest.members[branch] for branch in branches[modes == MEMBER]]
    with np.errstate(over="ignore"):
        limits = forest.thresholds[branches].astype(dtype)
        members = np.concatenate([limits[np.isin(modes, (EQ, NEQ))], *sets]).astype(dtype)
        is_open = np.isin(modes, (LT, GTE))
        below = np.nextafter(np.concatenate([limits[is_open], members]), -np.inf)
    cuts = np.concatenate([limits[~is_open & (modes != MEMBER)], members, below])
    return np.asarray(np.unique(cuts[~np.isnan(cuts)]))


def _outcomes(forest: Forest, branches: Array, samples: Array) -> Array:
    """Return whether each sample passes each test. The last sample is NaN."""
    modes, outcomes = forest.modes[branches], np.zeros((len(samples), len(branches)), bool)
    with np.errstate(over="ignore"):
        limits = forest.thresholds[branches].astype(samples.dtype)
        for mode, compare in enumerate(_COMPARISONS):
            outcomes[:, modes == mode] = compare(samples[:, None], limits[modes == mode])
        for test in np.flatnonzero(modes == MEMBER):
            outcomes[:, test] = np.isin(
                samples, forest.members[branches[test]].astype(limits.dtype)
            )
    outcomes[-1] |= forest.nan_is_true[branches]
    return outcomes


def _rule_out(table: Array, outcomes: Array, spans: Array, places: Array, bits: int) -> None:
    """In each bin's masks, clear the leaves on the side of each test that it does not take."""
    counts = (spans[:, 2] - 1) // bits - spans[:, 0] // bits + 1
    tests = np.repeat(np.arange(len(spans)), counts)
    words = spans[tests, 0] // bits + np.arange(len(tests)) - (np.cumsum(counts) - counts)[tests]
    order = np.argsort(words)
    tests, words = tests[order], words[order]
    start, middle, stop = spans[tests].T[..., None] - words[:, None] * bits - np.arange(bits)
    false_side, true_side = (
        _masks((a <= 0) & (b > 0), bits) for a, b in [(start, middle), (middle, stop)]
    )
    distinct, firsts = np.unique(words, return_index=True)
    ruled_out = np.where(outcomes[:, tests], false_side, true_side)
    table[:, places[distinct]] &= ~np.bitwise_or.reduceat(ruled_out, firsts, axis=1)


def _bins(x: Tensor, features: Array, cuts: list[Array]) -> Tensor:
    """Return the table's row for each of these features. A feature's last row is for NaN."""
    longest = max(1, *map(len, cuts))
    limits = constant([[*own, *[np.inf] * (longest - len(own))] for own in cuts], x.dtype)
    ends = np.cumsum([len(own) + 2 for own in cuts])
    firsts, lasts = constant([0, *ends[:-1]], INT32), constant(ends - 1, INT32)
    columns = constant(features, INT32)
    values = Formula(
        [x.shape[0], len(features)], lambda i: x[i[0], lookup(columns[i[1]], x.shape[1])]
    )
    exceeded = reduce(
        "add", values.shape, [longest], lambda i, k: (values[i] > limits[i[1], *k]).cast(INT32)
    )
    return tabulate(
        values.shape, lambda i: where(is_nan(values[i]), lasts[i[1]], firsts[i[1]] + exceeded[i])
    )
