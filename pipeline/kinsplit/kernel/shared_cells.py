"""Choosing, of the IVF cells that two rows share, the one in which they are compared."""

from kinsplit.core.arrays import Array, Ints, Mask
from kinsplit.kernel.target import compiled


@compiled
def mark_best(cells: Array, a: Ints, b: Ints, is_marked: Mask) -> None:
    """For each row `a` and its row `b`, mark both rows' places for the best cell that they share.

    `cells` has each row's cells, the nearest first and then -1, and `is_marked` has its shape. The
    best cell has the least sum of the two places, and of equal ones the lowest number. So a pair
    gets the same cell wherever it is found, and most rows need only their nearest.
    """
    places = cells.shape[1]
    for n in range(len(a)):
        best, place_a, place_b = (2 * places, 0), 0, 0
        for i in range(places):
            cell = int(cells[a[n], i])
            if cell < 0 or i > best[0]:
                break
            for j in range(places):
                if cells[b[n], j] == cell and (i + j, cell) < best:
                    best, place_a, place_b = (i + j, cell), i, j
        is_marked[a[n], place_a] = is_marked[b[n], place_b] = True
