"""Counting runs of tokens."""

from collections.abc import Iterator, Mapping

import numpy as np

from onnxc.frontend.kinds import handles_of, is_text
from onnxc.frontend.ops.lookup_tables import translated
from onnxc.frontend.ops.slicing import concat
from onnxc.frontend.registry import operator
from onnxc.ir.arithmetic import smaller
from onnxc.ir.dtypes import FLOAT32, INT32, INT64, Array
from onnxc.ir.expr import Expr, guard, lookup, scalar
from onnxc.ir.symbolic.dims import Shape
from onnxc.ir.tracing.tensor import Formula, Tensor, constant, full, scatter

Grams = Mapping[int, tuple[Array, Array]]  # by length: a row of tokens for each, and its column

_UNKNOWN = 0  # known tokens and prefixes are numbered from 1


@operator("TfIdfVectorizer", since=9)
def tf_idf_vectorizer(
    x: Tensor,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: list[int],
    ngram_indexes: list[int],
    pool_int64s: list[int],
    pool_strings: list[str],
    weights: list[float] | None,
) -> Tensor:
    if x.rank not in (1, 2) or mode not in ("TF", "IDF", "TFIDF") or min(ngram_indexes) < 0:
        raise ValueError("it needs a vector or a matrix, a known mode, and no negative index")
    listed = handles_of(pool_strings) if is_text(x) else np.array(pool_int64s, INT64)
    vocabulary, pool = np.unique(listed, return_inverse=True)
    rows = x.cast(INT64).reshape((1, *x.shape)[-2:])
    grams = {
        part.shape[1]: (part, columns)
        for part, columns in _by_length(pool + 1, ngram_counts, np.array(ngram_indexes, INT32))
        if min_gram_length <= part.shape[1] <= max_gram_length and len(part)
    }
    counts = full([rows.shape[0], max(ngram_indexes) + 1], 0, FLOAT32)
    if grams:
        found = _found(_numbered(rows, vocabulary), len(vocabulary) + 1, grams, max_skip_count + 1)
        counts = _tallied(counts, concat(*found, axis=1))
    if mode != "TF":
        factors = np.ones(max(ngram_indexes) + 1, FLOAT32)
        factors[ngram_indexes] = weights or 1
        counts = (smaller(counts, 1) if mode == "IDF" else counts) * constant(factors)
    return counts.reshape(counts.shape[-x.rank :])


def _by_length(pool: Array, starts: list[int], columns: Array) -> Iterator[tuple[Array, Array]]:
    """Yield the n-grams of each length as rows, with the column that each is counted in."""
    for length, part in enumerate(np.split(pool, starts)[1:], 1):
        grams = part.reshape(-1, length)
        yield grams, columns[: len(grams)]
        columns = columns[len(grams) :]


def _numbered(x: Tensor, distinct: Array) -> Tensor:
    return translated(x, distinct, np.arange(1, len(distinct) + 1, dtype=INT32), _UNKNOWN)


def _found(tokens: Tensor, base: int, grams: Grams, spacings: int) -> Iterator[Tensor]:
    """Follow a trie from each start, with each spacing. For each length, yield columns or -1."""
    rows, count = tokens.shape

    def extended(prefixes: Tensor, depth: int) -> Tensor:
        def key(i: Shape) -> Expr:
            at = i[2] + depth * (i[1] + 1)
            token = guard(scalar(at) < count, tokens[i[0], at], _UNKNOWN)
            return prefixes.broadcast_at(i).cast(INT64) * base + token.cast(INT64)

        return Formula([rows, spacings, count], key)

    prefixes = tokens.reshape([rows, 1, count])
    known = {length: part[:, 0] for length, (part, _) in grams.items()}
    for depth in range(max(grams)):
        if depth:
            keys = {n: known[n] * base + grams[n][0][:, depth] for n in grams if n > depth}
            distinct = np.unique(np.concatenate(list(keys.values())))
            prefixes = _numbered(extended(prefixes, depth), distinct)
            known = {n: np.searchsorted(distinct, own) + 1 for n, own in keys.items()}
        if (length := depth + 1) in grams:
            columns = translated(prefixes, known[length], grams[length][1], -1)
            yield columns.reshape([rows, prefixes.shape[1] * count])


def _tallied(counts: Tensor, found: Tensor) -> Tensor:
    return scatter(
        counts,
        found.shape,
        lambda k: [k[0], lookup(found[k], counts.shape[1])],
        lambda _: scalar(1, FLOAT32),
        op="add",
        when=lambda k: found[k] >= 0,
    )
