"""Looking elements up in a constant dictionary, with a few loads whatever its size."""

import itertools
from typing import Any

import numpy as np

from onnxc.frontend.ops.sorting import order_key
from onnxc.ir.arithmetic import smaller, where
from onnxc.ir.dtypes import INT64, UINT64, Array
from onnxc.ir.expr import Expr, const, lookup
from onnxc.ir.tracing.tensor import Tensor, constant, elementwise

_FREE_ENTRIES, _ENTRIES_PER_KEY = 1024, 8  # that a table with an entry for every number may have
_GOLDEN = 0x9E3779B97F4A7C15
_MOST_EVICTIONS = 200


def translated(x: Tensor, keys: Array, values: Array, fallback: Any) -> Tensor:
    """Look up each element. NaN matches NaN, and the last of equal keys counts."""
    absent = np.asarray(fallback, values.dtype)
    if not len(keys):
        return elementwise(lambda _: const(absent, values.dtype), x)
    codes, lasts = np.unique(elementwise(_code, constant(keys[::-1])).array(), return_index=True)
    is_compact = int(codes[-1]) - int(codes[0]) < _FREE_ENTRIES + _ENTRIES_PER_KEY * len(codes)
    return (_indexed if is_compact else _hashed)(x, codes, values[::-1][lasts], absent)


def _code(key: Expr) -> Expr:
    return order_key(key).cast(INT64)


def _indexed(x: Tensor, codes: Array, values: Array, absent: Array) -> Tensor:
    """The table has an entry for each code from the least to the greatest, and one for the rest."""
    least, span = int(codes[0]), int(codes[-1]) - int(codes[0]) + 1
    entries = np.full(span + 1, absent)
    entries[codes - least] = values
    table = constant(entries)
    return elementwise(
        lambda key: table[lookup(smaller((_code(key) - least).bitcast(UINT64), span), span + 1)], x
    )


def _hashed(x: Tensor, codes: Array, values: Array, absent: Array) -> Tensor:
    """Cuckoo hashing: a key is in one of two slots. A vacant slot repeats some key's entry."""
    bits, factors, owners = _cuckoo_table(codes.view(UINT64))
    keys, results = constant(codes[owners]), constant(values[owners])

    def search(key: Expr) -> Expr:
        wanted = _code(key)
        first, second = (wanted.bitcast(UINT64) * factor >> 64 - bits for factor in factors)
        is_first = keys[lookup(first, keys.size)].equals(wanted)
        slot = lookup(where(is_first, first, second), keys.size)
        return where(keys[slot].equals(wanted), results[slot], const(absent, values.dtype))

    return elementwise(search, x)


def _cuckoo_table(codes: Array) -> tuple[int, list[int], Array]:
    """Return the bits in a slot's number, the factors of two hashes, and the key in each slot."""
    for attempt in itertools.count():
        bits = (len(codes) * 5 // 2).bit_length() + attempt // 8
        factors = [pow(_GOLDEN, 2 * attempt + power, 2**64) for power in (1, 2)]
        choices = (np.array(factors, UINT64)[:, None] * codes >> 64 - bits).astype(INT64)
        owners, sides = np.full(1 << bits, -1), np.zeros(len(codes), INT64)
        homeless = np.arange(len(codes))
        for _ in range(_MOST_EVICTIONS):
            slots = choices[sides[homeless], homeless]
            evicted, owners[slots] = owners[slots], homeless
            homeless = np.union1d(homeless[owners[slots] != homeless], evicted[evicted >= 0])
            if not homeless.size:
                return bits, factors, owners.clip(0)
            sides[homeless] ^= 1
    raise AssertionError
