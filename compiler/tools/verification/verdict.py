"""`onnxc.verify`, and what it returns."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from onnxc.driver.options import Options
from onnxc.driver.precision import TF32
from onnxc.driver.progress import Progress
from onnxc.errors import InputError
from onnxc.frontend.files.protos import Source, read_model
from onnxc.frontend.files.writer import save_model
from onnxc.ir.dtypes import is_float
from onnxc.passes.order import selected_passes
from onnxc.runtime.model import thread_count
from onnxc.tools.arrays import write_arrays
from onnxc.tools.feeds import describe_shapes, shapes_of
from onnxc.tools.verification.losses import measure_losses, measure_tf32
from onnxc.tools.verification.reducer import Reducer
from onnxc.tools.verification.stages import IMPORT, KERNELS, REDUCTION, Outcome, Trial, first_trial
from onnxc.tools.wording import counted, printable

Folder = str | os.PathLike[str]


def verify(
    source: Source,
    inputs: Mapping[str, Any] | None = None,
    *,
    reproducer_dir: Folder | None = None,
    threads: int | None = None,
    **options: Any,
) -> Verification:
    """Check that every pass, and then the compiled code, gives the results of the stage before.

    The result is true if all agree, and prints as a report. Otherwise it has the `stage` that went
    wrong, the first wrong `tensor`, the names of its ONNX `nodes`, the relative `error`, and the
    command-line `flag` that avoids the fault, if one does.

    With `precision`, it also has the error against float32 of each output, as `output_errors`, and
    what each layer adds on its own, as `layer_errors`. However large, those are not faults.

    Args:
        inputs: Arrays by input name. By default, valid ones are generated.
        reproducer_dir: Where to write `model.onnx` and `inputs.npz`, cut down to show the fault.
        options: As for `compile`.
    """
    return investigate(source, inputs, Options(**options), threads, reproducer_dir)


@dataclass(frozen=True)
class Verification:
    stage: str | None = None
    tensor: str | None = None
    nodes: tuple[str, ...] = ()
    error: float = 0
    flag: str | None = None
    _lines: tuple[str, ...] = field(default=(), repr=False)
    output_errors: Mapping[str, float] = field(default_factory=dict, repr=False, hash=False)
    layer_errors: Mapping[str, float] = field(default_factory=dict, repr=False, hash=False)

    def __bool__(self) -> bool:
        return self.stage is None

    def __str__(self) -> str:
        return "\n".join(map(printable, self._lines))


def investigate(
    source: Source,
    inputs: Mapping[str, Any] | None,
    options: Options,
    threads: int | None,
    reproducer_dir: Folder | None,
    progress: Progress = lambda *_: None,
) -> Verification:
    thread_count(threads)
    if not isinstance(inputs, Mapping | None):
        raise InputError(f"expected a dictionary of inputs, got a {type(inputs).__name__}")
    whole = first_trial(read_model(source), options, inputs, threads, progress)
    lines = [*_table(whole), "", *whole.remarks, *_not_finite(whole)]
    if inputs is None:
        lines[:0] = [f"Generated inputs: {describe_shapes(shapes_of(whole.feed))}", ""]
    if whole.fault is None:
        drift = max(outcome.drift for outcome in whole.outcomes)
        lines.append("All stages agree.")
        is_tf32 = options.precision == TF32
        if options.precision is None or (is_tf32 and whole.outcomes[-1].stage != KERNELS):
            return Verification(error=drift, _lines=tuple(lines))
        losses = measure_tf32(whole) if is_tf32 else measure_losses(whole, progress)
        return Verification(
            error=drift,
            _lines=(*lines, "", *losses.lines(options.precision)),
            output_errors={name: loss.error for name, loss in losses.outputs.items()},
            layer_errors=losses.layers,
        )

    stage = whole.outcomes[-1].stage
    small = Reducer(whole, progress).reduce(whole.fault)
    fault = (small or whole).fault or whole.fault
    progress("looking for a way around it", 0, 1)
    flag = None if stage == IMPORT else _remedy(whole, small)
    size = f"{fault.gap.error:.2g}: " if np.isfinite(fault.gap.error) else ""
    facts = [
        ("tensor", fault.tensor and repr(fault.tensor)),
        *(("" if number else "made by", str(node)) for number, node in enumerate(fault.origins)),
        ("error", size + fault.gap.detail),
        ("avoid it with", flag or "no flag avoids it"),
        ("reproducer", small and reproducer_dir is not None and _save(small, Path(reproducer_dir))),
    ]
    subject = {
        IMPORT: "The import differs from ONNX Runtime. One of them misreads the specification.",
        KERNELS: "A kernel is wrong.",
    }
    lines.append(subject.get(stage, f"The pass {stage} is wrong."))
    lines += [f"  {title:14} {fact}" for title, fact in facts if fact]
    nodes = tuple(origin.name or origin.output for origin in fault.origins)
    return Verification(stage, fault.tensor, nodes, fault.gap.error, flag, tuple(lines))


def _table(trial: Trial) -> Iterator[str]:
    def verdict(outcome: Outcome) -> str:
        if outcome.stage == REDUCTION and not outcome.fault:
            return "differs by design"
        if outcome.fault or not outcome.compared:
            return "DIFFERS" if outcome.fault else "not compared"
        return "agrees with ONNX Runtime" if outcome.stage == IMPORT else "agrees"

    width = max(len(outcome.stage) for outcome in trial.outcomes)
    yield f"{'stage':{width}}  {'tensors':>7}  {'drift':>7}"
    for outcome in trial.outcomes:
        drift = f"{outcome.drift:.1e}" if outcome.drift else "0"
        yield f"{outcome.stage:{width}}  {outcome.compared:7,}  {drift:>7}  {verdict(outcome)}"


def _not_finite(trial: Trial) -> Iterator[str]:
    """These are no faults, as masks use -inf. But a user who hunts a NaN wants its source."""
    assert trial.first is not None
    makers, computed = trial.first.makers, trial.first.computed
    arrays = trial.feed | {key: computed[key] for key in makers if isinstance(key, str)}

    def place(name: str, test: np.ufunc) -> str:
        if name not in makers:
            return f"the input {name!r}"
        constants = (v for v in makers[name].inputs if v.name and v.data is not None)
        stored = (v.name for v in constants if _has(np.asarray(v.data), test))
        source = next((f", whose constant {x!r} holds one" for x in stored), "")
        return f"{name!r}, from the {makers[name].origins[-1]}{source}"

    for noun, test in ("NaN", np.isnan), ("infinity", np.isinf):
        if name := next((name for name, array in arrays.items() if _has(array, test)), None):
            yield f"The first {noun} is in {place(name, test)}."


def _has(array: object, test: np.ufunc) -> bool:
    return isinstance(array, np.ndarray) and is_float(array.dtype) and bool(test(array).any())


def _remedy(whole: Trial, small: Trial | None) -> str | None:
    """Return a flag that was tried, and made every stage agree."""
    stage = whole.outcomes[-1].stage
    passes = selected_passes(whole.options.opt_level, whole.options.disable_passes)
    names = dict.fromkeys(entry.name for entry in reversed(passes) if entry.level)
    if stage in names:
        return f"--disable-pass {stage}" if _agrees(small or whole, without=stage) else None
    # Anything else may only move the fault, so it has to cure the whole model as well.
    trials = [trial for trial in (small, whole) if trial]
    may_race = stage == KERNELS and thread_count(whole.threads) > 1
    if may_race and all(_agrees(replace(trial, threads=1)) for trial in trials):
        return "--threads 1"
    cures = (name for name in names if all(_agrees(trial, without=name) for trial in trials))
    return next((f"--disable-pass {name}" for name in cures), None)


def _agrees(trial: Trial, without: str | None = None) -> bool:
    options = replace(trial.options.without(without) if without else trial.options, dump_dir=None)
    return not replace(trial, options=options, last=None, with_peer=False).run().fault


def _save(trial: Trial, folder: Path) -> str:
    folder.mkdir(parents=True, exist_ok=True)
    save_model(trial.model, model := folder / "model.onnx")
    write_arrays(inputs := folder / "inputs.npz", trial.feed)
    return f"{model} ({counted(len(trial.model.graph.node), 'node')}) with --inputs {inputs}"
