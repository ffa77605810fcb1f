"""The screen stage: which held-out rows may pair with a training row whose vector is gone.

Only such a row's code is left, which can rule a pair out and never confirm one. So a row that it
does not rule out is a *suspect*, and is treated as if it had trained.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kinsplit.arrays import INDEX, records
from kinsplit.assignment.rules import EXCLUDED, TRAIN, Assignment, Lot
from kinsplit.groups.members import Grouped, Source
from kinsplit.groups.past import Mark
from kinsplit.kernel.scan import Limits
from kinsplit.reading.vectors import Vectors
from kinsplit.runtime import exchange
from kinsplit.runtime.exchange import BUCKET, Exchange, Parcel, Spill, flatten
from kinsplit.runtime.tasks import Stage, Task
from kinsplit.seal import stage as seal
from kinsplit.seal.stage import Coded, Terms
from kinsplit.search import codes, tiles
from kinsplit.search.fit import read_coder
from kinsplit.search.tiles import Sieve

_SUSPECT = np.dtype([("position", np.int64), BUCKET])


class Deleted(NamedTuple):
    """The codes of the vectors that have trained, and that their ids no longer have."""

    #: Records of `deleted_dtype`.
    codes: Sequence[Parcel] = ()
    #: The file of each coder that made one of them, by its number.
    coders: Sequence[tuple[int, str]] = ()


class Screened(NamedTuple):
    #: For each block, as `INDEX`: the rows that were compared, and the suspects among them.
    rows: list[list[Parcel]]
    suspects: list[list[Parcel]]

    def applied(self, source: Source) -> Source:
        number = source.block.number
        return source._replace(
            screened_rows=[*source.screened_rows, *self.rows[number]],
            suspect_rows=[*source.suspect_rows, *self.suspects[number]],
        )


def kept_length(width: int) -> int:
    """The most bytes of a code that the history keeps: a third of the width, and at least 128."""
    return min(codes.padded(width), max(codes.LENGTHS[0], codes.padded(width // 3)))


def deleted_dtype(width: int) -> np.dtype[Any]:
    """An id's hash, its vector's signature, a coder's number and the code, padded with zeros."""
    words = [("hash", np.uint64, 2), ("signature", np.uint64), ("coder", np.uint64)]
    return np.dtype([*words, ("code", np.int8, kept_length(width)), BUCKET], align=True)


def screen(
    stage: Stage,
    deleted: Deleted,
    terms: Terms,
    assignment: Assignment,
    blocks: Sequence[tuple[Grouped, Coded]],
    share_ahead: float,
) -> Screened:
    """Compare the held-out rows that are not clear, and a share of the groups that may follow."""
    vectors, budget = blocks[0][1].vectors, stage.budget
    jobs = [(block, coded.vectors, assignment, share_ahead) for block, coded in blocks]
    rows, queries = zip(*stage.map("select", _select, jobs), strict=True)
    most_codes = budget.task_bytes // (2 * deleted_dtype(vectors.width).itemsize)
    code_batches = list(exchange.batches(deleted.codes, most_codes))
    batches = seal.batched(stage, "gather", flatten(queries), _query(vectors), len(code_batches))
    to, block_rows = Exchange(_SUSPECT, len(blocks), budget.fan_out), blocks[0][0].source.block.stop
    comparisons = (
        (batch, deleted._replace(codes=part), vectors._replace(spans=[]), terms, block_rows, to)
        for batch in batches
        for part in code_batches
    )
    found = to.deliver(stage, "suspects", flatten(stage.map("compare", _compare, comparisons)))
    suspects = stage.map("unite", _unite, ((parcels, block_rows) for parcels in found))
    return Screened(list(rows), suspects)


def _query(vectors: Vectors) -> np.dtype[Any]:
    return np.dtype([vectors.field, ("position", np.int64)], align=True)


def _select(
    task: Task, block: Grouped, vectors: Vectors, assignment: Assignment, share_ahead: float
) -> tuple[list[Parcel], list[Parcel]]:
    members = block.load()
    # A group that is drawn now must be clear as a whole. A doubt about an excluded row that has
    # joined a standing or fixed group is no reason to retire that group.
    is_drawn = (members.group_mark > Mark.TEST.value) & (members.group_fixed == TRAIN)
    is_kept = assignment.judge(members).split != EXCLUDED
    wanted = (assignment.group_splits(members) != TRAIN) & (is_kept | is_drawn)
    may_follow = assignment.drawable(members, "validation")
    wanted |= may_follow & (assignment.lots(members.group, Lot.SEAL) < share_ahead)
    rows, query = np.flatnonzero(wanted & ~members.past["clear"] & ~members.bad), _query(vectors)
    queries, step = [], max(1, task.budget.task_bytes // query.itemsize)
    for start in range(0, len(rows), step):
        part = rows[start : start + step]
        sent = records(query, position=block.source.block.start + part, vector=vectors.take(part))
        queries += exchange.put(task.url(start), sent)
    return exchange.put(task.url("rows"), rows), queries


def _compare(
    task: Task,
    batch: Sequence[Parcel],
    deleted: Deleted,
    vectors: Vectors,
    terms: Terms,
    block_rows: int,
    to: Exchange,
) -> list[Spill]:
    queries, urls = exchange.load(batch, _query(vectors)), dict(deleted.coders)
    kept = exchange.load(deleted.codes, deleted_dtype(vectors.width))
    is_suspect = np.zeros(len(queries), bool)
    for number in np.unique(kept["coder"]).tolist():
        coder = read_coder(urls[number])
        used = min(coder.length, kept_length(vectors.width))
        sketch = min(terms.fit.seal_sketch or used, used)
        limits = Limits(*(coder.limit(terms.threshold, length) for length in (sketch, used)))
        ours = np.ascontiguousarray(coder.encode(queries["vector"])[0][:, :used])
        theirs = np.ascontiguousarray(kept["code"][kept["coder"] == number, :used])
        is_suspect |= tiles.may_pair(ours, theirs, Sieve(terms.threshold, sketch, limits))
    position = queries["position"][is_suspect]
    sent = records(_SUSPECT, position=position, bucket=position // block_rows)
    return to.send(task.url("suspects"), sent)


def _unite(task: Task, parcels: Sequence[Parcel], block_rows: int) -> list[Parcel]:
    rows = np.empty(0, INDEX)
    for found in exchange.stream(task, parcels, _SUSPECT):
        rows = np.union1d(rows, found["position"] % block_rows)
    return exchange.put(task.url("rows"), rows)
