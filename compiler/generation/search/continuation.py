"""The tokens that follow one prompt, and the rules for what may come next."""

from __future__ import annotations

from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from onnxc.generation.search import sampling
from onnxc.generation.search.grammar import Grammar
from onnxc.generation.settings import Settings
from onnxc.generation.text import TextCursor, Tokenizer
from onnxc.runtime.tensors import Array

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Piece:
    """One new token. Its `text` is empty while a character is unfinished."""

    text: str
    token: int


@dataclass(frozen=True)
class Result:
    """The new tokens, with the one that ended them. `logprobs` are the model's own, unpenalized."""

    text: str
    tokens: list[int]
    finish_reason: FinishReason
    logprobs: list[float]


class Continuation:
    """`history` is the prompt and then the new tokens, of which there may be `room`."""

    def __init__(
        self,
        prompt: list[int],
        room: int,
        settings: Settings,
        tokenizer: Tokenizer,
        grammar: Grammar | None,
    ) -> None:
        self.history, self.room, self.settings = list(prompt), room, settings
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self.needs_logprobs = True  # each takes a pass over the vocabulary
        self.finish_reason: FinishReason | None = None
        self.random = np.random.default_rng(settings.seed)
        self._tokenizer, self._grammar = tokenizer, grammar
        self._text, self._cursor = "", TextCursor()
        # Stop strings are looked for among special tokens too, and may begin in the prompt.
        self._speller, self._spelled = TextCursor(), ""
        if settings.stop_strings:
            self._speller, self._spelled = self._speller.advanced(tokenizer.spelling, prompt, True)

    def fork(self) -> Continuation:
        twin = copy(self)
        twin.history, twin.tokens, twin.logprobs = self.history[:], self.tokens[:], self.logprobs[:]
        return twin

    def result(self) -> Result:
        assert self.finish_reason
        return Result(self._text, self.tokens, self.finish_reason, self.logprobs)

    def take(self, logits: Array) -> Piece:
        """Choose the next token."""
        settings, scores = self.settings, self.constrained(logits)
        if settings.samples:
            token = sampling.drawn(scores, settings, self.random)
        else:
            token = sampling.likeliest(scores)
        total = sampling.log_total(logits) if self.needs_logprobs else np.nan
        return self.append(token, float(logits[token]) - total)

    def append(self, token: int, logprob: float) -> Piece:
        is_forced = token in self._forced()
        self.history.append(token)
        self.tokens.append(token)
        self.logprobs.append(logprob)
        if token in self.settings.eos_token_id or self._ends_in_stop_string():
            self.finish_reason = "stop"
        elif len(self.tokens) == self.room:
            self.finish_reason = "length"
        elif self._grammar and not is_forced:
            self._grammar = self._grammar.after(token)
        is_last = self.finish_reason is not None
        self._cursor, text = self._cursor.advanced(self._tokenizer.decode, self.tokens, is_last)
        self._text += text
        return Piece(text, token)

    def _ends_in_stop_string(self) -> bool:
        """Return whether the last token completes one."""
        if not (stops := self.settings.stop_strings):
            return False
        advanced = partial(self._speller.advanced, self._tokenizer.spelling, self.history)
        before, (_, new) = self._spelled[-max(map(len, stops)) :], advanced(is_last=True)
        self._speller, settled = advanced(is_last=False)
        self._spelled = before + settled
        return any(stop in (before + new)[max(len(before) + 1 - len(stop), 0) :] for stop in stops)

    def constrained(self, logits: Array) -> Array:
        """Return the scores after the penalties, and with -inf for what may not come next."""
        settings, scores = self.settings, logits.copy()
        if (penalty := settings.repetition_penalty) != 1:
            seen = scores[self.history]
            scores[self.history] = np.where(seen < 0, seen * penalty, seen / penalty)
        scores[[token for token in self._banned() if token < len(scores)]] = -np.inf
        if self._grammar:
            scores[self._grammar.forbidden(len(scores))] = -np.inf
        if forced := self._forced():
            scores[:] = -np.inf
            scores[forced] = 0
        return scores

    def _banned(self) -> list[int]:
        settings, history = self.settings, self.history
        banned = list(settings.suppress_tokens)
        is_forced = (
            len(history) == len(self.tokens) + 1 and settings.forced_bos_token_id is not None
        )
        if len(self.tokens) == int(is_forced):  # the first token that is chosen
            banned += settings.begin_suppress_tokens
        least = settings.min_new_tokens
        if len(history) < settings.min_length if least is None else len(self.tokens) < least:
            banned += settings.eos_token_id
        for *start, last in settings.bad_words_ids:
            is_only_end = not start and last in settings.eos_token_id
            if history[len(history) - len(start) :] == start and not is_only_end:
                banned.append(last)
        if size := settings.no_repeat_ngram_size:
            banned += [history[at] for at in self._recurrences(size - 1)]
        return banned

    def _forced(self) -> list[int]:
        settings = self.settings
        if len(self.tokens) == self.room - 1 and settings.forced_eos_token_id:
            return list(settings.forced_eos_token_id)
        first = settings.forced_bos_token_id
        return [first] if len(self.history) == 1 and first is not None else []

    def _recurrences(self, size: int) -> list[int]:
        """Return where tokens follow earlier occurrences of the last `size` tokens."""
        if size >= len(self.history):
            return []
        history = np.array(self.history)
        windows = sliding_window_view(history[:-1], size)
        found = np.flatnonzero((windows == history[len(history) - size :]).all(axis=1)) + size
        return list(found.tolist())

    def guesses(self) -> list[int]:
        """Return what followed the last tokens where they came before: prompt lookup."""
        most = min(self.settings.prompt_lookup_num_tokens, self.room - len(self.tokens) - 1)
        for size in range(min(self.settings.max_matching_ngram_size, len(self.history)), 0, -1):
            if most > 0 and (found := self._recurrences(size)):
                return self.history[found[0] : found[0] + most]
        return []
