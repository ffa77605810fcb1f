"""A 64-bit digest of each vector's bytes, to see later whether it has changed.

Outputs store these: see `features.history.history_files.METHOD`.
"""

import numpy as np

from kinsplit.core.arrays import Array
from kinsplit.kernel.target import compiled

DIGEST = np.dtype(np.uint64)


def digests(stored: Array) -> Array:
    """Return one `DIGEST` for each row of (rows, dimensions) vectors, from their stored bytes."""
    data = np.ascontiguousarray(stored).view(np.uint8)
    if spare := -data.shape[1] % DIGEST.itemsize:
        data = np.pad(data, ((0, 0), (0, spare)))
    words, result = data.view(DIGEST), np.empty(len(data), DIGEST)
    words.flags.writeable = False
    _digests(words, result)
    return result


@compiled
def _digests(words: Array, result: Array) -> None:
    """A sum of SplitMix64 finalisers, which needs no word before the next."""
    for row in range(len(words)):
        total = np.uint64(0)
        for n in range(words.shape[1]):
            x = words[row, n] + np.uint64(n + 1) * np.uint64(0x9E3779B97F4A7C15)
            x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
            x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
            total += x ^ (x >> np.uint64(31))
        result[row] = total
