"""What exporters call a decoder's inputs, and what a compiled decoder's notes say of it."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

TOKENS, MASK, POSITIONS, CACHE_POSITIONS = (
    "input_ids",
    "attention_mask",
    "position_ids",
    "cache_position",
)
ENCODER_STATES, ENCODER_MASK = "encoder_hidden_states", "encoder_attention_mask"
# The passes add these inputs, which have no elements. Their lengths are sizes that a call needs.
PAST, KEPT, CAPACITY = "past", "kept", "capacity"
_GENAI_STATE = re.compile(r"(past|present)_(key|value)_(self|cross)_(\d+)")


def usual_name(name: str) -> str:
    """Return what Optimum calls an input or output of GenAI's encoder-decoders."""
    if not (match := _GENAI_STATE.fullmatch(name)):
        return "input_features" if name == "audio_features" else name
    tense, kind, side, layer = match.groups()
    stem = "past_key_values" if tense == "past" else tense
    return f"{stem}.{layer}.{'decoder' if side == 'self' else 'encoder'}.{kind}"


@dataclass(frozen=True)
class DecoderNotes:
    """`caches` are the inputs that are updated in place, with the fields of their `CacheLayout`s.
    `carried` are those that the outputs after the logits become.

    `padding` is the side on which a batch's shorter sequences have unused rows, if the model allows
    any. A decoder that `may_lack_mask` was perhaps exported for one token at a time. One with
    a `switch` computes all its keys in another way once it has more tokens than that.
    """

    caches: Mapping[str, Mapping[str, Any]]
    carried: Sequence[str]
    padding: Literal["left", "right"] | None
    may_lack_mask: bool
    switch: int | None = None
