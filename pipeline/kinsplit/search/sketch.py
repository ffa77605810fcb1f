"""Sketches: short vectors whose product is an upper bound on the cosine.

Split a unit vector into its first k principal coordinates y and the rest, of norm r. By
Cauchy-Schwarz, cos(a, b) <= y_a . y_b + r_a r_b: the product of the sketches (y, r). So a
comparison that the sketches reject is rejected exactly, whatever the basis was fitted on.
"""

from dataclasses import dataclass

import numpy as np

from kinsplit.arrays import Array, Floats
from kinsplit.search import cosine
from kinsplit.search.cosine import Singles

#: With the norm of the rest, each of these fills whole SIMD registers.
LENGTHS = (15, 31, 47, 63, 95, 127)
#: Above this share of survivors, one matrix product costs less than picking them out.
DENSE_SHARE = 0.02
#: Testing a score against the threshold costs as much as this many more coordinates.
_TEST_COST = 24
_TRIAL_ROWS = 1024


@dataclass(frozen=True)
class Sketched:
    """Vectors in the three forms that a comparison goes through, cheapest last."""

    stored: Array
    unit: Singles
    #: With no columns, every comparison is a full one.
    sketch: Singles

    def __len__(self) -> int:
        return len(self.stored)

    def take(self, rows: Array | slice) -> "Sketched":
        return Sketched(self.stored[rows], self.unit[rows], self.sketch[rows])


def slack(width: int) -> float:
    """Covers the worst case of float32 rounding in a sketch, or in the product of two."""
    return float(4 * np.sqrt(min(width, LENGTHS[-1] + 1))) * cosine.float32_error(width)


def sketched(stored: Array, basis: Singles) -> Sketched:
    """Prepare usable vectors. `basis` is (width, k) with orthonormal columns."""
    unit = cosine.unit(stored)
    width, length = basis.shape
    sketch = np.empty((len(unit), length + 1 if length else 0), np.float32)
    if length:
        leading = np.matmul(unit, basis, out=sketch[:, :length])
        sketch[:, length] = np.sqrt(np.maximum(1 - np.vecdot(leading, leading), 0) + slack(width))
    return Sketched(stored, unit, sketch)


def principal_basis(sample: Array) -> Floats:
    """The leading uncentred principal directions, as (width, k), each with a fixed sign."""
    rows, width = sample.shape
    x = sample.astype(np.float64)
    if rows >= width:
        directions = np.linalg.eigh(x.T @ x)[1][:, ::-1]
    else:
        directions = np.linalg.svd(x, full_matrices=False)[2].T
    directions = directions[:, : LENGTHS[-1] + 1]
    peaks = np.take_along_axis(directions, np.abs(directions).argmax(axis=0)[None], axis=0)
    result: Floats = directions * np.sign(peaks)
    return result


def cheapest_length(sample: Array, sets: Array, basis: Singles, threshold: float) -> int:
    """The sketch length, or 0 for none, that is fastest at comparing rows within the same set."""
    width, longest = basis.shape
    order = np.argsort(sets, kind="stable")[:_TRIAL_ROWS]
    compared = np.triu(sets[order][:, None] == sets[order], 1)
    costs = {0: float(width + _TEST_COST)}
    for length in (n for n in LENGTHS if n <= longest and compared.any()):
        sketches = sketched(sample[order], basis[:, :length]).sketch
        survivors = np.sum(compared & (sketches @ sketches.T >= threshold)) / compared.sum()
        costs[length] = length + 1 + _TEST_COST + min(1, survivors / DENSE_SHARE) * costs[0]
    return min(costs, key=lambda length: costs[length])
