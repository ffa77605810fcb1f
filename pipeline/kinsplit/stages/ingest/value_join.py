"""The first half of a distributed join: which row of another table has each value of the corpus.

Only hashes are shuffled. A partition probes once for each of its values, so one that most rows have
swamps no task.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from kinsplit.core.arrays import Ints, Records, find, first_equal, rank_within, records
from kinsplit.core.errors import InputError
from kinsplit.core.spelling import quoted
from kinsplit.engine import BUCKET, Executor, MapOutputs, Matches, Shuffle, Shuffled, Task, join
from kinsplit.stages.cost_model import PARQUET_READS, CostModel, Step
from kinsplit.storage import scratch
from kinsplit.tables import frames
from kinsplit.tables.columns import values
from kinsplit.tables.columns.canonical import DIFFERENCES, canonical_ids
from kinsplit.tables.columns.key_values import KeyForm
from kinsplit.tables.frames import View
from kinsplit.tables.shards import Partition, Table

#: `like` is a hash of the value's canonical form, if near misses are looked for.
_VALUE = np.dtype([("hash", np.uint64, 2), ("like", np.uint64), ("position", np.int64)])
#: `slot` is a partition's start plus the index of a value among its distinct ones. For ids, which
#: are all distinct, that is the row's position. `theirs` is the position of the row that has it.
MATCH = np.dtype([("slot", np.int64), ("theirs", np.int64), BUCKET])
SLOT = np.dtype(np.int32)


class Side(NamedTuple):
    """One of the two tables, and the view of its join column."""

    table: Table
    view: View
    #: For each partition, the files that earlier joins gave it.
    joined: Sequence[Sequence[str]] = ()


class RowMatches(NamedTuple):
    #: The `MATCH` records for each of their `runs`.
    by_run: Shuffled
    #: For each of our partitions, each row's value as a `SLOT` within the partition, or -1.
    slot_urls: list[str]
    #: How many of their rows have a value that none of ours has.
    unused_rows: int


def estimate(model: CostModel, name: str, theirs: Table) -> Step:
    """Add the steps of `match` and of the fetch that follows it to the model. Returns the fetch."""
    runs = len(theirs.runs)
    model.on_partitions(f"{name}/probe", 2, PARQUET_READS, 0.5e-6)
    model.add(f"{name}/build", runs, 1, PARQUET_READS, theirs.rows * 0.5e-6)
    outputs = model.by_hash(f"{name}/join", model.rows + theirs.rows).tasks
    to = Shuffle(MATCH, runs, model.budget.fan_out)
    return model.shuffle(f"{name}/fetch", to, min(model.rows, theirs.rows), outputs, 0)


def match(
    executor: Executor, ours: Side, theirs: Side, what: str, form: KeyForm = "exact"
) -> RowMatches:
    """Find the row of `theirs` that has each value of `ours`, byte for byte.

    Raises `InputError` if they repeat a value, or have none of ours. Unless `form` is "exact", it
    also raises for a near miss: a value of ours that they have only in another form with the same
    canonical form. `what` is their flag, for messages.
    """
    budget, runs, is_loose = executor.budget, theirs.table.runs, form != "exact"
    by_value = Shuffle.by_hash(budget, _VALUE, ours.table.rows + theirs.table.rows, "like")
    partitions = list(zip(ours.table.partitions, ours.joined, strict=True))
    jobs = [(*partition, ours.view, by_value, is_loose) for partition in partitions]
    outputs, slot_urls = zip(*executor.map("probe", _probe, jobs), strict=True)
    probe = by_value.read(executor, "probe", outputs)
    build = by_value.map(executor, "build", _build, [(run, theirs.view, is_loose) for run in runs])
    by_run = Shuffle(MATCH, len(runs), budget.fan_out)
    starts = np.array([run.start for run in runs])
    results = join(executor, "join", build, probe, _join_bucket, starts, by_run)
    outputs, used_rows, repeats, near_misses = zip(*results, strict=True)

    def our_value(number: int, row: int) -> str:
        return frames.row_text(partitions[number][0], ours.view, partitions[number][1], row)[0]

    def their_value(position: int) -> str:
        row = theirs.table.span(position, position + 1)
        return quoted(frames.row_text(row, theirs.view, (), 0)[0])

    if repeat := next(filter(None, repeats), None):
        raise InputError(
            f"{what}: the value {their_value(repeat[0])} of {theirs.view.columns[0].what} is in "
            f"both {', and '.join(map(theirs.table.place, repeat))}. Keep one row for each value."
        )
    if miss := min(filter(None, near_misses), default=None):
        number, slot = divmod(miss[0], ours.table.partition_rows)
        slots = scratch.read_array(slot_urls[number], SLOT)
        value = our_value(number, int(np.argmax(slots == slot)))
        raise InputError(
            f"{what} lacks the value {quoted(value)} of {ours.view.columns[0].what}, and has "
            f"{their_value(miss[1])}, which differs only in {DIFFERENCES}. If they are the same, "
            "write them the same way, for example with --derive. If not, pass --exact-keys."
        )
    if not sum(used_rows):
        raise InputError(
            f"{what}: no row matches. The corpus has values such as {our_value(0, 0)!r} in "
            f"{ours.view.columns[0].what}, and the table such as {their_value(0)}. "
            "Name columns that agree, or make one with --derive."
        )
    unused_rows = theirs.table.rows - sum(used_rows)
    return RowMatches(by_run.read(executor, "matches", outputs), list(slot_urls), unused_rows)


def _values(texts: pa.Array, positions: Ints, is_loose: bool) -> Records:
    hashes = values.hash128(texts)
    like = values.hash128(canonical_ids(texts)) if is_loose else hashes
    return records(_VALUE, position=positions, hash=hashes, like=like[:, 0])


def _probe(
    task: Task, partition: Partition, joined: Sequence[str], view: View, to: Shuffle, is_loose: bool
) -> tuple[MapOutputs, str]:
    coded = frames.read_bytes(partition, view, joined).dictionary_encode()
    url = task.put_array("slots", coded.indices.fill_null(-1).to_numpy().astype(SLOT))
    slots = partition.start + np.arange(len(coded.dictionary))
    return to.write(task, _values(coded.dictionary, slots, is_loose)), url


def _build(run: Partition, view: View, is_loose: bool) -> Records:
    texts = frames.read_bytes(run, view)
    built = _values(texts.drop_null(), run.positions[texts.is_valid().to_numpy(False)], is_loose)
    # Two copies of a value prove a repeat. Sending more could overload one bucket.
    return built[rank_within(*built["hash"].T) < 2]


def _join_bucket(
    task: Task, matches: Matches, run_starts: Ints, by_run: Shuffle
) -> tuple[MapOutputs, int, list[int], list[int]]:
    """Write one bucket's `MATCH` records, and count their rows that are used.

    The last two results are the first repeat and the first near miss, or empty. A repeat is two of
    their positions with one value. A near miss is the slot of a value that they lack, and the
    position at which they have it in another form.
    """
    build, first = matches.build, first_equal(*matches.build["hash"].T)
    for row in np.flatnonzero(first != np.arange(len(build)))[:1]:
        return [], 0, build["position"][[first[row], row]].tolist(), []
    lacking = matches.unmatched()
    alike, is_near = find(build["like"], lacking["like"])
    near_miss = [*lacking["position"][is_near][:1], *build["position"][alike[is_near][:1]]]
    theirs, ours = (side["position"] for side in matches.pairs())
    bucket = np.searchsorted(run_starts, theirs, "right") - 1
    outputs = by_run.write(task, records(MATCH, slot=ours, theirs=theirs, bucket=bucket))
    return outputs, len(np.unique(theirs)), [], list(map(int, near_miss))
