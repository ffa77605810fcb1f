"""One core's rate of exact comparisons, against that of a float32 matrix product."""

import time

import numpy as np

from kinsplit.kernel import rounding
from kinsplit.stages.neighbors import code_lengths, quantization, tiles
from kinsplit.stages.neighbors.tiles import Side
from tests.corpora import unit

SAMPLE_ROWS, LEFT_ROWS, RIGHT_ROWS = 8192, 4096, 16_384
ROWS = 2 * SAMPLE_ROWS + LEFT_ROWS + RIGHT_ROWS
_TILE = 1024


def rates(x, threshold):
    """The sketch's length, and comparisons a second: ours, a bare product's, and with its test."""
    other, sample, left, right = np.split(x[:ROWS], np.cumsum([SAMPLE_ROWS] * 2 + [LEFT_ROWS]))
    directions = quantization.principal_directions(rounding.integer_units(other)[0])
    units = rounding.integer_units(sample)[0]
    quantizer = code_lengths.cheapest_quantizer(directions, sample, threshold)
    tried = code_lengths.trials(units, np.zeros(len(units)), threshold)
    sketch = code_lengths.cheapest_sketch(quantizer, quantizer.encode(sample)[0], tried, threshold)[
        1
    ]
    prefilter = tiles.prefilter(quantizer, threshold, sketch)
    both = (left, right)
    sides = [Side(quantizer.encode(v)[0], np.arange(len(v)), lambda _, v=v: v) for v in both]
    a, b = (unit(v.astype(np.float32)) for v in (left, right))

    def products():
        for i in range(0, len(a), _TILE):
            for j in range(0, len(b), _TILE):
                yield a[i : i + _TILE] @ b[j : j + _TILE].T

    ways = [
        lambda: sum(len(batch.a) for batch in tiles.pairs(*sides, prefilter)),
        lambda: sum(map(len, products())),
        lambda: sum(len(np.flatnonzero(scores >= threshold)) for scores in products()),
    ]
    return sketch, *(len(a) * len(b) / least_seconds(*ways))


def least_seconds(*ways, repeats=5):
    """Each function's best time. They take turns, so that a slow moment hits them all."""
    return np.min([[_timed(way) for way in ways] for _ in range(repeats)], axis=0)


def _timed(function):
    started = time.perf_counter()
    function()
    return time.perf_counter() - started
