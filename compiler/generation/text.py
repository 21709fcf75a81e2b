"""From prompts to tokens, and from tokens back to text as they come."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import import_module
from typing import Any

from onnxc.errors import InputError, ModelError, UnsupportedError
from onnxc.generation.folder import Description

Prompt = str | Iterable[int] | Sequence[Mapping[str, Any]]

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


def extra_module(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise UnsupportedError(f"this needs {name}: pip install 'onnxc[generate]'") from error


def _backend(source: str) -> Any:
    """Return what encodes and decodes, with no truncation or padding."""
    tokenizers = extra_module("tokenizers")
    try:
        tokenizer = tokenizers.Tokenizer.from_str(source)
        if hasattr(tokenizer, "compile"):
            tokenizer.truncation = tokenizer.padding = None
            return tokenizer.compile()
    except Exception as error:  # it raises no narrower type
        raise ModelError(f"cannot read tokenizer.json: {error}") from error
    # Before version 1, which is what transformers installs.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


class Tokenizer:
    """A folder without a tokenizer can still go from ids to ids. Its text is empty."""

    def __init__(self, description: Description) -> None:
        self._description, self.source = description, description.tokenizer
        self._backend = None if self.source is None else _backend(self.source)

    def require(self, purpose: str) -> Any:
        if self._backend is None:
            raise InputError(f"{purpose} needs a tokenizer.json, and the model's folder has none")
        return self._backend

    def encode(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            return self._encoded(prompt, add_special_tokens=True)
        expected = "a prompt is text, a list of token ids, or a list of chat messages"
        if isinstance(prompt, Mapping | bytes) or not isinstance(prompt, Iterable):
            raise InputError(f"{expected}, and this is a {type(prompt).__name__}")
        items: list[Any] = list(prompt)
        if items and all(isinstance(item, Mapping) for item in items):
            return self._encoded(self._template.render(items), add_special_tokens=False)
        try:
            return list(map(operator.index, items))
        except TypeError as error:
            raise InputError(f"{expected}: {error}") from None

    def _encoded(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeError as error:
            raise InputError(f"the prompt is not valid text: {error}") from None
        backend = self.require("a prompt of text")
        return list(backend.encode(text, add_special_tokens=add_special_tokens).ids)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._backend.decode(tokens, skip_special_tokens=True) if self._backend else ""

    def spelling(self, tokens: Sequence[int]) -> str:
        """Return the text with its special tokens."""
        return str(self.require("stop_strings").decode(tokens, skip_special_tokens=False))

    @cached_property
    def _template(self) -> Any:
        from onnxc.generation.chat import ChatTemplate  # Jinja is slow to import

        if self._description.chat_template is None:
            raise InputError("the model has no chat template, so give the prompt as text")
        return ChatTemplate(self._description.chat_template, self._description.special_tokens)


@dataclass(frozen=True)
class TextCursor:
    """Decodes tokens one by one. The text of those before `done` has been given out.

    A token's text may depend on the one before, so decoding starts earlier, at `start`.
    """

    start: int = 0
    done: int = 0

    def advanced(
        self, decode: Callable[[Sequence[int]], str], tokens: Sequence[int], is_last: bool
    ) -> tuple[TextCursor, str]:
        """Return the new text, which waits for more tokens while it ends within a character."""
        known = decode(tokens[self.start : self.done])
        text = decode(tokens[self.start :])[len(known) :]
        if not text or (text.endswith(_UNFINISHED) and not is_last):
            return self, ""
        return replace(self, start=self.done, done=len(tokens)), text
