"""Every pair between two sets of vectors, exactly.

Sketches reject most comparisons, whole codes nearly all the rest, and float64 decides. Where codes
reject too little, a float32 matrix product takes their place. The pairs are the same either way.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kinsplit.arrays import Array, Codes, Floats, Ints, Mask, Singles
from kinsplit.kernel import exact, panels, rounding, scan
from kinsplit.kernel.exact import TOLERANCE
from kinsplit.kernel.panels import Panels
from kinsplit.kernel.scan import Limits
from kinsplit.kernel.sets import NO_SETS
from kinsplit.search.codes import Coder

#: An exact cosine costs as much as this many entries of a matrix product.
EXACT_COST = 32
_DENSE_TILE = (256, 1024)
#: After codes fail to thin a batch, this many rows go without them.
_DENSE_RUN = 4096
#: A row that may pair with one of this many meets no more, so a clump costs no square.
_CODES_AT_ONCE = 1024


class Sieve(NamedTuple):
    threshold: float
    #: The coordinates in a sketch. With 0, no codes are used.
    sketch: int
    limits: Limits


def sieve(coder: Coder, threshold: float, sketch: int, *, is_exact: bool = True) -> Sieve:
    """One that is not exact may, very rarely, reject a pair, and leaves far fewer to check."""
    limits = Limits(coder.limit(threshold, sketch), coder.limit(threshold, coder.length))
    if not is_exact:
        likely = coder.likely_limit(threshold)
        limits = Limits(min(limits.sketch, likely), likely)
    return Sieve(threshold, sketch, limits)


@dataclass(frozen=True)
class Side:
    """Some usable `rows` of stored vectors, and their codes."""

    codes: Codes
    rows: Ints
    #: Gives the vectors. It is not called while the codes reject everything.
    stored: Callable[[], Array]
    _panels: dict[int, Panels] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, index: Ints) -> "Side":
        return Side(self.codes.take(index, axis=0), self.rows[index], self.stored)

    def panels(self, sketch: int) -> Panels:
        if sketch not in self._panels:
            self._panels[sketch] = panels.pack(self.codes, sketch)
        return self._panels[sketch]

    @cached_property
    def units(self) -> Singles:
        return rounding.whole_units(self.stored()[self.rows])[0]


class Batch(NamedTuple):
    """Pairs, as rows of the two sides' stored vectors."""

    a: Ints
    b: Ints
    similarity: Floats
    #: Likely pairs that were left out because their rows were joined already.
    skipped: int
    #: This many of the left side's first rows have now met all of the right side.
    done: int


def pairs(left: Side, right: Side, sieve: Sieve, sets: Ints = NO_SETS) -> Iterator[Batch]:
    """Each pair once, in batches of bounded size. A side with itself gives those of two rows.

    With `sets`, as in `exact.cosines`, only the pairs that join two sets are given.
    """
    done, dense_until = 0, 0 if sieve.sketch else len(left)

    def settled(a: Ints, b: Ints, done: int) -> Batch:
        a, b, similarity = left.rows[a], right.rows[b], np.empty(0)
        if len(a):
            similarity = exact.cosines(left.stored(), a, right.stored(), b, sieve.threshold, sets)
        kept = np.flatnonzero(similarity >= sieve.threshold - TOLERANCE)
        return Batch(a[kept], b[kept], similarity[kept], int(np.isnan(similarity).sum()), done)

    while done < len(left) and len(right):
        start = done
        if start < dense_until:
            done = min(len(left), start + _DENSE_TILE[0])
            for first in range(start if left is right else 0, len(right), _DENSE_TILE[1]):
                a, b = _by_product(left, slice(start, done), right, first, sieve.threshold)
                if sieve.sketch:
                    # Which rows come this way depends on the budget, and the pairs must not.
                    a, b = scan.within(left.codes, a, right.codes, b, sieve.limits.code)
                yield settled(a, b, done if first + _DENSE_TILE[1] >= len(right) else start)
            continue
        columns = right.panels(sieve.sketch)
        done, a, b = scan.close_codes(
            left.codes, start, right.codes, columns, sieve.limits, left is right
        )
        batch = settled(a, b, done)
        if EXACT_COST * (len(a) - len(batch.a) - batch.skipped) > (done - start) * len(right):
            dense_until = done + _DENSE_RUN
        yield batch


def may_pair(left: Codes, right: Codes, sieve: Sieve) -> Mask:
    """The rows of `left` whose codes do not rule out a pair with some row of `right`."""
    result, undecided = np.zeros(len(left), bool), np.arange(len(left))
    for start in range(0, len(right), _CODES_AT_ONCE):
        if result[undecided].any():
            left, undecided = left[~result[undecided]], undecided[~result[undecided]]
        done, others = 0, right[start : start + _CODES_AT_ONCE]
        packed = panels.pack(others, sieve.sketch)
        while done < len(left):
            done, rows, _ = scan.close_codes(left, done, others, packed, sieve.limits, False)
            result[undecided[rows]] = True
    return result


def _by_product(
    left: Side, rows: slice, right: Side, first: int, threshold: float
) -> tuple[Ints, Ints]:
    # Sums of whole numbers below 2**24 are exact, and the few above it are off by less than 2.
    scores = left.units[rows] @ right.units[first : first + _DENSE_TILE[1]].T
    width = left.units.shape[1]
    error = (1 + rounding.unit_error(width)) ** 2 - 1 + 2 * (width + 2) / rounding.UNIT**2
    passed = np.flatnonzero(scores >= np.float32((threshold - error) * rounding.UNIT**2))
    a, b = np.divmod(passed, scores.shape[1])
    a, b = a + rows.start, b + first
    return (a[a < b], b[a < b]) if left is right else (a, b)
