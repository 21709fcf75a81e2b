"""The instructions in which the lanes of a warp exchange data. Arrays hold whole warps."""

import numpy as np

from support.ptx.arithmetic import TYPES

WARP = 32


def shuffled(mode, words, b, c):
    """Return what each lane reads in `shfl.sync`, and whether its source lane was in range."""
    lane = np.arange(len(words)) % WARP
    b, clamp, segment = (b & 31).astype(int), (c & 31).astype(int), (c >> 8 & 31).astype(int)
    first = lane & segment
    last = first | clamp & ~segment
    sources = {"up": lane - b, "down": lane + b, "bfly": lane ^ b, "idx": first | b & ~segment}
    is_valid = sources[mode] >= last if mode == "up" else sources[mode] <= last
    return words[np.arange(len(words)) - lane + np.where(is_valid, sources[mode], lane)], is_valid


def voted(mode, votes):
    votes = votes.reshape(-1, WARP)
    ballot = (votes << np.arange(WARP, dtype="u4")).sum(1, dtype="u4")
    return {"any": votes.any(1), "all": votes.all(1), "ballot": ballot}[mode].repeat(WARP)


def loaded_matrices(rows, count, is_transposed):
    """Return the registers of `ldmatrix`, given the 16 bytes of each row of each warp's matrices.

    Four neighbouring lanes get one row of 8 x 8, or one column if it is transposed.
    """
    matrices = rows.view("u2").reshape(-1, count, 8, 8)
    matrices = np.ascontiguousarray(matrices.swapaxes(2, 3) if is_transposed else matrices)
    return [matrices[:, n].reshape(-1).view("u4") for n in range(count)]


def _matrix(words, kind):
    """Return one register of a fragment, as 8 rows. Four lanes hold a row, each a run of it."""
    words = np.ascontiguousarray(words)
    elements = (words & 0xFFFFE000).view("f4") if kind == "tf32" else words.view(TYPES[kind])
    return elements.astype("f8").reshape(len(words) // WARP, 8, -1)


def multiplied(kinds, a, b, c):
    """Return the registers of D = A @ B + C, for `mma.m16n8k*.row.col`.

    A's registers alternate between the upper and the lower 8 rows, and then go along k. B's go
    along k, with a column in place of a row. A lane has two neighbours in each half of C.
    """
    halves = [np.concatenate([_matrix(x, kinds[1]) for x in a[n::2]], 2) for n in range(2)]
    columns = np.concatenate([_matrix(x, kinds[2]) for x in b], 2).swapaxes(1, 2)
    products = [half @ columns for half in halves]
    sums = [products[n // 2][:, :, n % 2 :: 2].reshape(-1) + old for n, old in enumerate(c)]
    return [x.astype("f4") if kinds[0] == "f32" else x.astype("i8").astype("i4") for x in sums]
