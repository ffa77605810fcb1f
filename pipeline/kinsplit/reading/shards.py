"""A table as shards and as blocks, and reading a piece of one.

A row's *position* is its index in the shards laid end to end. A *block* is a fixed range of
positions, whatever the shards' sizes, and is the unit of work of most tasks.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from kinsplit.arrays import Ints
from kinsplit.names import matching
from kinsplit.reading import parquet
from kinsplit.reading.numerals import Look
from kinsplit.reading.parquet import Batch
from kinsplit.runtime.exchange import Parcel

_BLOCK_ROWS = (2**15, 2**19, 2**20)
_MANY_BLOCKS = 4096
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def overlaps(starts: Ints, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """(part, first, end) for positions `start` to `stop`, in parts that begin at `starts`."""
    for part in range(np.searchsorted(starts, start, "right") - 1, np.searchsorted(starts, stop)):
        low, high = int(starts[part]), int(starts[part + 1])
        yield part, max(start, low) - low, min(stop, high) - low


def partitions(url: str) -> dict[str, str | None]:
    """The columns that folders such as `site=north` give a shard."""
    found = ((unquote(a), unquote(b)) for a, b in re.findall(r"/([^/=]+)=([^/]*)(?=/)", url))
    return {name: None if value in ("", _HIVE_NULL) else value for name, value in found}


def in_folders(url: str, name: str) -> list[str | None]:
    """A partition column's value for the shard, or nothing."""
    own = partitions(url) if "=" in url else {}
    return [list(own.values())[n] for n in matching(name, list(own))]


class Piece(NamedTuple):
    """Rows `start` to `stop` of a shard."""

    name: str
    url: str
    start: int
    stop: int
    #: Where the rows of a text shard were copied to. Before that, its first few.
    copies: Sequence[Parcel | Batch] | None = None

    def read(self, names: Sequence[str], batch_rows: int) -> Iterator[Batch]:
        """The named columns. One that the shard lacks is null."""
        for rows, columns in self._stored(names, batch_rows):
            for name in {*names} - columns.keys():
                columns[name] = pa.repeat(pa.scalar([None, *in_folders(self.url, name)][-1]), rows)
            yield Batch(rows, columns)

    def _stored(self, names: Sequence[str], batch_rows: int) -> Iterator[Batch]:
        whole = [Parcel(self.url, self.start, self.stop)]
        for part in whole if self.copies is None else self.copies:
            if isinstance(part, Batch):
                yield part
            elif names:
                yield from parquet.read_batches(part.url, names, *part[1:], batch_rows)
            else:
                yield Batch(part.stop - part.start, {})


class Shard(NamedTuple):
    name: str
    url: str
    #: Rows at which reading can begin cheaply, far apart, from 0 to the number of rows.
    cuts: list[int]
    #: With its partition columns.
    schema: pa.Schema
    #: For a text shard: the job's columns, and the copy that begins at each cut.
    looks: Mapping[str, Look] | None = None
    copies: Sequence[str] = ()
    #: For a text shard that is not copied yet.
    sample: Batch | None = None

    @property
    def rows(self) -> int:
        return self.cuts[-1]

    def piece(self, start: int, stop: int) -> Piece:
        copies: list[Parcel | Batch] | None = None
        if self.copies:
            spans = overlaps(np.array(self.cuts), start, stop)
            copies = [Parcel(self.copies[n], first, end) for n, first, end in spans]
        elif self.looks is not None:
            copies = [self.sample] if self.sample else []
        return Piece(self.name, self.url, start, stop, copies)


class Block(NamedTuple):
    number: int
    start: int
    stop: int
    pieces: list[Piece]

    @property
    def positions(self) -> Ints:
        return np.arange(self.start, self.stop)


def usual_block_rows(rows: int) -> int:
    """More blocks keep more workers busy, and each costs a task in every step. 1M rows get 8."""
    blocks = 2 * math.ceil(math.sqrt(rows) / 250)
    least, usual_most, most = _BLOCK_ROWS
    # The largest blocks need workers of over 1 GiB, so only the largest corpora get them.
    return int(np.clip(-(-rows // blocks), least, np.clip(rows // _MANY_BLOCKS, usual_most, most)))


@dataclass(frozen=True)
class Table:
    """The metadata, a side table or the files of ids and vectors. Every shard has rows."""

    shards: list[Shard]
    block_rows: int

    @cached_property
    def starts(self) -> Ints:
        """Each shard's first position, then the number of rows."""
        return np.cumsum([0] + [shard.rows for shard in self.shards])

    @property
    def rows(self) -> int:
        return int(self.starts[-1])

    @cached_property
    def schemas(self) -> dict[pa.Schema, Shard]:
        """The first shard with each schema. Equal schemas are one object."""
        firsts = {id(shard.schema): shard for shard in reversed(self.shards)}
        order = dict.fromkeys(id(shard.schema) for shard in self.shards)
        return {firsts[key].schema: firsts[key] for key in order}

    @cached_property
    def blocks(self) -> list[Block]:
        return self._blocks([*range(0, self.rows, self.block_rows), self.rows])

    @cached_property
    def runs(self) -> list[Block]:
        """Blocks that begin at cuts where they can, so that no row is decoded in vain."""
        bounds = [0]
        for shard, start in zip(self.shards, self.starts.tolist(), strict=False):
            for cut in shard.cuts[1:]:
                while start + cut - bounds[-1] > 2 * _BLOCK_ROWS[-1]:
                    bounds.append(bounds[-1] + _BLOCK_ROWS[-1])
                if start + cut - bounds[-1] >= self.block_rows or start + cut == self.rows:
                    bounds.append(start + cut)
        return self._blocks(bounds)

    def span(self, start: int, stop: int, number: int = 0) -> Block:
        spans = overlaps(self.starts, start, stop)
        return Block(number, start, stop, [self.shards[n].piece(a, b) for n, a, b in spans])

    def _blocks(self, bounds: Sequence[int]) -> list[Block]:
        return [self.span(*own, number) for number, own in enumerate(pairwise(bounds))]

    def locate(self, position: int) -> tuple[Shard, int]:
        """The shard that holds a position, and the row there."""
        number, row, _ = next(overlaps(self.starts, position, position + 1))
        return self.shards[number], row

    def place(self, position: int) -> str:
        shard, row = self.locate(position)
        return f"{shard.url}, row {row}"
