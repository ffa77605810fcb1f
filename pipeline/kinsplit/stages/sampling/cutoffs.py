"""Automatic cutoffs: how far back in time a held-out window must reach."""

from typing import NamedTuple

import numpy as np

from kinsplit.core.arrays import Floats, Ints, Records, find, run_flags, sum_before
from kinsplit.stages.sampling.class_counts import Shares
from kinsplit.stages.sampling.sizing import SizeTarget, design_effect

#: A window may hold this many times its set. Just under 2, since a draw can end a group short.
WINDOW_FACTOR = 1.95


class Room(NamedTuple):
    """How far a window may grow for its class shares: its rows, and those left unused."""

    rows: float
    surplus: float


def latest_cutoff(
    entries: Records, times: Ints, need: SizeTarget, shares: Shares, scale: float, room: Room
) -> int:
    """Return the latest time from which the entries give the set its size, then its class shares.

    `entries` are `pool.ENTRY` records. Entry i joins the window at `times[i]`, and stands for
    `scale` entries of the corpus. For the shares, the window grows only within `room` and while its
    surplus stays below the set's size. If all entries are too few, it returns the earliest time.
    """
    order = np.argsort(times, kind="stable")[::-1]
    entries, times = entries.take(order), times[order]
    sizes = entries["rows"].astype(np.float64)
    rows = np.cumsum(sizes) * scale
    squares = np.cumsum(sizes * (2 * sum_before(entries["group"], sizes) + sizes)) * scale
    target = np.full(len(rows), float(need.rows))
    if need.effective:
        effect = design_effect(np.maximum(rows, 1), np.maximum(squares, 1), need.correlation)
        target = np.minimum(target, need.effective * effect)

    # Equal times are never separated, so a window can end only with the last of them.
    ends = np.flatnonzero(run_flags(times[::-1])[::-1])
    large_enough = ends[rows[ends] >= target[ends]]
    if not len(large_enough):
        return int(times[-1])
    first = last = large_enough[0]
    allowed = np.minimum(WINDOW_FACTOR * target, target + room.surplus)
    short = ends[ends < first][-1:]
    # Where one more time brings a flood of rows, a set of half the size is better.
    if rows[first] > 2 * target[first] and (2 * rows[short] >= target[short]).any():
        return int(times[short[0]])
    later = ends[ends > first]
    fits = np.logical_and.accumulate(rows[later] <= np.minimum(allowed[later], room.rows))
    limit = later[fits].max(initial=first)
    if shares.columns:
        hashes, counts = entries["class"][: limit + 1], entries["count"][: limit + 1]
        quotas = np.rint(shares.share * target[first])
        lacking = sum_before(hashes, counts) * scale < quotas[find(shares.hashes, hashes)[0]]
        last = np.flatnonzero(lacking).max(initial=last)
    return int(times[last])


def admitted_share(random_keys: Floats, share: float) -> float:
    """Return a bound below which `share` of the distinct random keys lie, and at least one.

    With `share` itself as the bound, chance might admit none.
    """
    ascending = np.unique(random_keys)
    count = max(1, round(share * len(ascending)))
    return float(np.nextafter(ascending[count - 1], 1)) if len(ascending) else share
