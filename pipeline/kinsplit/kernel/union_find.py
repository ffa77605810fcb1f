"""Union-find. In an array of `sets`, each row names another of its set, or itself if the root."""

import numpy as np

from kinsplit.core.arrays import Ints, Mask
from kinsplit.kernel.target import compiled

NO_SETS = np.empty(0, np.int64)


def roots(sets: Ints, rows: Ints) -> Ints:
    """Return the root of each row's set. It shortens the paths in `sets`."""
    result = rows.copy()
    _roots(sets, result)
    return result


def join(sets: Ints, a: Ints, b: Ints) -> Mask:
    """Join each two rows in turn. Returns which were not joined already. The lesser root stays."""
    is_new = np.empty(len(a), bool)
    _join(sets, a, b, is_new)
    return is_new


@compiled
def root(sets: Ints, row: int) -> int:
    while sets[row] != row:
        sets[row] = sets[sets[row]]
        row = sets[row]
    return row


@compiled
def _roots(sets: Ints, rows: Ints) -> None:
    for n in range(len(rows)):
        rows[n] = root(sets, rows[n])


@compiled
def _join(sets: Ints, a: Ints, b: Ints, is_new: Mask) -> None:
    for n in range(len(a)):
        one, other = root(sets, a[n]), root(sets, b[n])
        is_new[n] = one != other
        sets[max(one, other)] = min(one, other)
