"""The cosines of known pairs, computed from their vectors whatever the thresholds are."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from kinsplit.core.arrays import Array, Ints, first_equal, hash64
from kinsplit.engine import Executor, Ranges, stage
from kinsplit.kernel import exact, rounding
from kinsplit.pipelines.calibrate.survey import Scale
from kinsplit.stages.components.forest import LINK
from kinsplit.storage import scratch
from kinsplit.tables.vectors import Vectors

#: With more pairs than this, or more bytes of their vectors, a sample is measured.
_MAX_PAIRS, _MAX_BYTES = 50_000, 2**27


@stage("known")
def count_known(
    executor: Executor,
    scale: Scale,
    links: Ranges,
    partitions: Sequence[Vectors],
    partition_rows: int,
) -> tuple[list[int], bool]:
    """Count the known pairs by the level that their cosine reaches.

    The first count is of those below every threshold, and a count for each level follows. Pairs
    with an unusable vector are left out. Also returns whether the counts are of a sample.
    """
    max_pairs = min(_MAX_PAIRS, _MAX_BYTES // (2 * np.dtype([partitions[0].field]).itemsize))
    batches = scratch.batches(links, executor.budget.task_bytes // (2 * LINK.itemsize))
    jobs = [(max_pairs, batch) for batch in ([], *batches)]
    ends = executor.tree_reduce("sample", _ends, jobs, partial(_sampled, max_pairs))
    ends, is_sample = ends[:max_pairs], len(ends) > max_pairs
    positions, index = np.unique(ends.ravel(), return_inverse=True)
    numbers = positions // partition_rows
    reads = [(part, positions[numbers == n] % partition_rows) for n, part in enumerate(partitions)]
    vectors: Array = executor.tree_reduce("read", Vectors.take, reads, np.concatenate)
    pairs = index.reshape(-1, 2)
    a, b = np.ascontiguousarray(pairs[rounding.usable(vectors)[pairs].all(axis=1)].T)
    reached = scale.level(exact.cosines(vectors, a, vectors, b, 0))
    counts = np.bincount(reached + 1, minlength=len(scale.thresholds) + 1)
    counts[0] += len(pairs) - len(a)
    return counts.tolist(), is_sample


def _ends(max_pairs: int, ranges: Ranges) -> Ints:
    links = scratch.load(ranges, LINK)
    return _sampled(max_pairs, [np.sort(np.stack([links["a"], links["b"]], axis=1), axis=1)])


def _sampled(max_pairs: int, parts: list[Ints]) -> Ints:
    """Sample up to `max_pairs + 1` distinct pairs, as (pairs, 2). The last shows an overflow."""
    ends = np.concatenate(parts)
    ends = ends[first_equal(*ends.T) == np.arange(len(ends))]
    random_keys = hash64(ends[:, 0] ^ hash64(ends[:, 1], 0).view(np.int64), 0)
    chosen: Ints = ends[np.argsort(random_keys)[: max_pairs + 1]]
    return chosen
