"""The manifest files: one for each block and split that has rows."""

from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from kinsplit.arrays import Array, Mask
from kinsplit.assignment.rules import EXCLUDED, REASONS, SPLITS, TEST, TRAIN, Assignment
from kinsplit.groups.members import Grouped, Members
from kinsplit.output import weights
from kinsplit.output.files import Staged, stage_file
from kinsplit.reading.times import UNDATED
from kinsplit.runtime import scratch, store
from kinsplit.runtime.tasks import Task

_REPEATING = [
    "split",
    "reason",
    "shard",
    "shard_a",
    "shard_b",
    "label",
    "key",
    "reference",
    "reference_shard",
    "coder",
]
_RANDOM = ("hash_low", "hash_high", "digest", "signature")


def as_parquet(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    codecs = {name: "none" if name in _RANDOM else "zstd" for name in table.column_names}
    pq.write_table(table, sink, compression=codecs, use_dictionary=_REPEATING)
    return bytes(sink.getvalue().to_pybytes())


class Private(NamedTuple):
    """A Parquet file that waits in the scratch, and its path in the vault."""

    path: str
    url: str
    rows: int

    def read(self) -> bytes:
        return bytes(scratch.read(self.url))

    def table(self) -> pa.Table:
        return from_parquet(self.read())


def from_parquet(data: bytes, columns: list[str] | None = None) -> pa.Table:
    return pq.ParquetFile(pa.BufferReader(data)).read(columns, use_threads=False)


def set_aside(
    task: Task, path: str, table: pa.Table, is_hidden: Mask
) -> tuple[pa.Table, list[Private]]:
    """The rows that may be published, and a file with the others if there are any."""
    if not is_hidden.any():
        return table, []
    scratch.write(url := task.url(path.replace("/", "-")), as_parquet(table.filter(is_hidden)))
    return table.filter(~is_hidden), [Private(path, url, int(is_hidden.sum()))]


def write_parquet(task: Task, output: str, path: str, table: pa.Table) -> Staged:
    return stage_file(task, output, path, as_parquet(table))


def describe_rows(block: Grouped, members: Members, values: pa.Table) -> dict[str, pa.Array]:
    """The columns after `reason`: all that the corpus itself decides, in position order."""
    pieces = block.source.block.pieces
    piece = np.repeat(np.arange(len(pieces)), [p.stop - p.start for p in pieces])
    columns = {
        "shard": pa.array([p.name for p in pieces], pa.large_string()).take(piece),
        "row": pa.array(np.concatenate([np.arange(p.start, p.stop) for p in pieces])),
    }
    if "label" in values.column_names:
        columns["label"] = values["label"]
    if block.source.timed:
        undated = members.time == UNDATED
        columns["time"] = pa.array(members.time.copy(), pa.timestamp("us", "UTC"), mask=undated)
    return columns


def placed(assignment: Assignment, has_vault: bool, rows: Members) -> tuple[Array, Mask]:
    """Each row's split, and whether its label is in the vault.

    Beside a piece of a giant, a row that pairs with a test row would give that one's label away.
    With time, so would an excluded row that a later run can roll forward into the test set.
    """
    split, group_split = assignment.judge(rows).split, assignment.group_splits(rows)
    is_hidden = (group_split == TEST) | (rows.near == TEST) | (rows.fixed == TEST)
    if has_vault and assignment.timed:
        may_be_late = (rows.time >= assignment.picks[0].window.start) | (rows.time == UNDATED)
        is_open = (group_split == TRAIN) & ~assignment.trains(rows)
        is_hidden |= (split == EXCLUDED) & may_be_late & is_open
    return split, is_hidden & has_vault


class Extras(NamedTuple):
    """The columns that only some jobs have."""

    has_train_only: bool
    has_vault: bool
    #: For weights: the label's column, and the URL of its classes' rows.
    weighing: tuple[int, str] | None


def rows_of(block: Grouped, assignment: Assignment, extras: Extras) -> tuple[pa.Table, Array, Mask]:
    """The block's rows with all their labels, then their splits, and which labels are hidden."""
    members, values = block.load(), block.source.files.load_values()
    split, reason, _ = assignment.judge(members)
    table = pa.table(
        {
            "id": values["id"],
            "split": pa.array(SPLITS).take(split),
            "group": members.group,
            "group_rows": members.group_rows,
            "reason": pa.array(REASONS).take(pa.array(reason, mask=reason < 0)),
            **describe_rows(block, members, values),
        }
    )
    if assignment.folds:
        folds = pa.array(assignment.fold_of(members), pa.int32(), mask=split != TRAIN)
        table = table.append_column("fold", folds)
    if extras.has_train_only:
        table = table.append_column("train_only", pa.array(members.train_only.copy()))
    if extras.weighing:
        column, url = extras.weighing
        classes = scratch.read_array(url, weights.CLASS)
        table = table.append_column("weight", weights.of_rows(members, split, column, classes))
    return table, *(placed(assignment, True, members) if extras.has_vault else (split, split < 0))


def write_block(
    task: Task, block: Grouped, assignment: Assignment, extras: Extras, output: str
) -> tuple[list[Staged], list[Private]]:
    table, split, is_hidden = rows_of(block, assignment, extras)
    number, split = block.source.block.number, split[~is_hidden]
    table, private = set_aside(task, f"part-{number:05}.parquet", table, is_hidden)

    def write(code: int) -> Staged:
        path = f"manifest/{SPLITS[code]}/part-{number:05}.parquet"
        return write_parquet(task, output, path, table.filter(split == code))

    # The first block writes empty files too, so that every folder can be opened.
    codes = [code for code in range(len(SPLITS)) if not number or (split == code).any()]
    return store.together(output, *(partial(write, code) for code in codes)), private
