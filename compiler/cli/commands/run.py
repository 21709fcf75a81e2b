from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from onnxc.cli import terminal
from onnxc.cli.models import ready_to_run, require_place
from onnxc.cli.options import CompileFlags, Inputs, ModelFile, Threads, compiles


@compiles
def command(
    model: ModelFile,
    inputs: Inputs = None,
    output: Annotated[
        Path | None,
        Option(
            "--output", "-o", metavar="FILE", help="Save the outputs: .npz, .json, .npy or .pb."
        ),
    ] = None,
    tolerance: Annotated[
        float | None,
        Option(min=0, help="The relative error allowed in expected outputs. Default: by the type."),
    ] = None,
    threads: Threads = None,
    *,
    flags: CompileFlags,
) -> None:
    """Run a model or an artifact once. Exits with 1 if its test data expects other outputs."""
    from onnxc.runtime.model import Model
    from onnxc.tools.datafiles import outputs

    if output:
        require_place(output, model, inputs)
        outputs.format_of(output)
    artifact, feed, _ = ready_to_run(model, flags, inputs)
    if output:
        outputs.require_room(output, artifact.outputs)
    expected = outputs.read_expected(inputs.expected_outputs() if inputs else [], artifact.outputs)
    values = Model(artifact, threads, flags.get("device", 0)).run(None, feed)
    results = {x.name: value for x, value in zip(artifact.outputs, values)}
    _show(results)
    if output:
        outputs.write_outputs(output, artifact.outputs, results)
        terminal.say(f"Wrote {output}")
    found = {name: outputs.difference(results[name], x, tolerance) for name, x in expected.items()}
    for name, difference in found.items():
        terminal.say(f"{name} differs: {difference}." if difference else f"{name} is as expected.")
    if any(found.values()):
        raise Exit(1)


def _show(results: dict[str, Any]) -> None:
    import numpy as np

    from onnxc.tools.arrays import flattened

    rows = []
    for name, array in flattened(results.items()):
        values = np.array2string(array.ravel(), precision=4, threshold=6, max_line_width=1000)
        rows.append((name, f"{array.dtype}{list(array.shape)}", values))
    terminal.show_table(["output", "type", "values"], rows)
