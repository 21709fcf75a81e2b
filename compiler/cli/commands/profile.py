import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from onnxc.cli import terminal
from onnxc.cli.generators import is_generator, open_with_flags
from onnxc.cli.models import ready_to_run, require_place
from onnxc.cli.options import AsJson, CompileFlags, Inputs, ModelFile, Threads, compiles
from onnxc.tools.wording import counted, in_seconds, nodes_of, plus_or_minus


@compiles
def command(
    model: ModelFile,
    inputs: Inputs = None,
    trace: Annotated[Path | None, Option(help="Write a Chrome trace of one call.")] = None,
    top: Annotated[int | None, Option(min=1, help="List only the slowest kernels.")] = None,
    past: Annotated[int, Option(min=0, help="For a generator: the tokens before the step.")] = 64,
    tokens: Annotated[int, Option(min=1, help="For a generator: the tokens in the step.")] = 1,
    threads: Threads = None,
    as_json: AsJson = False,
    *,
    flags: CompileFlags,
) -> None:
    """Time each kernel, and name the ONNX nodes in it. Of a generator, time one step."""
    from onnxc.tools.profiling import profile

    if trace:
        require_place(trace, model, inputs)
    if is_generator(model):
        from onnxc.tools.generating import step_of

        generator = open_with_flags(model, flags, inputs, threads)
        (artifact, feed), build = step_of(generator, past, tokens), None
    else:
        artifact, feed, build = ready_to_run(model, flags, inputs)
    result = profile(artifact, feed, threads, build, device=flags.get("device", 0))
    if trace:
        trace.write_text(json.dumps(result.chrome_trace()))
        terminal.note(f"Wrote {trace}")
    slowest = sorted(result.kernels, key=lambda row: -row.seconds)[:top]
    if as_json:
        terminal.show_json({"seconds": result.seconds, "kernels": list(map(asdict, slowest))})
        return
    rows = (
        (
            row.step,
            in_seconds(row.seconds),
            plus_or_minus(row.spread),
            f"{row.share:.1%}",
            *(
                "" if rate is None else f"{rate:.1f}"
                for rate in (row.gflops, row.gigabytes_per_second)
            ),
            row.kind,
            row.title + (f" ({row.launches} launches)" if row.launches != 1 else ""),
            nodes_of(row.nodes),
        )
        for row in slowest
    )
    headings = [
        ">kernel",
        ">time",
        ">spread",
        ">share",
        ">GFLOP/s",
        ">GB/s",
        "kind",
        "operators",
        "ONNX nodes",
    ]
    terminal.show_table(headings, rows)
    total = in_seconds(result.kernel_seconds)
    terminal.say(
        f"\n{counted(len(result.kernels), 'kernel')}: {total} in all, by the medians of"
        f" {result.runs} calls. A call that is not profiled takes {in_seconds(result.seconds)}."
    )
    if build is None and not is_generator(model):
        terminal.note("For GFLOP/s and GB/s, profile the ONNX model.")
