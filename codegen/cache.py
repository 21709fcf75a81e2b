"""Code and artifacts on disk, by the hash of all that went into them. Any failure is a miss."""

import hashlib
import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from onnxc.errors import ArtifactError
from onnxc.runtime.artifact import Artifact, read_artifact
from onnxc.runtime.native.files import cache_folder
from onnxc.runtime.native.system import DRAFT_PATTERN, changed_at

SIZE_LIMIT = 4 << 30
_PACKAGES = ("onnxc", "onnxc.codegen", "onnxc.passes", "onnxc.targets")
_TOOLS = ("llvmlite", "ml_dtypes", "numba", "numpy", "onnx")
_SUFFIX = ".entry"
_DIGEST_BYTES = 32
_TRIMMING_KEYS = "00"  # one in 256: listing a large cache takes longer than compiling a small model
_CLOCK_TICK = 2.0  # seconds, on the coarsest file systems
_log = logging.getLogger("onnxc")


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@cache
def compiler_digest() -> str:
    """The hash of all onnxc's source, and of its tools' versions. Every key includes it.

    The version number alone would not tell one commit from the next.
    """
    specs = filter(None, map(find_spec, _PACKAGES))
    roots = (root for spec in specs for root in spec.submodule_search_locations or ())
    found = {os.path.join(at, name) for root in roots for at, _, xs in os.walk(root) for name in xs}
    sources = hashlib.sha256()
    for path in sorted(path for path in found if path.endswith((".py", ".ll"))):
        sources.update(Path(path).read_bytes())
    return digest(sources.hexdigest(), *map(version, _TOOLS))


class Cache:
    """An entry is an artifact, or a checksum and then data. It appears whole or not at all."""

    def __init__(self) -> None:
        self.folder = cache_folder()
        self.misses = 0

    def fetch(self, key: str, build: Callable[[], bytes]) -> bytes:
        path = self.folder / f"{key}{_SUFFIX}"
        with suppress(OSError):
            entry = path.read_bytes()
            if entry[:_DIGEST_BYTES] == _checksum(key, entry[_DIGEST_BYTES:]):
                with suppress(OSError):
                    os.utime(path)
                return entry[_DIGEST_BYTES:]
        self.misses += 1
        data = build()
        draft = path.with_name(f"{os.urandom(8).hex()}.draft{_SUFFIX}")
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            draft.write_bytes(_checksum(key, data) + data)
            draft.replace(path)
        except OSError as error:
            _log.info("cannot write to the cache: %s", error)
            with suppress(OSError):
                draft.unlink()
        if key.startswith(_TRIMMING_KEYS):
            self.trim()
        return data

    def find_artifact(self, key: str) -> Artifact | None:
        path = self.folder / f"{key}{_SUFFIX}"
        with suppress(OSError):
            os.utime(path)
        with suppress(ArtifactError):
            return read_artifact(path)
        return None

    def keep_artifact(self, key: str, artifact: Artifact) -> None:
        if artifact.weights.size > SIZE_LIMIT * 0.9:  # it would only push the rest out
            _log.warning("the model is too large to cache: save it, so that it compiles only once")
            return
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            artifact.save(self.folder / f"{key}{_SUFFIX}")
        except (ArtifactError, OSError) as error:
            _log.info("cannot write to the cache: %s", error)
        self.trim()

    def file_digest(self, path: Path) -> bytes:
        """Hash a file's contents, or as Git does, recall the hash if nothing has touched it."""

        def compute() -> bytes:
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").digest()

        status = path.stat()
        times = status.st_mtime_ns, changed_at(path)
        if time.time() - max(times) / 1e9 < _CLOCK_TICK:  # its next change might leave no trace
            return compute()
        identity = os.path.realpath(path), status.st_dev, status.st_ino, status.st_size
        return self.fetch(digest(identity, *times), compute)

    def entries(self) -> list[tuple[Path, os.stat_result]]:
        """Return the cache's own files, the most recently used first."""
        found = []
        with suppress(OSError):
            for path in *self.folder.glob(f"*{_SUFFIX}"), *self.folder.glob(DRAFT_PATTERN):
                with suppress(OSError):  # another process may have removed it
                    found.append((path, path.stat()))
        return sorted(found, key=lambda entry: -entry[1].st_mtime)

    def trim(self, limit: int = SIZE_LIMIT) -> None:
        total = 0
        for path, status in self.entries():
            total += max(status.st_size, 1)
            if total > limit:
                with suppress(OSError):
                    path.unlink()


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()
