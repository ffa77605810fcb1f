"""Drawing one held-out set from a pool of candidate groups.

The row target is fixed beforehand, and groups are taken in an order that gives each the same
chance whatever its size. Stopping at the effective size, or skipping a group that overflows a
quota, would favour single images.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from kinsplit.core.arrays import (
    Floats,
    Ints,
    Mask,
    Records,
    find,
    hash64,
    run_flags,
    run_heads,
    run_starts,
    totals,
    uniform,
)
from kinsplit.stages.sampling import quotas, swaps
from kinsplit.stages.sampling.class_counts import Shares
from kinsplit.stages.sampling.pool import BULK, Pool
from kinsplit.stages.sampling.sizing import SizeTarget, design_effect

#: Groups whose sizes are within this factor count as alike.
_ALIKE = 1.2
#: Swaps between groups of unequal size may move the total this far from the target.
_SLACK = 0.005


def as_pool(entries: Records, shares: Shares) -> Pool:
    """Build a pool from `ENTRY` records, in which those of one group must be adjacent."""
    bulk, entries = entries[entries["group"] == BULK], entries[entries["group"] != BULK]
    number = np.cumsum(run_flags(entries["group"])) - 1
    starts, index = run_starts(number), find(shares.hashes, entries["class"])[0]
    classes = csr_array((len(starts), len(shares.hashes)), dtype=np.int64)
    main_class, bulk_classes = np.zeros(len(starts), np.uint64), np.zeros(0, np.int64)
    if shares.columns:
        classes = csr_array((entries["count"], (number, index)), classes.shape)
        # At random among equals, or the classes with the lowest hashes would get all mixed groups.
        ties = hash64(entries["class"] ^ entries["group"].astype(np.uint64), 0)
        rank = shares.share[index] if 0 in shares.lists else -entries["count"]
        order = np.lexsort((ties, rank, shares.column[index], number))
        main_class = entries["class"][order[starts]]
        bulk_index = find(shares.hashes, bulk["class"])[0]
        bulk_classes = totals(bulk_index, bulk["count"], len(shares.hashes))
    group, rows = entries["group"][starts], totals(number, entries["rows"])
    bulk_rows, bulk_squares = int(bulk["rows"].sum()), int(bulk["squares"].sum())
    return Pool(group, rows, classes, main_class, bulk_rows, bulk_squares, bulk_classes)


class Goal(NamedTuple):
    """What one draw aims at."""

    need: SizeTarget
    #: The rows to draw, and the maximum that topping up may reach. Both include the bulk.
    target: int
    ceiling: int
    #: This set's part of whatever is scarce. Below 1, the rest is left for the next set.
    part: float
    seed: int


def draw(pool: Pool, goal: Goal, shares: Shares, earlier: Ints) -> Ints:
    """Return the groups that the set takes from the pool, ascending.

    It takes the first groups of a stratified random order, swaps some to balance the classes, tops
    up to the effective size, and gives back what exceeds the ceiling.

    `earlier` is the set's draw before the seal merged some groups. Starting from that changes few
    groups, and so leaves few to be sealed.
    """
    if not len(pool.group):
        return pool.group
    state = _Draw(pool, goal, shares)
    target, ceiling = (max(0, rows - pool.bulk_rows) for rows in (goal.target, goal.ceiling))
    order = state.order()
    taken = _nearest(pool.rows[order], np.zeros(len(order), bool), target)
    # With the plain draw moved to the end, groups are added from the front and given back from the
    # back. Otherwise those swapped out, which are often large, would be the first to return.
    order, taken = np.roll(order, -taken.sum()), np.roll(taken, -taken.sum())
    groups = pool.take(order)
    if len(earlier):
        taken = _nearest(groups.rows, find(earlier, groups.group)[1], target)
    if shares.columns:
        total = int(groups.rows[taken].sum())
        slack = max(abs(total - target), int(_SLACK * target))
        rows = range(target - slack, max(total, min(target + slack, ceiling)) + 1)
        bands = np.floor(np.log(groups.rows) / np.log(_ALIKE)).astype(np.int64)
        taken = swaps.refine(groups, taken, state.integer_quotas(target), bands, rows, goal.seed)
    taken = _exactly(groups.rows, taken, target)
    taken = state.topped_up(groups.rows, taken)
    if goal.need.standing_rows and not state.gains(groups.rows[taken]):
        return pool.group[:0]
    max_groups = len(order) - 1 if goal.part < 1 else len(order)
    drawn, taken = taken, _within(groups.rows, taken, ceiling, max_groups)
    if not (taken.any() or pool.bulk_rows):
        # Whatever the limits, a set gets one group.
        taken[drawn.argmax()] = True
    if shares.columns:
        total = int(groups.rows[taken].sum())
        bands = np.unique(groups.rows, return_inverse=True)[1]
        rows = range(total, total + 1)
        taken = swaps.refine(groups, taken, state.integer_quotas(total), bands, rows, goal.seed)
    return np.sort(groups.group[taken])


@dataclass(frozen=True)
class _Draw:
    pool: Pool
    goal: Goal
    shares: Shares

    def quotas(self, rows: int) -> Floats:
        """Divide `rows` from the pool among the classes, so that the set has the right shares."""
        pool, shares = self.pool, self.shares
        available = pool.classes.sum(axis=0)
        result = np.zeros(len(available))
        part, total = min(1, max(self.goal.part, rows / pool.rows.sum())), rows + pool.bulk_rows
        for column in range(shares.columns):
            in_column = shares.column == column
            share, floors = shares.share[in_column], pool.bulk_classes[in_column]
            room = available[in_column] * part + floors
            if column in shares.lists:
                result[in_column] = np.minimum(room, share * total)
            else:
                result[in_column] = quotas.fill_above(share, floors, room, total)
        return np.maximum(result - pool.bulk_classes, 0)

    def integer_quotas(self, rows: int) -> Ints:
        wanted, random_keys = self.quotas(rows), uniform(self.shares.hashes, self.goal.seed)
        result = np.zeros(len(wanted), np.int64)
        for column in range(self.shares.columns):
            in_column = self.shares.column == column
            result[in_column] = quotas.rounded(wanted[in_column], random_keys[in_column])
        return result

    def order(self) -> Ints:
        """Return an order whose every prefix is a random sample, stratified by class and size.

        A stratum's groups, in seeded hash order, are spread evenly over [0, 1) from a random
        offset. Classes that the pool has too few of are moved forward.
        """
        pool, seed = self.pool, self.goal.seed
        stratum = hash64(pool.main_class + np.frexp(pool.rows)[1].astype(np.uint64), seed, 1)
        random_keys = hash64(pool.group, seed)
        order = np.argsort(random_keys)
        order = order[np.argsort(stratum[order], kind="stable")]
        stratum = stratum[order]
        heads = run_heads(stratum)
        place = (np.arange(len(order)) - heads + uniform(stratum, 2)) / np.bincount(heads)[heads]
        if self.shares.columns:
            wanted = self.quotas(max(1, self.goal.target - pool.bulk_rows))
            rate = wanted / np.maximum(pool.classes.sum(axis=0), 1)
            place /= np.maximum((pool.classes @ rate) / pool.classes.sum(axis=1), 1e-12)[order]
        return order[np.argsort(place, kind="stable")]

    def gains(self, sizes: Ints) -> bool:
        """Return whether a set with standing rows should take groups of these sizes.

        If it is sized by precision, they must raise its effective size, unless its bulk has new
        rows already.
        """
        need, pool = self.goal.need, self.pool
        rows = np.array([0, sizes.sum()]) + pool.bulk_rows
        squares = np.array([0, np.sum(sizes**2)]) + pool.bulk_squares
        before, after = rows / design_effect(rows, squares, need.correlation)
        return need.effective is None or bool(after > before or pool.bulk_rows > need.standing_rows)

    def topped_up(self, sizes: Ints, taken: Mask) -> Mask:
        """Take the next groups until the effective size is reached, or the ceiling."""
        need, free = self.goal.need, np.flatnonzero(~taken)
        if need.effective is None:
            return taken
        steps = np.concatenate([[0], sizes[free]]).astype(np.float64)
        rows = self.pool.bulk_rows + sizes[taken].sum() + np.cumsum(steps)
        squares = self.pool.bulk_squares + np.sum(sizes[taken] ** 2) + np.cumsum(steps**2)
        effect = design_effect(np.maximum(rows, 1), np.maximum(squares, 1), need.correlation)
        enough = np.flatnonzero(rows >= need.effective * effect)
        fitting = max(0, int(np.searchsorted(rows, self.goal.ceiling, "right")) - 1)
        return _with(taken, free[: enough.min(initial=fitting)], True)


def _with(taken: Mask, groups: Ints, value: bool) -> Mask:
    result = taken.copy()
    result[groups] = value
    return result


def _nearest(sizes: Ints, taken: Mask, target: int) -> Mask:
    """Take the next groups, or give back the last, to come as near to the target as that can."""
    short = target - int(sizes[taken].sum())
    movable = np.flatnonzero(~taken) if short > 0 else np.flatnonzero(taken)[::-1]
    middles = np.cumsum(sizes[movable]) - sizes[movable] / 2
    return _with(taken, movable[middles < abs(short)], short > 0)


def _exactly(sizes: Ints, taken: Mask, target: int) -> Mask:
    """Close what is left of the gap with single rows. It opens either way, so none are favoured."""
    short = target - int(sizes[taken].sum())
    singles = np.flatnonzero((sizes == 1) & (taken != (short > 0)))
    # Where they are few, this would take all or none of them.
    if len(singles) < 2 * abs(short):
        return taken
    return _with(taken, (singles if short > 0 else singles[::-1])[: abs(short)], short > 0)


def _within(sizes: Ints, taken: Mask, max_rows: int, max_groups: int) -> Mask:
    """Give back the last groups that exceed a limit."""
    index = np.flatnonzero(taken)
    fitting = index[np.cumsum(sizes[index]) <= max_rows][:max_groups]
    return _with(np.zeros_like(taken), fitting, True)
