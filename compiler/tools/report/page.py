"""Gather the facts, and fill in the page."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import onnx
import pygments
from markupsafe import Markup
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

import onnxc
from onnxc.driver.options import Options
from onnxc.driver.pipeline import Build
from onnxc.driver.progress import Progress
from onnxc.errors import Error
from onnxc.frontend.files.protos import read_model
from onnxc.ir.evaluation.costs import Costs
from onnxc.passes.order import selected_passes, with_precision
from onnxc.runtime.model import thread_count
from onnxc.tools import wording
from onnxc.tools.feeds import describe_shapes, shapes_of
from onnxc.tools.profiling import profile
from onnxc.tools.report.ablation import ablations
from onnxc.tools.report.graphs import GraphData
from onnxc.tools.report.memory import arenas
from onnxc.tools.verification.stages import IMPORT, KERNELS, Outcome, Trial, first_trial

_log = logging.getLogger("onnxc")
_PURPOSES = {
    IMPORT: "Read the ONNX graph, and define each operator by primitives.",
    KERNELS: "Generate and compile a function for each node.",
}


@dataclass(frozen=True)
class _StageRow:
    name: str
    purpose: str
    before: int
    after: int
    seconds: float
    outcome: Outcome | None
    peak_bytes: int
    is_idle: bool = False


def render_report(
    path: Path,
    inputs: Mapping[str, Any] | None,
    options: Options,
    threads: int | None,
    ablate: bool,
    progress: Progress = lambda *_: None,
) -> tuple[str, dict[str, Any]]:
    """Return the page, and the inputs that it was measured with."""
    model, threads = read_model(path), thread_count(threads)
    trial, crashes = _surviving_trial(model, options.settled(), inputs, threads, progress)
    built, feed = trial.build, trial.feed
    assert built is not None and trial.first is not None
    costs = Costs(trial.first.symbols)
    progress("timing", 0, 1)
    can_run = trial.outcomes[-1].stage == KERNELS and trial.outcomes[-1].is_complete
    kernels = {step.kernel.function.symbol: step.kernel for step in built.program.steps}
    data = GraphData(costs).describe(model, built)
    changes = [stage["changes"] for stage in data["stages"]]
    rows = list(_stage_rows(trial, built, costs, changes))
    active = {row.name for row in rows if not row.is_idle}
    planned = built.stages[-1].graph
    page = (
        _environment()
        .get_template("report.html")
        .render(
            title=f"{path.resolve().parent.name}/{path.name}",
            version=onnxc.__version__,
            artifact=built.artifact,
            threads=threads,
            shapes=describe_shapes(shapes_of(feed)),
            remarks=trial.remarks,
            crashes=crashes,
            rows=rows,
            ablations=list(ablations(trial, built, active, progress)) if ablate and can_run else [],
            steps=built.program.steps,
            profile=profile(built.artifact, feed, threads, built, device=options.device)
            if can_run
            else None,
            sources={
                symbol: _highlighted("\n".join(stage.function.source for stage in kernel.stages))
                for symbol, kernel in kernels.items()
            },
            arenas=list(arenas(planned, [step.node for step in built.program.steps], costs)),
            arena_bytes=costs.arena_bytes(planned),
            light_code=HtmlFormatter(style="friendly").get_style_defs(".source"),
            dark_code=HtmlFormatter(style="github-dark").get_style_defs(".source"),
            data=data,
        )
    )
    return page, feed


def _surviving_trial(
    model: onnx.ModelProto,
    options: Options,
    inputs: Mapping[str, Any] | None,
    threads: int,
    progress: Progress,
) -> tuple[Trial, dict[str, str]]:
    """Leave out each optional pass that crashes, and return its error too."""
    crashes: dict[str, str] = {}
    stage = IMPORT

    def track(name: str, done: int, total: int) -> None:
        nonlocal stage
        stage = name
        progress(name, done, total)

    while True:
        try:
            return first_trial(model, options, inputs, threads, track, exhaustive=True), crashes
        except Exception as error:
            passes = selected_passes(options.opt_level, options.disable_passes)
            is_optional = any(entry.name == stage and entry.level for entry in passes)
            if isinstance(error, Error | MemoryError) or not is_optional:
                raise
            crashes[stage] = f"{type(error).__name__}: {wording.one_line(error)}"
            options = options.without(stage)
            _log.warning("the pass %s failed, so the report is made without it", stage)


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    helpers = (
        wording.counted,
        wording.in_bytes,
        wording.in_seconds,
        wording.nodes_of,
        wording.operators_of,
        wording.plus_or_minus,
    )
    environment.filters |= {helper.__name__: helper for helper in helpers}
    return environment


def _highlighted(source: str) -> Markup:
    return Markup(pygments.highlight(source, PythonLexer(), HtmlFormatter(nowrap=True)))


def _stage_rows(
    trial: Trial, built: Build, costs: Costs, changes: Sequence[int]
) -> Iterator[_StageRow]:
    passes = selected_passes(trial.options.opt_level, trial.options.disable_passes)
    passes = with_precision(passes, built.precision)
    purposes = _PURPOSES | {entry.name: entry.purpose for entry in passes}
    count, peak = len(trial.model.graph.node), 0
    for stage, outcome, changed in zip(built.stages, trial.outcomes, changes):
        before, count, peak = count, len(stage.graph.nodes), costs.peak_bytes(stage.graph)
        is_idle = stage.name != IMPORT and not changed
        yield _StageRow(
            stage.name, purposes[stage.name], before, count, stage.seconds, outcome, peak, is_idle
        )
    last = trial.outcomes[-1] if trial.outcomes[-1].stage == KERNELS else None
    yield _StageRow(
        KERNELS,
        purposes[KERNELS],
        count,
        len(built.program.steps),
        trial.codegen_seconds,
        last,
        peak,
    )
