"""The cosines of known pairs, computed from their vectors whatever the thresholds are."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from kinsplit.arrays import Array, Ints, first_equal, scramble
from kinsplit.calibration.survey import Scale
from kinsplit.groups.forest import LINK
from kinsplit.kernel import exact, rounding
from kinsplit.reading.vectors import Vectors
from kinsplit.runtime import exchange
from kinsplit.runtime.exchange import Parcel
from kinsplit.runtime.tasks import Stage

#: More pairs than fit these are sampled.
_MOST_PAIRS, _MOST_BYTES = 50_000, 2**27


def levels(
    stage: Stage, scale: Scale, links: Sequence[Parcel], blocks: Sequence[Vectors], block_rows: int
) -> tuple[list[int], bool]:
    """The pairs below the first level and then at each, and whether they are a sample."""
    most = min(_MOST_PAIRS, _MOST_BYTES // (2 * np.dtype([blocks[0].field]).itemsize))
    batches = exchange.batches(links, stage.budget.task_bytes // (2 * LINK.itemsize))
    jobs = [(most, own) for own in ([], *batches)]
    ends = stage.fold("sample", _ends, jobs, partial(_sampled, most))
    ends, is_sample = ends[:most], len(ends) > most
    positions, index = np.unique(ends.ravel(), return_inverse=True)
    numbers = positions // block_rows
    reads = [(own, positions[numbers == n] % block_rows) for n, own in enumerate(blocks)]
    vectors: Array = stage.fold("read", Vectors.take, reads, np.concatenate)
    pairs = index.reshape(-1, 2)
    a, b = np.ascontiguousarray(pairs[rounding.usable(vectors)[pairs].all(axis=1)].T)
    reached = scale.level(exact.cosines(vectors, a, vectors, b, 0))
    counts = np.bincount(reached + 1, minlength=len(scale.thresholds) + 1)
    counts[0] += len(pairs) - len(a)
    return counts.tolist(), is_sample


def _ends(most: int, parcels: Sequence[Parcel]) -> Ints:
    links = exchange.load(parcels, LINK)
    return _sampled(most, [np.sort(np.stack([links["a"], links["b"]], axis=1), axis=1)])


def _sampled(most: int, parts: list[Ints]) -> Ints:
    """Different pairs, and one more than is wanted if there are more."""
    ends = np.concatenate(parts)
    ends = ends[first_equal(*ends.T) == np.arange(len(ends))]
    lots = scramble(ends[:, 0] ^ scramble(ends[:, 1], 0).view(np.int64), 0)
    chosen: Ints = ends[np.argsort(lots)[: most + 1]]
    return chosen
