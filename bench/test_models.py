"""The example, and each model that `make models` has built in $ONNXC_MODELS."""

import os
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[1] / "docs" / "examples"
BUILT = Path(os.environ.get("ONNXC_MODELS", "~/.cache/onnxc-models")).expanduser()
MODELS = {
    "digits": (EXAMPLES / "digits.onnx", EXAMPLES / "digits.npz"),
    **{p.parent.name: (p, p.with_name("inputs_0.npz")) for p in sorted(BUILT.glob("*/model.onnx"))},
}


@pytest.mark.benchmark(max_time=1, warmup=True, warmup_iterations=2)
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("name", MODELS)
def test_model(name, threads, race):
    model, inputs = MODELS[name]
    assert race(f"{name}, threads={threads}", str(model), dict(np.load(inputs)), threads)
