"""Compile a session's model, unless its artifact is in the cache.

Finding it there imports neither the compiler nor onnx, which would take longer than the rest.
"""

from __future__ import annotations

import hashlib
import json
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import onnxc
from onnxc.codegen.cache import Cache, compiler_digest, digest
from onnxc.errors import ModelError
from onnxc.frontend.files.external import data_file
from onnxc.ort.recipe import Recipe
from onnxc.runtime.cuda.device import CUDA
from onnxc.runtime.cuda.driver import present_capability
from onnxc.runtime.executable import Executable
from onnxc.runtime.model import Model
from onnxc.runtime.native import system
from onnxc.runtime.tensors import STRING

_log = logging.getLogger("onnxc")


def compiled(
    recipe: Recipe, target: str, threads: int | None, device: int
) -> tuple[Model, Mapping[str, Any]]:
    """Return the model, and the facts that its file states about it."""
    store = Cache()
    key = _key(recipe, target, device, store)
    if key and (artifact := store.find_artifact(key)):
        _log.info("loaded the compiled model from %s", store.folder)
        return Model(artifact, threads, device), artifact.notes["model"]

    from onnxc.frontend.files.reader import read_model
    from onnxc.frontend.summary import summarize
    from onnxc.ort.editing import edited, overridden_shapes
    from onnxc.passes.order import HIGHEST_LEVEL

    _log.info("compiling the model, which is not in %s", store.folder)
    proto, level = read_model(edited(recipe)), min(recipe.opt_level, HIGHEST_LEVEL)
    shapes = overridden_shapes(proto, recipe.sizes)
    model = onnxc.compile(
        proto, target, opt_level=level, shapes=shapes, threads=threads, device=device
    )
    # The files may have changed meanwhile.
    if key and _is_settled(model) and key == _key(recipe, target, device, store):
        store.keep_artifact(key, model._artifact)
    return model, summarize(proto)


def data_locations(source: Path | bytes) -> list[str]:
    """List the files of a model's external data."""
    store = Cache()
    return _locations(source, _model_digest(source, store), store)


def _is_settled(model: Model) -> bool:
    """Whether there is one artifact, and no operator of the user's had a say in it."""
    if not isinstance(engine := model._engine, Executable):
        return False
    return not engine.python or all(step.is_builtin for step in engine.python.steps)


def _key(recipe: Recipe, target: str, device: int, store: Cache) -> str | None:
    """None means that the model cannot be read, for compiling it to explain."""
    try:
        content = list(_content(recipe, store))
    except (ModelError, OSError, ValueError):
        return None
    gpu = present_capability(device) if target == CUDA else None
    machine = system.host_platform(), sorted(system.host_features()), gpu
    choices = target, recipe.opt_level, sorted(recipe.sizes.items()), recipe.seed
    return digest(
        content, choices, sorted(recipe.required_initializers), machine, compiler_digest()
    )


def _content(recipe: Recipe, store: Cache) -> Iterator[object]:
    """Yield digests of the model, and of all the data that goes into it."""
    yield (own := _model_digest(recipe.source, store))
    for name, array in sorted(recipe.initializers.items()):
        data = repr(array.tolist()).encode() if array.dtype == STRING else array.tobytes()
        yield name, str(array.dtype), array.shape, hashlib.sha256(data).digest()
    for location in _locations(recipe.source, own, store):
        if (contents := recipe.file_in_memory(location)) is not None:
            yield hashlib.sha256(contents).digest()
        elif recipe.anchor and (recipe.anchor.parent / location).exists():
            yield store.file_digest(data_file(recipe.anchor, location))
        else:  # only a model that is given those tensors in another way will compile
            yield None


def _model_digest(source: Path | bytes, store: Cache) -> bytes:
    if isinstance(source, bytes):
        return hashlib.sha256(source).digest()
    if not source.is_file():
        raise FileNotFoundError(source)
    return store.file_digest(source)


def _locations(source: Path | bytes, own_digest: bytes, store: Cache) -> list[str]:
    def list_locations() -> bytes:
        from onnxc.frontend.files.reader import external_locations

        return json.dumps(external_locations(source)).encode()

    suffix = source.suffix if isinstance(source, Path) else ""
    return list(
        json.loads(store.fetch(digest(own_digest, suffix, compiler_digest()), list_locations))
    )
