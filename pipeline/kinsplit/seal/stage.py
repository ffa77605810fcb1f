"""One round of the seal: compare the unsealed rows of held-out groups with every row, exactly."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kinsplit.arrays import Records, records
from kinsplit.assignment.rules import TRAIN, Assignment, Lot
from kinsplit.errors import BrokenPromiseError
from kinsplit.groups import forest
from kinsplit.groups.members import Grouped
from kinsplit.reading.vectors import Vectors
from kinsplit.runtime import exchange
from kinsplit.runtime.exchange import Parcel
from kinsplit.runtime.tasks import Stage, Task
from kinsplit.search import cosine, sketch, tiles
from kinsplit.search.fit import Fit

INDEX = np.dtype(np.int64)
#: A pair that the search missed, and the groups of its two rows.
_MISS = np.dtype([("u", np.int64), ("v", np.int64), ("link", forest.LINK)])
#: Corpus rows that are sketched at once.
_CHUNK_VALUES = 2**21


class Terms(NamedTuple):
    fit: Fit
    threshold: float
    #: The share of held-out rows to compare. Below 1, the seal is a sample.
    share: float


class Round(NamedTuple):
    #: For each block, the rows that this round sealed, as `INDEX`.
    sealed: list[list[Parcel]]
    #: Links that join the groups which the missed pairs join.
    missed: list[Parcel]
    pairs: int
    missed_pairs: int
    #: Sealed rows with a missed pair. Counted for a sample only.
    leaking_rows: int

    @property
    def rows(self) -> int:
        return sum(map(exchange.count, self.sealed))


class _Compared(NamedTuple):
    missed: list[Parcel]
    leaking: list[Parcel]
    pairs: int
    missed_pairs: int
    met_itself: int


def seal(
    stage: Stage,
    terms: Terms,
    assignment: Assignment,
    blocks: Sequence[tuple[Grouped, Vectors]],
    sealed: Sequence[list[Parcel]],
) -> Round:
    width = blocks[0][1].width
    query = np.dtype([("position", np.int64), ("group", np.int64), blocks[0][1].field])
    jobs = [(*b, done, assignment, terms, query) for b, done in zip(blocks, sealed, strict=True)]
    selected = stage.map("select", _select, jobs)
    queries = exchange.flatten(own for _, own in selected)
    count = exchange.count(queries)
    # A small corpus has too few blocks to keep the threads busy.
    least_batches = stage.budget.threads // min(stage.budget.threads, len(blocks))
    batch_rows = min(stage.budget.task_bytes // (4 * width), -(-count // least_batches))
    gathers = [(batch, query) for batch in exchange.batches(queries, batch_rows)]
    batches = stage.map("gather", _gather, gathers)
    compared = stage.map(
        "compare", _compare, [(*b, batch, query, terms) for batch in batches for b in blocks]
    )
    if sum(own.met_itself for own in compared) != count:
        raise BrokenPromiseError(
            "The seal did not find every held-out row equal to itself, so it proves nothing. "
            "Check that no shard changed during the run."
        )
    leaking = exchange.load(exchange.flatten(own.leaking for own in compared), INDEX)
    return Round(
        sealed=[rows for rows, _ in selected],
        missed=exchange.flatten(own.missed for own in compared),
        pairs=sum(own.pairs for own in compared) - count,
        missed_pairs=sum(own.missed_pairs for own in compared),
        leaking_rows=len(np.unique(leaking)),
    )


def _select(
    task: Task,
    block: Grouped,
    vectors: Vectors,
    sealed: Sequence[Parcel],
    assignment: Assignment,
    terms: Terms,
    query: np.dtype[Any],
) -> tuple[list[Parcel], list[Parcel]]:
    members = block.load()
    # A held-out group's excluded rows are sealed too: a chain through one would still be a leak.
    wanted = (assignment.judge(members).group_split != TRAIN) & ~members.bad
    wanted &= assignment.lots(members.tag, Lot.SEAL) < terms.share
    wanted[exchange.load(sealed, INDEX)] = False
    rows, queries = np.flatnonzero(wanted), []
    step = max(1, task.budget.task_bytes // query.itemsize)
    for start in range(0, len(rows), step):
        part = rows[start : start + step]
        position = block.source.block.start + part
        own = records(
            query, position=position, group=members.group[part], vector=vectors.take(part)
        )
        queries += exchange.put(task.url(start), own)
    return exchange.put(task.url("rows"), rows), queries


def _gather(task: Task, parcels: Sequence[Parcel], query: np.dtype[Any]) -> list[Parcel]:
    """One object for a batch, or every block would fetch a piece from every other."""
    return exchange.put(task.url("queries"), exchange.load(parcels, query))


def _compare(
    task: Task,
    block: Grouped,
    vectors: Vectors,
    batch: Sequence[Parcel],
    query: np.dtype[Any],
    terms: Terms,
) -> _Compared:
    members, queries = block.load(), exchange.load(batch, query)
    basis = terms.fit.basis(terms.fit.seal_sketch)
    left = sketch.sketched(queries["vector"], basis)
    missed, leaking = np.empty(0, _MISS), np.zeros(len(queries), bool)
    pairs = missed_pairs = met_itself = 0
    for start, stored in vectors.chunks(_CHUNK_VALUES // vectors.width):
        rows = start + np.flatnonzero(~members.bad[start : start + len(stored)])
        right = sketch.sketched(stored if len(rows) == len(stored) else stored[rows - start], basis)
        positions, groups = block.source.block.start + rows, members.group[rows]
        for a, b in tiles.pairs(left, right, terms.threshold):
            pairs += len(a)
            met_itself += int(np.sum(queries["position"][a] == positions[b]))
            apart = queries["group"][a] != groups[b]
            a, b = a[apart], b[apart]
            missed_pairs += len(a)
            leaking[a] = True
            kept = forest.spanning(queries["group"][a], groups[b])
            a, b = a[kept], b[kept]
            similarity = cosine.exact(left.stored, a, right.stored, b)
            links = forest.pair_links(queries["position"][a], positions[b], similarity)
            found = records(_MISS, u=queries["group"][a], v=groups[b], link=links)
            missed = _joined(missed, found) if len(a) else missed
    return _Compared(
        exchange.put(task.url("missed"), missed["link"]),
        exchange.put(task.url("leaking"), queries["position"][leaking & (terms.share < 1)]),
        pairs,
        missed_pairs,
        met_itself,
    )


def _joined(missed: Records, found: Records) -> Records:
    both = np.concatenate([missed, found])
    return both.take(forest.spanning(both["u"], both["v"]))
