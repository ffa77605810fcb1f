"""One round of the seal: compare the unsealed rows of held-out groups with every row, exactly."""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from kinsplit.arrays import INDEX, Array, Ints, Mask, Records, records
from kinsplit.assignment.rules import EXCLUDED, TRAIN, Assignment, Lot
from kinsplit.errors import BrokenPromiseError
from kinsplit.groups import forest, merge
from kinsplit.groups.members import GROUP, Grouped, Members
from kinsplit.groups.merge import BRIDGE
from kinsplit.reading.vectors import SPAN_BYTES, Vectors
from kinsplit.runtime import exchange, store
from kinsplit.runtime.exchange import Parcel
from kinsplit.runtime.tasks import Budget, Stage, Task
from kinsplit.search import tiles
from kinsplit.search.fit import Fit
from kinsplit.search.tiles import Batch, Side


class Coded(NamedTuple):
    """A block's vectors, and the codes that the search stored for them."""

    vectors: Vectors
    codes: list[Parcel]


class Terms(NamedTuple):
    fit: Fit
    threshold: float
    #: The share of held-out rows to compare. Below 1, the seal is a sample.
    share: float
    #: The same for the rows of the folds.
    fold_share: float = 0
    #: If all other groups are sealed, this one is whole too.
    spared_group: int | None = None

    @property
    def is_sampled(self) -> bool:
        return self.share < 1 or 0 < self.fold_share < 1


class Sample(NamedTuple):
    rows: int
    #: Those with a missed pair.
    leaking_rows: int


class Round(NamedTuple):
    #: For each block, the rows that this round sealed, as `INDEX`.
    sealed: list[list[Parcel]]
    #: Links that join the groups which the missed pairs join.
    missed: list[Parcel]
    #: The same, as `BRIDGE`.
    bridges: list[Parcel]
    pairs: int
    missed_pairs: int
    #: Of the held-out rows and of the folds. They are counted only where the seal is a sample.
    samples: tuple[Sample, Sample]

    @property
    def rows(self) -> int:
        return sum(map(exchange.count, self.sealed))


class _Selected(NamedTuple):
    rows: list[Parcel]
    #: Of the rows that an earlier run has not proved, and of those that it has.
    queries: tuple[list[Parcel], list[Parcel]]
    #: The positions in the sample of the held-out rows, and in that of the folds.
    sampled: tuple[list[Parcel], list[Parcel]]


class _Compared(NamedTuple):
    missed: list[Parcel]
    bridges: list[Parcel]
    leaking: list[Parcel]
    pairs: int
    missed_pairs: int
    met_itself: int


def query_dtype(vectors: Vectors, fit: Fit, *more: Any) -> np.dtype[Any]:
    """A held-out row, as it is sent to every block, with any more fields."""
    fields = [vectors.field, fit.field, ("position", np.int64), ("of", GROUP), *more]
    return np.dtype(fields, align=True)


def batch_rows(budget: Budget, query: np.dtype[Any], count: int, blocks: int) -> int:
    """The held-out rows that one task compares with its block."""
    # A small corpus has too few blocks to keep the threads busy.
    least_batches = budget.threads // min(budget.threads, blocks)
    most = budget.task_bytes // (query.itemsize + 4 * query["vector"].shape[0])
    return max(1, min(most, -(-count // least_batches)))


def seal(
    stage: Stage,
    terms: Terms,
    assignment: Assignment,
    blocks: Sequence[tuple[Grouped, Coded]],
    sealed: Sequence[list[Parcel]],
) -> Round:
    vectors = blocks[0][1].vectors
    query = query_dtype(vectors, terms.fit)
    jobs = [(*b, done, assignment, terms) for b, done in zip(blocks, sealed, strict=True)]
    selected = stage.map("select", _select, jobs)
    count, gathers, kinds = 0, [], []
    for is_proved in (False, True):
        queries = exchange.flatten(own.queries[is_proved] for own in selected)
        count += 0 if is_proved else exchange.count(queries)
        most = batch_rows(stage.budget, query, exchange.count(queries), len(blocks))
        for batch in exchange.batches(queries, most):
            gathers.append((batch, query))
            kinds.append(is_proved)
    batches = list(zip(stage.map("gather", gather, gathers), kinds, strict=True))
    compared = stage.map(
        "compare", _compare, [(*b, *batch, query, terms) for batch in batches for b in blocks]
    )
    check_met(sum(own.met_itself for own in compared), count)
    leaking = exchange.load(exchange.flatten(own.leaking for own in compared), INDEX)

    def sample(kind: int) -> Sample:
        positions = exchange.load(exchange.flatten(own.sampled[kind] for own in selected), INDEX)
        return Sample(len(positions), int(np.isin(positions, leaking).sum()))

    return Round(
        sealed=[own.rows for own in selected],
        missed=exchange.flatten(own.missed for own in compared),
        bridges=exchange.flatten(own.bridges for own in compared),
        pairs=sum(own.pairs for own in compared) - count,
        missed_pairs=sum(own.missed_pairs for own in compared),
        samples=(sample(0), sample(1)),
    )


def check_met(met_itself: int, queries: int) -> None:
    if met_itself != queries:
        raise BrokenPromiseError(
            "The seal did not find every held-out row equal to itself, so it proves nothing. "
            "Check that no shard changed during the run."
        )


def _select(
    task: Task,
    block: Grouped,
    coded: Coded,
    sealed: Sequence[Parcel],
    assignment: Assignment,
    terms: Terms,
) -> _Selected:
    members = block.load()
    # A held-out group's excluded rows are sealed too: a chain through one would still be a leak.
    is_held = assignment.group_splits(members) != TRAIN
    in_folds = ~is_held & (members.group != terms.spared_group)
    if terms.is_sampled:
        # A bound speaks of the rows that the sets have, so only those are sampled.
        is_kept = assignment.judge(members).split != EXCLUDED
        is_held &= is_kept | (terms.share == 1)
        in_folds &= is_kept | (terms.fold_share == 1)
    shares = np.where(is_held, terms.share, in_folds * terms.fold_share) * ~members.bad
    shares[exchange.load(sealed, INDEX)] = 0
    rows = np.flatnonzero(shares)
    rows = rows[assignment.lots(members.tag[rows], Lot.SEAL) < shares[rows]]
    sample = rows[shares[rows] < 1]
    held, folded = (
        exchange.put(task.url(name), block.source.block.start + sample[mask[sample]])
        for name, mask in (("held-sample", is_held), ("fold-sample", in_folds))
    )
    queries: tuple[list[Parcel], list[Parcel]] = ([], [])
    for part, own in queries_of(task, block, members, coded, terms.fit, rows):
        for is_proved, kind in enumerate(queries):
            chosen = members.past["proved"][part] == is_proved
            kind += exchange.put(task.url(f"{part[0]}-{is_proved}"), own.compress(chosen))
    return _Selected(exchange.put(task.url("rows"), rows), queries, (held, folded))


def queries_of(
    task: Task, block: Grouped, members: Members, coded: Coded, fit: Fit, rows: Ints, **more: Array
) -> Iterator[tuple[Ints, Records]]:
    """Some rows of a block at a time, and their queries. `more` has a value for every row."""
    query = query_dtype(coded.vectors, fit, *((n, v.dtype, v.shape[1:]) for n, v in more.items()))
    step = max(1, task.budget.task_bytes // query.itemsize)
    for start in range(0, len(rows), step):
        part = rows[start : start + step]
        position, stored = block.source.block.start + part, coded.vectors.take(part)
        # Encoded afresh, a row meets itself only if the stored codes belong to these vectors.
        fields = {"of": members.groups(part), "code": fit.coder().encode(stored)[0]}
        fields |= {name: own[part] for name, own in more.items()}
        yield part, records(query, position=position, vector=stored, **fields)


def batched(
    stage: Stage, step: str, queries: Sequence[Parcel], query: np.dtype[Any], blocks: int
) -> list[list[Parcel]]:
    """The queries, in the batches that one task compares with its block."""
    most = batch_rows(stage.budget, query, exchange.count(queries), blocks)
    return stage.map(step, gather, [(own, query) for own in exchange.batches(queries, most)])


def gather(task: Task, parcels: Sequence[Parcel], query: np.dtype[Any]) -> list[Parcel]:
    """One object for a batch, or every block would fetch a piece from every other."""
    return exchange.put(task.url("queries"), exchange.load(parcels, query))


def pairs_with(
    task: Task, coded: Coded, terms: Terms, queries: Records, skipped: Mask, own: Ints
) -> Iterator[tuple[int, Iterator[Batch]]]:
    """For each chunk of a block: its first row, and every pair of its rows with the queries."""
    sieve = tiles.sieve(terms.fit.coder(), terms.threshold, terms.fit.seal_sketch)
    right = Side(queries["code"].copy(), np.arange(len(queries)), lambda: queries["vector"])
    for start, left in _chunks(task, coded, terms.fit, skipped, own):
        yield start, tiles.pairs(left, right, sieve)


def _chunks(
    task: Task, coded: Coded, fit: Fit, skipped: Mask, own: Ints
) -> Iterator[tuple[int, Side]]:
    """A block's other rows. A chunk's vectors are read only if its codes leave some doubt.

    They always do where one of the queries' `own` rows lies, so those are fetched with the codes.
    """
    vector_bytes = np.dtype([coded.vectors.field]).itemsize
    step = max(1, min(SPAN_BYTES, task.budget.task_bytes) // vector_bytes)
    if exchange.count(coded.codes) != len(skipped):
        raise BrokenPromiseError("The seal lacks the codes of some rows, so it proves nothing.")

    def load(chunk: tuple[int, list[Parcel]]) -> tuple[int, Side]:
        start, parcels = chunk
        stop = start + exchange.count(parcels)
        stored = cache(partial(coded.vectors.read, start, stop))
        read = partial(exchange.load, parcels, np.dtype([fit.field]))
        in_doubt = bool(np.any((start <= own) & (own < stop)))
        codes, *_ = store.together(task.prefix, read, *[stored] * in_doubt)
        rows = np.flatnonzero(~skipped[start:stop])
        return start, Side(codes["code"].take(rows, axis=0), rows, stored)

    parts = zip(range(0, len(skipped), step), exchange.batches(coded.codes, step), strict=True)
    wanted = ((start, own) for start, own in parts if not skipped[start : start + step].all())
    return store.ahead(task.prefix, load, wanted)


def bridges(
    block: Grouped, members: Members, queries: Records, start: int, found: Batch, chosen: Ints
) -> Records:
    """`BRIDGE` records for some pairs of a batch from `pairs_with`."""
    rows, b = start + found.a[chosen], found.b[chosen]
    positions = block.source.block.start + rows
    links = forest.pair_links(queries["position"][b], positions, found.similarity[chosen])
    return records(BRIDGE, u=queries["of"][b], v=members.groups(rows), link=links)


def _compare(
    task: Task,
    block: Grouped,
    coded: Coded,
    batch: Sequence[Parcel],
    is_proved: bool,
    query: np.dtype[Any],
    terms: Terms,
) -> _Compared:
    members, queries = store.together(task.prefix, block.load, partial(exchange.load, batch, query))
    missed, leaking = np.empty(0, BRIDGE), np.zeros(len(queries), bool)
    pairs = missed_pairs = met_itself = 0
    own, skipped = queries["position"] - block.source.block.start, members.bad
    if is_proved:
        # An earlier run has compared these with all rows that are not fresh, themselves too.
        own, skipped = own[:0], skipped | ~members.past["fresh"]
    for start, batches in pairs_with(task, coded, terms, queries, skipped, own):
        for found in batches:
            positions = block.source.block.start + start + found.a
            groups, query_groups = members.group[start + found.a], queries["of"]["group"][found.b]
            pairs += len(groups)
            met_itself += int(np.sum(queries["position"][found.b] == positions))
            # Pairs between pieces join nothing: see `neighbours`.
            is_cut = members.group_cut[start + found.a] * queries["of"]["group_cut"][found.b] > 0
            apart = np.flatnonzero((groups != query_groups) & ~is_cut)
            if len(apart):
                missed_pairs += len(apart)
                leaking[found.b[apart]] = True
                new = bridges(block, members, queries, start, found, apart)
                missed = merge.spanning(np.concatenate([missed, new]))
    return _Compared(
        exchange.put(task.url("missed"), missed["link"]),
        exchange.put(task.url("bridges"), missed),
        exchange.put(task.url("leaking"), queries["position"][leaking & terms.is_sampled]),
        pairs,
        missed_pairs,
        met_itself,
    )
