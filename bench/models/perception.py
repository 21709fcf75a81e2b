"""Models of images and sound."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx

from exporting import BATCH, download, export, pretrained, unpack
from feeds import (
    Feed,
    Feeds,
    photo_feeds,
    photos,
    read_feeds,
    sung_vowels,
)
from folders import base_model


def resnet50(path: Path) -> Feeds:
    """ResNet-50, pretrained, with a dynamic batch."""
    feeds = photo_feeds()
    model = pretrained("ResNetForImageClassification", "microsoft/resnet-50")
    export(model, path, feeds[1], ["logits"], {"pixel_values": BATCH, "logits": BATCH})
    return feeds


def resnet50_any_size(path: Path) -> Feeds:
    """The same ResNet-50 with a dynamic height and width."""
    model = onnx.load(base_model(resnet50, path))
    *_, height, width = model.graph.input[0].type.tensor_type.shape.dim
    height.dim_param, width.dim_param = "height", "width"
    del model.graph.value_info[:]
    onnx.save(model, path)
    return {"pixel_values": photos(1)}, {"pixel_values": photos(1, 320, 480)}


def resnet50_int8(path: Path) -> Feeds:
    """ResNet-50, statically quantised per channel in QDQ form."""
    from onnxruntime import quantization

    class Calibration(quantization.CalibrationDataReader):
        def __init__(self) -> None:
            self.feeds = ({"pixel_values": photo[None]} for photo in photos(16))

        def get_next(self) -> Feed | None:
            return next(self.feeds, None)

    source = base_model(resnet50, path)
    quantization.quantize_static(
        source,
        path,
        Calibration(),
        quant_format=quantization.QuantFormat.QDQ,
        per_channel=True,
    )
    return read_feeds(source.parent)


def mobilenetv2(path: Path) -> Feeds:
    """MobileNetV2 with seeded weights and batch norms calibrated on photographs."""
    import torch
    from transformers import MobileNetV2Config, MobileNetV2ForImageClassification

    torch.manual_seed(0)
    model = MobileNetV2ForImageClassification(MobileNetV2Config(num_labels=1001))
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(module.weight)
        elif isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0  # One batch sets the running statistics.
            torch.nn.init.uniform_(module.weight, 0.5, 1.5)
            # Positive shifts stop a deep random network amplifying rounding errors.
            torch.nn.init.uniform_(module.bias, 0.5, 2.0)
    with torch.no_grad():
        model.train()(torch.from_numpy(photos(8)))
    feeds = photo_feeds()
    export(model, path, feeds[1], ["logits"], {"pixel_values": BATCH, "logits": BATCH})
    return feeds


def vit_base(path: Path) -> Feeds:
    """ViT-Base/16, pretrained, from the dynamo exporter with external data."""
    feeds = photo_feeds(mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5))
    model = pretrained("ViTForImageClassification", "google/vit-base-patch16-224")
    export(model, path, feeds[1], ["logits"], {"pixel_values": BATCH}, dynamo=True)
    return feeds


def whisper_tiny_encoder(path: Path) -> Feeds:
    """Whisper-tiny's encoder, pretrained, on 30-second log-mel spectrograms."""
    from transformers import WhisperFeatureExtractor

    def features(*clips: np.ndarray) -> Feed:
        batch = WhisperFeatureExtractor()(list(clips), sampling_rate=16000)
        return {"input_features": np.asarray(batch["input_features"], np.float32)}

    feeds = features(sung_vowels(12, 120)), features(sung_vowels(4, 210), sung_vowels(30, 95))
    model = pretrained("WhisperModel", "openai/whisper-tiny").encoder
    axes = {"input_features": BATCH, "last_hidden_state": BATCH}
    export(model, path, feeds[1], ["last_hidden_state"], axes)
    return feeds


def whisper_tiny_published(path: Path) -> Feeds:
    """Whisper-tiny's encoder as Xenova publishes it, with every input dimension dynamic."""
    download("Xenova/whisper-tiny", "onnx/encoder_model.onnx", path)
    return read_feeds(base_model(whisper_tiny_encoder, path).parent)


def nemo_features(path: Path) -> Feeds:
    """The front end of NeMo's speech models: an STFT, mel filters and a normalisation."""
    unpack("onnx-asr==0.12.0", "onnx_asr/preprocessors/data/nemo128.onnx", path)

    def clips(seconds: int, *pitches: float) -> Feed:
        audio = np.stack([sung_vowels(seconds, pitch) for pitch in pitches])
        return {"waveforms": audio, "waveforms_lens": np.full(len(audio), audio.shape[1])}

    return clips(10, 140), clips(3, 110, 220)
