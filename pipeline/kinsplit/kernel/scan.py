"""The fused test of many codes against many: sketches in tiles, then whole codes."""

from typing import NamedTuple

import numpy as np

from kinsplit.core.arrays import Array, Codes, Ints, Mask
from kinsplit.kernel.panels import GROUP, LIFT, PADDING, SUM, Panels, spread
from kinsplit.kernel.simd import TILE_COLUMNS, TILE_ROWS, lowest_bit, squared_distance, tile_hits
from kinsplit.kernel.target import compiled

#: Rows that meet a panel while it is in the first-level cache.
STRIP = 4 * TILE_ROWS
_MIN_BATCH = 2**14
_NEVER = 2**15 - 1


class Limits(NamedTuple):
    """The maximum squared distances that a pair's sketches, and its whole codes, can have."""

    sketch: int
    code: int


def close_codes(
    left: Codes, start: int, right: Codes, panels: Panels, limits: Limits, is_triangle: bool
) -> tuple[int, Ints, Ints]:
    """(stop, a, b): each row a of `left`, from `start` to `stop`, and each b within the limits.

    `panels` holds the sketches of `right`. In a triangle, a < b. The scan stops early, after a
    whole strip, once it has found a few for each row of `right`.
    """
    enough = max(_MIN_BATCH, 8 * len(right))
    found = np.empty((enough + STRIP * len(right), 2), np.int32)
    words = np.zeros((STRIP, panels.values.shape[1]), np.uint32)
    space = (words, np.empty(STRIP, SUM), np.empty((STRIP * len(panels.values) + 1, 3), np.int64))
    stop, count = _scan(left, start, right, *panels, *limits, is_triangle, enough, found, *space)
    return stop, found[:count, 0].astype(np.int64), found[:count, 1].astype(np.int64)


def within(left: Codes, a: Ints, right: Codes, b: Ints, limit: int) -> tuple[Ints, Ints]:
    """The rows `a` and `b` whose whole codes are within a squared distance."""
    is_close = np.empty(len(a), bool)
    _within(left, a, right, b, limit, is_close)
    return a[is_close], b[is_close]


@compiled
def _within(left: Codes, a: Ints, right: Codes, b: Ints, limit: int, is_close: Mask) -> None:
    for n in range(len(a)):
        is_close[n] = squared_distance(left, a[n], right, b[n]) <= limit


@compiled
def _scan(
    left: Codes,
    start: int,
    right: Codes,
    values: Array,
    starts: Array,
    sketch_limit: int,
    code_limit: int,
    is_triangle: bool,
    enough: int,
    found: Array,
    words: Array,
    floors: Array,
    hits: Array,
) -> tuple[int, int]:
    count = 0
    while start < len(left) and count < enough:
        rows = min(STRIP, len(left) - start)
        for row in range(STRIP):
            a, square = start + min(row, rows - 1), 0
            spread(left, a, words, row)
            for n in range(words.shape[1] * GROUP):
                square += left[a, n] * left[a, n]
            limit = max(PADDING + 1, LIFT + (square - sketch_limit) // 2)
            floors[row] = limit if row < rows else _NEVER
        hit_count = 0
        for panel in range(start // TILE_COLUMNS if is_triangle else 0, len(values)):
            for row in range(0, rows, TILE_ROWS):
                hit_count = tile_hits(words, row, values, starts, panel, floors, hits, hit_count)
        # In a loop of their own, the survivors wait for memory side by side.
        for n in range(hit_count):
            mask, a, first = hits[n, 0], start + hits[n, 1], hits[n, 2] * TILE_COLUMNS
            while mask:
                b = first + lowest_bit(mask)
                mask &= ~(1 << lowest_bit(mask))
                found[count, 0], found[count, 1] = a, b
                is_close = squared_distance(left, a, right, b) <= code_limit
                count += is_close & ((a < b) | (not is_triangle))
        start += rows
    return start, count
