"""Cells: spherical k-means on projected vectors, in whole numbers.

Which pairs the search finds depends on the cells, and a float score depends on the batch, the
thread count and the processor. So every factor here is a whole number, small enough that each
partial sum of a product stays below 2**24. A float32 matrix product is then exact.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from kinsplit.arrays import Array, Floats, Ints, run_heads, run_starts
from kinsplit.search import cosine
from kinsplit.search.cosine import Singles

#: Principal coordinates that cells are fitted on. More gain little recall for their cost.
DIMENSIONS = 128
_LEVELS = 127
_CENTROID_NORM = 4096
_ITERATIONS = 8
_SCORES_AT_ONCE = 2**17


def quantise(x: Singles) -> Singles:
    """Rows as whole numbers up to 127 in size, in about the same direction."""
    peak = np.maximum(x.max(axis=1), -x.min(axis=1))[:, None]
    scaled = x * (np.float32(_LEVELS) / np.where(peak > 0, peak, 1))
    result: Singles = np.rint(scaled, out=scaled)
    return result


def whole_projection(basis: Floats) -> Singles:
    """The leading columns of an orthonormal basis, as whole numbers."""
    root = np.sqrt(len(basis))
    norm = min(_CENTROID_NORM, np.floor(2**24 / (_LEVELS * root) - root))
    result: Singles = np.rint(basis[:, :DIMENSIONS] * norm).astype(np.float32)
    return result


def project(stored: Array, projection: Singles) -> Singles:
    """The points by which usable vectors are routed."""
    points = np.empty((len(stored), projection.shape[1]), np.float32)
    for rows in cosine.slices(*stored.shape):
        points[rows] = quantise(quantise(cosine.as_float32(stored[rows])) @ projection)
    return points


def _slices(points: Singles, centroids: Singles) -> list[slice]:
    step = max(64, _SCORES_AT_ONCE // len(centroids))
    return [slice(start, start + step) for start in range(0, max(1, len(points)), step)]


def nearest(points: Singles, centroids: Singles) -> Ints:
    """The nearest centroid of each point. The first of equals wins."""
    parts = _slices(points, centroids)
    return np.concatenate([(points[part] @ centroids.T).argmax(axis=1) for part in parts])


class Reach(NamedTuple):
    """A row goes to each cell whose cosine with it is within `margin` of the best, up to `most`."""

    margin: float
    most: int


_PARENT_REACH = Reach(0.15, 6)


class Routes(NamedTuple):
    """Row `row[i]` goes to `cell[i]`, whose cosine with it is `gap[i]` below its best cell's."""

    row: Ints
    cell: Ints
    score: Singles
    gap: Floats


def _units(points: Singles) -> Floats:
    """The score of a cosine of one, for each point."""
    squares = np.maximum(np.vecdot(points, points).astype(np.float64), 1)
    result: Floats = _CENTROID_NORM * np.sqrt(squares)
    return result


def _trimmed(row: Ints, cell: Ints, score: Singles, units: Floats, reach: Reach) -> Routes:
    """The routes within reach, by row and then nearest first."""
    # Scores are whole numbers below 2**24 in size, so one key sorts by both.
    order = np.argsort((row << 26) - score.astype(np.int64), kind="stable")
    row, cell, score = row[order], cell[order], score[order]
    heads = run_heads(row)
    gap = (score[heads] - score) / units[row]
    kept = (gap <= reach.margin) & (np.arange(len(row)) - heads < reach.most)
    return Routes(row[kept], cell[kept], score[kept], gap[kept])


def _within(points: Singles, centroids: Singles, reach: Reach) -> Routes:
    units, found = _units(points), []
    slack = np.ceil(reach.margin * units).astype(np.float32) + 1
    for part in _slices(points, centroids):
        scores = points[part] @ centroids.T
        least = scores.max(axis=1) - slack[part]
        close = np.flatnonzero(scores >= least[:, None])
        if len(close) > 4 * reach.most * len(scores):
            least = np.maximum(least, np.partition(scores, -reach.most, axis=1)[:, -reach.most])
            close = np.flatnonzero(scores >= least[:, None])
        row, cell = np.divmod(close, len(centroids))
        found.append((row + part.start, cell, scores.ravel()[close]))
    row, cell, score = map(np.concatenate, zip(*found, strict=True))
    return _trimmed(row, cell, score, units, reach)


def _as_centroids(sums: Floats) -> Singles:
    norms = np.sqrt(np.vecdot(sums, sums))[:, None]
    result: Singles = np.rint(sums * (_CENTROID_NORM / np.maximum(norms, 1))).astype(np.float32)
    return result


def k_means(points: Singles, cells: int) -> Singles:
    """At most `cells` centroids, by Lloyd's algorithm from the first distinct points."""
    head = points[: 4 * cells]
    distinct = np.sort(np.unique(head, axis=0, return_index=True)[1])
    centroids = _as_centroids(head[distinct[:cells]].astype(np.float64))
    exact, columns = points.astype(np.float64), np.arange(len(points))
    for _ in range(_ITERATIONS):
        cell = nearest(points, centroids)
        members = csr_array((np.ones(len(points)), (cell, columns)))
        centroids = _as_centroids(np.asarray(members @ exact)[np.unique(cell)])
    return centroids


class Cells(NamedTuple):
    """Centroids, as int16, under parents. With one parent there is a single level."""

    parents: Array
    centroids: Array
    #: The first centroid of each parent, then their number.
    starts: Ints

    def route(self, points: Singles, reach: Reach) -> Routes:
        """The cells within reach of each point, among the children of its nearest parents."""
        if len(self.parents) == 1 or not len(points):
            return _within(points, self.centroids.astype(np.float32), reach)
        above = _within(points, self.parents.astype(np.float32), _PARENT_REACH)
        order, found = np.argsort(above.cell, kind="stable"), []
        for own in np.split(order, run_starts(above.cell[order]))[1:]:
            first, end = self.starts[above.cell[own[0]] :][:2]
            rows = above.row[own]
            below = _within(points[rows], self.centroids[first:end].astype(np.float32), reach)
            found.append((rows[below.row], first + below.cell, below.score))
        row, cell, score = map(np.concatenate, zip(*found, strict=True))
        return _trimmed(row, cell, score, _units(points), reach)


def from_children(parents: Array, children: list[Array]) -> Cells:
    """Cells from each parent's centroids. A parent without any is left out."""
    sizes = np.array([len(own) for own in children])
    return Cells(
        parents[sizes > 0].astype(np.int16),
        np.concatenate(children).astype(np.int16),
        np.cumsum([0, *sizes[sizes > 0]]),
    )
