"""Codes laid out for the tiles, whose score for codes a and b is a.b - |b|^2 // 2 + `LIFT`.

That falls as the distance from a to b grows. Within `PEAK` and `RADIUS`, no two products
overflow 16 bits and neither does a score, so that processors without VNNI can sum in 16 bits.
"""

from typing import NamedTuple

import numpy as np

from kinsplit.core.arrays import Array, Codes
from kinsplit.kernel.simd import TILE_COLUMNS
from kinsplit.kernel.target import INSTRUCTIONS, compiled

#: The maximum size of a code's coordinate, and of the whole code.
PEAK = 90
RADIUS = 181
LIFT = RADIUS**2 // 2
#: The score of the columns that pad a panel. Every real one is higher.
PADDING = -(2**15)
GROUP = INSTRUCTIONS.group
SUM = np.dtype(f"i{GROUP}")
_UNSIGNED = np.uint32 if GROUP == 4 else np.uint16
#: A group whose bytes are all one.
_ONES = int.from_bytes(b"\1" * GROUP)
_RAISE = 0 if INSTRUCTIONS.is_signed else PEAK
_CACHE_LINE = 64


class Panels(NamedTuple):
    #: (panels, steps, `TILE_COLUMNS`) groups of coordinates.
    values: Array
    #: (panels, `TILE_COLUMNS`) values that each column's scores begin from.
    starts: Array


def pack(codes: Codes, length: int) -> Panels:
    """The first `length` coordinates of each code, as columns. `length` is a multiple of 4."""
    if not 0 < length <= codes.shape[1] or length % 4:
        raise ValueError(f"cannot pack {length} of {codes.shape[1]} coordinates")
    shape = (-(-len(codes) // TILE_COLUMNS), length // GROUP, TILE_COLUMNS)
    size = shape[0] * length * TILE_COLUMNS
    space = np.zeros(size + _CACHE_LINE, np.int8)
    values = space[-space.ctypes.data % _CACHE_LINE :][:size].view(SUM).reshape(shape)
    starts = np.full((shape[0], TILE_COLUMNS), PADDING, SUM)
    _pack(codes, codes.view(SUM), values, starts)
    return Panels(values, starts)


@compiled
def _pack(codes: Codes, groups: Array, values: Array, starts: Array) -> None:
    for b in range(len(codes)):
        panel, column = b // TILE_COLUMNS, b % TILE_COLUMNS
        for step in range(values.shape[1]):
            values[panel, step, column] = groups[b, step]
        total = square = 0
        for n in range(values.shape[1] * GROUP):
            total += codes[b, n]
            square += codes[b, n] * codes[b, n]
        # This may wrap around in 16 bits. The products then wrap it back.
        starts[panel, column] = LIFT - square // 2 - _RAISE * total


@compiled
def spread(codes: Codes, a: int, words: Array, row: int) -> None:
    """Lay code `a` out as a row of a tile. A word of four bytes holds one group, twice if it fits.

    Most instructions multiply unsigned bytes by signed ones, so rows are raised by `_RAISE`, and
    `pack` takes that off again.
    """
    groups = codes[a].view(_UNSIGNED)
    for step in range(words.shape[1]):
        # With its sign flipped, a byte is 128 higher, so none borrows from the next.
        word = (groups[step] ^ 128 * _ONES) - (128 - _RAISE) * _ONES if _RAISE else groups[step]
        words[row, step] = word if GROUP == 4 else word | word << 16
