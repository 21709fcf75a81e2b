"""What `precision=` costs: the error of each output, and the layers that add the most."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxc.driver.pipeline import build
from onnxc.driver.precision import TF32, sample_of
from onnxc.driver.progress import Progress
from onnxc.ir.dtypes import FLOAT64, Array, is_float
from onnxc.ir.evaluation.evaluator import Frame
from onnxc.ir.graph import Graph, Node
from onnxc.ir.values import Value
from onnxc.passes.precision.layers import Layer
from onnxc.passes.precision.reduce_precision import Reduction
from onnxc.runtime.model import Model
from onnxc.tools.verification.stages import KERNELS, REDUCTION, Trial
from onnxc.tools.wording import counted

_MOST_OUTPUTS = 8
_MOST_LAYERS = 8
_MOST_RUNS = 64
_FIRST_GROUPS = 16


@dataclass(frozen=True)
class Loss:
    """`error` is the norm of the difference over that of the float32 result.

    For what is not a float, it is the share of the elements that differ.
    """

    error: float
    detail: str = ""


@dataclass(frozen=True)
class Losses:
    """`layers` has the worst output's error if only that layer is reduced. The largest is first."""

    outputs: Mapping[str, Loss]
    layers: Mapping[str, float]
    layer_count: int

    def lines(self, precision: str) -> Iterator[str]:
        yield f"Error of {precision} against float32, relative to each output's norm:"
        names = list(self.outputs)
        worst = sorted(names[1:], key=lambda name: -self.outputs[name].error)[: _MOST_OUTPUTS - 1]
        shown = [name for name in names if name == names[0] or name in worst]
        width = max(map(len, shown), default=0)
        for name in shown:
            yield f"  {name:{width}}  {self.outputs[name].error:.1e}  {self.outputs[name].detail}"
        if hidden := len(names) - len(shown):
            yield f"  and {counted(hidden, 'more output')} with less"
        if self.layers:
            yield ""
            yield f"Of {counted(self.layer_count, 'layer')}, these add the most, each on its own:"
            for name in list(self.layers)[:_MOST_LAYERS]:
                yield f"  {self.layers[name]:.1e}  {name}"
            yield "Exempt a layer with --keep-float NAME."


def measure_losses(trial: Trial, progress: Progress) -> Losses:
    built = trial.build
    assert built is not None and built.precision is not None
    imported, stages = built.imported, built.stages
    graph = next(a.graph for a, b in zip(stages, stages[1:]) if b.name == REDUCTION)  # noqa: RUF007
    sample, known = sample_of(imported, trial.feed), dict[Node, list[Array]]()

    def outputs(variant: Graph) -> list[Any]:
        frame = _RecallingFrame(sample.symbols, table=sample.table)
        frame.recall(known, graph, learns=variant is graph)
        return list(map(sample.table.decode, frame.run(variant, sample.inputs), imported.outputs))

    expected = outputs(graph)
    if trial.outcomes[-1].stage == KERNELS:
        actual = Model(built.artifact, trial.threads, trial.options.device).run(None, trial.feed)
    else:
        actual = imported.evaluate(trial.feed, stages[-1].graph)

    reduction, groups = Reduction(graph, built.precision), dict[str, list[Layer]]()
    for layer in reduction.layers:
        groups.setdefault(layer.name, []).append(layer)
    runs = itertools.count()

    def error_of(names: Sequence[str]) -> float:
        progress("a few layers at a time", next(runs), min(len(groups), _MOST_RUNS))
        variant = reduction.of([layer for name in names for layer in groups[name]])
        return max(loss.error for loss in map(_loss, outputs(variant), expected))

    return Losses(
        {x.name: _loss(*pair) for x, *pair in zip(imported.outputs, actual, expected)},
        dict(sorted(_search(list(groups), error_of).items(), key=lambda item: -item[1])),
        len(groups),
    )


def measure_tf32(trial: Trial) -> Losses:
    """Compare with the kernels of a trial in float32 those that round to TensorFloat-32."""
    assert trial.build is not None
    rounding = build(trial.model, replace(trial.options, precision=TF32, dump_dir=None))
    actual, expected = (
        Model(built.artifact, trial.threads, trial.options.device).run(None, trial.feed)
        for built in (rounding, trial.build)
    )
    results = zip(rounding.imported.outputs, actual, expected)
    return Losses({x.name: _loss(*pair) for x, *pair in results}, {}, 0)


def _search(names: Sequence[str], error_of: Callable[[Sequence[str]], float]) -> dict[str, float]:
    """Measure each layer or, of too many, keep halving the group with the most error per layer."""
    size = 1 if len(names) <= _MOST_RUNS else math.ceil(len(names) / _FIRST_GROUPS)
    parts = (tuple(names[start : start + size]) for start in range(0, len(names), size))
    errors = {group: error_of(group) for group in parts}
    for _ in range((_MOST_RUNS - len(errors)) // 2 if size > 1 else 0):
        several = (group for group in errors if len(group) > 1)
        worst = max(several, key=lambda group: errors[group] ** 2 / len(group))
        del errors[worst]
        for half in worst[: len(worst) // 2], worst[len(worst) // 2 :]:
            errors[half] = error_of(half)
    return {group[0]: error for group, error in errors.items() if len(group) == 1}


class _RecallingFrame(Frame):
    """Runs only the nodes that differ from those of the float32 graph, or follow one that does."""

    def recall(self, known: dict[Node, list[Array]], graph: Graph, *, learns: bool) -> None:
        self._known, self._learned = known, set(graph if learns else ())
        self._changed: set[Value] = set()

    def run_node(self, node: Node) -> list[Array]:
        if node in self._known and self._changed.isdisjoint(node.inputs) and not node.op.binds():
            self.values.update(zip(node.outputs, self._known[node]))
            return self._known[node]
        results = super().run_node(node)
        self._changed.update(node.outputs)
        if node in self._learned:
            self._known[node] = results
        return results


def _loss(actual: Any, expected: Any) -> Loss:
    ours, theirs = _as_array(actual), _as_array(expected)
    if ours.shape != theirs.shape:
        return Loss(math.inf, f"its shape is {list(ours.shape)} instead of {list(theirs.shape)}")
    if not is_float(theirs.dtype):
        wrong = int(np.count_nonzero(ours != theirs))
        return Loss(wrong / max(theirs.size, 1), f"{wrong:,} of {theirs.size:,} elements differ")
    ours, theirs = ours.astype(FLOAT64), theirs.astype(FLOAT64)
    finite = np.isfinite(theirs)
    if not np.isfinite(ours[finite]).all():
        return Loss(math.inf, "some finite elements became NaN or infinite")
    ours, theirs = ours[finite], theirs[finite]
    if not (distance := float(np.linalg.norm(ours - theirs))):
        return Loss(0, "equal")
    norm = float(np.linalg.norm(theirs))
    cosine = np.vdot(ours, theirs) / (np.linalg.norm(ours) * norm or math.inf)
    detail = f"cosine {cosine:.6f}, largest difference {np.abs(ours - theirs).max():.2g}"
    return Loss(distance / norm if norm else math.inf, detail)


def _as_array(value: Any) -> Array:
    """Sequences and maps count as all their entries in a row."""
    if isinstance(value, Mapping):
        return np.array([value[key] for key in sorted(value)])
    if isinstance(value, Sequence):
        return np.concatenate([_as_array(item).ravel() for item in value] or [np.zeros(0)])
    return np.zeros(0) if value is None else np.asarray(value)
