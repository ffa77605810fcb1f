"""How many rows of each class a set should take."""

import numpy as np

from kinsplit.core.arrays import Array, Floats, Ints

#: A class that expects fewer rows than this is rounded at random, so the rarest have a chance.
_RARE = 5


def fill(shares: Floats, room: Floats, rows: float) -> Floats:
    """Divide `rows` by the shares. What exceeds a class's room goes to the other classes."""
    if room.sum() <= rows:
        return room.astype(np.float64)
    order = np.argsort(room / shares, kind="stable")
    full_rows = np.cumsum(room[order]) - room[order]
    open_share = np.cumsum(shares[order][::-1])[::-1]
    # The level that results if the first k classes are full. Each is too low but the right one.
    level = np.max((rows - full_rows) / open_share)
    result: Floats = np.minimum(room, shares * level)
    return result


def fill_above(shares: Floats, floors: Array, room: Floats, rows: float) -> Floats:
    """As `fill`, but no class gets less than its floor. The others make up for that."""
    result, is_free = floors.astype(np.float64), np.ones(len(shares), bool)
    while True:
        left = max(0, rows - floors[~is_free].sum())
        result[is_free] = fill(shares[is_free], room[is_free], left)
        if not (is_below := result < floors).any():
            return result
        result[is_below], is_free[is_below] = floors[is_below], False


def rounded(quotas: Floats, random_keys: Floats) -> Ints:
    """Round quotas and preserve their sum: by largest remainder, or at random for rare classes.

    `random_keys` are uniform in [0, 1). They make it Pareto sampling (Rosén, 1997), in which the
    chance of rounding up is about the remainder.
    """
    rounded = np.floor(quotas + 1e-9)
    remainder = np.maximum(quotas - rounded, 1e-12)
    random_keys = np.where(quotas < _RARE, random_keys, 0.5)
    order = np.argsort(random_keys / (1 - random_keys) * (1 - remainder) / remainder, kind="stable")
    rounded[order[: round(quotas.sum() - rounded.sum())]] += 1
    return rounded.astype(np.int64)
