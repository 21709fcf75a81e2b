"""From a session's arguments to a compiled model, and to the optimized file that they ask for."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from onnxc import hub
from onnxc.errors import InputError, TargetError, UnsupportedError
from onnxc.ort import providers as known
from onnxc.ort.options import SessionOptions
from onnxc.ort.recipe import RANDOM_OPERATORS, Recipe
from onnxc.runtime.artifact import is_artifact
from onnxc.runtime.model import Model, load

_NO_CPU = "session.disable_cpu_ep_fallback"
_SAVED_DATA_FILE = "session.optimized_model_external_initializers_file_name"
_SAVED_DATA_THRESHOLD = "session.optimized_model_external_initializers_min_size_in_bytes"


class Opened(NamedTuple):
    """`facts` are what the model's file states about it."""

    provider: str
    device: int
    model: Model
    facts: Mapping[str, Any]


def local_path(name: str) -> str:
    def data_files(model: Path) -> list[str]:
        with _compiler_needed():
            from onnxc.ort.compiling import data_locations

            return data_locations(model)

    return str(hub.resolve(name, data_files))


def open_model(
    source: Path | bytes, options: SessionOptions, providers: Mapping[str, known.Settings]
) -> Opened:
    recipe, threads = Recipe.of(source, options), max(options.intra_op_num_threads, 0)
    if isinstance(source, Path) and (is_artifact(source) or source.suffix == hub.ARTIFACT):
        opened = _loaded(source, recipe, providers, threads)
    else:
        with _compiler_needed():
            opened = _compiled_for_first(recipe, providers, threads)
    if opened.provider == known.CPU and options._entries.get(_NO_CPU) == "1":
        raise TargetError(f"the model would run on the CPU, which {_NO_CPU} forbids")
    if options.optimized_model_filepath:
        _save_optimized(recipe, opened.model, options)
    return opened


@contextmanager
def _compiler_needed() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise UnsupportedError(
            f"compiling a model needs {error.name}, which this install lacks: install onnxc with"
            " its dependencies, or give an artifact made by `onnxc compile`"
        ) from error


def _loaded(
    path: Path, recipe: Recipe, providers: Mapping[str, known.Settings], threads: int
) -> Opened:
    artifact = load(path, threads)._artifact
    provider, facts = known.provider_of(artifact.target), artifact.notes["model"]
    device = known.usable_device(provider, providers.get(provider, {}))
    if recipe.initializers or recipe.files:
        raise InputError(f"{str(path)!r} is already compiled, so it takes no initializers")
    if recipe.seed is not None and facts["operators"].keys() & (RANDOM_OPERATORS - {"Dropout"}):
        raise InputError(f"{str(path)!r} is already compiled, so set_seed cannot reach it")
    return Opened(provider, device, Model(artifact, threads, device), facts)


def _compiled_for_first(
    recipe: Recipe, providers: Mapping[str, known.Settings], threads: int
) -> Opened:
    """Compile for the first provider that can run the model."""
    from onnxc.ort.compiling import compiled  # which the runtime alone cannot import

    def using(provider: str) -> Opened:
        device = known.usable_device(provider, providers[provider])
        return Opened(provider, device, *compiled(recipe, known.TARGETS[provider], threads, device))

    names = list(providers)
    for name in names[: names.index(known.CPU)]:
        try:
            return using(name)
        except (TargetError, UnsupportedError) as error:
            warnings.warn(f"passing over {name}: {error}", stacklevel=5)
    return using(known.CPU)


def _save_optimized(recipe: Recipe, model: Model, options: SessionOptions) -> None:
    """Write standard ONNX, as `onnxc optimize` does, unless the name is an artifact's."""
    path = Path(options.optimized_model_filepath)
    if path.suffix == hub.ARTIFACT:
        model.save(path)
        return

    from onnx.external_data_helper import set_external_data

    from onnxc.frontend.files.reader import embed_data, read_model
    from onnxc.frontend.files.writer import save_model
    from onnxc.ort.editing import edited, overridden_shapes
    from onnxc.tools.optimizing import optimize

    if path.suffix == ".ort":
        raise UnsupportedError(f"cannot write {str(path)!r}: name an .onnx or an .onnxc file")
    proto = read_model(edited(recipe))
    if recipe.opt_level:
        proto = optimize(proto, overridden_shapes(proto, recipe.sizes))
    if location := options._entries.get(_SAVED_DATA_FILE):
        embed_data(proto)
        (path.parent / location).unlink(missing_ok=True)  # or onnx would append to it
        fewest_bytes = max(int(options._entries.get(_SAVED_DATA_THRESHOLD, 1024)), 1)
        for tensor in proto.graph.initializer:
            if len(tensor.raw_data) >= fewest_bytes:
                set_external_data(tensor, location)
    save_model(proto, path)
