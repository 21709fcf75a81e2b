"""JSON schemas as constraints on the next token, by llguidance."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxc.errors import InputError
from onnxc.generation.text import Tokenizer, extra_module
from onnxc.runtime.tensors import Array

# Free whitespace would let a small model pad its answer without end.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


@dataclass(frozen=True)
class Grammar:
    """How far some tokens have got in a schema. Only an end token may follow a whole document."""

    matcher: Any
    ends: Sequence[int]  # the matcher knows only the first

    def forbidden(self, count: int) -> Array:
        words = np.frombuffer(self.matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(words, count=count, bitorder="little").view(bool)
        allowed[[end for end in self.ends if end < count]] = self.matcher.is_accepting()
        return ~allowed

    def after(self, token: int) -> Grammar:
        following = Grammar(self.matcher.deep_copy(), self.ends)
        following.matcher.consume_token(token)
        return following

    def _check(self) -> None:
        if self.matcher.is_error():
            raise InputError(f"cannot follow json_schema: {self.matcher.get_error()}")


class Grammars:
    """Makes grammars for one tokenizer, whose tables take a while to build."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._tables = tokenizer, dict[int, Any]()

    def of(self, schema: Mapping[str, Any] | str, ends: Sequence[int]) -> Grammar:
        llguidance = extra_module("llguidance")
        self._tokenizer.require("json_schema")
        if not ends:
            raise InputError("json_schema needs an eos_token_id to end the text with")
        try:
            if (key := ends[0]) not in self._tables:
                source = _with_plain_decoder(self._tokenizer.source or "")
                self._tables[key] = llguidance.LLTokenizer(source, eos_token=key)
            text = schema if isinstance(schema, str) else json.dumps(dict(schema))
            rules = llguidance.LLMatcher.grammar_from_json_schema(text, defaults=_STYLE)
        except (TypeError, ValueError) as error:
            raise InputError(f"cannot follow json_schema: {error}") from error
        grammar = Grammar(llguidance.LLMatcher(self._tables[key], rules, log_level=0), ends)
        grammar._check()
        return grammar


def _with_plain_decoder(source: str) -> str:
    """llguidance learns how tokens spell bytes from the decoder, and does not know Metaspace."""
    contents = json.loads(source)
    if (decoder := contents.get("decoder") or {}).get("type") != "Metaspace":
        return source
    spaces = {"type": "Replace", "pattern": {"String": decoder["replacement"]}, "content": " "}
    steps = [spaces, {"type": "ByteFallback"}, {"type": "Fuse"}]
    return json.dumps(contents | {"decoder": {"type": "Sequence", "decoders": steps}})
