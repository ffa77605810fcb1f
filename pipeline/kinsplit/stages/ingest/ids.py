"""The rows' ids as the build side of a join."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from kinsplit.core.arrays import Array, Records, records
from kinsplit.engine import Bucket, Executor, Ranges, Shuffle, Shuffled, Task
from kinsplit.stages.ingest.row_files import RowFiles
from kinsplit.stages.members import RowSource
from kinsplit.tables.columns import values
from kinsplit.tables.columns.canonical import canonical_ids
from kinsplit.tables.columns.key_values import KeyForm

#: A row on its way to its partition.
POSITION = np.dtype([("position", np.int64)])
#: The hash of a row's id.
HASHED = np.dtype([("hash", np.uint64, 2), ("position", np.int64)], align=True)


def id_hashes(ids: pa.Array, form: KeyForm = "exact") -> Array:
    """Hash ids that are given as bytes, to (rows, 2) words of 64 bits.

    Unless `form` is "exact", each id's canonical form is hashed in its place.
    """
    return values.hash128(ids if form == "exact" else canonical_ids(ids))


def ids_by_hash(
    executor: Executor, to: Shuffle, sources: Sequence[RowSource], form: KeyForm = "exact"
) -> Shuffled:
    """Shuffle a `HASHED` record for each row into buckets that are aligned with those of `to`."""
    return to.aligned(HASHED).map(
        executor, f"{form}/ids", _id_records, [(s, form) for s in sources]
    )


def _id_records(source: RowSource, form: KeyForm) -> Records:
    if form == "exact":
        hashes = source.files.load_hashes()
    else:
        hashes = id_hashes(values.as_bytes(source.files.load_values()["id"].combine_chunks()), form)
    return records(HASHED, hash=hashes, position=source.partition.positions)


def rows_by_partition(
    executor: Executor, positions: Shuffled, sources: Sequence[RowSource]
) -> list[Ranges]:
    """Turn records that were shuffled by position into a list of rows for each partition.

    Each list is stored as `INDEX`, ascends, and has no row twice.
    """
    return executor.map("rows", _rows, zip(sources, positions, strict=True))


def _rows(task: Task, source: RowSource, bucket: Bucket) -> Ranges:
    is_listed = np.zeros(source.stop - source.start, bool)
    for batch in bucket.stream(task):
        is_listed[batch["position"] - source.start] = True
    return task.put(np.flatnonzero(is_listed))


def first_id(task: Task, files: RowFiles) -> str:
    """Return a partition's first id as text, as an example for a message."""
    return values.as_strings(files.load_values()["id"][:1])[0]
