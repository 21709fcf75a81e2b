from pathlib import Path
from typing import Annotated

from typer import Option

from onnxc.cli import terminal
from onnxc.cli.models import build_model, generated_inputs, is_compiled, open_artifact, read_inputs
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

    from onnxc.runtime.model import Model
    from onnxc.tools.arrays import flattened, write_arrays

    if output:
        require_distinct(output, model, inputs)
    feed = read_inputs(inputs)
    if is_compiled(model):
        compiled = Model(artifact := open_artifact(model, flags), threads)
    elif feed is None:
        compiled = Model(artifact := build_model(model, flags).artifact, threads)
    else:  # the inputs can then settle what the model leaves open, such as a rank
        with terminal.progress_bar() as progress:
            from onnxc.pipeline import Options, compile_model

            compiled = compile_model(model, Options(**flags), threads, progress)
    outputs = compiled.run(None, generated_inputs(artifact, flags) if feed is None else feed)
    results = dict(flattened(zip((x.name for x in compiled.outputs), outputs)))
    rows = []
    for name, array in results.items():
        values = np.array2string(array.ravel(), precision=4, threshold=6, max_line_width=1000)
        rows.append((name, f"{array.dtype}{list(array.shape)}", values))
    terminal.show_table(["output", "type", "values"], rows)
    if output:
        write_arrays(output, results)
        terminal.say(f"Wrote {output}")
