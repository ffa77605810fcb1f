"""Finding the shards that a job names."""

import posixpath
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from kinsplit.errors import InputError
from kinsplit.job import Job
from kinsplit.reading import formats, snapshots
from kinsplit.reading.formats import Format
from kinsplit.runtime import store
from kinsplit.runtime.store import File

#: What corpora are known to keep beside their shards.
_SIDECAR = re.compile(r"\.(parquet|np[yz]|tar|json|toml|md|txt|crc|jpe?g|png|webp)$", re.IGNORECASE)
#: Hive's `000000_0`, Trino's `20240301_...` and Spark's `part-00000-....c000`.
_BARE_NAME = re.compile(r"/(\d|part-)[^/.]*(\.c\d+)?$")
#: The folders of an output.
FOLDERS = ("manifest", "links", "matches", "history", "leaks")
_Choice = Callable[[File], bool]


class Listed(NamedTuple):
    """A file, and its path below the folder that the user named."""

    name: str
    file: File


class Listing(NamedTuple):
    metadata: list[Listed]
    embeddings: list[Listed]
    joins: list[list[Listed]]
    #: Every other input, by its flag and URL, as in `--pairs s3://b/pairs.csv`.
    others: dict[str, list[Listed]]

    @property
    def shards(self) -> list[Listed]:
        inputs = (self.metadata, self.embeddings, *self.joins, *self.others.values())
        return [shard for own in inputs for shard in own]

    def of(self, flag: str) -> dict[str, list[Listed]]:
        """The other inputs that one flag names."""
        return {what: own for what, own in self.others.items() if what.startswith(f"{flag} ")}


def _is_parquet(file: File) -> bool:
    if formats.stated(file.url) or file.size < 4 or not _BARE_NAME.search(file.url):
        return formats.stated(file.url) is Format.PARQUET
    return store.read_ranges([(file.url, 0, 4)], np.dtype(np.uint8)).tobytes() == b"PAR1"


def _ends_as(*kinds: Format, sidecars: bool = True) -> _Choice:
    return lambda f: formats.stated(f.url) in kinds and (sidecars or not _SIDECAR.search(f.url))


#: A folder's shards are the files of the first of these choices that it has any of.
_TABLES = (
    _is_parquet,
    _ends_as(Format.DELIMITED, Format.JSON_LINES, sidecars=False),
    _ends_as(Format.JSON_LINES),
    _ends_as(Format.DELIMITED),
)


def absolute(url: str) -> str:
    """An input's URL, or its list's, in one spelling."""
    return "@" + store.absolute(url[1:]) if url.startswith("@") else store.absolute(url)


def list_corpus(job: Job) -> tuple[Listing, list[str]]:
    """The job's shards, and the files beside them that might be shards under another name."""
    own: tuple[str, ...] = (
        f"{job.output}/",
        f"{job.work}/",
        *(f"{job.output}/{n}/" for n in FOLDERS),
    )
    beside = [job.previous, job.vault, *(f"{o}.ledger" for o in (job.output, job.previous) if o)]
    own += tuple(f"{url}/" for url in beside if url)
    seen: list[File] = []

    def shards(flag: str, urls: Sequence[str], choices: Sequence[_Choice]) -> list[Listed]:
        files: dict[str, File] = {}
        bases = []
        # A side table may lie among the shards.
        others = {*job.metadata, *job.join, *job.pairs, *dict(job.more_tables).values()} - {*urls}
        for url in urls:
            if url.startswith("@"):
                found = snapshots.read_list(flag, url[1:])
                bases += [file.url.rpartition("/")[0] for file in found]
            elif single := store.stat(url):
                found = [single]
                bases.append(url.rpartition("/")[0])
            else:
                base, visible = _expand(flag, url, own)
                visible = [file for file in visible if file.url not in others]
                found = _choose(f"{flag} {url}", visible, choices)
                bases.append(base)
                seen.extend(visible)
            files |= {file.url: file for file in found}
        snapshots.check_count(flag, len(files))
        return _named(files, bases)

    npy, npz = _ends_as(Format.NPY), _ends_as(Format.NPZ)
    vectors = (npz, *_TABLES[:2], npy) if job.embedding_column else (npy, npz, _is_parquet)
    listing = Listing(
        shards("--metadata", job.metadata, _TABLES),
        shards("--embeddings", job.embeddings, vectors),
        [shards("--join", [url], _TABLES) for url in job.join],
        {
            f"{flag} {url}": shards(flag, [url], choices)
            for flag, urls, choices in (
                ("--pairs", job.pairs, _TABLES),
                ("--reference-embeddings", job.reference_embeddings, vectors),
                ("--reference-metadata", job.reference_metadata, _TABLES),
                *((flag, [url], _TABLES) for flag, url in job.more_tables),
            )
            for url in urls
        },
    )
    # It has the checksums of all the rest.
    if job.previous and (success := store.stat(f"{job.previous}/_SUCCESS")):
        listing.others[f"--previous {job.previous}"] = [Listed("_SUCCESS", success)]
    strays = {file.url for file in {*seen} - {shard.file for shard in listing.shards} if file.size}
    has_json = any(formats.stated(own.file.url) is Format.JSON_LINES for own in listing.metadata)
    return listing, sorted(
        url for url in strays if not _SIDECAR.search(url) or (has_json and url.endswith(".json"))
    )


def _expand(flag: str, url: str, own: tuple[str, ...]) -> tuple[str, list[File]]:
    """The folder that a URL names or begins with, and the files there that are not `own`."""
    base, files = url, store.files_under(url)
    if not files and (magic := re.search(r"[*?\[]", url)):
        base, files = url[: magic.start()].rpartition("/")[0], store.files_matching(url)
    snapshots.refuse_table_formats(flag, base, files)
    # The output may be inside the input folder, or the input inside the output.
    skipped = tuple(folder for folder in own if not f"{base}/".startswith(folder))
    # Spark and Hive keep markers, checksums and unfinished files under such names.
    hidden = re.compile(r"/(\.|_(?![^/]*=))")
    return base, [
        f for f in files if not (f.url.startswith(skipped) or hidden.search(f.url, len(base)))
    ]


def _choose(what: str, files: Sequence[File], choices: Sequence[_Choice]) -> list[File]:
    for choice in choices:
        if found := list(filter(choice, files)):
            return found
    kinds = ".npy, .npz or Parquet" if choices is not _TABLES else "Parquet, CSV or JSON Lines"
    raise InputError(f"{what}: no {kinds} file is there. Check the path.")


def _named(files: dict[str, File], bases: Sequence[str]) -> list[Listed]:
    """In natural order. Names must not change when shards are added, so they start from `bases`."""
    common = posixpath.commonprefix([f"{base.rstrip('/')}/" for base in bases]).rpartition("/")[0]
    named = [Listed(url.removeprefix(f"{common}/"), file) for url, file in files.items()]
    return sorted(named, key=lambda shard: (_natural(shard.name), shard.name))


def _natural(name: str) -> list[int | str]:
    return [int(p) if n % 2 else p for n, p in enumerate(re.split(r"([0-9]+)", name))]
