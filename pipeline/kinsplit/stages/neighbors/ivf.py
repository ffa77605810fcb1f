"""IVF cells: k-means on codes, and routing codes to their nearest cells.

Which pairs the search finds depends on the cells. All arithmetic here is on integers, so they
depend on neither the batch, the thread count nor the processor.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from kinsplit.core.arrays import Array, Codes, Ints
from kinsplit.kernel import panels, rounding
from kinsplit.kernel.nearest import Nearest
from kinsplit.kernel.panels import Panels

#: Leading coordinates that cells are fitted on. More gain little recall for their cost.
DIMENSIONS = 128
_ITERATIONS = 8
_CENTROID_NORM = 128


class Probing(NamedTuple):
    """A row goes to each cell whose score is within `margin` of its best, up to `max_cells`."""

    margin: int
    max_cells: int


ONLY_NEAREST = Probing(0, 1)


def nearest(codes: Codes, centroids: Codes) -> Array:
    """Return the index of each code's nearest centroid. The first of equals wins."""
    return flat(centroids).route(codes, ONLY_NEAREST)[0][:, 0]


def _as_centroids(sums: Array) -> Codes:
    """Centroids of one length. A short one would be the nearest to far too many rows."""
    exact = sums.astype(np.float64)
    directions = exact / np.sqrt(np.maximum(np.vecdot(exact, exact), 1))[:, None]
    return rounding.to_codes(directions.astype(np.float32), np.zeros(sums.shape[1]), _CENTROID_NORM)


def _k_means(codes: Codes, cells: int) -> Codes:
    points = codes[:, :DIMENSIONS].astype(np.int32)
    head = np.ascontiguousarray(codes[: 4 * cells]).view(f"V{codes.shape[1]}").ravel()
    centroids = _as_centroids(points[np.sort(np.unique(head, return_index=True)[1])[:cells]])
    ones, starts = np.ones(len(points), np.int32), np.arange(len(points) + 1)
    for _ in range(_ITERATIONS):
        cell = nearest(codes, centroids)
        sums = np.asarray(csr_array((ones, cell, starts)).T @ points)
        centroids = _as_centroids(sums[np.flatnonzero(np.bincount(cell))])
    return centroids


def _in_order(centroids: Codes) -> Codes:
    if len(centroids) < 8:
        return centroids
    above = _in_order(_k_means(centroids, math.isqrt(2 * len(centroids))))
    return centroids[np.argsort(nearest(centroids, above), kind="stable")]


def k_means(codes: Codes, cells: int) -> Codes:
    """Return at most `cells` centroids, by Lloyd's algorithm from the first distinct codes.

    Similar centroids are next to each other, so that the cells of one row often share a bucket.
    """
    return _in_order(_k_means(codes, cells))


@dataclass(frozen=True)
class Cells:
    """Centroids under parents. With one parent there is a single level."""

    parents: Codes
    #: Chooses the parents whose centroids a row is scored against.
    parent_probing: Probing
    centroids: Codes
    #: The first centroid of each parent, then their number.
    starts: Ints

    @cached_property
    def _panels(self) -> list[Panels]:
        length = self.centroids.shape[1]
        return [panels.pack(self.centroids[a:b], length) for a, b in pairwise(self.starts)]

    def route(self, codes: Codes, probing: Probing) -> tuple[Array, Array]:
        """Return each code's cells, and how far each one's score is below the best.

        Both arrays are (rows, `probing.max_cells`). The best cell is first, and -1 fills the rest.
        """
        found = Nearest(codes, probing.max_cells, probing.margin)
        if len(self.parents) == 1:
            found.offer(np.arange(len(codes)), self._panels[0], 0)
            return found.result()
        above = flat(self.parents).route(codes, self.parent_probing)[0].ravel()
        order = np.flatnonzero(above >= 0)
        order = order[np.argsort(above[order].astype(np.uint16), kind="stable")]
        ends = np.cumsum(np.bincount(above[order], minlength=len(self.parents)))
        for parent, rows in enumerate(np.split(order // self.parent_probing.max_cells, ends[:-1])):
            if len(rows):
                found.offer(rows, self._panels[parent], int(self.starts[parent]))
        return found.result()


def flat(centroids: Codes) -> Cells:
    """Return cells in one level: every code is scored against all these centroids."""
    return Cells(centroids[:1], ONLY_NEAREST, centroids, np.array([0, len(centroids)]))


def from_children(parents: Codes, parent_probing: Probing, children: list[Codes]) -> Cells:
    """Return cells in two levels, from each parent's centroids. A parent with none is left out."""
    sizes = np.array([len(centroids) for centroids in children])
    starts = np.cumsum([0, *sizes[sizes > 0]])
    return Cells(parents[sizes > 0], parent_probing, np.concatenate(children), starts)
