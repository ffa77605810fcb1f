"""Cells: spherical k-means on projected vectors, in whole numbers.

Which pairs the search finds depends on the cells, and a float score depends on the batch, the
thread count and the processor. So every factor here is a whole number, small enough that each
partial sum of a product stays below 2**24. A float32 matrix product is then exact.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from kinsplit.arrays import Array, Floats, Ints, run_starts
from kinsplit.search import cosine
from kinsplit.search.cosine import Singles

#: Principal coordinates that cells are fitted on. More gained no recall on real embeddings.
DIMENSIONS = 64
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


def _best(scores: Singles, count: int) -> tuple[Ints, Singles]:
    """The columns and values of each row's highest scores, which are struck out. First ties win."""
    rows = np.arange(len(scores))
    columns = np.empty((len(scores), count), np.int64)
    values = np.empty((len(scores), count), np.float32)
    for rank in range(count):
        columns[:, rank] = top = scores.argmax(axis=1)
        values[:, rank] = scores[rows, top]
        scores[rows, top] = -np.inf
    return columns, values


def nearest(points: Singles, centroids: Singles, count: int) -> tuple[Ints, Singles]:
    """The `count` nearest centroids of each point, nearest first, and their scores."""
    step = max(64, _SCORES_AT_ONCE // len(centroids))
    found = [
        _best(points[start : start + step] @ centroids.T, count)
        for start in range(0, max(1, len(points)), step)
    ]
    columns, values = map(np.concatenate, zip(*found, strict=True))
    return columns, values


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
        cell = nearest(points, centroids, 1)[0][:, 0]
        members = csr_array((np.ones(len(points)), (cell, columns)))
        centroids = _as_centroids((members @ exact)[np.unique(cell)])
    return centroids


class Cells(NamedTuple):
    """Centroids, as int16, under parents. With one parent there is a single level."""

    parents: Array
    centroids: Array
    #: The first centroid of each parent, then their number.
    starts: Ints

    def route(self, points: Singles, count: int) -> Ints:
        """Each point's nearest cells, as (points, count), with -1 where there are too few."""
        probes = min(count + 1, len(self.parents))
        parents = nearest(points, self.parents.astype(np.float32), probes)[0].ravel()
        cells = np.full((len(parents), count), -1)
        scores = np.full((len(parents), count), -np.inf, np.float32)
        order = np.argsort(parents, kind="stable")
        for own in np.split(order, run_starts(parents[order]))[1:]:
            first, end = self.starts[parents[own[0]] :][:2]
            if found := min(count, end - first):
                children = self.centroids[first:end].astype(np.float32)
                child, scores[own, :found] = nearest(points[own // probes], children, found)
                cells[own, :found] = first + child
        shape = (len(points), probes * count)
        best, best_scores = _best(scores.reshape(shape), count)
        return np.where(
            best_scores > -np.inf, np.take_along_axis(cells.reshape(shape), best, 1), -1
        )


def from_children(parents: Array, children: list[Array]) -> Cells:
    """Cells from each parent's centroids. A parent without any is left out."""
    sizes = np.array([len(own) for own in children])
    return Cells(
        parents[sizes > 0].astype(np.int16),
        np.concatenate(children).astype(np.int16),
        np.cumsum([0, *sizes[sizes > 0]]),
    )
