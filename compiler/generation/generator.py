"""A compiled language model, ready to continue prompts."""

from __future__ import annotations

import logging
import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any

import numpy as np

from onnxc import hub
from onnxc.errors import InputError, ModelError
from onnxc.generation import whisper
from onnxc.generation.bundle import DECODER, ENCODER, PROJECTOR, Bundle, is_bundle, read_bundle
from onnxc.generation.folder import Folder
from onnxc.generation.programs.decoder import Decoder, State
from onnxc.generation.programs.encoder import Encoder
from onnxc.generation.search.beams import search_beams
from onnxc.generation.search.continuation import Continuation, Piece, Result
from onnxc.generation.search.grammar import Grammars
from onnxc.generation.search.loops import extend, extend_together
from onnxc.generation.settings import Settings, ignored_defaults
from onnxc.generation.text import Prompt, Tokenizer
from onnxc.runtime.executable import device_number, thread_count

Inputs = Mapping[str, Any]

_LARGEST_BATCH = 16
_USUAL_ROOM = 1024  # new tokens, where neither the settings nor the model set a limit
_log = logging.getLogger("onnxc")


class Generator:
    """Generates text with an exported decoder or encoder-decoder. Threads may share one.

    Args:
        source: A model's folder, "hf://owner/repo", or a file that `save` wrote.
        target, arch, precision, threads, device: As for `onnxc.compile`.
        calibration: Typical texts, from which `precision` takes its scales.
        file: Which decoder to use, where the folder has several variants.
        cache_dtype: "float16" to halve the cache of keys and values.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        target: str = "cpu",
        arch: str | None = None,
        precision: str | None = None,
        calibration: Iterable[Prompt] | None = None,
        threads: int | None = None,
        file: str | os.PathLike[str] | None = None,
        cache_dtype: str | None = None,
        device: int = 0,
    ) -> None:
        if not isinstance(source, str | os.PathLike):
            raise ModelError(f"expected a model's folder, got {type(source).__name__}")
        if cache_dtype not in (None, "float16"):
            raise InputError(f"cache_dtype must be None or 'float16', got {cache_dtype!r}")
        cores = thread_count(threads)
        source = hub.resolve(source) if os.fspath(source).endswith(hub.ARTIFACT) else source
        if is_bundle(source):
            choices = arch, precision, calibration, file, cache_dtype
            if target != "cpu" or any(choice is not None for choice in choices):
                raise InputError(
                    f"{os.fspath(source)!r} is compiled, so it takes only threads and device"
                )
            self._bundle = read_bundle(source, cores)
            self._tokenizer = Tokenizer(self._bundle.description)
        else:
            from onnxc.generation.programs.compiling import Recipe, compiled

            folder = Folder(source, file)
            files, description = folder.model_files(), folder.description()
            self._tokenizer = Tokenizer(description)
            texts = [calibration] if isinstance(calibration, str) else calibration
            samples = None if texts is None else list(map(self._tokenizer.encode, texts))
            sizes = description.context, files.head_size
            recipe = Recipe(
                target, arch, precision, samples, cache_dtype, *sizes, device_number(device, target)
            )
            self._bundle = Bundle(description, compiled(files, recipe))

        artifacts, self._description = self._bundle.artifacts, self._bundle.description
        self._decoder = Decoder(artifacts[DECODER], threads, device)
        self._encoder: Encoder | None = None
        if ENCODER in artifacts:
            self._encoder = Encoder(artifacts[ENCODER], artifacts.get(PROJECTOR), threads, device)
        self._grammars = Grammars(self._tokenizer)
        # The last generation's state and tokens. Whoever takes them has them alone.
        self._last: deque[tuple[State, list[int]]] = deque(maxlen=1)
        if ignored := ignored_defaults(self._description.defaults):
            _log.warning("the folder sets %s, which onnxc ignores", " and ".join(ignored))

    def generate(
        self, prompt: Prompt | None = None, inputs: Inputs | None = None, **settings: Any
    ) -> Result:
        """Continue a prompt: text, a list of token ids, or a list of chat messages.

        Args:
            inputs: An encoder's other inputs, such as {"input_features": x}.
            settings: Named as in transformers' GenerationConfig.
        """
        state, text = self._prepared(prompt, inputs, self._settings(settings))
        with self._resumed(state, text) as state:
            if text.settings.num_beams > 1:
                return search_beams(self._decoder, state, text).result()
            deque(extend(self._decoder, state, text), maxlen=0)
            return text.result()

    def stream(
        self, prompt: Prompt | None = None, inputs: Inputs | None = None, **settings: Any
    ) -> Iterator[Piece]:
        """Like `generate`, but yield a piece for each token as it comes. It may be abandoned."""
        chosen = self._settings(settings)
        if chosen.num_beams > 1:
            raise InputError(
                "beam search knows its tokens only at the end: stream with num_beams=1"
            )
        return self._pieces(*self._prepared(prompt, inputs, chosen))

    def generate_batch(
        self,
        prompts: Iterable[Prompt] | None = None,
        inputs: Iterable[Inputs] | None = None,
        **settings: Any,
    ) -> list[Result]:
        """Return what `generate` gives for each prompt, or each of the inputs, only sooner."""
        chosen, requests = self._settings(settings), _paired(prompts, inputs)
        if chosen.num_beams > 1:  # the beams are a batch already
            return [self.generate(*request, **settings) for request in requests]
        results: list[Result] = []
        for first in range(0, len(requests), _LARGEST_BATCH):
            jobs = [self._prepared(*x, chosen) for x in requests[first : first + _LARGEST_BATCH]]
            extend_together(self._decoder, jobs)
            results += (text.result() for _, text in jobs)
        return results

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file with the code, the weights, the tokenizer and the default settings."""
        self._bundle.save(path)

    def _settings(self, given: Mapping[str, Any]) -> Settings:
        settings = Settings.of(self._description.defaults, given)
        if settings.stop_strings:
            self._tokenizer.require("stop_strings")
        self._check_tokens([settings.forced_bos_token_id or 0, *settings.forced_eos_token_id])
        return settings

    def _prepared(
        self, prompt: Prompt | None, inputs: Inputs | None, settings: Settings
    ) -> tuple[State, Continuation]:
        """Run the encoder, if there is one. Return the decoder's state, and what it continues."""
        tokens = None if prompt is None else self._tokenizer.encode(prompt)
        if not isinstance(inputs, Mapping | None):
            raise InputError(f"inputs must be a dictionary, got a {type(inputs).__name__}")
        if self._encoder:
            state = self._decoder.start(self._encoded(self._encoder, tokens, inputs or {}))
            tokens = self._decoder_prompt(state, settings)
        else:
            if inputs:
                raise InputError("inputs are for an encoder, and this model has none")
            whisper.refuse_language(settings)
            if not tokens and settings.bos_token_id is None:
                raise InputError("the prompt is empty, and the model has no bos_token_id")
            state, tokens = self._decoder.start({}), tokens or [settings.bos_token_id or 0]
        self._check_tokens(tokens)
        schema, room = settings.json_schema, self._room(len(tokens), settings)
        grammar = None if schema is None else self._grammars.of(schema, settings.eos_token_id)
        return state, Continuation(tokens, room, settings, self._tokenizer, grammar)

    def _encoded(self, encoder: Encoder, tokens: list[int] | None, inputs: Inputs) -> Inputs:
        """An encoder need not share the decoder's limits, so those only explain its failures."""
        if tokens and min(tokens) < 0:  # which a Gather would count from the end
            self._check_tokens(tokens)
        try:
            return encoder.run(tokens, inputs)
        except InputError:
            if tokens and encoder.takes_tokens:
                self._check_tokens(tokens)
                self._check_length(len(tokens), spare=0)
            raise

    def _check_length(self, used: int, spare: int) -> None:
        if (context := self._description.context) and used + spare > context:
            raise InputError(f"the prompt has {used} tokens, and the model's context is {context}")

    def _decoder_prompt(self, state: State, settings: Settings) -> list[int]:
        starts = settings.decoder_start_token_id, settings.bos_token_id
        if (start := next((token for token in starts if token is not None), None)) is None:
            raise InputError("the model's folder has no decoder_start_token_id, so give one")
        forced = whisper.forced_tokens(
            self._description.defaults, settings, lambda: self._decoder.read(state, [start])[0]
        )
        return [start, *forced]

    def _check_tokens(self, tokens: Sequence[int]) -> None:
        count = self._decoder.vocabulary
        for token in min(tokens), max(tokens):
            if token < 0 or (isinstance(count, int) and token >= count):
                raise InputError(f"there is no token {token}: the model has {count}")

    def _room(self, used: int, settings: Settings) -> int:
        """Return the most new tokens."""
        context, longest = self._description.context, settings.max_length
        self._check_length(used, spare=1)
        if longest and whisper.is_whisper(self._description.defaults):
            longest += used  # as in transformers, its first tokens do not count
        if longest and used >= longest and not settings.max_new_tokens:
            raise InputError(f"the prompt has {used} tokens, and max_length is {longest}")
        asked = settings.max_new_tokens or (longest and longest - used)
        return min(filter(None, (asked, context and context - used)), default=_USUAL_ROOM)

    def _pieces(self, state: State, text: Continuation) -> Iterator[Piece]:
        text.needs_logprobs = False
        with self._resumed(state, text) as state:
            yield from extend(self._decoder, state, text)

    @contextmanager
    def _resumed(self, fresh: State, text: Continuation) -> Iterator[State]:
        """Yield the last state instead, if it began as this prompt does. Then keep it in turn."""
        if self._encoder:
            yield fresh
            return
        try:
            state, seen = self._last.pop()
        except IndexError:
            state, seen = fresh, []
        shared = _shared_length(seen[: state.lengths[0]], text.history[:-1])
        if shared == state.lengths[0] or self._decoder.can_rewind:
            state.lengths = [shared]
        else:
            state = fresh
        try:
            yield state
        except GeneratorExit:  # a stream was abandoned, between two calls
            self._last.append((state, text.history))
            raise
        self._last.append((state, text.history))


def _paired(
    prompts: Iterable[Prompt] | None, inputs: Iterable[Inputs] | None
) -> list[tuple[Prompt | None, Inputs | None]]:
    if any(
        isinstance(x, str | Mapping) or not isinstance(x, Iterable | None)
        for x in (prompts, inputs)
    ):
        raise InputError("generate_batch takes a list of prompts, or of dictionaries of inputs")
    texts, others = [] if prompts is None else [*prompts], [] if inputs is None else [*inputs]
    if texts and others and len(texts) != len(others):
        raise InputError(f"there are {len(texts)} prompts, and {len(others)} inputs")
    return list(zip_longest(texts, others))


def _shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    count = min(len(first), len(second))
    differences = np.flatnonzero(np.not_equal(first[:count], second[:count]))
    return int(differences[0]) if differences.size else count
