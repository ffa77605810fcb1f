"""Cross-validation folds: train's groups in even, stratified parts, or in even spans of time."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array, diags_array, hstack

from kinsplit.core.arrays import Floats, Ints, Records, hash64, records
from kinsplit.core.schema import TRAIN
from kinsplit.stages.bounds import NO_FOLD
from kinsplit.stages.members import MemberSource
from kinsplit.stages.sampling import draw, pool, quotas
from kinsplit.stages.sampling.assignment import Assignment, Folds, Salt, fold_starts, write_groups
from kinsplit.stages.sampling.class_counts import Shares
from kinsplit.stages.sampling.draw import Goal
from kinsplit.stages.sampling.placement import place
from kinsplit.stages.sampling.pool import Pool
from kinsplit.stages.sampling.selecting import Selector
from kinsplit.stages.sampling.sizing import SizeTarget
from kinsplit.tables.columns.times import UNDATED

#: A group with more than this share of a fold is placed by itself, before the others are drawn.
_LARGE_SHARE = 0.05
#: How much more an uneven size costs than an uneven column of classes.
_SIZE_WEIGHT = 3
_MAX_PASSES = 20
_DATED = np.dtype([("start", np.int64), ("time", np.int64)])


def plan(selector: Selector, rules: Assignment, cutoffs: Sequence[int]) -> Folds:
    """Divide the groups that `rules` leaves in train among `--folds` folds.

    With time, the folds are spans of time: those of `cutoffs`, if an earlier split's stay. Without,
    most groups of a large corpus get a random fold. The large groups and a sample of the others are
    then placed so that the folds' sizes and classes come out even.
    """
    count, executor, shares = selector.job.folds or 0, selector.executor, selector.shares
    rows = max(1, selector.labelled_rows - rules.held_out_rows)
    below = shares.rows_in(selector.tuning.pool_rows // 4) / rows
    if rules.is_timed:
        if not cutoffs:
            jobs = [(source, rules, below) for source in selector.sources]
            sample = executor.tree_reduce("times", _dated, jobs, np.concatenate)
            cutoffs = _even_spans(sample, count, rules.gap)
        return Folds(count, cutoffs)
    large = int(_LARGE_SHARE * rows / count)
    request = (replace(rules, folds=Folds(count)), shares.columns, below, large)
    gathers = [(source, *request) for source in selector.sources]
    entries = executor.tree_reduce("folds", _gather, gathers, pool.combine_entries)
    groups, folds = _place(entries, shares, count, large, rules.seed)
    placed = write_groups(executor, groups[np.argsort(folds, kind="stable")])
    return Folds(count, (), placed, np.cumsum(np.bincount(folds, None, count)).tolist())


def _gather(
    source: MemberSource, rules: Assignment, columns: int, below: float, large: int
) -> Records:
    """Return entries for the groups to place. The others are summed, fold k as group -1 - k."""
    rows = source.load()
    index = np.flatnonzero((place(rules, rows).split == TRAIN) & rows.counted)
    is_placed = (rules.random_keys(rows.group, Salt.POOL) < below) | (rows.group_counted > large)
    is_placed &= rows.group_fold == NO_FOLD
    group = np.where(is_placed, rows.group, -1 - rules.fold_of(rows))
    return pool.entries_of(rows, index, columns, group[index])


def _place(
    entries: Records, shares: Shares, count: int, large: int, seed: int
) -> tuple[Ints, Ints]:
    """Return the groups among the entries, and the fold of each."""
    is_sum = entries["group"] < 0
    sums = entries[is_sum]
    sums["group"] = -1 - sums["group"]
    groups, summed = draw.as_pool(entries[~is_sum], shares), draw.as_pool(sums[::-1], shares)
    filled = _fold_counts(summed, summed.group, count)
    folds, is_large = np.full(len(groups.group), count - 1), groups.rows > large
    order = np.flatnonzero(is_large)
    order = order[np.lexsort((hash64(groups.group[order], seed), -groups.rows[order]))]
    weights = 1 / np.maximum(filled.sum(axis=0) + _counts(groups).sum(axis=0), 1)
    weights[-1] *= _SIZE_WEIGHT * max(1, shares.share.sum())
    folds[order] = _evenly(_counts(groups.take(order)), filled, weights)
    filled = filled + _fold_counts(groups.take(order), folds[order], count)

    # Each fold but the last is then drawn from the small groups, as a held-out set is.
    left, filled_rows = np.flatnonzero(~is_large), filled[:, [-1]].toarray()[:, 0]
    for fold in range(count - 1):
        rest, in_fold = groups.take(left), filled[[fold]].toarray()[0]
        remaining = filled[fold:].sum(axis=0) + _counts(rest).sum(axis=0)
        even, rows = np.ones(count - fold), int(remaining[-1])
        target = round(quotas.fill_above(even, filled_rows[fold:], even * rows, rows)[0])
        # What earlier folds lack or exceed of a class is shared among the later ones.
        aimed = shares._replace(share=np.maximum(remaining[:-1], 1e-9) / max(1, rows))
        rest = rest._replace(bulk_rows=int(in_fold[-1]), bulk_classes=in_fold[:-1])
        fold_seed = int(hash64(np.array([seed]), Salt.FOLD, fold)[0])
        goal = Goal(SizeTarget(target, None, 1), target, rows, 1, fold_seed)
        is_drawn = np.isin(rest.group, draw.draw(rest, goal, aimed, rest.group[:0]))
        folds[left[is_drawn]], left = fold, left[~is_drawn]
    return groups.group, folds


def _counts(groups: Pool) -> csr_array:
    """Return (groups, classes + 1) row counts: of each class, and last of all rows."""
    return csr_array(hstack([groups.classes, csr_array(groups.rows[:, None])]))


def _fold_counts(groups: Pool, folds: Ints, count: int) -> csr_array:
    """Return the `_counts` summed by fold, as (count, classes + 1)."""
    index = np.arange(len(folds))
    chosen = csr_array((np.ones(len(folds), np.int64), (folds, index)), (count, len(folds)))
    return csr_array(chosen @ _counts(groups))


def _evenly(groups: csr_array, filled: csr_array, weights: Floats) -> Ints:
    """Return folds for a few large groups that minimise the weighted squares of all counts.

    `groups` has their `_counts`, largest first, and `filled` the counts that the folds have
    already. Each group goes where it adds least, and is then moved or swapped while that gains.
    """
    weighted = (groups @ diags_array(weights)).T
    # The products of the groups with each other, and of the folds' sums with the groups.
    products, pulls = (groups @ weighted).toarray(), (filled @ weighted).toarray()
    norms, index = products.diagonal(), np.arange(len(products))
    folds = np.zeros(len(products), np.int64)
    for n in range(len(folds)):
        folds[n] = pulls[:, n].argmin()
        pulls[folds[n]] += products[n]

    def move(n: int, to: int) -> None:
        pulls[folds[n]] -= products[n]
        pulls[to] += products[n]
        folds[n] = to

    for _ in range(_MAX_PASSES):
        before = folds.copy()
        for n in range(len(folds)):
            here = folds[n]
            moves = pulls[:, n] - pulls[here, n] + norms[n]
            swaps = moves[folds] + pulls[here] - pulls[folds, index] + norms - 2 * products[n]
            to, other = int(moves.argmin()), int(swaps.argmin())
            if swaps[other] < min(moves[to], -1e-9 * norms[n]):
                move(n, folds[other])
                move(other, here)
            elif moves[to] < -1e-9 * norms[n]:
                move(n, to)
        if np.array_equal(before, folds):
            break
    return folds


def _dated(source: MemberSource, rules: Assignment, below: float) -> Records:
    rows = source.load()
    chosen = (place(rules, rows).split == TRAIN) & rows.counted
    dated = records(_DATED, start=fold_starts(rows), time=rows.time)
    return dated.compress(chosen & (rules.random_keys(rows.row_hash, Salt.FOLD) < below))


def _even_spans(sample: Records, count: int, gap: int) -> list[int]:
    """Return the cutoffs with which the smallest fold is largest.

    A fold has the rows in its span whose groups begin there.
    """
    sample = sample.take(np.argsort(sample["time"]))
    times, starts = sample["time"].copy(), sample["start"].copy()

    def cutoffs(rows: int) -> list[int]:
        """Where each fold could end if it stopped at this size, as far as there are rows."""
        found = [UNDATED]
        while len(found) <= count and len(late := np.flatnonzero(starts >= found[-1])) >= rows:
            found.append(int(times[late[rows - 1]]) + gap + 1)
        return found[1:]

    # Larger folds never make more folds, so bisection finds the largest size that makes enough.
    sizes = range(2, len(times) // count + 1)
    size = 1 + bisect_left(sizes, True, key=lambda rows: len(cutoffs(rows)) < count)
    # Too few cutoffs leave a fold empty, which is refused when the rows are counted.
    return cutoffs(size)[: count - 1]
