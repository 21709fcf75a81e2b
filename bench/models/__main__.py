"""Build real ONNX models, each with two realistic sets of inputs.

    python bench/models --list
    python bench/models resnet50 minilm --out models
    python bench/models all --out models

Each NAME becomes DIR/NAME/model.onnx (some with model.onnx.data beside it) plus
inputs_0.npz and inputs_1.npz, keyed by input name. The second set of inputs has
another shape. Finished models are skipped. Pretrained weights come from the
Hugging Face Hub; everything else is seeded.
"""

from __future__ import annotations

import argparse
import inspect
import os
from collections.abc import Sequence
from pathlib import Path

import classical
import decoders
import encoders
import perception
import small
from folders import Builder, build, model_name

BUILDERS: tuple[Builder, ...] = (
    small.small_cnn,
    small.small_mlp,
    classical.sklearn_logistic,
    classical.sklearn_forest,
    classical.lightgbm_regressor,
    classical.table_logistic,
    classical.text_logistic,
    perception.resnet50,
    perception.resnet50_any_size,
    perception.resnet50_int8,
    perception.mobilenetv2,
    perception.vit_base,
    perception.whisper_tiny_encoder,
    perception.whisper_tiny_published,
    perception.nemo_features,
    encoders.minilm,
    encoders.minilm_int8,
    encoders.minilm_fp16,
    encoders.bert_base,
    encoders.bilstm_tagger,
    decoders.distilgpt2,
    decoders.smollm2,
    decoders.smollm2_q4,
)


def main(builders: Sequence[Builder], description: str | None) -> None:
    """Build or list the models named on the command line."""
    by_name = {model_name(builder): builder for builder in builders}
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="models to build, or 'all'")
    parser.add_argument("--out", type=Path, metavar="DIR", help="where to write them")
    parser.add_argument("--list", action="store_true", help="describe the models and exit")
    arguments = parser.parse_args()
    if arguments.list:
        for name, builder in by_name.items():
            print(f"{name:24}{inspect.getdoc(builder)}")
        return
    if not arguments.names or arguments.out is None:
        parser.error("give at least one NAME and --out, or --list")
    if unknown := sorted(set(arguments.names) - {*by_name, "all"}):
        parser.error(f"unknown model: {', '.join(unknown)} (see --list)")
    for name in by_name if "all" in arguments.names else arguments.names:
        print(f"{name}: {build(by_name[name], arguments.out)}", flush=True)


if __name__ == "__main__":
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    main(BUILDERS, __doc__)
