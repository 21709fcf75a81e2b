"""Hashing features, and the operators on n-grams of tokens."""

import math

import numpy as np

from onnxc.frontend.kinds import Kind, in_python, is_text
from onnxc.frontend.ops.microsoft.fused import DOMAIN
from onnxc.frontend.ops.operands import in_range, shaped
from onnxc.frontend.ops.slicing import concat, narrowed
from onnxc.frontend.registry import operator
from onnxc.ir.arithmetic import remainder, where
from onnxc.ir.dtypes import BOOL, INT32, UINT64
from onnxc.ir.expr import Expr, const, guard, scalar
from onnxc.ir.symbolic import dims
from onnxc.ir.symbolic.dims import Shape
from onnxc.ir.tracing.builder import current
from onnxc.ir.tracing.tensor import (
    Tensor,
    elementwise,
    listed,
    reduce,
    scatter,
    tabulate,
)

_WORD = np.dtype(np.uint32)


def _rotated(word: Expr, bits: int) -> Expr:
    return word << bits | word >> 32 - bits


def _murmur(words: list[Expr], seed: int) -> Expr:
    """Return MurmurHash3_x86_32 of whole words."""
    state = const(seed % 2**32, _WORD)
    for word in words:
        state ^= _rotated(word * 0xCC9E2D51, 15) * 0x1B873593
        state = _rotated(state, 13) * 5 + 0xE6546B64
    state ^= 4 * len(words)
    state = (state ^ state >> 16) * 0x85EBCA6B
    state = (state ^ state >> 13) * 0xC2B2AE35
    return state ^ state >> 16


@operator("MurmurHash3", domain=DOMAIN, handles=True, limits="runtime, for strings")
def murmur_hash(x: Tensor, *, positive: int = 1, seed: int = 0) -> Tensor:
    if is_text(x):
        [y] = in_python("MurmurHash3", 1, [x], [(Kind(_WORD), x.shape)], DOMAIN, seed=seed)
        return y if positive else y.cast(INT32)
    if x.dtype.itemsize not in (4, 8):
        raise ValueError("it needs numbers of 32 or 64 bits")

    def hashed(key: Expr) -> Expr:
        if key.dtype.itemsize == 4:
            words = [key.bitcast(_WORD)]
        else:
            words = [(key.bitcast(UINT64) >> shift).cast(_WORD) for shift in (0, 32)]
        return _murmur(words, seed).bitcast(_WORD if positive else INT32)

    return elementwise(hashed, x)


@operator("NGramRepeatBlock", domain=DOMAIN)
def block_repeats(ids: Tensor, scores: Tensor, *, ngram_size: int) -> Tensor:
    """Rule out each token that would complete an n-gram which its sequence already has."""
    (batch, length), lead = ids.shape, ngram_size - 1
    scores = shaped(scores, [batch, scores.shape[1]], "the scores")
    repeats = reduce(
        "and",
        [batch, dims.maximum(length - lead, 0)],
        [lead],
        lambda i, k: ids[i[0], i[1] + k[0]].equals(ids[i[0], length - lead + k[0]]),
    )
    return scatter(
        scores,
        repeats.shape,
        lambda k: [k[0], in_range(ids[k[0], k[1] + lead], scores.shape[1], "a token")],
        lambda _: const(-math.inf, scores.dtype),
        when=repeats.__getitem__,
    )


@operator("NGramHashMapping", domain=DOMAIN)
def hash_ngrams(
    ids: Tensor,
    multipliers: Tensor,
    moduli: Tensor,
    past: Tensor | None,
    offsets: Tensor | None,
    end_token: Tensor | None,
    segments: Tensor | None,
    *,
    max_ngram_size: int,
    n_head_per_ngram: int,
    pad_id: int,
    reset_on_eos: int = 0,
) -> list[Tensor]:
    """Each head hashes the n-gram that ends at a token. It stops at the start of a sequence."""
    (batch, length), reach = ids.shape, max_ngram_size - 1
    current().require(max_ngram_size, "<=", multipliers.shape[0], "there are too few multipliers")
    moduli = shaped(moduli, [reach * n_head_per_ngram], "vocab_sizes")
    segments = None if segments is None else shaped(segments, ids.shape, "segment_ids")
    filler = const(pad_id, ids.dtype) if end_token is None else end_token.reshape(())[()]
    past = tabulate([batch, reach], lambda _: filler) if past is None else past
    history = concat(shaped(past, [batch, reach], "past_ids"), ids, axis=1)

    def mixed(i: Shape) -> Expr:
        row, place = i[:2]
        mix, is_cut, results = ids[row, place] * multipliers[0], const(False, BOOL), []
        for back in range(1, max_ngram_size):
            token = history[row, reach + place - back]
            if reset_on_eos and end_token is not None:
                is_cut |= token.equals(filler)
            if segments is not None:
                is_other = segments[row, place - back].differs(segments[row, place - back + 1])
                is_cut |= guard(scalar(place) >= back, is_other, False)
            mix ^= where(is_cut, filler, token) * multipliers[back]
            results.append(mix)
        return listed(results, i[2] // n_head_per_ngram)

    rests = remainder(tabulate([batch, length, *moduli.shape], mixed), moduli)
    hashes = where(rests < 0, rests + moduli, rests)
    if offsets is not None:
        hashes += shaped(offsets, moduli.shape, "head_offsets")
    return [hashes, narrowed(history, 1, length, reach)]
