"""The folder that holds each model and its inputs."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from feeds import (
    Feeds,
)

Builder = Callable[[Path], Feeds]
"""Writes a model to the given DIR/<folder>/model.onnx and returns its inputs."""


def model_name(builder: Builder) -> str:
    """Return the name that a builder has on the command line and on disk."""
    return builder.__name__.replace("_", "-")


def build(builder: Builder, out: Path) -> Path:
    """Return a model's folder, building it first unless it is already complete."""
    folder = out / model_name(builder)
    if all((folder / name).exists() for name in ("model.onnx", "inputs_0.npz", "inputs_1.npz")):
        return folder
    out.mkdir(parents=True, exist_ok=True)
    # Staged, so that an interrupted build never looks finished.
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=out) as name:
        staging = Path(name)
        for index, feed in enumerate(builder(staging / "model.onnx")):
            np.savez(staging / f"inputs_{index}.npz", allow_pickle=False, **feed)
        folder.mkdir(exist_ok=True)
        for file in sorted(staging.iterdir(), key=lambda file: file.suffix == ".npz"):
            file.replace(folder / file.name)
    return folder


def base_model(builder: Builder, path: Path) -> Path:
    """Build the model that the one at `path` derives from, and return its file."""
    return build(builder, path.parent.parent) / "model.onnx"
