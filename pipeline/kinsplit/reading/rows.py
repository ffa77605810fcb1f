"""The rows stage: read the metadata once, check the ids, and keep what later stages need."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kinsplit.arrays import Records, rank_within, records
from kinsplit.errors import InputError
from kinsplit.job import Job
from kinsplit.reading import columns, parquet, tags, values
from kinsplit.reading.corpus import Block, Corpus, Piece
from kinsplit.runtime import exchange, store
from kinsplit.runtime.exchange import BUCKET, Exchange, Parcel, Spill
from kinsplit.runtime.tasks import Stage, Task

#: The hash of a row's id, or of its value for key number `key`.
HASHED = np.dtype([("hash", np.uint64, 2), ("position", np.int64), ("key", np.int32), BUCKET])


def row_dtype(class_columns: int) -> np.dtype[Any]:
    """A row's tag and time, the hash of its class in each class column, and if it has a label."""
    return np.dtype(
        [
            ("tag", np.int64),
            ("time", np.int64),
            ("classes", np.uint64, (class_columns,)),
            ("labelled", bool),
        ]
    )


class RowFiles(NamedTuple):
    """One block's rows in the work folder."""

    prefix: str
    class_columns: int
    keys: list[Parcel]
    #: For each key, the rows that have a value.
    keyed_rows: list[int]
    #: (row of the block, tag) where a clash was settled.
    moved_tags: list[tuple[int, int]]

    def load(self) -> Records:
        rows = store.read_array(f"{self.prefix}.rows", row_dtype(self.class_columns))
        if self.moved_tags:
            rows = rows.copy()
            index, tag = zip(*self.moved_tags, strict=True)
            rows["tag"][list(index)] = tag
        return rows

    def load_values(self) -> pa.Table:
        """`id`, `label` if there is one, and the spelling of each class column as `class_N`."""
        return store.read_table(f"{self.prefix}.values")


class Scan(NamedTuple):
    """What a block's task needs to know of the job and the corpus."""

    job: Job
    id_type: pa.DataType
    label_type: pa.DataType | None
    mixed_columns: list[str]
    ids: Exchange


def read_rows(stage: Stage, job: Job, corpus: Corpus) -> list[RowFiles]:
    """Each block's files. Raises `InputError` on a missing or repeated id, or a bad time."""
    budget = stage.budget
    ids = Exchange(HASHED, budget.parts(corpus.rows * HASHED.itemsize), budget.fan_out)
    scan = Scan(job, corpus.id_type, corpus.label_type, corpus.mixed_columns, ids)
    scanned = stage.map("scan", _scan, [(block, scan) for block in corpus.blocks])
    files = [own for own, _ in scanned]
    buckets = ids.deliver(stage, "ids", exchange.flatten(spills for _, spills in scanned))
    for repeats, moved in stage.map("check-ids", _check_ids, [(own,) for own in buckets]):
        if repeats:
            raise _repeated_id(job, corpus, repeats[0])
        for position, tag in moved:
            block, row = divmod(position, corpus.block_rows)
            files[block].moved_tags.append((row, tag))
    return files


@contextmanager
def _naming(piece: Piece, column: str | None, remedy: str) -> Iterator[None]:
    try:
        yield
    except values.BadValueError as error:
        place = f"{piece.url}, row {piece.start + error.index}, column {column!r}"
        raise InputError(f"{place}: {error}. {remedy}.") from None


def _read_piece(piece: Piece, scan: Scan) -> pa.Table:
    """The piece's values, in types that are the same for every shard."""
    job = scan.job
    names = list(dict.fromkeys(name for _, name in columns.wanted(job)))
    raw = {}
    if names:
        batches = list(parquet.read_batches(piece.url, names, piece.start, piece.stop))
        raw = {name: pa.concat_arrays([values.plain(b[name]) for b in batches]) for name in names}
    for name in scan.mixed_columns:
        with _naming(piece, name, "Store the column in one type in all shards"):
            values.check_unrounded(raw[name])
    if job.positional_ids:
        numbers = pa.array(np.arange(piece.start, piece.stop)).cast(pa.string())
        ids = pc.binary_join_element_wise(piece.name, numbers, ":")
    else:
        ids = raw[job.id]
    spelled_ids = values.as_bytes(ids)
    if spelled_ids.null_count:
        row = piece.start + pc.index(spelled_ids.is_null(), True).as_py()
        raise InputError(
            f"{piece.url}, row {row}: the id {job.id!r} is empty. "
            "Fill it in, name another column with --id, or pass --positional-ids."
        )
    table = {"id": _convert(ids, spelled_ids, scan.id_type), "id_spelled": spelled_ids}
    for number, name in enumerate(job.class_columns):
        table[f"class_{number}"] = spelled = values.as_bytes(raw[name])
        if name == job.label:
            table["label"] = _convert(raw[name], spelled, scan.label_type)
    for number, key in enumerate(job.group_by):
        parts = [values.as_bytes(raw[name]) for name in columns.key_parts(key)]
        table[f"key_{number}"] = values.joined(parts)
    with _naming(piece, job.time, "Correct the time, or make it null"):
        table["time"] = values.as_microseconds(raw[job.time] if job.time else pa.nulls(len(ids)))
    return pa.table(table)


def _convert(raw: pa.Array, spelled: pa.Array, kind: pa.DataType) -> pa.Array:
    """The values in the corpus's type, null where they are missing."""
    if values.is_text(kind) or values.is_bytes(kind):
        return spelled.cast(kind)
    converted = raw.cast(kind, safe=False)
    return pc.if_else(spelled.is_valid(), converted, None) if spelled.null_count else converted


def _scan(task: Task, block: Block, scan: Scan) -> tuple[RowFiles, list[Spill]]:
    job = scan.job
    table = pa.concat_tables(_read_piece(piece, scan) for piece in block.pieces)

    def column(name: str) -> pa.Array:
        return table[name].combine_chunks()

    hashes = values.hash128(column("id_spelled"))
    rows = records(
        row_dtype(len(job.class_columns)),
        tag=tags.tags_of(hashes),
        time=table["time"].to_numpy(),
        labelled=table["label"].is_valid().to_numpy() if job.label else True,
    )
    class_names = [f"class_{number}" for number in range(len(job.class_columns))]
    for number, name in enumerate(class_names):
        coded = column(name).dictionary_encode(null_encoding="encode")
        # Adding the number keeps the equal values of two columns apart.
        class_hashes = values.hash128(coded.dictionary)[:, 0] + np.uint64(number)
        rows["classes"][:, number] = class_hashes[coded.indices.to_numpy()]
    store.write_array(task.url("rows"), rows)

    kept = table.select(["id", *(["label"] if job.label else []), *class_names])
    store.write_table(task.url("values"), kept)

    keys, keyed_rows = [], []
    for number in range(len(job.group_by)):
        spelled = column(f"key_{number}")
        positions = block.positions[spelled.is_valid().to_numpy(zero_copy_only=False)]
        keyed = records(
            HASHED, position=positions, hash=values.hash128(spelled.drop_null()), key=number
        )
        keys += exchange.put(task.url(f"key{number}"), keyed)
        keyed_rows.append(len(keyed))

    bucket = tags.bucket_of(hashes, scan.ids.buckets)
    sent = records(HASHED, position=block.positions, hash=hashes, bucket=bucket)
    # Two of a kind prove a repeat, and more could all land in one bucket.
    ordered = np.sort(hashes[:, 0])
    if (ordered[2:] == ordered[:-2]).any():
        sent = sent[rank_within(hashes[:, 0], hashes[:, 1]) < 2]
    files = RowFiles(task.prefix, len(class_names), keys, keyed_rows, [])
    return files, scan.ids.send(task.url("ids"), sent)


def _check_ids(
    task: Task, parcels: Sequence[Parcel]
) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
    return tags.settle(exchange.load(parcels, HASHED))


def _repeated_id(job: Job, corpus: Corpus, positions: tuple[int, int]) -> InputError:
    (first, first_row), (second, second_row) = map(corpus.locate, positions)
    [batch] = parquet.read_batches(first.url, [job.id], first_row, first_row + 1)
    return InputError(
        f"The id {batch[0][0].as_py()!r} is in both {first.url}, row {first_row}, and "
        f"{second.url}, row {second_row}. Remove the repeat, name a unique column with --id, or "
        "pass --positional-ids."
    )
