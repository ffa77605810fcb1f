"""One round of the seal: compare the unsealed rows of held-out groups with every row, exactly."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kinsplit.core.arrays import INDEX, flatten
from kinsplit.core.schema import EXCLUDED, TRAIN
from kinsplit.engine import Bucket, Executor, Ranges, Task, stage
from kinsplit.stages.components import merge
from kinsplit.stages.components.merge import CROSSING
from kinsplit.stages.members import MemberSource
from kinsplit.stages.neighbors.fit import Fit
from kinsplit.stages.sampling.assignment import Assignment, Salt
from kinsplit.stages.sampling.placement import place
from kinsplit.stages.seal.exact_scan import OF_GROUP, Scan, check_met
from kinsplit.stages.seal.fixed_point import Misses
from kinsplit.storage import scratch, store


class Extent(NamedTuple):
    """Which rows a round compares with the corpus."""

    #: The share of the held-out rows, and of the folds' rows. Below 1, the seal is a sample.
    share: float
    fold_share: float
    #: A group that is left out. Once all others are sealed, no pair can leave it either.
    spared_group: int | None
    #: Groups of these sizes are sealed too, wherever they are.
    sizes_ahead: range = range(0)

    @property
    def is_sampled(self) -> bool:
        return self.share < 1 or 0 < self.fold_share < 1


class Sample(NamedTuple):
    rows: int
    #: Those with a missed pair.
    leaking_rows: int


class Round(NamedTuple):
    #: For each partition, the rows that this round sealed, as `INDEX`.
    sealed: list[Ranges]
    misses: Misses
    pairs: int
    missed_pairs: int
    #: Of the held-out rows and of the folds. They are counted only where the seal is a sample.
    samples: tuple[Sample, Sample]


class _Queries(NamedTuple):
    rows: Ranges
    #: Of the rows that an earlier run has not proved, and of those that it has.
    unproved: Ranges
    proved: Ranges
    #: The positions in the sample of the held-out rows, and in that of the folds.
    held_sample: Ranges
    fold_sample: Ranges


@stage("seal")
def seal_round(
    executor: Executor,
    sources: Sequence[MemberSource],
    sealed: Sequence[Ranges],
    assignment: Assignment,
    fit: Fit,
    threshold: float,
    extent: Extent,
) -> Round:
    """Compare the rows that are still unsealed with every row, and return the pairs between groups.

    The queries are the rows of held-out groups and of the folds, or the sample of them that
    `extent` asks for. `sealed` has each partition's rows that earlier rounds took. Raises
    `BrokenPromiseError` if a query does not pair with its own row.
    """
    scan = Scan.of(fit, threshold, sources[0].vectors, OF_GROUP)
    jobs = [(*job, assignment, scan, extent) for job in zip(sources, sealed, strict=True)]
    rows, *selected = zip(*executor.map("select", _select, jobs), strict=True)
    unproved, proved, held, folded = map(flatten, selected)
    found = scan.run(executor, unproved, sources, _compare, False, extent.is_sampled)
    found += scan.run(executor, proved, sources, _compare, True, extent.is_sampled, prefix="old/")
    results = flatten(found)
    pairs, missed_pairs, met_itself = (sum(r.counts[n] for r in results) for n in range(3))
    check_met(met_itself, scratch.count(unproved))
    leaking = scratch.load(flatten(result.leaking for result in results), INDEX)

    def sample(ranges: Ranges) -> Sample:
        positions = scratch.load(ranges, INDEX)
        return Sample(len(positions), int(np.isin(positions, leaking).sum()))

    misses = Misses.of([result.misses for result in results])
    return Round([*rows], misses, pairs - met_itself, missed_pairs, (sample(held), sample(folded)))


def _select(
    task: Task,
    source: MemberSource,
    sealed: Ranges,
    assignment: Assignment,
    scan: Scan,
    extent: Extent,
) -> _Queries:
    members = source.load()
    # A held-out group's excluded rows are sealed too: a chain through one would still be a leak.
    is_held = assignment.group_splits(members) != TRAIN
    in_folds = ~is_held & (members.group != extent.spared_group)
    if extent.is_sampled:
        # A bound speaks of the rows that the sets have, so only those are sampled.
        is_in_split = place(assignment, members).split != EXCLUDED
        is_held &= is_in_split | (extent.share == 1)
        in_folds &= is_in_split | (extent.fold_share == 1)
    shares = np.where(is_held, extent.share, np.where(in_folds, extent.fold_share, 0))
    ahead = extent.sizes_ahead
    shares[(members.group_rows >= ahead.start) & (members.group_rows < ahead.stop)] = 1
    shares[members.bad] = shares[scratch.load(sealed, INDEX)] = 0
    rows = np.flatnonzero(shares)
    if extent.is_sampled:
        rows = rows[assignment.random_keys(members.row_hash[rows], Salt.SEAL) < shares[rows]]
    sample, is_proved = rows[shares[rows] < 1], members.bounds["proved"][rows]
    kinds = (rows[~is_proved], rows[is_proved])
    queries = (scan.write_queries(task, source, kind, of=members.groups(kind)) for kind in kinds)
    samples = (task.put(source.start + sample[mask[sample]]) for mask in (is_held, in_folds))
    return _Queries(task.put(rows), *queries, *samples)


class _Result(NamedTuple):
    misses: Misses
    #: The positions of the queries with a missed pair.
    leaking: Ranges
    #: The pairs, those between two groups, and those of a row with itself.
    counts: list[int]


def _compare(
    task: Task, source: MemberSource, batch: Bucket, scan: Scan, is_proved: bool, is_sampled: bool
) -> _Result:
    members, queries = store.together(task.prefix, source.load, batch.load)
    missed, counts = np.empty(0, CROSSING), np.zeros(3, int)
    is_leaking = np.zeros(len(queries), bool)
    query_rows, groups = queries["position"] - source.start, queries["of"]
    # An earlier run has compared proved rows with all that are not fresh, themselves too.
    skipped = members.bad | ~members.bounds["fresh"] if is_proved else members.bad
    for pairs in scan.pairs(task, source, queries, skipped):
        rows, index = pairs.rows, pairs.queries
        # Pairs between pieces join nothing: see `giant_neighbors`.
        is_cut = members.group_cut[rows] * groups["group_cut"][index] > 0
        is_apart = (members.group[rows] != groups["group"][index]) & ~is_cut
        counts += [len(rows), is_apart.sum(), np.sum(query_rows[index] == rows)]
        if is_apart.any():
            is_leaking[index[is_apart]] = True
            new = pairs.crossings(source, members, queries, is_apart)
            missed = merge.spanning(np.concatenate([missed, new]))
    leaking = task.put(queries["position"][is_leaking & is_sampled])
    return _Result(Misses.put(task, missed), leaking, counts.tolist())
