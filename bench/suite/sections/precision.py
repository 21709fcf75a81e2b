"""What `precision=` gains and costs on real models, against onnxc's own float32."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import onnxc
from onnxc.runtime.model import Model

from suite.results import Figures
from suite.workbench import Items, Workbench
from suite.worker import latency, read_feed

USES = "models/samples.py", "suite/worker.py"
CHOICES = {
    "bert-base": ("bfloat16", "int8"),
    "minilm": ("bfloat16", "int8", "int4"),
    "resnet50": ("bfloat16", "int8", "int8 calibrated"),
    "smollm2": ("int8", "int4", "int4 calibrated"),
}
# What ONNX Runtime's quantizer makes of the same models.
RIVALS = {"resnet50": "resnet50-int8", "smollm2": "smollm2-q4"}
ROUNDS, TURN_SECONDS = 5, 0.12
LEAST_COSINES = {"bfloat16": 0.999, "int8": 0.99, "int4": 0.9}


def items(bench: Workbench) -> Items:
    return {
        f"{name}, {choice}": partial(_measure, bench, name, choice)
        for name, choices in CHOICES.items()
        if {name, RIVALS.get(name, name)} <= set(bench.names)
        if (bench.models / "prose.npz").exists()  # the last of the samples
        for choice in choices
    }


def _measure(bench: Workbench, name: str, choice: str) -> Figures:
    precision, *is_calibrated = choice.split()
    feeds = partial(_prompts, "prose") if name == "smollm2" else partial(_images, "calibration")
    calibration = feeds(bench.models) if is_calibrated else None
    source = bench.models / name / "model.onnx"
    narrow = onnxc.compile(source, precision=precision, calibration=calibration)
    models = onnxc.load(bench.artifact(name), threads=1), Model(narrow._artifact, threads=1)
    calls = [partial(model.run, None, read_feed(source.parent, 0)) for model in models]
    turns = [[latency(call, TURN_SECONDS) for call in calls] for _ in range(ROUNDS)]
    sizes = [sum(memoryview(x).nbytes for x in model._artifact.chunks()) for model in models]
    judge = {"resnet50": _top_class, "smollm2": _perplexity}.get(name, _cosine)
    error, is_fine = judge(bench, name, choice, narrow)
    figures = {"seconds": np.median(turns, axis=0).tolist(), "bytes": sizes, "error": error}
    if not is_fine:
        return figures | {"fault": f"too large an error: {error}"}
    if sizes[1] > (110e6 if choice == "int4 calibrated" else 0.6 * sizes[0]):
        return figures | {"fault": "too large an artifact"}
    return figures


_baselines: dict[str, Any] = {}


def _baseline(bench: Workbench, name: str, measure: Callable[[Path, Model], Any]) -> Any:
    if name not in _baselines:
        _baselines[name] = measure(bench.models, onnxc.load(bench.artifact(name)))
    return _baselines[name]


def _samples(folder: Path, name: str) -> dict[str, np.ndarray]:
    return dict(np.load(folder / f"{name}.npz"))


def _cosine(bench: Workbench, name: str, choice: str, model: Model) -> tuple[str, bool]:
    def mean_cosine(ours: Any, theirs: Any) -> float:
        norms = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
        return np.mean(np.einsum("ij,ij->i", ours, theirs, dtype=np.float64) / norms)

    sides = _states(bench.models, model), _baseline(bench, name, _states)
    tokens = mean_cosine(*map(np.concatenate, sides))
    sentences = mean_cosine(*([states.mean(0) for states in side] for side in sides))
    is_fine = (tokens if choice == "bfloat16" else sentences) > LEAST_COSINES[choice]
    return f"cosine {tokens:.5f} for tokens, {sentences:.5f} for sentences", is_fine


def _states(folder: Path, model: Model) -> list[np.ndarray]:
    """Return each sentence's last hidden states."""
    sentences, results = _samples(folder, "sentences"), []
    for row, length in zip(sentences["ids"], sentences["lengths"]):
        ids = row[None, :length]
        feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        results.append(model.run(None, feed)[0][0])
    return results


def _top_class(bench: Workbench, name: str, choice: str, model: Model) -> tuple[str, bool]:
    expected, rival = (_baseline(bench, each, _classes) for each in (name, RIVALS[name]))
    ours, theirs = (np.count_nonzero(x == expected) for x in (_classes(bench.models, model), rival))
    error = f"same top class for {ours} of {len(expected)} ({RIVALS[name]}: {theirs})"
    return error, ours >= theirs


def _images(sample: str, folder: Path) -> Iterator[dict[str, np.ndarray]]:
    return ({"pixel_values": x[None]} for x in _samples(folder, sample)["pixel_values"])


def _classes(folder: Path, model: Model) -> np.ndarray:
    return np.array([model.run(None, feed)[0].argmax() for feed in _images("photos", folder)])


def _perplexity(bench: Workbench, name: str, choice: str, model: Model) -> tuple[str, bool]:
    wide, rival = (np.exp(_baseline(bench, each, _surprise)) for each in (name, RIVALS[name]))
    ours = np.exp(_surprise(bench.models, model))
    error = f"perplexity {ours:.2f}, from {wide:.2f} ({RIVALS[name]}: {rival:.2f})"
    return error, ours <= (1.06 if choice == "int4 calibrated" else 1.12) * wide


def _prompts(sample: str, folder: Path) -> Iterator[dict[str, np.ndarray]]:
    example = read_feed(folder / "smollm2", 0)
    past = {name: x[:, :, :0] for name, x in example.items() if name.startswith("past")}
    for ids in _samples(folder, sample)["ids"]:
        positions = np.arange(len(ids))
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": positions}
        yield {name: x[None] for name, x in feed.items()} | past


def _surprise(folder: Path, model: Model) -> float:
    """Return the mean negative log-likelihood of a token."""
    surprises = []
    for feed in _prompts("passages", folder):
        scores, following = model.run(["logits"], feed)[0][0, :-1], feed["input_ids"][0, 1:]
        scores -= scores.max(1, keepdims=True)
        surprises.append(np.log(np.exp(scores).sum(1)) - scores[range(len(scores)), following])
    return float(np.mean(surprises, dtype=np.float64))
