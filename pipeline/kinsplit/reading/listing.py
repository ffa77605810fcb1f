"""Finding the shards that a job names."""

import posixpath
import re
from collections.abc import Sequence
from typing import NamedTuple

from kinsplit.job import Job
from kinsplit.reading import folders, snapshots
from kinsplit.reading.folders import FOLDERS, TABLES, Choice, Stray
from kinsplit.reading.formats import Format
from kinsplit.runtime import store
from kinsplit.runtime.store import File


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

    @property
    def unversioned(self) -> list[str]:
        """The shards whose store gives no version, so that a change need not show."""
        return [shard.file.url for shard in self.shards if not shard.file.version]

    def of(self, flag: str) -> dict[str, list[Listed]]:
        """The other inputs that one flag names."""
        return {what: own for what, own in self.others.items() if what.startswith(f"{flag} ")}


def absolute(url: str) -> str:
    """An input's URL, or its list's, in one spelling."""
    return "@" + store.absolute(url[1:]) if url.startswith("@") else store.absolute(url)


def list_corpus(job: Job) -> tuple[Listing, list[Stray]]:
    """The job's shards, and the files beside them that might be shards under another name."""
    own = [job.output, job.work, *(f"{job.output}/{name}" for name in FOLDERS)]
    own += [job.series, job.vault, *job.earlier_outputs]
    own += [f"{output}.ledger" for output in (job.output, *job.earlier_outputs)]
    tables = {*job.metadata, *job.join, *job.pairs, *dict(job.more_tables).values()}
    inputs = tables | {*job.embeddings, *job.reference_embeddings, *job.reference_metadata}
    seen: list[Stray] = []

    def shards(flag: str, urls: Sequence[str], choices: Sequence[Choice]) -> list[Listed]:
        files: dict[str, File] = {}
        bases = []
        # A side table may lie among the shards.
        skipped = [*filter(None, own), *(tables - {*urls})]
        for url in urls:
            if url.startswith("@"):
                found = snapshots.read_list(flag, url[1:])
                bases += [file.url.rpartition("/")[0] for file in found]
            elif single := store.stat(url):
                found = [single]
                bases.append(url.rpartition("/")[0])
            else:
                named = [other.removeprefix("@") for other in inputs - {*urls}]
                base, found, strays = folders.find(flag, url, choices, skipped, named)
                bases.append(base)
                seen.extend(strays)
            files |= {file.url: file for file in found}
        snapshots.check_count(flag, len(files))
        return _named(files, bases)

    npy, npz = folders.ends_as(Format.NPY), folders.ends_as(Format.NPZ)
    vectors = (npz, *TABLES[:2], npy) if job.embedding_column else (npy, npz, folders.is_parquet)
    listing = Listing(
        shards("--metadata", job.metadata, TABLES),
        shards("--embeddings", job.embeddings, vectors),
        [shards("--join", [url], TABLES) for url in job.join],
        {
            f"{flag} {url}": shards(flag, [url], choices)
            for flag, urls, choices in (
                ("--pairs", job.pairs, TABLES),
                ("--reference-embeddings", job.reference_embeddings, vectors),
                ("--reference-metadata", job.reference_metadata, TABLES),
                *((flag, [url], TABLES) for flag, url in job.more_tables),
            )
            for url in urls
        },
    )
    for output in job.earlier_outputs:
        # It has the checksums of all the rest.
        if success := store.stat(f"{output}/_SUCCESS"):
            listing.others[f"--previous {output}"] = [Listed("_SUCCESS", success)]
    read = {shard.file.url for shard in listing.shards}
    return listing, sorted({stray for stray in seen if stray.url not in read})


def _named(files: dict[str, File], bases: Sequence[str]) -> list[Listed]:
    """In natural order. Names must not change when shards are added, so they start from `bases`."""
    common = posixpath.commonprefix([f"{base.rstrip('/')}/" for base in bases]).rpartition("/")[0]
    named = [Listed(url.removeprefix(f"{common}/"), file) for url, file in files.items()]
    return sorted(named, key=lambda shard: (natural_order(shard.name), shard.name))


def natural_order(name: str) -> list[int | str]:
    """A sort key that puts 9 before 10."""
    return [int(p) if n % 2 else p for n, p in enumerate(re.split(r"([0-9]+)", name))]
