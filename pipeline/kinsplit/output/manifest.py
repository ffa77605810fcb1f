"""The manifest files: one for each block and split that has rows."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from kinsplit.assignment.rules import REASONS, SPLITS, Assignment
from kinsplit.groups.members import Grouped, Members
from kinsplit.reading.times import UNDATED
from kinsplit.runtime import store
from kinsplit.runtime.tasks import Task

_REPEATING = ["split", "reason", "shard", "shard_a", "shard_b", "label", "key"]


def write_parquet(url: str, table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd", use_dictionary=_REPEATING)
    data: bytes = sink.getvalue().to_pybytes()
    store.write(url, data)
    return data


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


def write_block(task: Task, block: Grouped, assignment: Assignment, output: str) -> list[str]:
    """The paths written, below the output."""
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
    number, paths = block.source.block.number, []
    for code, name in enumerate(SPLITS):
        # The first block writes empty files too, so that every folder can be opened.
        if not number or (split == code).any():
            paths.append(f"manifest/{name}/part-{number:05}.parquet")
            write_parquet(f"{output}/{paths[-1]}", table.filter(split == code))
    return paths
