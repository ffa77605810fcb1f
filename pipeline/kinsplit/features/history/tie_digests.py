"""A digest of all that ties each row to others: its vector, its keys' values, its known pairs.

An old group whose rows all have the digests that they had is still connected.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kinsplit.core.arrays import Array, Records, flatten, hash64
from kinsplit.engine import Bucket, Executor, Ranges, Shuffle, Task, stage
from kinsplit.kernel.signatures import IDENTITY
from kinsplit.kernel.vector_digests import DIGEST
from kinsplit.stages.components.key_lookup import KeySalts
from kinsplit.stages.components.known_pairs import END
from kinsplit.stages.members import RowSource
from kinsplit.stages.neighbors.encoding import CodeFiles
from kinsplit.storage import scratch


class RowTies(NamedTuple):
    """A partition's rows, and what ties them."""

    source: RowSource
    keys: Sequence[str]
    #: `END` records of its rows, and each vector's `IDENTITY`. Both are empty without vectors.
    known: Ranges
    vectors: Ranges

    def digests(self, task: Task) -> Array:
        """Return what each row's keys and known pairs add to the digest of its vector."""
        keyed, start = self.source.keyed(), self.source.start
        digests, values = np.zeros(self.source.stop - start, DIGEST), KeySalts(self.keys).of(keyed)
        np.add.at(digests, keyed["position"] - start, hash64(values[:, 0], 0))
        for ends in task.stream(self.known, END):
            np.add.at(digests, ends["position"] - start, hash64(ends["hash"], 0))
        return digests

    def identities(self, task: Task) -> tuple[Records, Array]:
        """Return each row's `IDENTITY` with the `digests` added, and its vector's digest alone.

        Without vectors all are zero, since no work is worth reusing.
        """
        if not self.vectors:
            result = np.zeros(self.source.stop - self.source.start, IDENTITY)
            return result, result["digest"]
        result = scratch.load(self.vectors, IDENTITY)
        of_vectors = result["digest"].copy()
        result["digest"] += self.digests(task)
        return result, of_vectors


def row_ties(
    sources: Sequence[RowSource], keys: Sequence[str], known: list[Ranges], files: list[CodeFiles]
) -> list[RowTies]:
    """Return each partition's ties. `known` and `files` have an item for each, or are empty."""
    return [
        RowTies(source, keys, known[n] if known else [], files[n].identities if files else [])
        for n, source in enumerate(sources)
    ]


@stage("pairs")
def sort_known_pairs(
    executor: Executor, ends: Sequence[Ranges], sources: Sequence[RowSource]
) -> list[Ranges]:
    """Return, for each partition, the stored `END` records of its rows."""
    to = Shuffle.by_position(executor.budget, END, sources)
    return executor.each("keep", _persist, to.stored(executor, "sort", flatten(ends)))


def _persist(task: Task, bucket: Bucket) -> Ranges:
    """Copy a bucket to lasting files, since a shuffle's files go when the stage ends."""
    return flatten(map(task.put, bucket.stream(task)))
