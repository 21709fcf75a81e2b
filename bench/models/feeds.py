"""Realistic inputs: photographs, text and sound."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

Feed = dict[str, np.ndarray]
Feeds = tuple[Feed, Feed]

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

PASSAGE = (
    "The harbour town wakes before sunrise, when the fishing boats come back with "
    "the tide and the market opens its wooden shutters. Buyers from the restaurants "
    "walk between the crates, compare prices, and argue about the weather. By nine "
    "o'clock the quay is washed clean and the first ferry has left for the islands. "
    "Tourists arrive later, mostly by train, and climb the narrow streets to the old "
    "lighthouse, which was built in 1874 and still guides ships past the reef. In "
    "winter the storms can close the port for a week, so the families repair their "
    "nets, paint their boats, and wait for the wind to turn. Nobody who was born "
    "there can imagine living far from the sea, although many of the young people "
    "leave to study in the capital and only return for the summer festival."
)
SENTENCES = (
    "The train to the coast was late again this morning, so I missed a wonderful concert.",
    "What a wonderful film!",
    "The soup was cold and the service was slow.",
)


def photos(
    count: int,
    height: int = 224,
    width: int = 224,
    mean: Sequence[float] = IMAGENET_MEAN,
    std: Sequence[float] = IMAGENET_STD,
) -> np.ndarray:
    """Return normalised NCHW crops of the two photographs in scikit-learn."""
    from PIL import Image
    from sklearn.datasets import load_sample_images

    originals = load_sample_images().images
    rng = np.random.default_rng(count)
    crops = []
    for index in range(count):
        image = Image.fromarray(originals[index % len(originals)])
        left, top = int(rng.integers(60, 200)), int(rng.integers(0, 60))
        crop = image.crop((left, top, left + 360, top + 360)).resize((width, height))
        crops.append((np.asarray(crop) / 255 - mean) / std)
    return np.ascontiguousarray(np.stack(crops).transpose(0, 3, 1, 2), np.float32)


def photo_feeds(**normalisation: Any) -> Feeds:
    """Return 224x224 photographs at batch sizes 1 and 3."""
    return (
        {"pixel_values": photos(1, **normalisation)},
        {"pixel_values": photos(3, **normalisation)},
    )


def load_tokenizer(repo: str) -> Any:
    """Return a repository's tokenizer with padding and truncation turned off."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(repo, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def text_feeds(repo: str, token_types: bool = True) -> Feeds:
    """Return a full 1x128 passage and a right-padded 3x19 batch."""
    tokenizer = load_tokenizer(repo)

    def encode(texts: Sequence[str], length: int) -> Feed:
        tokenizer.enable_truncation(length)
        tokenizer.enable_padding(length=length)
        rows = [tokenizer.encode(text) for text in texts]
        feed = {
            "input_ids": np.array([row.ids for row in rows], np.int64),
            "attention_mask": np.array([row.attention_mask for row in rows], np.int64),
        }
        if token_types:
            feed["token_type_ids"] = np.array([row.type_ids for row in rows], np.int64)
        return feed

    return encode([PASSAGE], 128), encode(SENTENCES, 19)


def sung_vowels(seconds: float, pitch: float) -> np.ndarray:
    """Return a voice-like 16 kHz signal: pulsed harmonics with vibrato and hiss."""
    time = np.arange(int(16000 * seconds)) / 16000
    phase = 2 * np.pi * pitch * time + 4 * np.sin(2 * np.pi * 5 * time)
    voice = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 25))
    hiss = np.random.default_rng(0).normal(0, 0.003, time.size)
    return (0.2 * voice * np.sin(2 * np.pi * time) ** 2 + hiss).astype(np.float32)


def read_feeds(folder: Path) -> Feeds:
    """Return the inputs stored beside a finished model."""
    return dict(np.load(folder / "inputs_0.npz")), dict(np.load(folder / "inputs_1.npz"))
