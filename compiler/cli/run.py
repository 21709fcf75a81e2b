from pathlib import Path
from typing import Annotated

from typer import Option

from onnxc.cli import terminal
from onnxc.cli.models import open_model
from onnxc.cli.options import CompileFlags, Inputs, ModelFile, Threads, compiles, require_distinct


@compiles
def command(
    model: ModelFile,
    inputs: Inputs = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="OUT.NPZ", help="Save the outputs by name.")
    ] = None,
    threads: Threads = None,
    *,
    flags: CompileFlags,
) -> None:
    """Run a model or an artifact once."""
    import numpy as np

    from onnxc.tools.arrays import read_arrays, write_arrays

    if output:
        require_distinct(output, model, inputs)
    feed = read_arrays(inputs) if inputs else {}
    compiled = open_model(model, flags, threads)
    results = dict(zip((x.name for x in compiled.outputs), compiled.run(None, feed)))
    rows = []
    for name, array in results.items():
        values = np.array2string(array.ravel(), precision=4, threshold=6, max_line_width=1000)
        rows.append((name, f"{array.dtype}{list(array.shape)}", values))
    terminal.show_table(["output", "type", "values"], rows)
    if output:
        write_arrays(output, results)
        terminal.say(f"Wrote {output}")
