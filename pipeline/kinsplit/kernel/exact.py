"""The last word on a comparison: the float64 cosine of the stored values."""

import math

import numpy as np

from kinsplit.arrays import Array, Floats, Ints
from kinsplit.kernel.stored import as_table, load
from kinsplit.kernel.target import compiled, compiled_with_any_sum_order

#: A cosine this far below the threshold still pairs, so that identical vectors pair at 1.
TOLERANCE = 1e-12
NO_SETS = np.empty(0, np.int64)


def cosines(
    left: Array, a: Ints, right: Array, b: Ints, threshold: float = 1, sets: Ints = NO_SETS
) -> Floats:
    """The cosine of each usable row `a` of `left` with its row `b` of `right`.

    `sets` is a union-find forest over the rows of one array. If it is given, two rows that reach
    the threshold are joined, and two that are joined already get NaN in place of a cosine.
    """
    result, (x, y) = np.empty(len(a)), np.empty((2, left.shape[1]))
    _cosines(as_table(left), a, as_table(right), b, threshold - TOLERANCE, sets, x, y, result)
    return result


def roots(sets: Ints, rows: Ints) -> Ints:
    """For each row, the one that stands for its set."""
    result = rows.copy()
    _roots(sets, result)
    return result


@compiled
def _root(sets: Ints, row: int) -> int:
    while sets[row] != row:
        sets[row] = sets[sets[row]]
        row = sets[row]
    return row


@compiled
def _roots(sets: Ints, rows: Ints) -> None:
    for n in range(len(rows)):
        rows[n] = _root(sets, rows[n])


@compiled_with_any_sum_order
def _cosine(x: Floats, y: Floats) -> float:
    xx = xy = yy = 0.0
    for n in range(len(x)):
        xx += x[n] * x[n]
        xy += x[n] * y[n]
        yy += y[n] * y[n]
    return xy / math.sqrt(xx * yy)


@compiled
def _cosines(
    left: Array,
    a: Ints,
    right: Array,
    b: Ints,
    least: float,
    sets: Ints,
    x: Floats,
    y: Floats,
    result: Floats,
) -> None:
    loaded = -1
    for n in range(len(a)):
        if len(sets) and _root(sets, a[n]) == _root(sets, b[n]):
            result[n] = np.nan
            continue
        if a[n] != loaded:
            loaded = a[n]
            load(left, loaded, x)
        load(right, b[n], y)
        result[n] = _cosine(x, y)
        if len(sets) and result[n] >= least:
            sets[_root(sets, b[n])] = _root(sets, a[n])
