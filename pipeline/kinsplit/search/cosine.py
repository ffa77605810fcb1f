"""Cosine similarity of stored vectors, of any float type and any length."""

import numpy as np
from numpy.typing import NDArray

from kinsplit.arrays import Array, Floats, Mask

Singles = NDArray[np.float32]

#: A cosine this far below the threshold still pairs, so that identical vectors pair at 1.
TOLERANCE = 1e-12
_SLICE_VALUES = 2**17


def float32_error(width: int) -> float:
    """The most by which a float32 product of two vectors from `unit` can be wrong."""
    return (2 * width + 16) * 2.0**-24


def usable(stored: Array) -> Mask:
    """The rows that are finite and not zero."""
    # Without its sign bit, a float orders as its bits do. This is much faster on float16.
    bits = stored.view(f"u{stored.itemsize}")
    magnitude = np.iinfo(bits.dtype).max >> 1
    peak = (bits & magnitude).max(axis=1).view(stored.dtype)
    result: Mask = np.isfinite(peak) & (peak != 0)
    return result


def _in_range(stored: Array) -> Array:
    """Each row times a power of two, which is exact, so that its squares fit any float."""
    exponent = np.frexp(np.abs(stored).max(axis=1))[1]
    scaled: Array = np.ldexp(stored, -exponent[:, None])
    return scaled


def as_float32(stored: Array) -> Singles:
    """Usable rows, each times some power of two."""
    if stored.dtype != np.float16:
        return _in_range(stored).astype(np.float32, copy=False)
    # Moving the bits into place is several times faster than NumPy's conversion.
    bits = stored.view(np.int16).astype(np.int32)
    bits <<= 13
    bits &= np.int32(-0x70002000)
    result = bits.view(np.float32)
    result *= np.float32(2.0**112)
    return result


def slices(rows: int, width: int) -> list[slice]:
    """Ranges of rows small enough to stay in the processor's cache from one step to the next."""
    step = max(1, _SLICE_VALUES // width)
    return [slice(start, start + step) for start in range(0, rows, step)]


def unit(stored: Array) -> Singles:
    """Usable rows, scaled to length one."""
    result = np.empty(stored.shape, np.float32)
    for rows in slices(*stored.shape):
        x = as_float32(stored[rows])
        np.multiply(x, 1 / np.sqrt(np.vecdot(x, x))[:, None], out=result[rows])
    return result


def exact_unit(stored: Array) -> Floats:
    """Usable rows, scaled to length one in float64."""
    x: Floats = _in_range(stored) if stored.dtype == np.float64 else stored.astype(np.float64)
    x /= np.sqrt(np.vecdot(x, x))[:, None]
    return x


def exact(left: Array, a: Array, right: Array, b: Array) -> Floats:
    """The float64 cosine of rows `a` of `left` with rows `b` of `right`, pair by pair."""
    result = np.empty(len(a))
    for part in slices(len(a), left.shape[1]):
        result[part] = np.vecdot(exact_unit(left[a[part]]), exact_unit(right[b[part]]))
    return result
