"""Links that connect all similar rows of a set, without listing every pair of a dense cluster."""

from collections.abc import Iterator

import numpy as np

from kinsplit.core.arrays import Array, Ints, first_equal
from kinsplit.kernel.union_find import roots
from kinsplit.kernel.vector_digests import digests
from kinsplit.stages.neighbors import tiles
from kinsplit.stages.neighbors.tiles import Batch, Prefilter, Side

#: Setting a cluster apart costs as much, for each row of the cell, as skipping this many pairs.
_REORDER_COST = 4
_ROWS_AT_ONCE = 1024


def first_identical(stored: Array) -> Ints:
    """Return, for each row of vectors or codes, an earlier one with the same bytes, or else itself.

    Only the first row with the same digest is tried, so a copy may, very rarely, be missed.
    """
    first = first_equal(digests(stored))
    copies, bits = np.flatnonzero(first != np.arange(len(first))), stored.view(np.uint16)
    for start in range(0, len(copies), _ROWS_AT_ONCE):
        part = copies[start : start + _ROWS_AT_ONCE]
        differing = part[(bits[part] != bits[first[part]]).any(axis=1)]
        first[differing] = differing
    return first


def connect(side: Side, prefilter: Prefilter, sets: Ints) -> Iterator[Batch]:
    """Yield enough pairs to join the sets of all similar rows, and join them in `sets`.

    `sets` is a union-find forest, as in `exact.cosines`. Once a set has many of the rows, those are
    compared with the others only. So a dense cluster of n rows costs a strip of n comparisons, not
    n².
    """
    while len(side) > 1:
        root = roots(sets, side.rows)
        values, sizes = np.unique(root, return_counts=True)
        index, others, left, right = np.arange(len(side)), np.empty(0, np.int64), side, side
        if sizes.max() ** 2 > 4 * _REORDER_COST * len(side):
            inside = root == values[sizes.argmax()]
            index, others = np.flatnonzero(inside), np.flatnonzero(~inside)
            left, right = side.take(index), side.take(others)
        done, skipped = len(left), 0
        for batch in tiles.pairs(left, right, prefilter, sets):
            yield batch
            skipped += batch.skipped
            if batch.done and skipped > _REORDER_COST * len(side):
                done = batch.done
                break
        side = side.take(np.concatenate([index[done:], others]))
