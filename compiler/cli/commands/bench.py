import math
import time
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from onnxc.cli import terminal
from onnxc.cli.generators import is_generator, open_with_flags
from onnxc.cli.models import announced, build_for_inputs, read_inputs
from onnxc.cli.options import AsJson, CompileFlags, Inputs, OnnxFile, Threads, compiles
from onnxc.errors import InputError
from onnxc.tools.engines import ON_GPU, PEERS
from onnxc.tools.wording import counted, in_bytes, in_seconds

if TYPE_CHECKING:
    from onnxc.frontend.importer import Imported
    from onnxc.generation.generator import Generator
    from onnxc.tools.bench import Result
    from onnxc.tools.feeds import Feed
    from onnxc.tools.pinning import Given


@compiles
def command(
    model: OnnxFile,
    inputs: Inputs = None,
    threads: Threads = None,
    seconds: Annotated[float, Option(min=0, help="How long to time each engine.")] = 2,
    tolerance: Annotated[
        float | None, Option(min=0, help="The relative error allowed. Default: by the types.")
    ] = None,
    as_json: AsJson = False,
    *,
    flags: CompileFlags,
) -> None:
    """Time a model beside ONNX Runtime and OpenVINO. Exits with 1 if their outputs differ.

    Of a generator's folder, time the reading of a prompt and the tokens after it, in onnxc alone.
    """
    if is_generator(model):
        _bench_generator(open_with_flags(model, flags, inputs, threads), seconds, as_json)
        return
    from onnxc.frontend.files.protos import read_model
    from onnxc.frontend.importer import import_model
    from onnxc.runtime.model import thread_count
    from onnxc.tools.bench import bench, default_tolerance
    from onnxc.tools.feeds import shapes_of

    if unfair := flags.keys() & {"constants", "extra_outputs"}:
        raise InputError(f"bench takes no {unfair.pop()}, as every engine must do the same work")
    # Every engine gets the model as it is, so a shape only chooses the inputs.
    feed, shapes, threads = read_inputs(inputs), flags.pop("shapes", None), thread_count(threads)
    if shapes:
        feed = _completed(import_model(read_model(model), shapes), feed)
    start = time.perf_counter()
    build, unpinned = build_for_inputs(model, flags, feed)
    compile_seconds = time.perf_counter() - start
    feed, precision = (
        {**(feed or {}), **_completed(build.imported, unpinned)},
        flags.get("precision"),
    )
    if tolerance is None:
        tolerance = default_tolerance(build.imported.graph, precision)
    with terminal.progress_bar() as progress:
        device = flags.get("device", 0)
        results = bench(model, build.artifact, feed, threads, tolerance, seconds, progress, device)

    engines = {result.engine: _figures(result, results[0]) for result in results}
    if as_json:
        setup = {"threads": threads, "shapes": shapes_of(feed), "tolerance": tolerance}
        setup |= {"precision": precision, "compile_seconds": compile_seconds}
        terminal.show_json(setup | {"engines": engines})
    else:
        _show(engines)
        terminal.say(
            f"Each engine had {counted(threads, 'thread')}. Start-up is from a new process to the"
            f" first result. onnxc starts from its artifact, made in {in_seconds(compile_seconds)}."
        )
        if precision:
            terminal.say(f"Only onnxc used {precision}. The others ran the model as it is.")
    if results[0].problem:
        raise Exit(1)


def _bench_generator(generator: "Generator", seconds: float, as_json: bool) -> None:
    from onnxc.tools.generating import rates

    found = rates(generator, seconds)
    if as_json:
        terminal.show_json({"tokens_per_second": found})
    else:
        rows = ((case, f"{rate:,.1f}") for case, rate in found.items())
        terminal.show_table(["", ">tokens a second"], rows)


def _completed(imported: "Imported", given: "Given") -> "Feed":
    from onnxc.tools.feeds import feed_for_graph

    feed = feed_for_graph(imported, given)
    return announced(feed) if given is None else feed


def _figures(result: "Result", ours: "Result") -> dict[str, Any]:
    import numpy as np

    figures = {
        "problem": result.problem,
        "error": None if result.error == math.inf else result.error,
    }
    if not result.times or not ours.times:
        return figures
    median, p95 = map(float, np.percentile(result.times, [50, 95]))
    return figures | {
        "calls": len(result.times),
        "median_seconds": median,
        "p95_seconds": p95,
        "speed_up": median / float(np.median(ours.times)),
        "start_up_seconds": result.start_up_seconds,
        "peak_bytes": result.peak_bytes,
    }


def _show(engines: dict[str, dict[str, Any]]) -> None:
    rows = [
        (
            PEERS.get(engine, engine),
            in_seconds(figures["median_seconds"]),
            in_seconds(figures["p95_seconds"]),
            f"{figures['speed_up']:.2f}x" if engine in PEERS else "",
            in_seconds(figures["start_up_seconds"]),
            in_bytes(figures["peak_bytes"]),
            f"{figures['error']:.1e}" if engine in PEERS else "",
        )
        for engine, figures in engines.items()
        if "calls" in figures
    ]
    if rows:
        headings = [">median", ">p95", ">our speed-up", ">start-up", ">peak memory", ">difference"]
        terminal.show_table(["engine", *headings], rows)
        terminal.say()
    for engine, figures in engines.items():
        if figures["problem"]:
            terminal.say(f"{PEERS.get(engine, engine)} was not timed: {figures['problem']}.")
    if engines["onnxc"]["problem"]:
        terminal.say("`onnxc verify` finds where a difference starts.")
    if absent := [name for name in PEERS if name not in (*engines, ON_GPU)]:
        terminal.say(f"To compare with more engines: pip install {' '.join(absent)}")
