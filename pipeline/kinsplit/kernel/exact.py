"""The final test of a comparison: the float64 cosine of the stored values."""

import math

import numpy as np

from kinsplit.core.arrays import Array, Floats, Ints
from kinsplit.kernel.simd import as_float64
from kinsplit.kernel.stored import as_table, load
from kinsplit.kernel.target import compiled, compiled_with_any_sum_order
from kinsplit.kernel.union_find import NO_SETS, root

#: A cosine this far below the threshold still pairs, so that identical vectors pair at 1.
TOLERANCE = 1e-12


def cosines(
    left: Array, a: Ints, right: Array, b: Ints, threshold: float, sets: Ints = NO_SETS
) -> Floats:
    """The cosine of each usable row `a` of `left` with its row `b` of `right`.

    One that is clearly below the threshold may be only as exact as float32.

    With union-find `sets` over the rows of one array, two rows that reach the threshold are joined,
    and two that are joined already get NaN in place of a cosine.
    """
    result, (x, y) = np.empty(len(a)), np.empty((2, left.shape[1]))
    _cosines(as_table(left), a, as_table(right), b, threshold - TOLERANCE, sets, x, y, result)
    return result


@compiled_with_any_sum_order
def _cosine(x: Floats, y: Floats) -> float:
    xx = xy = yy = 0.0
    for n in range(len(x)):
        xx += x[n] * x[n]
        xy += x[n] * y[n]
        yy += y[n] * y[n]
    return xy / math.sqrt(xx * yy)


@compiled_with_any_sum_order
def _rough_cosine(left: Array, a: int, right: Array, b: int, dimensions: int) -> float:
    """In float32, or infinite if that has too little range for these vectors."""
    xx = xy = yy = np.float32(0)
    for n in range(dimensions):
        x, y = np.float32(as_float64(left[a, n])), np.float32(as_float64(right[b, n]))
        xx += x * x
        xy += x * y
        yy += y * y
    if 1e-20 < xx < 1e20 and 1e-20 < yy < 1e20:
        return float(xy / math.sqrt(np.float64(xx) * np.float64(yy)))
    return np.inf


@compiled
def _cosines(
    left: Array,
    a: Ints,
    right: Array,
    b: Ints,
    min_cosine: float,
    sets: Ints,
    x: Floats,
    y: Floats,
    result: Floats,
) -> None:
    doubtful = min_cosine - (2 * len(x) + 16) * 2.0**-24
    for n in range(len(a)):
        if len(sets) and root(sets, a[n]) == root(sets, b[n]):
            result[n] = np.nan
            continue
        result[n] = _rough_cosine(left, a[n], right, b[n], len(x))
        if result[n] < doubtful:
            continue
        load(left, a[n], x)
        load(right, b[n], y)
        result[n] = _cosine(x, y)
        if len(sets) and result[n] >= min_cosine:
            sets[root(sets, b[n])] = root(sets, a[n])
