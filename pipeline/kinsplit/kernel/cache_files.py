"""Compiled kernels on disk, in files that show whether they are whole and whose they are.

numba's own files have an index without a lock, and no checksum. It runs whatever code they hold, so
one that is empty or swapped would crash every run.
"""

import hashlib
import pickle
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
import numba
from numba.core.serialize import dumps

_CHECKSUM_BYTES = hashlib.sha256().digest_size


class CacheFiles(NamedTuple):
    """Takes the place of numba's `IndexDataCacheFile`. Each key has a file, named for its hash."""

    folder: str
    function: str

    def _path(self, key: object) -> Path:
        everything = repr((key, numba.__version__, llvmlite.__version__)).encode()
        return Path(self.folder, f"{self.function}.{hashlib.sha256(everything).hexdigest()[:32]}")

    def load(self, key: object) -> Any:
        """Return what was saved under the key, or None if the kernel must be compiled."""
        path, stored = self._path(key), b""
        with suppress(OSError):
            stored = path.read_bytes()
        checksum, data = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        return pickle.loads(data) if checksum == _checksum(path, data) else None

    def save(self, key: object, compiled: object) -> None:
        """Store a compiled kernel, unless the disk refuses. The next process then compiles it."""
        path, data = self._path(key), dumps(compiled)
        temporary = path.with_name(f"{uuid.uuid4().hex}.tmp")
        with suppress(OSError):
            try:
                temporary.write_bytes(_checksum(path, data) + data)
                temporary.replace(path)
            finally:
                temporary.unlink(missing_ok=True)


def _checksum(path: Path, data: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + data).digest()


def use_for(dispatcher: Any) -> None:
    """Keep a function that numba compiles with `cache=True` in such files."""
    cache = dispatcher._cache
    cache._cache_file = CacheFiles(cache.cache_path, cache._impl.filename_base)
