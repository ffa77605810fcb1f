"""The audit's seal: compare held-out rows with every row, exactly, and note their best partners."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kinsplit.config.inspections import Audit
from kinsplit.config.tuning import Tuning
from kinsplit.core.arrays import INDEX, Array, Mask, flatten, records, uniform
from kinsplit.core.schema import EXCLUDED, TRAIN
from kinsplit.engine import Bucket, Executor, Loop, Ranges, Task, stage
from kinsplit.pipelines.audit.given_sets import splits_of
from kinsplit.results.inspection_reports import Disagreements
from kinsplit.stages.bounds import is_held_out
from kinsplit.stages.components import merge
from kinsplit.stages.components.forest import BY_PAIR
from kinsplit.stages.components.grouping import Grouping
from kinsplit.stages.components.merge import CROSSING
from kinsplit.stages.members import Members, MemberSource, RowSource
from kinsplit.stages.neighbors.candidates import find_candidates
from kinsplit.stages.neighbors.search import Index, link_candidates
from kinsplit.stages.sampling.assignment import Salt
from kinsplit.stages.seal import seal_cost
from kinsplit.stages.seal.exact_scan import OF_GROUP, Scan, check_met
from kinsplit.stages.seal.fixed_point import Groups, Misses
from kinsplit.storage import scratch
from kinsplit.tables.corpus import Corpus

#: A row, and one that it is tied to. `key` and `similarity` are as in a link.
_TIE_FIELDS = [("position", np.int64), ("partner", np.int64), ("similarity", np.float64)]
TIE = np.dtype([*_TIE_FIELDS, ("key", np.int32), ("partner_split", np.int8)], align=True)


class SealOptions(NamedTuple):
    """Which rows the seal compares (a random `share` of them), and which labels it checks."""

    share: float
    seed: int
    #: The label's index among the class columns, if labels can disagree.
    label_column: int | None

    def is_sampled(self, rows: Members) -> Mask:
        return uniform(rows.row_hash, self.seed, Salt.SEAL) < self.share

    def labels(self, rows: Members) -> Array:
        """Return a hash of each row's label, or zero where there is none to compare."""
        column = self.label_column
        return np.zeros(len(rows.time), np.uint64) if column is None else rows.label_hashes(column)


class Comparison(NamedTuple):
    """What the audit's seal found."""

    #: With the groups that the missed pairs have joined.
    sources: list[MemberSource]
    group_sizes: dict[int, int]
    #: None without vectors.
    options: SealOptions | None = None
    #: `TIE` records: each held-out row's best partner in an earlier set, and one in its set.
    ties: Sequence[Ranges] = ()
    #: `LINK` records of pairs that the seal does not see.
    links: Sequence[Ranges] = ()
    #: None without vectors, or without a label that has classes.
    labels: Disagreements | None = None

    @property
    def is_sample(self) -> bool:
        return bool(self.options and self.options.share < 1)


class _Result(NamedTuple):
    ties: Ranges
    misses: Misses
    #: Numbers of pairs: with two labels, with different labels, and of a row with itself.
    labelled: int
    disagreeing: int
    self_pairs: int


@stage("seal", runs=["group", "outlook", "twins"])
def compare_sets(
    run: Loop,
    job: Audit,
    tuning: Tuning,
    corpus: Corpus,
    sources: list[RowSource],
    grouping: Grouping,
    held_out_rows: int,
    index: Index | None,
) -> Comparison:
    """Compare the held-out rows, or a sample, with every row, and join groups by missed pairs.

    It repeats until no pair leaves a group that has a held-out row and no train row. Without
    vectors, it compares nothing and returns the groups as they are.
    """
    groups, label = Groups(run, sources, grouping, False), corpus.bindings.label
    if index is None or job.threshold is None:
        return Comparison(groups.members, grouping.sizes)
    share = min(1, tuning.seal_sample_rows / held_out_rows) if job.seal == "sample" else 1
    label_column = job.label_column if label and label.kind != "number" else None
    options = SealOptions(share, job.seed, label_column)
    more = (OF_GROUP, ("split", np.int8), ("label", np.uint64))
    scan = Scan.of(index.fit, job.threshold, sources[0].vectors, *more)
    sealed, results = [Ranges() for _ in sources], list[_Result]()

    def seal() -> Misses:
        if seal_cost.may_be_refused(job, corpus.rows):
            seal_cost.check(job, run(_count_unsealed(groups.members, sealed)), corpus.rows)
        sealed[:], found = run(_seal_round(groups.members, sealed, scan, options))
        results.extend(found)
        return Misses.of([result.misses for result in found])

    groups.close(seal)
    # With a sample, the search's pairs stand in for those of the other held-out rows.
    links = [run(_pairs_in_train(groups.members, scan)), index.links if share < 1 else []]
    ties, labels = [result.ties for result in results], None
    if label_column is not None:
        pairs, disagreeing = sum(r.labelled for r in results), sum(r.disagreeing for r in results)
        labels = Disagreements(pairs=pairs, disagreeing=disagreeing)
    return Comparison(groups.members, groups.grouping.sizes, options, ties, links, labels)


@stage("seal")
def _seal_round(
    executor: Executor,
    sources: list[MemberSource],
    sealed: list[Ranges],
    scan: Scan,
    options: SealOptions,
) -> tuple[list[Ranges], list[_Result]]:
    """Seal the rows that need it. Returns each partition's sealed rows so far, and the finds."""
    jobs = [(*job, scan, options) for job in zip(sources, sealed, strict=True)]
    rows, queries = zip(*executor.map("select", _select, jobs), strict=True)
    found = flatten(scan.run(executor, flatten(queries), sources, _compare, options))
    check_met(sum(result.self_pairs for result in found), scratch.count(flatten(queries)))
    return [before + new for before, new in zip(sealed, rows, strict=True)], found


@stage("outlook")
def _count_unsealed(executor: Executor, sources: list[MemberSource], sealed: list[Ranges]) -> int:
    """Count the rows that the next round of an exact seal would compare."""
    return sum(executor.map("count", _count, zip(sources, sealed, strict=True)))


def _count(task: Task, source: MemberSource, sealed: Ranges) -> int:
    return int(_is_unsealed(source.load(), sealed).sum())


def _is_unsealed(members: Members, sealed: Ranges) -> Mask:
    # A chain to train may run through rows that are in no set, until the group has reached it.
    wanted = (is_held_out(splits_of(members)) | is_held_out(members.group_mark)) & ~members.bad
    wanted[scratch.load(sealed, INDEX)] = False
    return wanted


@stage("twins")
def _pairs_in_train(executor: Executor, sources: list[MemberSource], scan: Scan) -> Ranges:
    """Return a link for each train row that pairs with another train row.

    The first search's links cannot tell that, since they may join the two through another set.
    """
    if not any(only := executor.each("choose", _tied_in_train, sources)):
        return []
    terms = (executor, scan.fit, scan.threshold, sources)
    return link_candidates.work(*terms, find_candidates.work(*terms, only, []))


def _tied_in_train(task: Task, source: MemberSource) -> Ranges:
    rows = source.load()
    return task.put(np.flatnonzero((splits_of(rows) == TRAIN) & (rows.group_rows > 1)))


def _select(
    task: Task, source: MemberSource, sealed: Ranges, scan: Scan, options: SealOptions
) -> tuple[Ranges, Ranges]:
    members = source.load()
    rows = np.flatnonzero(_is_unsealed(members, sealed) & options.is_sampled(members))
    more = {"split": splits_of(members)[rows], "label": options.labels(members)[rows]}
    return task.put(rows), scan.write_queries(task, source, rows, of=members.groups(rows), **more)


def _compare(
    task: Task, source: MemberSource, batch: Bucket, scan: Scan, options: SealOptions
) -> _Result:
    """Compare a batch of queries with one partition."""
    members, queries = source.load(), batch.load()
    split, label = splits_of(members), options.labels(members)
    is_query = options.is_sampled(members) & is_held_out(split)
    query_rows, query_groups = queries["position"] - source.start, queries["of"]["group"].copy()
    query_splits, query_labels = queries["split"].copy(), queries["label"].copy()
    # For each query, two slots: its best partner in an earlier set, and in the same set.
    best, partner = np.zeros(2 * len(queries)), np.full(2 * len(queries), -1)
    missed, counts = np.empty(0, CROSSING), np.zeros(3, np.int64)
    for pairs in scan.pairs(task, source, queries, members.bad):
        rows, index, similarity = pairs
        is_other, is_held = rows != query_rows[index], query_splits[index] != EXCLUDED
        tied = np.flatnonzero(is_other & is_held & (split[rows] <= query_splits[index]))
        slots = 2 * index[tied] + (split[rows[tied]] == query_splits[index[tied]])
        _keep_best(best, partner, slots, similarity[tied], rows[tied])
        # A pair of two queries is found twice, and must be counted once.
        is_counted = is_held & ((rows < query_rows[index]) | ~is_query[rows])
        is_counted &= (split[rows] != EXCLUDED) & (label[rows] != 0) & (query_labels[index] != 0)
        differ = is_counted & (label[rows] != query_labels[index])
        counts += [is_counted.sum(), differ.sum(), np.sum(~is_other)]
        if (is_apart := members.group[rows] != query_groups[index]).any():
            new = pairs.crossings(source, members, queries, is_apart)
            missed = merge.spanning(np.concatenate([missed, new]))
    slots = np.flatnonzero(partner >= 0)
    ties = records(
        TIE, position=queries["position"][slots // 2], similarity=best[slots], key=BY_PAIR
    )
    ties["partner"], ties["partner_split"] = source.start + partner[slots], split[partner[slots]]
    return _Result(task.put(ties), Misses.put(task, missed), *counts.tolist())


def _keep_best(best: Array, partner: Array, slots: Array, similarity: Array, rows: Array) -> None:
    """Update each slot's `best` similarity and its `partner` row, in place.

    Of equally similar rows the first wins, however the pairs are batched.
    """
    before = best[slots]
    np.maximum.at(best, slots, similarity)
    partner[slots[best[slots] > before]] = np.iinfo(partner.dtype).max
    wins = similarity == best[slots]
    np.minimum.at(partner, slots[wins], rows[wins])
