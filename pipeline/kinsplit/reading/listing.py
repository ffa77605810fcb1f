"""Finding the shards that a job names, and pairing metadata with embeddings."""

import posixpath
import re
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from kinsplit.errors import InputError
from kinsplit.job import Job
from kinsplit.runtime import store
from kinsplit.runtime.store import File

_PARQUET = re.compile(r"\.(parquet|parq|pq)(\.(gzip|gz|snappy|zstd?|br|lz4))?$", re.IGNORECASE)
_NPY = re.compile(r"\.npy$", re.IGNORECASE)
#: What corpora are known to keep beside their shards.
_SIDECAR = re.compile(r"\.(parquet|np[yz]|tar|json|toml|md|txt|crc|jpe?g|png|webp)$", re.IGNORECASE)


class Listed(NamedTuple):
    """A file, and its path below the folder that the user named."""

    name: str
    file: File


class Listing(NamedTuple):
    metadata: list[Listed]
    embeddings: list[Listed]


def list_corpus(job: Job) -> tuple[Listing, list[str]]:
    """The job's shards, and the files beside them that might be shards under another name."""
    own = (f"{job.output}/", f"{job.work}/", f"{job.output}/manifest/", f"{job.output}/links/")
    metadata, others = _list(job.metadata, "--metadata", _PARQUET, own)
    embeddings, more = _list(job.embeddings, "--embeddings", _NPY, own)
    taken = {shard.file for shard in (*metadata, *embeddings)}
    strays = {file.url for file in (*others, *more) if file.size and file not in taken}
    return Listing(metadata, embeddings), sorted(u for u in strays if not _SIDECAR.search(u))


def _list(
    urls: Sequence[str], flag: str, kind: re.Pattern[str], own: tuple[str, ...]
) -> tuple[list[Listed], list[File]]:
    """The shards that the URLs name, in natural order, and the other files there."""
    files: dict[str, File] = {}
    bases, others = [], []
    for url in urls:
        if single := store.stat(url):
            base, found = url.rpartition("/")[0], [single]
        else:
            base, visible = _expand(url)
            # The output may be inside the input folder, or the input inside the output.
            skipped = tuple(folder for folder in own if not f"{base}/".startswith(folder))
            visible = [file for file in visible if not file.url.startswith(skipped)]
            found = [file for file in visible if kind.search(file.url)]
            others += visible
        if not found:
            suffix = ".npy" if kind is _NPY else ".parquet"
            raise InputError(f"{flag} {url}: no {suffix} file is there. Check the path.")
        files |= {file.url: file for file in found}
        bases.append(base)
    # Names must not change when shards are added, so they start from what the user named.
    common = posixpath.commonprefix([f"{base.rstrip('/')}/" for base in bases]).rpartition("/")[0]
    named = [Listed(url.removeprefix(f"{common}/"), file) for url, file in files.items()]
    return sorted(named, key=lambda shard: (_natural(shard.name), shard.name)), others


def _expand(url: str) -> tuple[str, list[File]]:
    base, files = url, store.files_under(url)
    if not files and (magic := re.search(r"[*?\[]", url)):
        base, files = url[: magic.start()].rpartition("/")[0], store.files_matching(url)
    # Spark and Hive keep markers, checksums and unfinished files under names like these.
    return base, [file for file in files if not re.search(r"/[._]", file.url[len(base) :])]


def _natural(name: str) -> list[int | str]:
    return [int(p) if n % 2 else p for n, p in enumerate(re.split(r"([0-9]+)", name))]


def _stem(name: str) -> str:
    return _PARQUET.sub("", _NPY.sub("", name))


def _numbers(name: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"[0-9]+", _stem(name))))


_PAIRINGS: tuple[Callable[[str], Hashable], ...] = (
    _stem,
    _numbers,
    lambda name: _numbers(name)[-1:],
)


def pair(metadata: Sequence[Listed], embeddings: Sequence[Listed]) -> list[Listed]:
    """The embedding shard of each metadata shard: by name, else by number, never by order."""
    if len(metadata) == len(embeddings) == 1:  # noqa: SIM102
        if not (_numbers(metadata[0].name) and _numbers(embeddings[0].name)):
            return list(embeddings)
    attempts = []
    for key in _PAIRINGS:
        left, right = (Counter(key(s.name) for s in side) for side in (metadata, embeddings))
        alone = [
            shard.file.url
            for shard in (*metadata, *embeddings)
            if (left[key(shard.name)], right[key(shard.name)]) != (1, 1)
        ]
        if not alone:
            partners = {key(shard.name): shard for shard in embeddings}
            return [partners[key(shard.name)] for shard in metadata]
        attempts.append(alone)
    alone = min(attempts, key=len)
    more = f" and {len(alone) - 4:,} more" if len(alone) > 4 else ""
    raise InputError(
        f"No single partner for {', '.join(alone[:4])}{more}. Each metadata shard needs one "
        "embedding shard with the same name or number. Add what is missing, or narrow "
        "--metadata and --embeddings with a glob."
    )
