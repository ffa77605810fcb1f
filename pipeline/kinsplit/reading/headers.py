"""What the shards say of themselves: footers, matrix headers and the start of text files."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from kinsplit.errors import InputError, SettingsError
from kinsplit.job import Job
from kinsplit.names import matching
from kinsplit.reading import columns, copies, formats, npy, npz, parquet
from kinsplit.reading.copies import Contents, Request
from kinsplit.reading.formats import Format
from kinsplit.reading.listing import Listed, Listing
from kinsplit.reading.npy import Matrix
from kinsplit.reading.parquet import Batch
from kinsplit.reading.shards import Shard, partitions
from kinsplit.runtime import store

_CUT_ROWS = 2**16
_SAMPLED_SHARDS = 8


@dataclass(frozen=True)
class Headers:
    listing: Listing
    request: Request
    #: Every table's shards, those without rows too.
    shards: dict[Listed, Shard]
    #: The embedding shards that are matrices. Otherwise they are a table.
    matrices: dict[Listed, Matrix]
    #: The same of each reference's vectors.
    reference_matrices: dict[str, list[Matrix]]
    #: Whether the rows and columns of some text shards are guesses.
    is_guess: bool

    @property
    def text_urls(self) -> list[str]:
        return list({own.url: None for own in self.shards.values() if own.looks is not None})

    def copied(self, contents: Sequence[Contents]) -> "Headers":
        """With what the text stage found in each of `text_urls`."""
        found, schemas = dict(zip(self.text_urls, contents, strict=True)), _Schemas()
        exact = {
            listed: schemas.text_shard(listed, found[shard.url]) if shard.url in found else shard
            for listed, shard in self.shards.items()
        }
        return replace(self, shards=exact, is_guess=False)


class _Schemas(dict[tuple[pa.Schema, tuple[bool, ...]], pa.Schema]):
    """Shards share one copy of each schema. Arrow's equality overlooks the fields' metadata."""

    def shared(self, url: str, schema: pa.Schema) -> pa.Schema:
        more = [(name, pa.string()) for name in partitions(url) if not matching(name, schema.names)]
        whole = pa.schema([*schema, *more])
        return self.setdefault((whole, tuple(bool(field.metadata) for field in whole)), whole)

    def text_shard(self, listed: Listed, contents: Contents, sample: Batch | None = None) -> Shard:
        url, (cuts, header, looks, copied) = listed.file.url, contents
        schema = self.shared(url, pa.schema((name, pa.string()) for name in header))
        return Shard(listed.name, url, cuts, schema, looks, copied, sample)

    def parquet_shard(self, listed: Listed) -> Shard:
        url = listed.file.url
        schema, bounds = parquet.read_footer(url)
        return Shard(listed.name, url, _far_apart(bounds), self.shared(url, schema))


def _far_apart(bounds: list[int]) -> list[int]:
    cuts = [0]
    for bound in bounds:
        if bound - cuts[-1] >= _CUT_ROWS or bound == bounds[-1] > cuts[-1]:
            cuts.append(bound)
    return cuts


def read_headers(job: Job, listing: Listing) -> Headers:
    request = Request(job.encoding, columns.mentioned(job))
    matrices = _matrices(job, listing.embeddings)
    schemas, shards, is_guess = _Schemas(), dict[Listed, Shard](), False
    tables = [listing.metadata, *listing.joins, [] if matrices else listing.embeddings]
    tables += [*listing.of("--pairs").values(), *listing.of("--reference-metadata").values()]
    tables += [listing.others[f"{flag} {url}"] for flag, url in job.more_tables]
    references = {}
    for what, listed in listing.of("--reference-embeddings").items():
        if _are_tables(what, listed):
            tables.append(listed)
        else:
            references[what] = _read_matrices(job, listed)
    for table in tables:
        texts = [own for own in table if formats.is_text(own.file.url)]
        others = [own for own in table if not formats.is_text(own.file.url)]
        for own in others:
            if formats.of(own.file.url) is not Format.PARQUET:
                raise InputError(f"{own.file.url} holds vectors, not a table. Use --embeddings.")
        shards |= dict(zip(others, store.in_threads(schemas.parquet_shard, others), strict=True))
        guessed, is_whole = _guessed(texts, request, schemas)
        shards, is_guess = shards | guessed, is_guess or not is_whole
    return Headers(listing, request, shards, matrices, references, is_guess)


def _guessed(
    texts: Sequence[Listed], request: Request, schemas: _Schemas
) -> tuple[dict[Listed, Shard], bool]:
    """The shards as the largest few suggest, and whether those were all of them, read whole."""
    largest = sorted(texts, key=lambda own: -own.file.size)[:_SAMPLED_SHARDS]
    guesses = {own: copies.guess(own.file, request) for own in largest}
    shards = {own: schemas.text_shard(own, g.contents, g.sample) for own, g in guesses.items()}
    density = sum(s.rows for s in shards.values()) / max(1, sum(own.file.size for own in largest))
    for own in texts:
        if own not in shards:
            like = guesses[largest[0]].contents
            shards[own] = schemas.text_shard(
                own, like._replace(cuts=[0, int(density * own.file.size)])
            )
    return shards, len(guesses) == len(texts) and all(g.is_whole for g in guesses.values())


def _matrices(job: Job, shards: Sequence[Listed]) -> dict[Listed, Matrix]:
    kinds = {formats.of(shard.file.url): shard.file.url for shard in shards}
    if Format.NPY in kinds and job.embedding_column:
        raise SettingsError(
            f"--embedding-column names nothing in {kinds[Format.NPY]}, which is one matrix. "
            "Leave out it or --embeddings."
        )
    if not _are_tables("--embeddings", shards):
        return dict(zip(shards, _read_matrices(job, shards), strict=True))
    if not job.embedding_column:
        raise SettingsError(
            f"--embeddings {shards[-1].file.url} is a table. Name its vectors with "
            "--embedding-column."
        )
    return {}


def _are_tables(what: str, shards: Sequence[Listed]) -> bool:
    kinds = {formats.of(shard.file.url): shard.file.url for shard in shards}
    tables = [url for kind, url in kinds.items() if kind not in (Format.NPY, Format.NPZ)]
    if tables and len(tables) < len(kinds):
        raise InputError(f"{what} names both matrices and {tables[0]}. Use one kind.")
    return bool(tables)


def _read_matrices(job: Job, shards: Sequence[Listed]) -> list[Matrix]:
    def read(shard: Listed) -> Matrix:
        if formats.of(shard.file.url) is Format.NPZ:
            return npz.read_header(shard.file, job.embedding_column)
        return npy.read_header(shard.file)

    return store.in_threads(read, shards)
