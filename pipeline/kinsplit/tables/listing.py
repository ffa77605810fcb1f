"""Finding the shards that a job names."""

import posixpath
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

from kinsplit.config.job import Job
from kinsplit.core.stored_arrays import as_array
from kinsplit.storage import store
from kinsplit.storage.store import File
from kinsplit.tables import folders, snapshots
from kinsplit.tables.corpus_settings import CorpusSettings
from kinsplit.tables.folders import FOLDERS, TABLES, Choices, Stray
from kinsplit.tables.formats.file_types import Format


class ListedFile(NamedTuple):
    """A file, and its path below the folder that the user named."""

    name: str
    file: File


class Listing(NamedTuple):
    """The files of every input of a job, each with its size and version."""

    metadata: list[ListedFile]
    embeddings: list[ListedFile]
    joins: list[list[ListedFile]]
    #: Every other input, by its flag and URL, as in `--pairs s3://b/pairs.csv`.
    others: dict[str, list[ListedFile]]

    @property
    def shards(self) -> list[ListedFile]:
        inputs = (self.metadata, self.embeddings, *self.joins, *self.others.values())
        return [shard for files in inputs for shard in files]

    @property
    def examples(self) -> list[File]:
        """The first file of each input."""
        inputs = (self.metadata, self.embeddings, *self.joins, *self.others.values())
        return [shard.file for files in inputs for shard in files[:1]]

    @property
    def unversioned(self) -> list[str]:
        """The shards whose store gives no version, so that a change need not show."""
        return [shard.file.url for shard in self.shards if not shard.file.version]

    def of(self, flag: str) -> dict[str, list[ListedFile]]:
        """Return the other inputs that one flag names, by flag and URL."""
        return {what: files for what, files in self.others.items() if what.startswith(f"{flag} ")}


_StoredFile = Annotated[File, as_array(File, url=str, size=int, version=str)]
StoredListedFile = Annotated[ListedFile, as_array(ListedFile, name=str, file=_StoredFile)]
_Table = list[StoredListedFile]
#: As `_CLAIM` has it, and as the fingerprint covers it.
StoredListing = Annotated[
    Listing,
    as_array(
        Listing, metadata=_Table, embeddings=_Table, joins=list[_Table], others=dict[str, _Table]
    ),
]


def absolute(url: str) -> str:
    """Make an input's URL absolute. The `@` before a list stays."""
    return "@" + store.absolute(url[1:]) if url.startswith("@") else store.absolute(url)


@dataclass
class ShardFinder:
    """Finds the shards of one input after another, where inputs may share a folder."""

    #: What kinsplit writes. No shard is taken from there.
    outputs: Collection[str] = ()
    #: The URLs of the tables. A side table may lie among the shards, and is not one of them.
    tables: Collection[str] = ()
    #: The URLs of the other inputs, whose files are no strays.
    others: Collection[str] = ()
    _strays: set[Stray] = field(default_factory=set)

    def find(self, flag: str, urls: Sequence[str], choices: Choices = TABLES) -> list[ListedFile]:
        """List the shards that files, folders, globs or `@LIST`s name, in natural order."""
        files, bases = dict[str, File](), []
        skipped = [*self.outputs, *({*self.tables} - {*urls})]
        named = [url.removeprefix("@") for url in {*self.tables, *self.others} - {*urls}]
        for url in urls:
            if url.startswith("@"):
                found = snapshots.read_list(flag, url[1:])
                bases += [file.url.rpartition("/")[0] for file in found]
            elif single := store.stat(url):
                found = [single]
                bases.append(url.rpartition("/")[0])
            else:
                base, found, strays = folders.find(flag, url, choices, skipped, named)
                bases.append(base)
                self._strays.update(strays)
            files |= {file.url: file for file in found}
        snapshots.check_count(flag, len(files))
        return _named(files, bases)

    def corpus(self, settings: CorpusSettings) -> Listing:
        """List the metadata, the vectors and the side tables."""
        metadata = self.find("--metadata", settings.metadata)
        vectors = self.find("--embeddings", settings.embeddings, _vector_choices(settings))
        return Listing(metadata, vectors, [self.find("--join", [url]) for url in settings.join], {})

    def strays(self, listing: Listing) -> list[Stray]:
        """Return the files that were seen beside the shards, and that no input reads."""
        read = {shard.file.url for shard in listing.shards}
        return sorted(stray for stray in self._strays if stray.url not in read)


def _vector_choices(settings: CorpusSettings) -> Choices:
    npy, npz = folders.ends_as(Format.NPY), folders.ends_as(Format.NPZ)
    return (npz, *TABLES[:2], npy) if settings.embedding_column else (npy, npz, folders.is_parquet)


def written_paths(job: Job) -> list[str]:
    """Return the folders that the job, or a split that it continues, writes to."""
    paths = [job.output, job.work, job.series, job.vault, *job.earlier_outputs]
    paths += [f"{job.output}/{name}" for name in FOLDERS]
    paths += [f"{output}.ledger" for output in (job.output, *job.earlier_outputs)]
    return list(filter(None, paths))


def list_corpus(job: Job) -> tuple[Listing, list[Stray]]:
    """List all the job's shards, and the files beside them that may be shards by another name."""
    tables = {*job.metadata, *job.join, *job.pairs, *dict(job.more_tables).values()}
    others = {*job.embeddings, *job.reference_embeddings, *job.reference_metadata}
    finder, settings = ShardFinder(written_paths(job), tables, others), CorpusSettings.of(job)
    listing = finder.corpus(settings)
    for flag, urls, choices in (
        ("--pairs", job.pairs, TABLES),
        ("--reference-embeddings", job.reference_embeddings, _vector_choices(settings)),
        ("--reference-metadata", job.reference_metadata, TABLES),
        *((flag, [url], TABLES) for flag, url in job.more_tables),
    ):
        listing.others.update({f"{flag} {url}": finder.find(flag, [url], choices) for url in urls})
    for output in job.earlier_outputs:
        # It has the checksums of all the rest.
        if success := store.stat(f"{output}/_SUCCESS"):
            listing.others[f"--previous {output}"] = [ListedFile("_SUCCESS", success)]
    return listing, finder.strays(listing)


def _named(files: dict[str, File], bases: Sequence[str]) -> list[ListedFile]:
    """In natural order. Names must not change when shards are added, so they start from `bases`."""
    common = posixpath.commonprefix([f"{base.rstrip('/')}/" for base in bases]).rpartition("/")[0]
    named = [ListedFile(url.removeprefix(f"{common}/"), file) for url, file in files.items()]
    return sorted(named, key=lambda shard: (natural_order(shard.name), shard.name))


def natural_order(name: str) -> list[int | str]:
    """A sort key that puts 9 before 10."""
    return [int(p) if n % 2 else p for n, p in enumerate(re.split(r"([0-9]+)", name))]
