"""The first half of a distributed join: which row of another table has each value of the corpus.

Only hashes are exchanged. A block asks once for each of its values, so one that most rows have
swamps no task.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from kinsplit.arrays import Ints, Records, find, first_equal, rank_within, records
from kinsplit.errors import InputError
from kinsplit.names import quoted
from kinsplit.reading import frames, values
from kinsplit.reading.canonical import DIFFERENCES, canonical_ids
from kinsplit.reading.frames import View
from kinsplit.reading.shards import Block, Table
from kinsplit.runtime import exchange, scratch
from kinsplit.runtime.exchange import BUCKET, Delivered, Exchange, Parcel, Spill, flatten
from kinsplit.runtime.tasks import Stage, Task

#: `like` is a hash of the value's canonical form, if near misses are looked for.
VALUE = np.dtype(
    [
        ("hash", np.uint64, 2),
        ("like", np.uint64),
        ("position", np.int64),
        ("is_ours", np.uint32),
        BUCKET,
    ]
)
#: `slot` is a block's start plus the index of a value among its different ones. For ids, which are
#: all different, that is the row's position. `theirs` is the position of the row that has it.
MATCH = np.dtype([("slot", np.int64), ("theirs", np.int64), BUCKET])
SLOT = np.dtype(np.int32)


class Side(NamedTuple):
    """One of the two tables, and the view of its join column."""

    table: Table
    view: View
    #: For each block, the files that earlier joins gave it.
    joined: Sequence[Sequence[str]] = ()


class Matches(NamedTuple):
    #: The `MATCH` records for each of their `runs`.
    by_run: Delivered
    #: For each of our blocks, each row's value as a `SLOT` within the block, or -1.
    slot_urls: list[str]
    #: Their rows that none of ours has the value of.
    unused_rows: int


def match(
    stage: Stage, ours: Side, theirs: Side, what: str, *, refuses_near_misses: bool = False
) -> Matches:
    """Raises `InputError` if they repeat a value, or have none of ours. `what` is their flag.

    A near miss is a value of ours that they have only in another spelling.
    """
    budget, runs = stage.budget, theirs.table.runs
    size = (ours.table.rows + theirs.table.rows) * VALUE.itemsize
    by_value = Exchange(VALUE, budget.parts(size), budget.fan_out)
    blocks = list(zip(ours.table.blocks, ours.joined, strict=True))
    route = _Route(by_value, refuses_near_misses)
    asked = stage.map("ask", _ask, [(block, ours.view, own, route) for block, own in blocks])
    offered = stage.map("offer", _offer, [(run, theirs.view, route) for run in runs])
    # Theirs go first, so that the first record of a value is theirs if any is.
    buckets = by_value.deliver(stage, "values", flatten([*offered, *(own for own, _ in asked)]))
    by_run, starts = Exchange(MATCH, len(runs), budget.fan_out), [run.start for run in runs]
    met = stage.map("meet", _meet, ((own, np.array(starts), by_run) for own in buckets))

    def their_value(position: int) -> str:
        return quoted(
            frames.spell_row(theirs.table.span(position, position + 1), theirs.view, (), 0)[0]
        )

    if repeat := next((own.repeat for own in met if own.repeat), None):
        raise InputError(
            f"{what}: the value {their_value(repeat[0])} of {theirs.view.columns[0].what} is in "
            f"both {', and '.join(map(theirs.table.place, repeat))}. Keep one row for each value."
        )
    if miss := min((own.near_miss for own in met if own.near_miss), default=None):
        number, slot = divmod(miss[0], ours.table.block_rows)
        row = int(np.argmax(scratch.read_array(asked[number][1], SLOT) == slot))
        [value] = frames.spell_row(blocks[number][0], ours.view, blocks[number][1], row)
        raise InputError(
            f"{what} lacks the value {quoted(value)} of {ours.view.columns[0].what}, and has "
            f"{their_value(miss[1])}, which differs only in {DIFFERENCES}. If they are the same, "
            "spell them alike, as --derive can. If not, pass --exact-keys."
        )
    if not (used := sum(own.used_rows for own in met)):
        [example] = frames.spell_row(blocks[0][0], ours.view, blocks[0][1], 0)
        raise InputError(
            f"{what}: no row matches. The corpus has values such as {example!r} in "
            f"{ours.view.columns[0].what}, and the table such as {their_value(0)}. "
            "Name columns that agree, or make one with --derive."
        )
    delivered = by_run.deliver(stage, "matches", flatten(own.spills for own in met))
    return Matches(delivered, [url for _, url in asked], theirs.table.rows - used)


class _Route(NamedTuple):
    to: Exchange
    is_by_canonical_form: bool

    def records(self, spellings: pa.Array, positions: Ints, *, is_ours: bool) -> Records:
        like = hashes = values.hash128(spellings)
        if self.is_by_canonical_form:
            like = values.hash128(canonical_ids(spellings))
        fields = {"hash": hashes, "like": like[:, 0], "bucket": like[:, 0] % self.to.buckets}
        return records(VALUE, position=positions, is_ours=is_ours, **fields)


def _ask(
    task: Task, block: Block, view: View, joined: Sequence[str], route: _Route
) -> tuple[list[Spill], str]:
    coded = frames.spelled(block, view, joined).dictionary_encode()
    scratch.write_array(task.url("slots"), coded.indices.fill_null(-1).to_numpy().astype(SLOT))
    slots = block.start + np.arange(len(coded.dictionary))
    sent = route.records(coded.dictionary, slots, is_ours=True)
    return route.to.send(task.url("values"), sent), task.url("slots")


def _offer(task: Task, run: Block, view: View, route: _Route) -> list[Spill]:
    spellings = frames.spelled(run, view)
    positions = run.positions[spellings.is_valid().to_numpy(zero_copy_only=False)]
    sent = route.records(spellings.drop_null(), positions, is_ours=False)
    # Two of a kind prove a repeat, and more could all land in one bucket.
    return route.to.send(task.url("values"), sent[rank_within(*sent["hash"].T) < 2])


class _Met(NamedTuple):
    spills: list[Spill]
    used_rows: int
    #: Two of their positions with one value, if there are any.
    repeat: list[int]
    #: The slot of a value that they lack, and the position of their other spelling of it.
    near_miss: list[int]


def _meet(task: Task, parcels: Sequence[Parcel], run_starts: Ints, by_run: Exchange) -> _Met:
    own = exchange.load(parcels, VALUE)
    first, is_ours = first_equal(*own["hash"].T), own["is_ours"].astype(bool)
    position = own["position"]
    for row in np.flatnonzero(~is_ours & (first != np.arange(len(own))))[:1]:
        return _Met([], 0, position[[first[row], row]].tolist(), [])
    found = is_ours & ~is_ours[first]
    lacking = np.flatnonzero(is_ours & ~found)
    alike, is_near = find(own["like"][~is_ours], own["like"][lacking])
    near_miss = [*position[lacking[is_near][:1]], *position[~is_ours][alike[is_near][:1]]]
    theirs = position[first[found]]
    bucket = np.searchsorted(run_starts, theirs, "right") - 1
    sent = records(MATCH, slot=position[found], theirs=theirs, bucket=bucket)
    return _Met(
        by_run.send(task.url("matches"), sent),
        len(np.unique(theirs)),
        [],
        list(map(int, near_miss)),
    )
