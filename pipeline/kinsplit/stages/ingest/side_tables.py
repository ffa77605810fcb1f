"""The join stage: give every row of the corpus its columns of a side table."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from kinsplit.core.arrays import Records, find, flatten
from kinsplit.engine import Bucket, Executor, Task, stage, table_shuffle
from kinsplit.stages.cost_model import CostModel
from kinsplit.stages.ingest import value_join
from kinsplit.stages.ingest.value_join import SLOT, Side
from kinsplit.storage import scratch
from kinsplit.tables import frames
from kinsplit.tables.columns import column_types
from kinsplit.tables.corpus import Corpus
from kinsplit.tables.frames import View
from kinsplit.tables.shards import Partition

#: No column of a job has this name.
_SLOT = ""


class JoinResult(NamedTuple):
    #: For each partition, the side table's columns, with a row for each of the partition's.
    urls: list[str]
    matched_rows: int
    unused_rows: int
    #: The first row that has a value which the side table lacks, and how many have.
    lacking_position: int | None
    lacking_rows: int


def files_by_partition(corpus: Corpus, joins: Sequence[JoinResult]) -> list[list[str]]:
    """Return, for each partition, the URL of its file from each join."""
    return [[join.urls[partition.number] for join in joins] for partition in corpus.partitions]


def our_view(corpus: Corpus, number: int) -> View:
    """Return the view of the corpus's join column for side table `number`, counted from 1."""
    return View([corpus.bindings.joins[number - 1].ours], corpus.bindings.where_before(number))


def _estimate(model: CostModel, earlier: Sequence[JoinResult]) -> None:
    table = model.corpus.sides[len(earlier)]
    value_join.estimate(model, "join", table)
    model.by_position("join/place", min(model.rows, table.rows * model.partitions), 1, 0.1e-6)


@stage("join", _estimate)
def join_side_table(
    executor: Executor, corpus: Corpus, what: str, earlier: Sequence[JoinResult]
) -> JoinResult:
    """Left-join the first side table that is not among the `earlier` ones to the corpus.

    `what` is its flag and URL, for messages. Raises `InputError` as `value_join.match` does.
    """
    number = len(earlier) + 1
    join, table = corpus.bindings.joins[number - 1], corpus.sides[number - 1]
    ours = Side(corpus, our_view(corpus, number), files_by_partition(corpus, earlier))
    theirs = Side(table, View([join.theirs], table=number))
    # A row that silently lost its side columns would lose the keys among them.
    found = value_join.match(executor, ours, theirs, what, corpus.bindings.key_form)
    schema = pa.schema((c.name, column_types.common(c.what, c.kinds)) for c in join.fetched)
    jobs = (
        (run, View(join.fetched, table=number), schema, batch, corpus.partition_rows)
        for run, matches in zip(table.runs, found.by_run, strict=True)
        for batch in matches.batches(corpus.partition_rows)
    )
    to = table_shuffle.into(executor.budget, len(corpus.partitions))
    fetched = to.map(executor, "fetch", _fetch, jobs)
    places = zip(corpus.partitions, found.slot_urls, fetched, strict=True)
    placed = executor.map("place", _place, ((*job, schema) for job in places))
    urls, matched, lacking, counts = zip(*placed, strict=True)
    first = min(flatten(lacking), default=None)
    return JoinResult(list(urls), sum(matched), found.unused_rows, first, sum(counts))


def _fetch(
    run: Partition, view: View, schema: pa.Schema, batch: Bucket, partition_rows: int
) -> Records:
    matches, parts, start = batch.load(), [], run.start
    matches = matches.take(np.argsort(matches["theirs"], kind="stable"))
    for frame in frames.frames(run, view):
        wanted = matches[slice(*np.searchsorted(matches["theirs"], [start, start + frame.rows]))]
        fields, rows = zip(view.columns, schema, strict=True), wanted["theirs"] - start
        cells = {f.name: frame.in_type(column, f.type).take(rows) for column, f in fields}
        parts.append(pa.table(cells | {_SLOT: wanted["slot"].copy()}))
        start += frame.rows
    table = pa.concat_tables(parts).combine_chunks()
    return table_shuffle.framed(table, matches["slot"] // partition_rows)


def _place(
    task: Task, partition: Partition, slots_url: str, bucket: Bucket, schema: pa.Schema
) -> tuple[str, int, list[int], int]:
    """Store a partition's side columns in the order of its rows.

    Returns their URL, the number of rows that matched, the first row whose value the side table
    lacks (a list of one or none), and the number of such rows.
    """
    empty = schema.append(pa.field(_SLOT, pa.int64())).empty_table()
    table = pa.concat_tables([empty, *table_shuffle.load(bucket)]).combine_chunks()
    slots = scratch.read_array(slots_url, SLOT).astype(np.int64)
    index, is_found = find(table[_SLOT].to_numpy() - partition.start, slots)
    scratch.write_table(task.url("columns"), table.take(pa.array(index, mask=~is_found)))
    lacking = partition.positions[~is_found & (slots >= 0)]
    return task.url("columns"), int(is_found.sum()), lacking[:1].tolist(), len(lacking)
