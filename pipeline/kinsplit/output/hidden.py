"""The public manifests of the rows that a vault hides.

A row's place tells its label wherever a corpus is partitioned or sorted by class. So these rows
lose their shard and row, and their file and their order in it follow from the hash of the id alone.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kinsplit.arrays import Array, scramble
from kinsplit.assignment.rules import SPLITS
from kinsplit.output import manifest
from kinsplit.output.check_ties import require
from kinsplit.output.files import Staged
from kinsplit.output.manifest import Private
from kinsplit.reading import values
from kinsplit.runtime import table_exchange
from kinsplit.runtime.exchange import Exchange, Parcel, Spill, flatten
from kinsplit.runtime.tasks import Stage, Task

#: What the name of each of these files has before its number.
PREFIX = "part-hidden-"
_SECRETS = ("label", "weight", "shard", "row")


def file_count(rows: int, block_rows: int) -> int:
    return max(1, -(-rows // block_rows))


def publish(stage: Stage, output: str, parts: Sequence[Private], block_rows: int) -> list[Staged]:
    """Raises `BrokenPromiseError` unless the files, as read back, have the rows and no secret."""
    if not parts:
        return []
    files = file_count(sum(part.rows for part in parts), block_rows)
    by_hash = Exchange(table_exchange.FRAME, files, stage.budget.fan_out)
    spills, sent = zip(*stage.map("hide", _send, [(part, by_hash) for part in parts]), strict=True)
    buckets = enumerate(by_hash.deliver(stage, "hidden", flatten(spills)))
    staged = flatten(stage.map("write-hidden", _write, [(*b, output) for b in buckets if b[1]]))
    found = stage.map("check-hidden", _check, [(file, output) for file in staged])
    require((sum(sent) - sum(found)) % 2**64 == 0, "the hidden rows' manifests lose or change one")
    return staged


def _id_hashes(table: pa.Table) -> Array:
    return values.hash128(values.as_bytes(table["id"].combine_chunks()))[:, 0]


def _checksum(table: pa.Table) -> int:
    """Of the ids with their splits and groups, in any order."""
    split = pc.index_in(table["split"], pa.array(SPLITS)).to_numpy()
    return int(
        scramble(_id_hashes(table) ^ scramble(table["group"].to_numpy() ^ split, 0), 0).sum()
    )


def _send(task: Task, part: Private, to: Exchange) -> tuple[list[Spill], int]:
    table = part.table()
    for number, field in enumerate(table.schema):
        if field.name in _SECRETS:
            table = table.set_column(number, field, pa.nulls(len(table), field.type))
    buckets = (_id_hashes(table) % np.uint64(to.buckets)).astype(np.int64)
    return table_exchange.send(to, task.url("rows"), table, buckets), _checksum(table)


def _write(task: Task, number: int, parcels: Sequence[Parcel], output: str) -> list[Staged]:
    table = pa.concat_tables(table_exchange.load(parcels))
    table = table.take(np.argsort(_id_hashes(table)))
    return [
        manifest.write_parquet(
            task,
            output,
            f"manifest/{split}/{PREFIX}{number:05}.parquet",
            table.filter(pc.equal(table["split"], split)),
        )
        for split in sorted(table["split"].unique().to_pylist())
    ]


def _check(task: Task, file: Staged, output: str) -> int:
    table, path = manifest.from_parquet(file.read(output)), file.file.path
    secrets = [table[name] for name in _SECRETS if name in table.column_names]
    require(all(column.null_count == len(table) for column in secrets), f"{path} shows a secret")
    require(
        table["split"].unique().to_pylist() == [path.split("/")[1]], f"{path} has another split"
    )
    hashes = _id_hashes(table)
    require((hashes[1:] >= hashes[:-1]).all(), f"{path} is not in the order of the ids' hashes")
    return _checksum(table)
