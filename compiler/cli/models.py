"""From the MODEL on a command line to something that runs."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from onnxc.cli import terminal
from onnxc.cli.options import CompileFlags
from onnxc.errors import InputError

if TYPE_CHECKING:
    from onnxc.pipeline import Build
    from onnxc.runtime.model import Model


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


def open_model(path: Path, flags: CompileFlags, threads: int | None) -> Model:
    """Load an artifact, or compile a model."""
    from onnxc.runtime.artifact import is_artifact
    from onnxc.runtime.model import load

    if not is_artifact(path) and path.suffix != ".onnxc":
        with terminal.progress_bar() as progress:
            from onnxc.pipeline import Options, compile_model

            return compile_model(path, Options(**flags), threads, progress)
    if flags:
        raise InputError(f"{str(path)!r} is already compiled, so it takes no {', '.join(flags)}")
    return load(path, threads)
