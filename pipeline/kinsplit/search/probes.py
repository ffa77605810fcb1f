"""Choosing, from the sample, in how many cells each row is searched."""

import numpy as np

from kinsplit.arrays import Array
from kinsplit.search import cells, cosine
from kinsplit.search.cells import Cells
from kinsplit.search.cosine import Singles

_CHOICES = (3, 4, 5, 6)
#: The share of pairs at the threshold itself that must meet. Most real pairs are closer.
_WANTED = 0.97
_TRIALS = 4096


def cells_per_row(sample: Array, projection: Singles, tree: Cells, threshold: float) -> int:
    """The fewest cells in which made-up pairs at the threshold nearly always meet.

    A sample holds too few real pairs. So each vector is turned by the threshold's angle, along
    the difference of two others, which varies as the corpus does.
    """
    x = cells.quantise(cosine.as_float32(sample[:_TRIALS])).astype(np.float64)
    away = np.roll(x, 1, axis=0) - np.roll(x, 2, axis=0)
    # All sums are of whole numbers, so no processor rounds them differently.
    xx, xa, aa = np.vecdot(x, x), np.vecdot(x, away), np.vecdot(away, away)
    across = np.sqrt(np.maximum(aa - xa * xa / xx, 1))
    turned = (threshold / np.sqrt(xx))[:, None] * x
    turned += (np.sqrt(1 - threshold**2) / across)[:, None] * (away - (xa / xx)[:, None] * x)
    ends = [cells.project(vectors, projection) for vectors in (x, turned)]
    for count in _CHOICES:
        a, b = (tree.route(points, count) for points in ends)
        if np.mean((a[:, :, None] == b[:, None, :]).any(axis=(1, 2))) >= _WANTED:
            break
    return count
