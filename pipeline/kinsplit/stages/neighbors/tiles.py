"""Every pair between two sets of vectors, exactly.

Sketches reject most comparisons, full codes nearly all the rest, and float64 decides. Where codes
reject too little, a float32 matrix product takes their place. The pairs are the same either way.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kinsplit.core.arrays import Array, Codes, Floats, Ints, Mask, Singles
from kinsplit.kernel import exact, panels, rounding, scan
from kinsplit.kernel.exact import TOLERANCE
from kinsplit.kernel.panels import Panels
from kinsplit.kernel.scan import Limits
from kinsplit.kernel.union_find import NO_SETS
from kinsplit.stages.neighbors.quantization import Quantizer

#: An exact cosine costs as much as this many entries of a matrix product.
EXACT_COST = 32
_DENSE_TILE = (256, 1024)
#: After codes fail to thin a batch, this many rows go without them.
_DENSE_RUN = 4096
#: A row that may pair with one of this many meets no more, so a dense cluster is not quadratic.
_CODES_AT_ONCE = 1024


class Prefilter(NamedTuple):
    threshold: float
    #: The coordinates in a sketch. With 0, no codes are used.
    sketch: int
    limits: Limits


def prefilter(
    quantizer: Quantizer, threshold: float, sketch: int, shares: Sequence[float] = ()
) -> Prefilter:
    """Return the limits on code distances beyond which two rows are no pair.

    `sketch` is the number of coordinates that are compared first. With the two `shares` of the
    likely limit that a pair's sketches and codes stay in, it is not exact. It may then, rarely,
    reject a pair, and leaves far fewer candidates to check.
    """
    limits = [quantizer.limit(threshold, used) for used in (sketch, quantizer.length)]
    for n, share in enumerate(shares):
        limits[n] = min(limits[n], math.ceil(share * quantizer.likely_limit(threshold)))
    return Prefilter(threshold, sketch, Limits(*limits))


@dataclass(frozen=True)
class Side:
    """Some usable `rows` of stored vectors, and their codes."""

    codes: Codes
    rows: Ints
    #: Returns the matrix that `rows` index, in which at least the rows that it is given are filled.
    stored: Callable[[Ints], Array]
    _panels: dict[int, Panels] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, index: Ints) -> "Side":
        return Side(self.codes.take(index, axis=0), self.rows[index], self.stored)

    def panels(self, sketch: int) -> Panels:
        """Return the codes' first `sketch` coordinates, packed for the kernel once."""
        if sketch not in self._panels:
            self._panels[sketch] = panels.pack(self.codes, sketch)
        return self._panels[sketch]

    @cached_property
    def units(self) -> Singles:
        return rounding.integer_units(self.stored(self.rows)[self.rows])[0]


class Batch(NamedTuple):
    """Pairs, as rows of the two sides' stored vectors."""

    a: Ints
    b: Ints
    similarity: Floats
    #: Likely pairs that were left out because their rows were joined already.
    skipped: int
    #: This many of the left side's first rows have now met all of the right side.
    done: int


def pairs(left: Side, right: Side, prefilter: Prefilter, sets: Ints = NO_SETS) -> Iterator[Batch]:
    """Yield each pair of a left and a right row once, in batches of bounded size.

    If `left is right`, no row is paired with itself. With `sets`, a union-find forest as in
    `exact.cosines`, only the pairs that join two sets are yielded.
    """
    threshold, limits = prefilter.threshold, prefilter.limits
    done, dense_until = 0, 0 if prefilter.sketch else len(left)

    def verify(a: Ints, b: Ints, done: int) -> Batch:
        a, b, similarity = left.rows[a], right.rows[b], np.empty(0)
        if len(a):
            similarity = exact.cosines(left.stored(a), a, right.stored(b), b, threshold, sets)
        hits = np.flatnonzero(similarity >= threshold - TOLERANCE)
        return Batch(a[hits], b[hits], similarity[hits], int(np.isnan(similarity).sum()), done)

    while done < len(left) and len(right):
        start = done
        if start < dense_until:
            done = min(len(left), start + _DENSE_TILE[0])
            for first in range(start if left is right else 0, len(right), _DENSE_TILE[1]):
                a, b = _by_product(left, slice(start, done), right, first, threshold)
                if prefilter.sketch:
                    # Which rows come this way depends on the budget, and the pairs must not.
                    a, b = scan.within(left.codes, a, right.codes, b, limits.code)
                yield verify(a, b, done if first + _DENSE_TILE[1] >= len(right) else start)
            continue
        packed = right.panels(prefilter.sketch)
        done, a, b = scan.close_codes(left.codes, start, right.codes, packed, limits, left is right)
        batch = verify(a, b, done)
        if EXACT_COST * (len(a) - len(batch.a) - batch.skipped) > (done - start) * len(right):
            dense_until = done + _DENSE_RUN
        yield batch


def may_pair(left: Codes, right: Codes, prefilter: Prefilter) -> Mask:
    """Return a mask of the rows of `left` whose codes allow a pair with some row of `right`."""
    result, undecided = np.zeros(len(left), bool), np.arange(len(left))
    for start in range(0, len(right), _CODES_AT_ONCE):
        if result[undecided].any():
            left, undecided = left[~result[undecided]], undecided[~result[undecided]]
        done, others = 0, right[start : start + _CODES_AT_ONCE]
        packed = panels.pack(others, prefilter.sketch)
        while done < len(left):
            done, rows, _ = scan.close_codes(left, done, others, packed, prefilter.limits, False)
            result[undecided[rows]] = True
    return result


def _by_product(
    left: Side, rows: slice, right: Side, first: int, threshold: float
) -> tuple[Ints, Ints]:
    # Sums of integers below 2**24 are exact, and the few above it are off by less than 2.
    scores = left.units[rows] @ right.units[first : first + _DENSE_TILE[1]].T
    dimensions = left.units.shape[1]
    error = (1 + rounding.unit_error(dimensions)) ** 2 - 1 + 2 * (dimensions + 2) / rounding.UNIT**2
    passed = np.flatnonzero(scores >= np.float32((threshold - error) * rounding.UNIT**2))
    a, b = np.divmod(passed, scores.shape[1])
    a, b = a + rows.start, b + first
    return (a[a < b], b[a < b]) if left is right else (a, b)
