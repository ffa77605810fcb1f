"""The nearest centroids of each code."""

import numpy as np

from kinsplit.core.arrays import Array, Codes, Ints
from kinsplit.kernel.panels import PADDING, SUM, Panels, spread
from kinsplit.kernel.simd import TILE_COLUMNS, TILE_ROWS, tile_scores
from kinsplit.kernel.target import compiled


class Nearest:
    """For each code, the best `max_cells` centroids offered so far. The first of equals wins."""

    def __init__(self, codes: Codes, max_cells: int, margin: int) -> None:
        self._codes, self._margin = codes, margin
        self._cells = np.full((len(codes), max_cells), -1, np.int32)
        self._scores = np.full((len(codes), max_cells), PADDING, np.int32)

    def offer(self, rows: Ints, centroids: Panels, first_cell: int) -> None:
        """Score these rows' codes against centroids, whose cells are numbered from `first_cell`."""
        panels, steps, _ = centroids.values.shape
        space = (
            np.zeros((TILE_ROWS, steps), np.uint32),
            np.empty((panels, TILE_ROWS, TILE_COLUMNS), SUM),
            np.empty((panels, TILE_ROWS), SUM),
        )
        best = (self._cells, self._scores)
        _offer(self._codes, rows, *centroids, first_cell, self._margin, *best, *space)

    def result(self) -> tuple[Array, Array]:
        """Each code's cells within the margin, best first and then -1, and their scores' gaps."""
        gaps = self._scores[:, :1] - self._scores
        return np.where(gaps <= self._margin, self._cells, -1), gaps


@compiled
def _offer(
    codes: Codes,
    rows: Ints,
    values: Array,
    starts: Array,
    first_cell: int,
    margin: int,
    cells: Array,
    scores: Array,
    words: Array,
    tiles: Array,
    best: Array,
) -> None:
    last = cells.shape[1] - 1
    for first in range(0, len(rows), TILE_ROWS):
        count = min(TILE_ROWS, len(rows) - first)
        for n in range(count):
            spread(codes, rows[first + n], words, n)
        for panel in range(len(values)):
            tile_scores(words, 0, values, starts, panel, tiles, best)
        for n in range(count):
            row = rows[first + n]
            highest = scores[row, 0]
            for panel in range(len(values)):
                highest = max(highest, best[panel, n])
            min_score = max(highest - margin, scores[row, last] + 1)
            for panel in range(len(values)):
                if best[panel, n] < min_score:
                    continue
                for column in range(TILE_COLUMNS):
                    score, place = tiles[panel, n, column], last
                    if score < min_score:
                        continue
                    while place and scores[row, place - 1] < score:
                        scores[row, place] = scores[row, place - 1]
                        cells[row, place] = cells[row, place - 1]
                        place -= 1
                    scores[row, place] = score
                    cells[row, place] = first_cell + panel * TILE_COLUMNS + column
                    min_score = max(min_score, scores[row, last] + 1)
