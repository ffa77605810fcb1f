"""The plan stage: read every shard's header, check it, and cut the corpus into blocks.

A row's *position* is its index in the shards laid end to end. A *block* is a fixed range of
positions, whatever the shards' sizes, and is the unit of work of most tasks.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kinsplit.arrays import Ints
from kinsplit.errors import InputError
from kinsplit.job import Job
from kinsplit.reading import columns, npy, parquet, values
from kinsplit.reading.listing import Listed, Listing, pair
from kinsplit.reading.npy import Matrix
from kinsplit.tuning import Tuning

T = TypeVar("T")

MAX_DIMENSIONS = 16_384
_HEADERS_AT_ONCE = 16
_BLOCK_ROWS = (2**15, 2**19, 2**20)
_MANY_BLOCKS = 4096
_CUT_ROWS = 2**16


class Shard(NamedTuple):
    name: str
    url: str
    rows: int
    #: Rows at which reading can begin cheaply, far apart, from 0 to `rows`.
    cuts: list[int]
    matrix: Matrix | None


class Piece(NamedTuple):
    """Rows `start` to `stop` of a shard."""

    name: str
    url: str
    start: int
    stop: int


class Block(NamedTuple):
    number: int
    start: int
    stop: int
    pieces: list[Piece]

    @property
    def positions(self) -> Ints:
        return np.arange(self.start, self.stop)


def overlaps(starts: Ints, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """(part, first, end) for positions `start` to `stop`, in parts that begin at `starts`."""
    for part in range(np.searchsorted(starts, start, "right") - 1, np.searchsorted(starts, stop)):
        low, high = int(starts[part]), int(starts[part + 1])
        yield part, max(start, low) - low, min(stop, high) - low


@dataclass(frozen=True)
class Corpus:
    shards: list[Shard]
    #: The size of all the input files.
    bytes: int
    block_rows: int
    id_type: pa.DataType
    label_type: pa.DataType | None
    #: The compared columns whose type differs between shards.
    mixed_columns: list[str]
    #: The vectors' dimensions, or 0, and a type that holds every shard's values exactly.
    width: int
    vector_dtype: str

    @cached_property
    def starts(self) -> Ints:
        """Each shard's first position, then the number of rows."""
        return np.cumsum([0] + [shard.rows for shard in self.shards])

    @property
    def rows(self) -> int:
        return int(self.starts[-1])

    @cached_property
    def blocks(self) -> list[Block]:
        blocks = []
        for number, start in enumerate(range(0, self.rows, self.block_rows)):
            stop = min(self.rows, start + self.block_rows)
            pieces = [
                Piece(self.shards[n].name, self.shards[n].url, first, end)
                for n, first, end in overlaps(self.starts, start, stop)
            ]
            blocks.append(Block(number, start, stop, pieces))
        return blocks

    def locate(self, position: int) -> tuple[Shard, int]:
        """The shard that holds a position, and the row there."""
        number, row, _ = next(overlaps(self.starts, position, position + 1))
        return self.shards[number], row


def _in_threads(function: Callable[[Listed], T], shards: Sequence[Listed]) -> list[T]:
    with ThreadPoolExecutor(_HEADERS_AT_ONCE) as pool:
        return list(pool.map(function, shards))


def read_corpus(job: Job, listing: Listing, tuning: Tuning) -> Corpus:
    """Describe the corpus from its headers alone. Shards without rows are left out."""
    schemas: dict[pa.Schema, pa.Schema] = {}

    def read_footer(shard: Listed) -> parquet.Footer:
        schema, bounds = parquet.read_footer(shard.file.url)
        if bounds[-1]:
            columns.check(job, shard.file.url, schema)
            # Shards share one copy of each schema.
            schema = schemas.setdefault(schema.remove_metadata(), schema.remove_metadata())
        return parquet.Footer(schema, _far_apart(bounds))

    read = zip(listing.metadata, _in_threads(read_footer, listing.metadata), strict=True)
    footers = {shard: footer for shard, footer in read if footer.bounds[-1]}
    if not footers:
        raise InputError(f"--metadata {job.metadata[0]}: the shards hold no rows.")
    matrices = _matrices(listing, footers) if job.embeddings else {}
    shards = [
        Shard(shard.name, shard.file.url, footer.bounds[-1], footer.bounds, matrices.get(shard))
        for shard, footer in footers.items()
    ]
    width, dtypes = 0, {np.dtype(matrix.dtype) for matrix in matrices.values()}
    if matrices:
        width = _common_width(list(matrices.values()))
    elif name := job.embedding_column:
        kinds = {columns.vector_type(s.file.url, f.schema, name) for s, f in footers.items()}
        dtypes = {pa.array([], kind).to_numpy().dtype for kind in kinds}
        width = _column_width(shards, name)
    if width > MAX_DIMENSIONS:
        raise InputError(
            f"The vectors of {shards[0].url} have {width:,} dimensions, and the limit is "
            f"{MAX_DIMENSIONS:,}. Use an embedding model's output, not pixels."
        )
    rows = sum(shard.rows for shard in shards)
    return Corpus(
        shards=shards,
        bytes=sum(shard.file.size for side in listing for shard in side),
        block_rows=tuning.block_rows or _block_rows(rows),
        id_type=pa.large_string() if job.positional_ids else _id_type(list(schemas), job.id),
        label_type=columns.common_type(schemas, job.label) if job.label else None,
        mixed_columns=columns.mixed(job, {f.schema: s.file.url for s, f in footers.items()}),
        width=width,
        vector_dtype=np.result_type(np.float16, *dtypes).newbyteorder("<").str,
    )


def _block_rows(rows: int) -> int:
    """More blocks keep more workers busy, and each costs a task in every step. 1M rows get 8."""
    blocks = 2 * math.ceil(math.sqrt(rows) / 250)
    least, usual_most, most = _BLOCK_ROWS
    # The largest blocks need workers of over 1 GiB, so only the largest corpora get them.
    return int(np.clip(-(-rows // blocks), least, np.clip(rows // _MANY_BLOCKS, usual_most, most)))


def _id_type(schemas: list[pa.Schema], name: str) -> pa.DataType:
    kind = columns.common_type(schemas, name)
    # A float would round the large integer ids of other shards.
    is_mixed = any(pa.types.is_integer(schema.field(name).type) for schema in schemas)
    return pa.large_string() if pa.types.is_floating(kind) and is_mixed else kind


def _far_apart(bounds: list[int]) -> list[int]:
    cuts = [0]
    for bound in bounds:
        if bound - cuts[-1] >= _CUT_ROWS or bound == bounds[-1] > cuts[-1]:
            cuts.append(bound)
    return cuts


def _matrices(listing: Listing, footers: dict[Listed, parquet.Footer]) -> dict[Listed, Matrix]:
    headers = _in_threads(lambda shard: npy.read_header(shard.file), listing.embeddings)
    by_shard = dict(zip(listing.embeddings, headers, strict=True))
    try:
        partners = dict(zip(listing.metadata, pair(*listing), strict=True))
    except InputError:
        # A shard without rows needs no partner.
        filled = [shard for shard, matrix in by_shard.items() if matrix.rows]
        partners = dict(zip(footers, pair(list(footers), filled), strict=True))
    for shard, partner in partners.items():
        rows = footers[shard].bounds[-1] if shard in footers else 0
        if by_shard[partner].rows != rows:
            raise InputError(
                f"{shard.file.url} has {rows:,} rows, but {partner.file.url} has "
                f"{by_shard[partner].rows:,} vectors. They are matched by row: write both again."
            )
    return {shard: by_shard[partners[shard]] for shard in footers}


def _common_width(matrices: list[Matrix]) -> int:
    first = matrices[0]
    for other in matrices:
        if other.width != first.width:
            raise InputError(
                f"{other.url} has shape {(other.rows, other.width)}, but {first.url} has shape "
                f"{(first.rows, first.width)}. All vectors must come from one model."
            )
    return first.width


def _column_width(shards: list[Shard], name: str) -> int:
    for shard in shards:
        for batch in parquet.read_batches(shard.url, [name], 0, shard.rows, batch_rows=256):
            if pa.types.is_null(batch.schema.field(0).type):
                break
            lengths = pc.list_value_length(values.plain(batch[0])).fill_null(0).to_numpy()
            if lengths.any():
                return int(lengths[lengths > 0][0])
    raise InputError(f"Column {name!r} (--embedding-column) holds no vector in any shard.")
