"""Text decoders with a key/value cache."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnx

from exporting import BATCH_SEQUENCE, export, pretrained, run
from feeds import (
    PASSAGE,
    Feed,
    Feeds,
    load_tokenizer,
    read_feeds,
)
from folders import base_model

if TYPE_CHECKING:
    import torch


def decoder_with_past(repo: str, path: Path, *, dynamo: bool) -> Feeds:
    """Export a causal language model that takes and returns its key/value cache.

    The inputs are a one-token step after 64 tokens, and a prefill of two
    left-padded prompts with an empty cache.
    """
    from transformers import DynamicCache

    model = pretrained("AutoModelForCausalLM", repo)
    config = model.config
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    head_size = config.hidden_size // config.num_attention_heads
    layers = range(config.num_hidden_layers)
    slots = [f"{layer}.{kind}" for layer in layers for kind in ("key", "value")]
    past_names = [f"past_key_values.{slot}" for slot in slots]
    present_names = [f"present.{slot}" for slot in slots]

    def step(inputs: dict[str, torch.Tensor]) -> list[torch.Tensor]:
        past = [inputs.pop(name) for name in past_names]
        cache = DynamicCache()
        for layer in layers:
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = model(**inputs, past_key_values=cache, use_cache=True).logits
        return [logits, *(part for entry in cache.layers for part in (entry.keys, entry.values))]

    def feed(tokens: np.ndarray, past_length: int, padding: int = 0) -> Feed:
        batch, length = tokens.shape
        mask = np.ones((batch, past_length + length), np.int64)
        mask[-1, :padding] = 0
        positions = np.maximum(mask.cumsum(1) - 1, 0)[:, past_length:]
        shape = (batch, heads, past_length, head_size)
        return {
            "input_ids": tokens,
            "attention_mask": mask,
            "position_ids": np.ascontiguousarray(positions),
            **{name: np.zeros(shape, np.float32) for name in past_names},
        }

    ids = np.array(load_tokenizer(repo).encode(PASSAGE).ids, np.int64)
    prompts = np.stack([ids[:17], np.concatenate([[config.eos_token_id] * 5, ids[:12]])])
    axes = {
        **dict.fromkeys(["input_ids", "position_ids", "logits"], BATCH_SEQUENCE),
        "attention_mask": {0: "batch", 1: "total_sequence"},
        **{name: {0: "batch", 2: "past_sequence"} for name in past_names},
        **{name: {0: "batch", 2: "total_sequence"} for name in present_names},
    }
    example = feed(prompts, past_length=7, padding=5)
    export(model, path, example, ["logits", *present_names], axes, dynamo=dynamo, call=step)

    _, *present = run(path, feed(ids[None, :64], past_length=0))
    decode = feed(ids[None, 64:65], past_length=64) | dict(zip(past_names, present, strict=True))
    return decode, feed(prompts, past_length=0, padding=5)


def distilgpt2(path: Path) -> Feeds:
    """DistilGPT-2, pretrained, with a key/value cache."""
    return decoder_with_past("distilbert/distilgpt2", path, dynamo=False)


def smollm2(path: Path) -> Feeds:
    """SmolLM2-135M-Instruct with a key/value cache, from the dynamo exporter."""
    return decoder_with_past("HuggingFaceTB/SmolLM2-135M-Instruct", path, dynamo=True)


def smollm2_q4(path: Path) -> Feeds:
    """SmolLM2-135M-Instruct with 4-bit block-quantised weights (MatMulNBits)."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    source = base_model(smollm2, path)
    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=True)
    quantizer.process()
    quantizer.model.save_model_to_file(str(path), use_external_data_format=True)
    return read_feeds(source.parent)
