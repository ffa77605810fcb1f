"""What the sample says of pairs: in which cells they meet, and how far apart their codes are."""

import numpy as np

from kinsplit.core.arrays import Array, Codes, Floats
from kinsplit.kernel import rounding
from kinsplit.stages.neighbors.ivf import Cells, Probing
from kinsplit.stages.neighbors.quantization import Quantizer

#: In scores, of which a row and the centroid in its very direction have about 20,000.
_MAX_MARGIN = 8000
_TRIALS = 4096
#: Each limit on code distances may lose this part of the pairs that the cells may lose.
_LOST_BY_LIMIT = 0.25


def trial_pairs(sample: Array, quantizer: Quantizer, threshold: float) -> tuple[Codes, Codes]:
    """Return the codes of both ends of synthetic pairs whose cosine is the threshold.

    A sample holds too few real pairs. So each vector is turned by the threshold's angle, along
    the difference of two others, which varies as the corpus does.
    """
    x = rounding.integer_units(sample[:_TRIALS])[0].astype(np.float64)
    away = np.roll(x, 1, axis=0) - np.roll(x, 2, axis=0)
    # All sums are of integers, so no processor rounds them differently.
    xx, xa, aa = np.vecdot(x, x), np.vecdot(x, away), np.vecdot(away, away)
    across = np.sqrt(np.maximum(aa - xa * xa / xx, 1))
    turned = (threshold / np.sqrt(xx))[:, None] * x
    turned += (np.sqrt(1 - threshold**2) / across)[:, None] * (away - (xa / xx)[:, None] * x)
    return quantizer.encode(sample[:_TRIALS])[0], quantizer.encode(turned.astype(sample.dtype))[0]


def limit_shares(sample: Array, quantizer: Quantizer, threshold: float, recall: float) -> Floats:
    """Return, for each length of sketch from 1 up, the share of `likely_limit` that pairs stay in.

    That limit allows for a pair whose whole difference lies in the sketch. Real pairs differ in the
    other coordinates too, and more so than `trial_pairs` do.
    """
    if recall == 1:
        return np.ones(quantizer.length)
    a, b = trial_pairs(sample, quantizer, threshold)
    distances = np.cumsum((a.astype(np.int32) - b) ** 2, axis=1)
    reached = np.quantile(distances, 1 - _LOST_BY_LIMIT * (1 - recall), axis=0, method="higher")
    shares: Floats = np.minimum(1, reached / quantizer.likely_limit(threshold))
    return shares


def min_probing(
    pairs: tuple[Codes, Codes],
    tree: Cells,
    recall: float,
    max_cells: int,
    *,
    one_sided: bool = False,
) -> tuple[Probing, float]:
    """Return the narrowest probing at which a share `recall` of the pairs meet in a cell.

    The second result is the mean number of cells that a row then goes to. Pairs that no margin
    brings together are left out, or a few would force the widest margin. If `one_sided`, the second
    row of each pair is in its nearest cell alone.
    """
    widest = Probing(_MAX_MARGIN, max_cells)
    (a, a_gaps), (b, b_gaps) = (tree.route(codes, widest) for codes in pairs)
    if one_sided:
        b, b_gaps = b[:, :1], b_gaps[:, :1]
    shared = (a[:, :, None] == b[:, None]) & (b[:, None] >= 0)
    needed = np.where(shared, np.maximum(a_gaps[:, :, None], b_gaps[:, None]), _MAX_MARGIN)
    margins = needed.min(axis=(1, 2))[shared.any(axis=(1, 2))]
    margin = int(np.quantile(margins, recall, method="higher")) if len(margins) else 0
    return Probing(margin, max_cells), float(np.sum((a >= 0) & (a_gaps <= margin)) / len(a))
