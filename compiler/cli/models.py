"""From the MODEL on a command line to something that runs."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxc.cli import terminal
from onnxc.cli.options import CompileFlags, Inputs, require_distinct
from onnxc.errors import InputError

if TYPE_CHECKING:
    from onnxc.driver.pipeline import Build
    from onnxc.runtime.artifact import Artifact
    from onnxc.tools.feeds import Feed
    from onnxc.tools.pinning import Given


def require_onnx(path: Path) -> None:
    from onnxc.runtime.artifact import is_artifact

    if is_artifact(path):
        raise InputError(
            f"{str(path)!r} is already compiled: give the ONNX model that it came from"
        )


def require_place(output: Path, *sources: Path | Inputs) -> None:
    """Refuse a file that cannot be written, before the work that would fill it."""
    if output.is_dir():
        raise InputError(f"{str(output)!r} is a folder: name a file in it")
    if not output.parent.is_dir():
        raise InputError(f"cannot write {str(output)!r}: there is no folder {str(output.parent)!r}")
    require_distinct(output, *sources)


def build_model(path: Path, flags: CompileFlags) -> Build:
    return build_for_inputs(path, flags, None)[0]


def build_for_inputs(path: Path, flags: CompileFlags, feed: Given) -> tuple[Build, Given]:
    """The inputs settle what the model leaves open, such as a rank. Return those that remain."""
    require_onnx(path)
    with terminal.progress_bar() as progress:
        from onnxc.driver.options import Options
        from onnxc.driver.pipeline import build
        from onnxc.frontend.files.reader import read_model
        from onnxc.tools.pinning import with_needed_pins

        def attempt(options: Options, rest: Given) -> tuple[Build, Given]:
            return build(model, options, progress), rest

        model = read_model(path)
        return with_needed_pins(attempt, model, Options(**flags), feed)


def is_compiled(path: Path) -> bool:
    from onnxc.runtime.artifact import is_artifact

    return is_artifact(path) or path.suffix == ".onnxc"


def _open_artifact(path: Path, flags: CompileFlags) -> Artifact:
    """Load an artifact that can run here. `--shape` can still choose the generated inputs."""
    from onnxc.runtime.model import load

    if others := [name for name in flags if name not in ("shapes", "device")]:
        raise InputError(f"{str(path)!r} is already compiled, so it takes no {', '.join(others)}")
    return load(path)._artifact


def ready_to_run(
    path: Path, flags: CompileFlags, inputs: Inputs
) -> tuple[Artifact, Mapping[str, Any], Build | None]:
    """Return the artifact of a model or an artifact, inputs for it, and the build if any."""
    from onnxc.tools.feeds import feed_for_artifact

    feed = read_inputs(inputs)
    build, feed = (None, feed) if is_compiled(path) else build_for_inputs(path, flags, feed)
    artifact = build.artifact if build else _open_artifact(path, flags)
    if feed is None:
        feed = announced(feed_for_artifact(artifact, flags.get("shapes")))
    return artifact, feed, build


def read_inputs(inputs: Inputs) -> Given:
    return None if inputs is None else inputs.feed()


def announced(feed: Feed) -> Feed:
    from onnxc.tools.feeds import describe_shapes, shapes_of

    terminal.note(f"Generated inputs: {describe_shapes(shapes_of(feed))}")
    return feed
