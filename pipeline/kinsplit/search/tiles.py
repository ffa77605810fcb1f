"""Every pair between two sets of vectors, exactly, in tiles that fit the processor's cache."""

from collections.abc import Iterator

import numpy as np

from kinsplit.arrays import Ints
from kinsplit.search import cosine, sketch
from kinsplit.search.sketch import DENSE_SHARE, Sketched

TILE = (256, 768)
#: Survivors of the sketches are checked in batches of about this many.
_BATCH = 2**15
#: After sketches fail to thin a tile, this many tiles go without them.
_DENSE_RUN = 15

Pairs = tuple[Ints, Ints]


def pairs(
    left: Sketched, right: Sketched, threshold: float, tile: tuple[int, int] = TILE
) -> Iterator[Pairs]:
    """Batches of (row of left, row of right) whose float64 cosine reaches the threshold.

    Sketches reject most comparisons, float32 decides nearly all the rest, and float64 those
    within rounding of the threshold. The pairs depend on neither the tile size nor the sketches.
    """
    least = np.float32(threshold - sketch.slack(left.unit.shape[1]))
    survivors: list[Pairs] = []
    waiting = dense_tiles = 0
    for j in range(0, len(right), tile[1]):
        columns = slice(j, j + tile[1])
        for i in range(0, len(left), tile[0]):
            rows = slice(i, i + tile[0])
            if left.sketch.shape[1] and not dense_tiles:
                bounds = left.sketch[rows] @ right.sketch[columns].T
                passed = np.flatnonzero(bounds >= least)
                if len(passed) <= DENSE_SHARE * bounds.size:
                    if len(passed):
                        a, b = np.divmod(passed, bounds.shape[1])
                        survivors.append((a + i, b + j))
                        waiting += len(passed)
                    if waiting >= _BATCH:
                        yield _check(left, right, survivors, threshold)
                        survivors, waiting = [], 0
                    continue
                dense_tiles = _DENSE_RUN + 1
            dense_tiles = max(0, dense_tiles - 1)
            a, b = _dense(left.take(rows), right.take(columns), threshold)
            if len(a):
                yield a + i, b + j
    if survivors:
        yield _check(left, right, survivors, threshold)


def _check(left: Sketched, right: Sketched, survivors: list[Pairs], threshold: float) -> Pairs:
    a, b = map(np.concatenate, zip(*survivors, strict=True))
    width = left.unit.shape[1]
    scores = np.empty(len(a), np.float32)
    for part in cosine.slices(len(a), 2 * width):
        scores[part] = np.vecdot(left.unit.take(a[part], 0), right.unit.take(b[part], 0))
    error = cosine.float32_error(width)
    paired = scores >= threshold + error
    near = np.flatnonzero(~paired & (scores >= threshold - error))
    exact = cosine.exact(left.stored, a[near], right.stored, b[near])
    paired[near] = exact >= threshold - cosine.TOLERANCE
    return a[paired], b[paired]


def _dense(left: Sketched, right: Sketched, threshold: float) -> Pairs:
    scores = (left.unit @ right.unit.T).ravel()
    error = cosine.float32_error(left.unit.shape[1])
    passed = np.flatnonzero(scores >= threshold - error)
    a, b = np.divmod(passed, len(right))
    near = np.flatnonzero(scores[passed] < threshold + error)
    if len(near) > DENSE_SHARE / 4 * len(scores):
        product = cosine.exact_unit(left.stored) @ cosine.exact_unit(right.stored).T
        exact = product.ravel()[passed[near]]
    else:
        exact = cosine.exact(left.stored, a[near], right.stored, b[near])
    paired = np.ones(len(a), bool)
    paired[near] = exact >= threshold - cosine.TOLERANCE
    return a[paired], b[paired]
