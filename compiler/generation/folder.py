"""A folder as Optimum, transformers.js or ONNX Runtime GenAI's builder writes it."""

from __future__ import annotations

import json
import os
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxc import hub
from onnxc.errors import InputError, ModelError
from onnxc.generation import whisper

_DECODERS = ("decoder_model_merged", "model", "decoder_with_past_model")  # the best first
_MODEL_FOLDERS = ("", "onnx")
_CONTEXT_KEYS = (
    *("context_length", "max_target_positions", "max_position_embeddings"),
    *("n_positions", "n_ctx", "max_seq_len", "seq_length"),
)
_TOKEN_KEYS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token")


@dataclass(frozen=True)
class Description:
    """All that a generator needs beside its models, as JSON can hold it.

    `defaults` is the folder's generation config. `context` is the most tokens that the decoder
    takes, and `special_tokens` are the variables of the chat template.
    """

    tokenizer: str | None
    chat_template: str | None
    special_tokens: Mapping[str, str]
    defaults: Mapping[str, Any]
    context: int | None


@dataclass(frozen=True)
class ModelFiles:
    """Paths or `hf://` names. Of the decoder `without_past`, only cross-attention's keys and values
    are used. `head_size` is for a model that does not declare it.
    """

    decoder: str
    encoder: str | None
    without_past: str | None
    head_size: int | None


class Folder:
    def __init__(self, source: str | os.PathLike[str], file: str | os.PathLike[str] | None) -> None:
        self._label = repr(os.fspath(source))
        self._file = None if file is None else Path(file).as_posix()
        self._home = posixpath.dirname(self._file or "")
        remote = hub.files_in(source)
        self._files = _local_files(Path(source), self._home) if remote is None else remote
        self._config, self._genai = self._json("config.json"), self._json("genai_config.json")

    def model_files(self) -> ModelFiles:
        """An encoder is taken in the decoder's variant, such as `_quantized`, if there is one."""
        genai = self._genai.get("model", {}).get("decoder", {})
        decoder = self._decoder(genai.get("filename") if self._file is None else self._file)
        if named := self._genai.get("model", {}).get("encoder", {}).get("filename"):
            if (named := posixpath.join(self._home, named)) not in self._files:
                raise ModelError(f"{self._label} is an encoder-decoder, but has no {named!r}")
            return ModelFiles(
                self._files[decoder], self._files[named], None, genai.get("head_size")
            )
        place, name = posixpath.split(decoder)
        stem = next((stem for stem in _DECODERS if name.startswith(stem)), "")

        def sibling(other: str) -> str | None:
            names = other + name.removeprefix(stem), other + hub.ONNX
            found = (self._files.get(posixpath.join(place, x)) for x in names)
            return next(filter(None, found), None)

        encoder = sibling("encoder_model")
        without_past = (
            sibling("decoder_model" if "with_past" in stem else stem) if encoder else None
        )
        if not without_past and (encoder or self._config.get("is_encoder_decoder")):
            lacking = "decoder_model" if encoder else "encoder_model"
            raise ModelError(f"{self._label} is an encoder-decoder, but has no {lacking}.onnx")
        return ModelFiles(self._files[decoder], encoder, without_past, genai.get("head_size"))

    def _decoder(self, wanted: str | None) -> str:
        models = sorted(name for name in self._files if name.endswith(hub.ONNX))
        if not models:
            raise ModelError(f"{self._label} has no .onnx file: export the model to ONNX first")
        names = [stem + hub.ONNX for stem in _DECODERS] if wanted is None else [wanted]
        usual = (posixpath.join(place, name) for name in names for place in _MODEL_FOLDERS)
        if found := next((name for name in usual if name in models), None):
            return found
        listing = "".join(f"\n  {name}" for name in models)
        if wanted is not None:
            raise InputError(f"{self._label} has no model {wanted!r}. It has:{listing}")
        decoders = [name for name in models if "encoder_model" not in name]
        merged = [name for name in decoders if _DECODERS[0] in name]
        if len(choices := merged or decoders) != 1:
            raise ModelError(f"{self._label} has no usual decoder. Name one with file=:{listing}")
        return choices[0]

    def description(self) -> Description:
        settings, genai = self._json("tokenizer_config.json"), self._genai.get("model", {})
        tokens = self._json("special_tokens_map.json") | {k: x for k, x in settings.items() if x}
        special = {key: tokens[key] for key in _TOKEN_KEYS if tokens.get(key)}
        config = self._config | (self._config.get("text_config") or {}) | genai
        # Relative positions, as T5 has them, set no limit.
        limits = (
            () if "relative_attention_num_buckets" in config else map(config.get, _CONTEXT_KEYS)
        )
        ids = {key: value for key, value in config.items() if key.endswith("_token_id")}
        # Old folders have their settings in the model's config.
        own = self._json("generation_config.json") or self._genai.get("search") or config
        if genai.get("type") == "whisper":
            added = self._json("tokenizer.json").get("added_tokens", ())
            ids |= whisper.config_from({x["content"]: x["id"] for x in added}, genai["vocab_size"])
        return Description(
            self._text("tokenizer.json"),
            self._chat_template(settings),
            {key: x["content"] if isinstance(x, dict) else x for key, x in special.items()},
            ids | {key: value for key, value in own.items() if value is not None},
            next((limit for limit in limits if isinstance(limit, int) and limit > 0), None),
        )

    def _chat_template(self, settings: Mapping[str, Any]) -> str | None:
        found = self._text("chat_template.jinja") or settings.get("chat_template")
        if isinstance(found, list):
            return next((x["template"] for x in found if x["name"] == "default"), None)
        return found or self._json("chat_template.json").get("chat_template")

    def _text(self, name: str) -> str | None:
        """A variant in a folder of its own may have its own files there."""
        name = own if (own := posixpath.join(self._home, name)) in self._files else name
        try:
            return (
                hub.fetch(self._files[name]).read_text("utf-8-sig") if name in self._files else None
            )
        except (OSError, UnicodeError) as error:
            raise ModelError(f"cannot read {name} in {self._label}: {error}") from error

    def _json(self, name: str) -> dict[str, Any]:
        try:
            contents = json.loads(self._text(name) or "{}")
        except ValueError as error:
            raise ModelError(f"{name} in {self._label} is not JSON: {error}") from error
        if not isinstance(contents, dict):
            raise ModelError(f"{name} in {self._label} is not a JSON object")
        return contents


def _local_files(folder: Path, home: str) -> dict[str, str]:
    if not folder.is_dir():
        problem = "is not a folder" if folder.exists() else "does not exist"
        raise ModelError(f"{str(folder)!r} {problem}: give a model's folder, or a saved generator")
    found = [*folder.glob("*"), *folder.glob("*/*.onnx"), *(folder / home).glob("*")]
    found = [path for path in found if path.is_relative_to(folder)]
    return {path.relative_to(folder).as_posix(): str(path) for path in found}
