"""Text encoders."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx

from exporting import BATCH, BATCH_SEQUENCE, download, export, pretrained
from feeds import (
    Feed,
    Feeds,
    read_feeds,
    text_feeds,
)
from folders import base_model

MINILM = "Xenova/all-MiniLM-L6-v2"


def minilm(path: Path) -> Feeds:
    """all-MiniLM-L6-v2 as published."""
    download(MINILM, "onnx/model.onnx", path)
    return text_feeds(MINILM)


def minilm_int8(path: Path) -> Feeds:
    """all-MiniLM-L6-v2, dynamically quantised, as published."""
    download(MINILM, "onnx/model_quantized.onnx", path)
    return text_feeds(MINILM)


def minilm_fp16(path: Path) -> Feeds:
    """all-MiniLM-L6-v2 converted to float16, with a float32 output."""
    from onnxruntime.transformers.onnx_model import OnnxModel

    source = base_model(minilm, path)
    model = OnnxModel(onnx.load(source))
    model.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
    model.save_model_to_file(str(path))
    return read_feeds(source.parent)


def bert_base(path: Path) -> Feeds:
    """BERT-base, pretrained, with a dynamic batch and sequence."""
    repo = "google-bert/bert-base-uncased"
    feeds = text_feeds(repo)
    axes = dict.fromkeys([*feeds[1], "last_hidden_state"], BATCH_SEQUENCE)
    axes["pooler_output"] = BATCH
    model = pretrained("BertModel", repo)
    export(model, path, feeds[1], ["last_hidden_state", "pooler_output"], axes)
    return feeds


def bilstm_tagger(path: Path) -> Feeds:
    """A seeded two-layer bidirectional LSTM tagger over padded sequences."""
    import torch
    from torch.nn.utils import rnn

    torch.manual_seed(0)
    embedding = torch.nn.Embedding(5000, 128)
    lstm = torch.nn.LSTM(128, 128, num_layers=2, bidirectional=True, batch_first=True)
    head = torch.nn.Linear(256, 17)

    def tag(inputs: dict[str, torch.Tensor]) -> list[torch.Tensor]:
        packed = rnn.pack_padded_sequence(
            embedding(inputs["tokens"]), inputs["lengths"], batch_first=True, enforce_sorted=False
        )
        hidden, _ = rnn.pad_packed_sequence(lstm(packed)[0], batch_first=True)
        scores = head(hidden).log_softmax(-1)
        return [scores, scores.argmax(-1)]

    def sentences(*lengths: int) -> Feed:
        tokens = np.random.default_rng(0).integers(1, 5000, (len(lengths), max(lengths)))
        tokens[np.arange(max(lengths)) >= np.array(lengths)[:, None]] = 0
        return {"tokens": tokens, "lengths": np.array(lengths, np.int64)}

    feeds = sentences(40), sentences(11, 23, 5)
    axes = dict.fromkeys(["tokens", "scores", "tags"], BATCH_SEQUENCE) | {"lengths": BATCH}
    layers = torch.nn.ModuleList([embedding, lstm, head])
    export(layers, path, feeds[1], ["scores", "tags"], axes, call=tag)
    return feeds
