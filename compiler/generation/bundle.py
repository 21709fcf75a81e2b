"""A compiled generator, and its file: a header, the description as JSON, and then the artifacts."""

from __future__ import annotations

import json
import os
import struct
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass

from onnxc.errors import ArtifactError
from onnxc.generation.folder import Description
from onnxc.runtime.artifact import GENERATOR_MAGIC, Artifact, read_artifacts
from onnxc.runtime.native import system

DECODER, ENCODER, PROJECTOR = "decoder", "encoder", "projector"
VERSION = 1
_HEADER = struct.Struct("<8sIIQ")  # magic, version, and the checksum and length of the JSON


@dataclass(frozen=True)
class Bundle:
    """`artifacts` has the decoder. An encoder that does not make the keys and values of
    cross-attention comes with a projector, which does.
    """

    description: Description
    artifacts: Mapping[str, Artifact]

    def save(self, path: str | os.PathLike[str]) -> None:
        try:
            system.replace_file(path, self._chunks())
        except OSError as error:
            raise ArtifactError(f"cannot write {os.fspath(path)!r}: {error.strerror}") from error

    def _chunks(self) -> Iterator[bytes | memoryview]:
        text = json.dumps({**asdict(self.description), "artifacts": list(self.artifacts)}).encode()
        yield _HEADER.pack(GENERATOR_MAGIC, VERSION, zlib.crc32(text), len(text)) + text
        for artifact in self.artifacts.values():
            yield from artifact.chunks()


def is_bundle(path: str | os.PathLike[str]) -> bool:
    if os.path.isfile(path):  # opening a pipe would wait for its writer
        with suppress(OSError), open(path, "rb") as file:
            return file.read(len(GENERATOR_MAGIC)) == GENERATOR_MAGIC
    return False


def read_bundle(path: str | os.PathLike[str], threads: int) -> Bundle:
    label = repr(os.fspath(path))
    with system.open_replaceable(path) as file:
        _, version, checksum, size = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size))
        text = file.read(min(size, os.fstat(file.fileno()).st_size))
        if len(text) != size or zlib.crc32(text) != checksum:
            raise ArtifactError(f"{label} is truncated or damaged: it fails its checksum")
        if version != VERSION:
            raise ArtifactError(
                f"{label} has format version {version}, and this onnxc reads up to {VERSION}:"
                " upgrade onnxc, or save the generator again"
            )
        fields = json.loads(text)
        roles = fields.pop("artifacts")
        artifacts = read_artifacts(file, label, len(roles), threads)
    if obstacle := next(filter(None, map(Artifact.obstacle, artifacts)), None):
        raise ArtifactError(f"{label} {obstacle}: compile it again with another arch")
    return Bundle(Description(**fields), dict(zip(roles, artifacts)))
