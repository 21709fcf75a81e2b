"""The settings of one generation, with the names and meanings of transformers' GenerationConfig."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any

from onnxc.errors import InputError

# What transformers would do and we do not, with the values that do nothing.
_LACKING = {
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "return_timestamps": False,
    "sequence_bias": None,
    "exponential_decay_length_penalty": None,
}


def _setting(default: Any, expected: str, accepts: Callable[[Any], bool]) -> Any:
    return field(default=default, metadata={"expected": expected, "accepts": accepts})


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0


def _are(accepts: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list | tuple) and all(map(accepts, value))


def _count(default: int | None, least: int = 0) -> Any:
    return _setting(default, f"an integer from {least} up", lambda x: _is_count(x) and x >= least)


def _number(default: float, expected: str, accepts: Callable[[float], bool]) -> Any:
    return _setting(default, expected, lambda x: isinstance(x, Real) and accepts(float(x)))


def _positive(default: float) -> Any:
    return _number(default, "a number above 0", lambda x: 0 < x < math.inf)


def _fraction(default: float) -> Any:
    return _number(default, "a number from 0 to 1", lambda x: 0 <= x <= 1)


def _flag() -> Any:
    return _setting(False, "True or False", lambda x: isinstance(x, bool))


def _ids() -> Any:
    return _setting((), "a token id, or a list of them", _are(_is_count))


def _text() -> Any:
    return _setting(None, "text", lambda x: isinstance(x, str))


@dataclass(frozen=True)
class Settings:
    max_new_tokens: int | None = _count(None, least=1)
    max_length: int | None = _count(None, least=1)
    min_new_tokens: int | None = _count(None)  # which overrides min_length
    min_length: int = _count(0)
    stop_strings: Sequence[str] = _setting(
        (), "text, or a list of it", _are(lambda x: isinstance(x, str) and x != "")
    )

    do_sample: bool = _flag()
    temperature: float = _number(1.0, "a number from 0 up", lambda x: 0 <= x < math.inf)
    top_k: int = _count(50)
    top_p: float = _fraction(1.0)
    min_p: float = _fraction(0.0)
    seed: int | None = _count(None)

    num_beams: int = _count(1, least=1)
    length_penalty: float = _number(1.0, "a number", math.isfinite)
    early_stopping: bool | str = _setting(
        False, 'True, False or "never"', lambda x: isinstance(x, bool) or x == "never"
    )
    renormalize_logits: bool = _flag()

    repetition_penalty: float = _positive(1.0)
    no_repeat_ngram_size: int = _count(0)
    bad_words_ids: Sequence[Sequence[int]] = _setting(
        (), "lists of token ids", _are(lambda x: _are(_is_count)(x) and len(x) > 0)
    )
    suppress_tokens: Sequence[int] = _ids()
    begin_suppress_tokens: Sequence[int] = _ids()
    json_schema: Mapping[str, Any] | str | None = _setting(
        None, "a dictionary or its JSON", lambda x: isinstance(x, Mapping | str)
    )
    prompt_lookup_num_tokens: int = _count(0)
    max_matching_ngram_size: int = _count(2, least=1)

    bos_token_id: int | None = _count(None)
    eos_token_id: Sequence[int] = _ids()
    pad_token_id: Sequence[int] = _ids()  # no result is padded
    decoder_start_token_id: int | None = _count(None)
    forced_bos_token_id: int | None = _count(None)
    forced_eos_token_id: Sequence[int] = _ids()
    language: str | None = _text()
    task: str | None = _text()

    @classmethod
    def of(cls, defaults: Mapping[str, Any], given: Mapping[str, Any]) -> Settings:
        """A setting that is given as None is off, whatever the folder's default."""
        known = {entry.name: entry for entry in fields(cls)}
        for name in given.keys() - known.keys():
            close = " or ".join(get_close_matches(name, known))
            hint = f"did you mean {close}?" if close else f"the settings are {', '.join(known)}"
            raise InputError(f"there is no setting {name!r}: {hint}")
        stated = {name: x for name, x in defaults.items() if name in known}
        # Some folders have -1 for a token that they lack, or for no limit on the likeliest.
        stated |= {name: None for name, x in stated.items() if x == -1 and name.endswith("_id")}
        stated |= {"top_k": 0} if stated.get("top_k") == -1 else {}
        if "max_length" in given:
            stated.pop("max_new_tokens", None)
        chosen: dict[str, Any] = {"top_k": 0} if given.get("top_k", 0) is None else {}
        for name, value in {**stated, **given}.items():
            if value is None:
                continue
            entry = known[name]
            is_single = entry.default == () and isinstance(value, str | Integral)
            chosen[name] = [value] if is_single else value
            if not entry.metadata["accepts"](chosen[name]):
                owner = "" if name in given else "the folder's "
                expected = entry.metadata["expected"]
                raise InputError(f"{owner}{name} must be {expected}, got {value!r}")
        return cls(**chosen)

    @property
    def samples(self) -> bool:
        return self.do_sample and self.temperature > 0


def ignored_defaults(defaults: Mapping[str, Any]) -> list[str]:
    """Return a folder's settings that would change the text, and that have no effect here."""
    return [name for name, idle in _LACKING.items() if defaults.get(name, idle) != idle]
