"""From the MODEL on a command line to something that runs."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from onnxc.cli import terminal
from onnxc.cli.options import CompileFlags
from onnxc.errors import InputError

if TYPE_CHECKING:
    from onnxc.pipeline import Build
    from onnxc.runtime.artifact import Artifact
    from onnxc.tools.feeds import Feed


def require_onnx(path: Path) -> None:
    from onnxc.runtime.artifact import is_artifact

    if is_artifact(path):
        raise InputError(
            f"{str(path)!r} is already compiled: give the ONNX model that it came from"
        )


def build_model(path: Path, flags: CompileFlags) -> Build:
    require_onnx(path)
    with terminal.progress_bar() as progress:
        from onnxc.pipeline import Options, build

        return build(path, Options(**flags), progress)


def is_compiled(path: Path) -> bool:
    from onnxc.runtime.artifact import is_artifact

    return is_artifact(path) or path.suffix == ".onnxc"


def open_artifact(path: Path, flags: CompileFlags) -> Artifact:
    """Load an artifact that can run here. `--shape` can still choose the generated inputs."""
    from onnxc.runtime.model import load

    if others := [name for name in flags if name != "shapes"]:
        raise InputError(f"{str(path)!r} is already compiled, so it takes no {', '.join(others)}")
    return load(path)._artifact


def read_inputs(path: Path | None) -> Feed | None:
    from onnxc.tools.arrays import read_arrays

    return None if path is None else read_arrays(path)


def generated_inputs(artifact: Artifact, flags: CompileFlags) -> Feed:
    from onnxc.tools.feeds import feed_for_artifact

    return announced(feed_for_artifact(artifact, flags.get("shapes")))


def announced(feed: Feed) -> Feed:
    from onnxc.tools.feeds import describe_shapes, shapes_of

    terminal.note(f"Generated inputs: {describe_shapes(shapes_of(feed))}")
    return feed
