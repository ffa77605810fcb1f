"""Finding a manifest's rows by id in a corpus that was rewritten, and sorting them to its order."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from kinsplit.arrays import find_hashes, first_equal, records
from kinsplit.errors import InputError
from kinsplit.reading import values
from kinsplit.reading.columns import Column
from kinsplit.reading.rows import HASHED
from kinsplit.runtime import exchange, scratch, table_exchange
from kinsplit.runtime.exchange import Delivered, Exchange, Parcel, Spill, flatten
from kinsplit.runtime.tasks import Stage, Task
from kinsplit.using.joins import Part, Rows, ids_in

#: What a row of a manifest takes in memory, with its id's hash and position.
_ROW_BYTES = 256
_POSITION = "_position"


class Moved(NamedTuple):
    """The rows that one block now has, with their `shard` and `row` as they are now."""

    url: str
    block: int

    def table(self) -> pa.Table:
        return scratch.read_table(self.url)


def index_ids(
    stage: Stage, parts: Sequence[Part], column: Column | None, where: Sequence[Column], rows: int
) -> Delivered:
    """A `HASHED` record for each row of the corpus, in buckets that fit a manifest of `rows`."""
    size = max(rows, parts[-1].block.stop) * _ROW_BYTES
    to = Exchange(HASHED, stage.budget.parts(size), stage.budget.fan_out)
    sent = stage.map("ids", _send_ids, [(part, column, where, to) for part in parts])
    return to.deliver(stage, "ids", flatten(sent))


def relocate(
    stage: Stage, files: Sequence[Rows], parts: Sequence[Part], ids: Delivered
) -> tuple[list[Moved], int]:
    """Also returns how many rows are gone. Raises `InputError` if an id is now in two rows."""
    by_id, by_block = (
        Exchange(table_exchange.FRAME, len(buckets), stage.budget.fan_out)
        for buckets in (ids, parts)
    )
    sent = flatten(stage.map("send", _send_rows, [(file, by_id) for file in files]))
    buckets = zip(by_id.deliver(stage, "rows", sent), ids, strict=True)
    jobs = ((rows, hashed, parts[0].block.stop, by_block) for rows, hashed in buckets if rows)
    met = stage.map("meet", _meet, jobs)
    found = by_block.deliver(stage, "found", flatten(spills for spills, _ in met))
    blocks = ((rows, part) for rows, part in zip(found, parts, strict=True) if rows)
    return stage.map("place", _place, blocks), sum(gone for _, gone in met)


def _send_ids(
    task: Task, part: Part, column: Column | None, where: Sequence[Column], to: Exchange
) -> list[Spill]:
    hashes, positions = values.hash128(part.ids(column, where)), part.block.positions
    sent = records(HASHED, hash=hashes, position=positions, bucket=hashes[:, 0] % to.buckets)
    return to.send(task.url("ids"), sent)


def _send_rows(task: Task, file: Rows, to: Exchange) -> list[Spill]:
    if not len(table := file.table()):
        return []
    buckets = values.hash128(ids_in(table))[:, 0] % np.uint64(to.buckets)
    return table_exchange.send(to, task.url("rows"), table, buckets.astype(np.int64))


def _meet(
    task: Task, rows: Sequence[Parcel], ids: Sequence[Parcel], block_rows: int, to: Exchange
) -> tuple[list[Spill], int]:
    table, corpus = pa.concat_tables(table_exchange.load(rows)), exchange.load(ids, HASHED)
    index, is_there = find_hashes(corpus["hash"], values.hash128(ids_in(table)))
    if not is_there.any():
        return [], len(table)
    table, index = table.filter(is_there), index[is_there]
    for n in np.flatnonzero(np.bincount(first_equal(*corpus["hash"].T))[index] > 1)[:1].tolist():
        raise InputError(
            f"The id {values.spell(table['id'][n : n + 1])[0]!r} is now in several rows of the "
            "corpus. Remove the repeats, or name the right shards with --metadata."
        )
    positions = corpus["position"][index]
    table = table.append_column(_POSITION, pa.array(positions))
    sent = table_exchange.send(to, task.url("rows"), table, positions // block_rows)
    return sent, int(np.sum(~is_there))


def _place(task: Task, parcels: Sequence[Parcel], part: Part) -> Moved:
    table = pa.concat_tables(table_exchange.load(parcels))
    table = table.take(np.argsort(table[_POSITION].to_numpy()))
    rows = table[_POSITION].to_numpy() - part.block.start
    for name, column in zip(("shard", "row"), part.places(), strict=True):
        table = table.set_column(table.column_names.index(name), name, column.take(rows))
    scratch.write_table(task.url("rows"), table.drop_columns(_POSITION))
    return Moved(task.url("rows"), part.block.number)
