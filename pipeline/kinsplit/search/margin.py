"""Choosing, from the sample, how far past its nearest cell a row is searched."""

import numpy as np

from kinsplit.arrays import Array, find
from kinsplit.search import cells, cosine
from kinsplit.search.cells import Cells, Reach
from kinsplit.search.cosine import Singles

_WIDEST = 0.3
_TRIALS = 4096


def least_reach(
    sample: Array, projection: Singles, tree: Cells, threshold: float, recall: float, most: int
) -> tuple[Reach, float]:
    """The reach at which a share `recall` of pairs at the threshold meet, and the cells per row.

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

    a, b = (tree.route(cells.project(v, projection), Reach(_WIDEST, most)) for v in (x, turned))
    keys_a, keys_b = (side.row * len(tree.centroids) + side.cell for side in (a, b))
    order = np.argsort(keys_a)
    index, shared = find(keys_a[order], keys_b)
    needed = np.full(len(x), _WIDEST)
    np.minimum.at(needed, b.row[shared], np.maximum(a.gap[order[index]], b.gap)[shared])
    margin = float(np.quantile(needed, recall, method="higher"))
    return Reach(margin, most), float(np.sum(a.gap <= margin) / len(x))
