"""Reading stored vectors, of any float type and any length, without copying them first."""

import numpy as np
from numpy.lib.stride_tricks import as_strided

from kinsplit.core.arrays import Array, Floats
from kinsplit.kernel.simd import as_float64
from kinsplit.kernel.target import compiled

_MAGNITUDE = 2**63 - 1
_SAFE = 2.0**200


def as_table(stored: Array) -> Array:
    """A contiguous array whose rows begin with the vectors, even if they are a record's field.

    Only the vectors' columns may be read. One array type means one compilation.
    """
    apart, step = stored.strides
    if step != stored.itemsize or apart < step * stored.shape[1] or not stored.flags.aligned:
        stored = stored.copy()
        apart, step = stored.itemsize * stored.shape[1], stored.itemsize
    values = stored.view(np.uint16) if stored.dtype == np.float16 else stored
    return as_strided(values, (len(stored), apart // step), (apart, step), writeable=False)


@compiled
def load(table: Array, row: int, x: Floats) -> float:
    """Put a vector in `x`, times a power of two if its squares might not fit a float.

    Returns the size of its largest value, or 0 if the vector is zero or not finite.
    """
    bits = np.int64(0)
    for n in range(len(x)):
        x[n] = as_float64(table[row, n])
        # Without its sign, a float orders as its bits do, and NaN comes last.
        bits = max(bits, np.float64(x[n]).view(np.int64) & _MAGNITUDE)
    peak = float(np.int64(bits).view(np.float64))
    if not 0 < peak < np.inf:
        return 0.0
    while not 1 / _SAFE <= peak <= _SAFE:
        factor = _SAFE if peak < 1 else 1 / _SAFE
        peak *= factor
        for n in range(len(x)):
            x[n] *= factor
    return peak
