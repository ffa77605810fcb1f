"""The shards' versions as a run listed them. A task's result counts only if it read those."""

import hashlib
from collections.abc import Iterable
from functools import lru_cache

import numpy as np

from kinsplit.core.arrays import Array
from kinsplit.core.errors import InputError
from kinsplit.storage import access, scratch, store
from kinsplit.storage.store import File

_HASH = np.dtype("S16")


def changed(url: str) -> InputError:
    """Return the error for a shard that was replaced during the run."""
    return InputError(f"{url} changed during the run. Run again on stable input.")


def _hashes(files: Iterable[File]) -> Array:
    texts = (f"{url}\0{size}\0{version}".encode(errors="replace") for url, size, version in files)
    return np.array([hashlib.blake2b(text, digest_size=16).digest() for text in texts], _HASH)


def write(url: str, files: Iterable[File]) -> None:
    """Store a hash of each file's URL, size and version at `url`, for `check`."""
    scratch.write_array(url, np.sort(_hashes(files)))


@lru_cache(maxsize=2)
def _listed(url: str) -> Array:
    return scratch.read_array(url, _HASH)


def check(listed_url: str, urls: Iterable[str]) -> None:
    """Raises `InputError` if one of the URLs is a shard that is no longer as it was listed."""
    if not (shards := sorted(url for url in urls if not store.is_marked(url))):
        return
    listed = _listed(listed_url)
    is_remote = any(map(access.protocol, shards))
    files = store.in_threads(store.stat, shards) if is_remote else map(store.stat, shards)
    current = _hashes(file or File(url, -1, "") for url, file in zip(shards, files, strict=True))
    is_listed = listed.take(np.searchsorted(listed, current), mode="clip") == current
    if not is_listed.all():
        raise changed(shards[is_listed.argmin()])
