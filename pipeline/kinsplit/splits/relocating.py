"""Finding a manifest's rows by id in a corpus that was rewritten, and sorting them to its order."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from kinsplit.core.arrays import Records, records
from kinsplit.core.errors import InputError
from kinsplit.engine import (
    Bucket,
    Executor,
    Matches,
    Shuffle,
    Shuffled,
    Task,
    join_into,
    table_shuffle,
)
from kinsplit.splits.corpus_join import Part, Rows, ids_in
from kinsplit.stages.ingest.ids import HASHED, id_hashes
from kinsplit.storage import scratch
from kinsplit.tables.columns import values
from kinsplit.tables.columns.definitions import Column

_IN_MANIFEST = [("file", np.uint32), ("row", np.uint32)]
#: A row of a manifest. The join fills in its position in the corpus, or `_REPEATED`.
_ROW = np.dtype([("hash", np.uint64, 2), ("position", np.int64), *_IN_MANIFEST], align=True)
_REPEATED = -1
_POSITION = "_position"


class MovedRows(NamedTuple):
    """A stored table of the manifest rows in one partition, with their new `shard` and `row`."""

    url: str
    partition: int

    def table(self) -> pa.Table:
        return scratch.read_table(self.url)


def index_ids(
    executor: Executor,
    parts: Sequence[Part],
    column: Column | None,
    where: Sequence[Column],
    rows: int,
) -> Shuffled:
    """Shuffle a `HASHED` record for each row of the corpus, by the hash of its id.

    The buckets leave room to be joined with a manifest of `rows` rows.
    """
    to = Shuffle.by_hash(executor.budget, HASHED, rows + parts[-1].partition.stop)
    return to.map(executor, "ids", _corpus_ids, [(part, column, where) for part in parts])


def relocate(
    executor: Executor, files: Sequence[Rows], parts: Sequence[Part], ids: Shuffled
) -> tuple[list[MovedRows], int]:
    """Find the manifest files' rows in the corpus. `ids` is what `index_ids` returns.

    Returns the rows that were found, by partition and in the corpus's order, and the number that
    are gone. Raises `InputError` if one of their ids is now in several rows.
    """
    budget, partition_rows = executor.budget, parts[0].partition.stop
    by_id = Shuffle(_ROW, len(ids), budget.fan_out, "hash")
    wanted = by_id.map(executor, "send", _manifest_ids, enumerate(files))
    by_file = Shuffle(_ROW, len(files), budget.fan_out, "file")
    found = join_into(by_file, executor, "join", ids, wanted, _with_positions)
    jobs = ((file, found[n], partition_rows) for n, file in enumerate(files) if found[n])
    moved = table_shuffle.into(budget, len(parts)).map(executor, "move", _framed_rows, jobs)
    filled = ((bucket, part) for bucket, part in zip(moved, parts, strict=True) if bucket)
    return executor.map("place", _place, filled), sum(map(len, wanted)) - sum(map(len, found))


def _corpus_ids(part: Part, column: Column | None, where: Sequence[Column]) -> Records:
    hashes = id_hashes(part.ids(column, where))
    return records(HASHED, hash=hashes, position=part.partition.positions)


def _manifest_ids(number: int, file: Rows) -> Records:
    hashes = id_hashes(ids_in(file.table()))
    return records(_ROW, hash=hashes, file=number, row=np.arange(len(hashes)))


def _with_positions(matches: Matches) -> Records:
    rows, wanted = matches.pairs()
    wanted["position"] = np.where(matches.are_ambiguous(), _REPEATED, rows["position"])
    return wanted


def _framed_rows(file: Rows, bucket: Bucket, partition_rows: int) -> Records:
    found = bucket.load()
    table, positions = file.table().take(found["row"].copy()), found["position"].copy()
    for n in np.flatnonzero(positions == _REPEATED)[:1].tolist():
        raise InputError(
            f"The id {values.as_strings(table['id'][n : n + 1])[0]!r} is now in several rows of "
            "the corpus. Remove the repeats, or name the right shards with --metadata."
        )
    table = table.append_column(_POSITION, pa.array(positions))
    return table_shuffle.framed(table, positions // partition_rows)


def _place(task: Task, bucket: Bucket, part: Part) -> MovedRows:
    table = pa.concat_tables(table_shuffle.load(bucket))
    table = table.take(np.argsort(table[_POSITION].to_numpy()))
    rows = table[_POSITION].to_numpy() - part.partition.start
    for name, column in zip(("shard", "row"), part.partition.places(), strict=True):
        table = table.set_column(table.column_names.index(name), name, column.take(rows))
    scratch.write_table(task.url("rows"), table.drop_columns(_POSITION))
    return MovedRows(task.url("rows"), part.partition.number)
