"""Compile a generator's models, unless their artifacts are in the cache.

Finding them there imports neither the compiler nor onnx, which would take longer than the rest.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from pathlib import Path

from onnxc import hub
from onnxc.codegen.cache import Cache, compiler_digest, digest
from onnxc.errors import ModelError
from onnxc.frontend.files.external import data_file
from onnxc.generation.bundle import DECODER, ENCODER, PROJECTOR
from onnxc.generation.folder import ModelFiles
from onnxc.runtime.artifact import Artifact
from onnxc.runtime.cuda.device import CUDA
from onnxc.runtime.cuda.driver import present_capability
from onnxc.runtime.native import system


@dataclass(frozen=True)
class Recipe:
    """All that decides the code, beside the models. `calibration` has the tokens of some texts."""

    target: str
    arch: str | None
    precision: str | None
    calibration: Sequence[Sequence[int]] | None
    cache_dtype: str | None
    context: int | None
    head_size: int | None
    device: int = field(default=0, repr=False)  # only its architecture is part of the cache's key


def compiled(files: ModelFiles, recipe: Recipe) -> dict[str, Artifact]:
    """Return the artifacts by their roles."""
    names = {ENCODER: files.encoder, DECODER: files.decoder, PROJECTOR: files.without_past}
    store = Cache()
    return {role: _artifact(role, name, recipe, store) for role, name in names.items() if name}


def _artifact(role: str, name: str, recipe: Recipe, store: Cache) -> Artifact:
    path = Path(hub.resolve(name, partial(_data_locations, store=store)))
    key = _key(role, path, recipe, store)
    if key and (found := store.find_artifact(key)):
        return found
    build = getattr(import_module("onnxc.generation.programs.building"), f"build_{role}")
    artifact: Artifact = build(path, recipe)
    artifact.block.whole()  # or its weights would be computed for the cache, and again to run
    # The files may have changed meanwhile. A step in Python may be an operator of the user's.
    if key and not artifact.python and key == _key(role, path, recipe, store):
        store.keep_artifact(key, artifact)
    return artifact


def _key(role: str, path: Path, recipe: Recipe, store: Cache) -> str | None:
    """None means that the model cannot be read, for compiling it to explain."""
    try:
        data = (data_file(path, location) for location in _data_locations(path, store))
        contents = list(map(store.file_digest, (path, *data)))
    except (ModelError, OSError, ValueError):
        return None
    gpu = present_capability(recipe.device) if recipe.target == CUDA else None
    machine = system.host_platform(), sorted(system.host_features()), gpu
    return digest(role, path.name, contents, recipe, machine, compiler_digest())


def _data_locations(path: Path, store: Cache) -> list[str]:
    def listed() -> bytes:
        from onnxc.frontend.files.reader import external_locations

        return json.dumps(external_locations(path)).encode()

    key = digest("external data", store.file_digest(path), compiler_digest())
    return list(json.loads(store.fetch(key, listed)))
