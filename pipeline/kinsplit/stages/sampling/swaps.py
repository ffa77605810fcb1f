"""Bringing a draw's class counts to their quotas by swapping groups of like size."""

import numpy as np
from scipy.sparse import csr_array

from kinsplit.core.arrays import Array, Ints, Mask, hash64, run_starts, totals
from kinsplit.stages.sampling.pool import Pool

_PROPOSALS = 4096
_MAX_ROUNDS = 400
_PATIENCE = 4
#: Groups on each side of the draw's end that may be swapped, at least.
_MIN_SWAPPABLE = 20_000


def refine(groups: Pool, taken: Mask, quotas: Ints, bands: Ints, rows: range, seed: int) -> Mask:
    """Return `taken` after swaps that lower the squared error of the class counts from `quotas`.

    `groups` are in the order of the draw, and only groups in the same size band are swapped. The
    total of the rows taken stays in `rows`. Each round proposes random swaps, and makes those that
    gain most among all that touch the same class or group, so that their gains add up.
    """
    swappable = max(_MIN_SWAPPABLE, 4 * len(quotas))
    near = np.union1d(np.flatnonzero(taken)[-swappable:], np.flatnonzero(~taken)[:swappable])
    near = near[np.argsort(bands[near], kind="stable")]
    classes, size, band, inside = groups.classes[near], groups.rows[near], bands[near], taken[near]
    excess = taken.astype(np.int64) @ groups.classes - quotas
    total, idle = int(groups.rows[taken].sum()), 0
    for turn in range(_MAX_ROUNDS):
        if idle == _PATIENCE or not excess.any():
            break
        out, into = _propose(classes @ excess, band, inside, turn, seed)
        change = csr_array(classes[into] - classes[out])
        gain = -2 * (change @ excess) - change.multiply(change).sum(axis=1)
        growth = size[into] - size[out]
        fits = (total + growth >= rows.start) & (total + growth < rows.stop)
        best = np.flatnonzero((gain > 0) & fits)
        best = best[np.argsort(-gain[best], kind="stable")]
        best = best[_independent(change[best], out[best], into[best])]
        running = total + np.cumsum(growth[best])
        best = best[np.logical_and.accumulate((running >= rows.start) & (running < rows.stop))]
        inside[out[best]], inside[into[best]] = False, True
        excess += change[best].sum(axis=0)
        total += int(growth[best].sum())
        idle = 0 if len(best) else idle + 1
    result = taken.copy()
    result[near] = inside
    return result


def _propose(pull: Array, band: Ints, inside: Mask, turn: int, seed: int) -> tuple[Ints, Ints]:
    """Return random pairs of a group to give back and one to take, each pair within a band.

    `pull` is high for groups whose classes are in excess.
    """
    # Most rounds look only where a gain is likely, and the others everywhere.
    above = pull * np.bincount(band)[band] - totals(band, pull)[band]
    if turn % _PATIENCE == _PATIENCE - 1:
        above[:] = 0
    leaving, joining = np.flatnonzero(inside & (above >= 0)), np.flatnonzero(~inside & (above <= 0))
    first = np.searchsorted(band[joining], band[leaving])
    partners = np.searchsorted(band[joining], band[leaving], "right") - first
    possible = np.flatnonzero(partners)
    if not len(possible):
        return possible, possible
    count = min(max(_PROPOSALS, len(possible)), 8 * int(partners.sum()))
    dice = (hash64(np.arange(2 * count), seed, turn) >> np.uint64(1)).astype(np.int64)
    chosen = possible[dice[:count] % len(possible)]
    return leaving[chosen], joining[first[chosen] + dice[count:] % partners[chosen]]


def _independent(change: csr_array, out: Ints, into: Ints) -> Mask:
    """The swaps that share no class and no group with an earlier one."""
    number = np.arange(len(out))
    swap = np.concatenate([np.repeat(number, np.diff(change.indptr)), number, number])
    touched = np.concatenate([-1 - change.indices, out, into])
    order = np.lexsort((swap, touched))
    return ~np.isin(number, np.delete(swap[order], run_starts(touched[order])))
