"""From scores to a token: the likeliest, or a draw from the likelier ones."""

import numpy as np

from onnxc.errors import InputError
from onnxc.generation.settings import Settings
from onnxc.runtime.tensors import Array

_RUNS_FOR_EACH = 16


def log_total(scores: Array) -> float:
    """Return what to subtract from scores to make them log-probabilities."""
    peak = scores.max()
    return float(peak + np.log(np.exp(scores - peak).sum()))


def best(scores: Array, count: int) -> Array:
    """Return the positions of the highest scores, the highest first."""
    if (run := len(scores) // (_RUNS_FOR_EACH * count)) > 0:
        # The peaks of so many runs are at least this high, and few other scores are.
        peaks = np.maximum.reduceat(scores, np.arange(0, len(scores), run))
        top = np.flatnonzero(scores >= np.partition(peaks, -count)[-count])
    else:
        top = np.arange(len(scores))
    if count < len(top):
        top = top[np.argpartition(scores[top], -count)[-count:]]
    top.sort()  # so that ties go to the first, as they do in argmax
    return top[np.argsort(-scores[top], kind="stable")]


def likeliest(scores: Array) -> int:
    token = int(scores.argmax())  # which finds a NaN, if there is one
    if scores[token] == -np.inf:
        raise InputError("the settings forbid every token that could come next")
    if not np.isfinite(scores[token]):
        raise InputError(f"the model's logits have {scores[token]}: its numbers have overflowed")
    return token


def candidates(scores: Array, settings: Settings, least: int = 1) -> tuple[Array, Array]:
    """Return the tokens that sampling may draw, and their scores at its temperature."""
    peak = scores[likeliest(scores)]
    if 0 < (count := settings.top_k and max(settings.top_k, least)) < len(scores):
        tokens = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
    else:
        tokens = np.arange(len(scores))
    if settings.top_p < 1 or settings.min_p > 0:
        tokens = tokens[best(scores[tokens], len(tokens))]
        weights = np.exp((scores[tokens] - peak).astype(np.float64) / settings.temperature)
        before = np.cumsum(weights) - weights
        is_kept = (before < settings.top_p * weights.sum()) & (weights >= settings.min_p)
        tokens = tokens[: max(np.count_nonzero(is_kept), least)]
    return tokens, scores[tokens].astype(np.float64) / settings.temperature


def drawn(scores: Array, settings: Settings, random: np.random.Generator) -> int:
    tokens, warmed = candidates(scores, settings)
    ends = np.cumsum(np.exp(warmed - warmed.max()))
    return int(tokens[np.searchsorted(ends, random.random() * ends[-1], side="right")])
