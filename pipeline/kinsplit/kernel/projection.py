"""The product of unit vectors, rounded to integers, and a basis of integers.

Every sum is below 2**24, so 16-bit multiplications and a float32 product give the same.
"""

from collections.abc import Callable

import numpy as np

from kinsplit.core.arrays import Array, Singles
from kinsplit.kernel.simd import PRODUCT_COLUMNS, TILE_ROWS, tile_products
from kinsplit.kernel.target import INSTRUCTIONS, compiled


def onto(basis: Singles) -> Callable[[Singles], Singles]:
    """The function `units @ basis`, for a basis whose columns are a multiple of `CODE_STEP`."""
    if not INSTRUCTIONS.pair_intrinsic:
        return lambda units: units @ basis
    dimensions, length = basis.shape
    even = np.pad(basis.astype(np.int16), ((0, dimensions % 2), (0, 0)))
    by_pair = even.reshape(-1, 2, length // PRODUCT_COLUMNS, PRODUCT_COLUMNS)
    panels = np.ascontiguousarray(by_pair.transpose(2, 0, 3, 1))

    def project(units: Singles) -> Singles:
        points = np.empty((len(units), length), np.float32)
        space = np.zeros((TILE_ROWS, len(even)), np.int16), np.empty((TILE_ROWS, length), np.int32)
        _project(units, panels, *space, points)
        return points

    return project


@compiled
def _project(units: Singles, panels: Array, strip: Array, sums: Array, points: Singles) -> None:
    for start in range(0, len(units), TILE_ROWS):
        rows = min(TILE_ROWS, len(units) - start)
        for row in range(rows):
            for n in range(units.shape[1]):
                strip[row, n] = np.int32(units[start + row, n])
        for panel in range(len(panels)):
            tile_products(strip, 0, panels, panel, sums)
        for row in range(rows):
            for n in range(points.shape[1]):
                points[start + row, n] = sums[row, n]
