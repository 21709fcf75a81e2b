"""How far one tensor is from another."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from onnxc.ir.dtypes import FLOAT32, FLOAT64, Array, DType, is_float

_TOLERANCES = {FLOAT32: 2e-4, FLOAT64: 1e-9}
_NOISE_FACTOR = 8
_APPROXIMATION_ERROR = 1e-6


@dataclass(frozen=True)
class Gap:
    """`error` is the worst difference, relative to that element plus a typical one.

    `largest` and `norm` are absolute. `detail` gives the evidence in words.
    """

    error: float = 0
    largest: float = 0
    norm: float = 0
    is_small: bool = True
    detail: str = ""

    def is_within(self, noise: Gap) -> bool:
        """Return whether it is no wider than a gap that rounding is known to cause."""
        return (
            self.largest <= _NOISE_FACTOR * noise.largest
            and self.norm <= _NOISE_FACTOR * noise.norm
        )

    @property
    def is_minute(self) -> bool:
        """Whether a fast sigmoid explains it, whose error does not shrink with its result."""
        return self.largest <= _APPROXIMATION_ERROR


def mismatch(detail: str) -> Gap:
    return Gap(math.inf, math.inf, math.inf, False, detail)


def measure(actual: Any, expected: Any) -> Gap:
    if actual is expected:
        return Gap()
    if not (isinstance(actual, np.ndarray) and isinstance(expected, np.ndarray)):
        return _between_containers(actual, expected)
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        got, wanted = (f"{x.dtype}{list(x.shape)}" for x in (actual, expected))
        return mismatch(f"it is {got}, and should be {wanted}")
    with np.errstate(all="ignore"):
        differs = np.ravel(actual != expected)
        if differs.any() and is_float(actual.dtype):
            differs &= ~np.ravel(np.isnan(actual) & np.isnan(expected))
        return _between_elements(actual, expected, differs) if differs.any() else Gap()


def _between_elements(actual: Array, expected: Array, differs: Array) -> Gap:
    if actual.dtype.kind in "OSU":
        distances = errors = np.ones(differs.sum())
    else:
        ours, theirs = (np.ravel(x)[differs].astype(FLOAT64) for x in (actual, expected))
        distances = np.nan_to_num(np.abs(ours - theirs), nan=np.inf, posinf=np.inf)
        if not is_float(actual.dtype):
            distances = np.maximum(distances, 1)  # float64 cannot tell large integers apart
        # Equal elements are left out of the typical one, or a mask's -3e38 would hide everything.
        sizes = np.nan_to_num(np.maximum(np.abs(ours), np.abs(theirs)), posinf=0)
        errors = distances / (
            np.nan_to_num(np.abs(theirs), posinf=0) + max(sizes.mean(), _least_scale(expected))
        )
    wrong = np.count_nonzero(errors > _tolerance(actual.dtype))
    index = np.unravel_index(np.flatnonzero(differs)[errors.argmax()], actual.shape)
    detail = (
        f"{wrong:,} of {actual.size:,} elements are off, and the worst, at"
        f" {list(map(int, index))}, is {actual[index]!s} instead of {expected[index]!s}"
    )
    norm = float(np.linalg.norm(distances))
    return Gap(float(errors.max()), float(distances.max()), norm, not wrong, detail)


def _least_scale(expected: Array) -> float:
    """Beside ordinary numbers, one near zero is often what is left of a sum such as log(1 + x)."""
    return min(float(np.nan_to_num(np.abs(expected.astype(FLOAT64))).max()), 1) / 256


def _between_containers(actual: Any, expected: Any) -> Gap:
    """Sequences and maps are as far apart as their farthest entries."""
    if isinstance(actual, dict) and isinstance(expected, dict) and actual.keys() == expected.keys():
        return measure(*(np.array([x[k] for k in expected], FLOAT32) for x in (actual, expected)))
    if isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        return max(map(measure, actual, expected), key=lambda gap: gap.error, default=Gap())
    return mismatch("it is another kind of value, or has other entries")


def _tolerance(dtype: DType) -> float:
    if not is_float(dtype) or dtype.itemsize == 1:
        return 0
    return _TOLERANCES.get(dtype, 2 * float(ml_dtypes.finfo(dtype).eps))
