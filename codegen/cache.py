"""Object code on disk, by the hash of all that went into it. Any failure is just a miss."""

import hashlib
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import platformdirs

SIZE_LIMIT = 4 << 30
_SUFFIX = ".entry"
_DIGEST_BYTES = 32
_log = logging.getLogger("onnxc")


def cache_folder() -> Path:
    return Path(os.environ.get("ONNXC_CACHE_DIR") or platformdirs.user_cache_dir("onnxc"))


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


class Cache:
    """An entry is a checksum and then the data. It appears whole or not at all."""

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
        return data

    def entries(self) -> list[tuple[Path, os.stat_result]]:
        """Return the cache's own files, the most recently used first."""
        found = []
        with suppress(OSError):
            for path in self.folder.glob(f"*{_SUFFIX}"):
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
