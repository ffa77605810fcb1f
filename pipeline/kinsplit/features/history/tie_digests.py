"""A digest of all that ties each row to others: its vector, its keys' values, its known pairs.

An old group whose rows all have the digests that they had is still connected.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kinsplit.core.arrays import Records, flatten, hash64
from kinsplit.engine import Bucket, Executor, Ranges, Shuffle, Task, stage
from kinsplit.kernel.signatures import IDENTITY, identities
from kinsplit.stages.components.key_lookup import KeySalts
from kinsplit.stages.components.known_pairs import END
from kinsplit.stages.members import RowSource
from kinsplit.storage import scratch
from kinsplit.tables.vectors import Vectors


class RowTies(NamedTuple):
    """A partition's rows, and what ties them."""

    source: RowSource
    keys: Sequence[str]
    #: `END` records of its rows, and each vector's `IDENTITY`. Both are empty without vectors.
    known: Ranges
    vectors: Ranges

    def identities(self, task: Task) -> Records:
        """Return each row's `IDENTITY`, whose digest covers its keys and known pairs too.

        Without vectors all are zero, since no work is worth reusing.
        """
        if not self.vectors:
            return np.zeros(self.source.stop - self.source.start, IDENTITY)
        result, keyed = scratch.load(self.vectors, IDENTITY), self.source.keyed()
        digests, values = result["digest"], KeySalts(self.keys).of(keyed)[:, 0]
        np.add.at(digests, keyed["position"] - self.source.start, hash64(values, 0))
        for ends in task.stream(self.known, END):
            np.add.at(digests, ends["position"] - self.source.start, hash64(ends["hash"], 0))
        return result


def row_ties(
    sources: Sequence[RowSource], keys: Sequence[str], known: list[Ranges], vectors: list[Ranges]
) -> list[RowTies]:
    """Return each partition's ties. `known` and `vectors` have an item for each, or are empty."""
    return [
        RowTies(source, keys, known[n] if known else [], vectors[n] if vectors else [])
        for n, source in enumerate(sources)
    ]


@stage("digests")
def digest_vectors(executor: Executor, vectors: Sequence[Vectors]) -> list[Ranges]:
    """Return, for each partition, the stored `IDENTITY` records of its vectors."""
    return executor.each("read", _digest, vectors)


def _digest(task: Task, vectors: Vectors) -> Ranges:
    chunks = vectors.stream(0, vectors.rows, task.budget.task_bytes)
    return task.put(np.concatenate([identities(stored) for _, stored in chunks]))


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
