"""Regrouping records between tasks, through storage.

A map task writes one object, sorted by bucket, and a reducer reads its byte range of each. With
more buckets than `fan_out`, a range holds several buckets and merge passes sort it further, as in a
radix sort. So requests never grow as map tasks times buckets.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Annotated, Any, NamedTuple, Protocol, Self, TypeVarTuple

import numpy as np
from pydantic import PlainSerializer, PlainValidator

from kinsplit.core.arrays import Array, Records, flatten
from kinsplit.engine.executor import Budget, Executor, Task
from kinsplit.storage import scratch
from kinsplit.storage.scratch import PASSING, Ranges, RecordRange

Args = TypeVarTuple("Args")

#: The key of records that name their bucket themselves.
BUCKET = ("bucket", np.uint32)
#: Records are put in order this much at a time, which stays in the processor's cache.
_SORTED_BYTES = 2**19


class MapOutput(NamedTuple):
    """A map task's object, and the record at which each of its ranges begins."""

    url: str
    #: An array, since the client holds one for each map task. JSON stores it as a list.
    offsets: Annotated[
        np.ndarray, PlainValidator(np.array), PlainSerializer(lambda offsets: offsets.tolist())
    ]


MapOutputs = list[MapOutput]


@dataclass(frozen=True)
class Bucket:
    """The records that a shuffle has for one reducer, in the order in which they were written."""

    ranges: Ranges
    dtype: np.dtype[Any]

    def __len__(self) -> int:
        return scratch.count(self.ranges)

    def load(self) -> Records:
        return scratch.load(self.ranges, self.dtype)

    def stream(self, task: Task) -> Iterator[Records]:
        return task.stream(self.ranges, self.dtype)

    def batches(self, max_records: int) -> Iterator["Bucket"]:
        return (Bucket(batch, self.dtype) for batch in scratch.batches(self.ranges, max_records))


@dataclass(frozen=True)
class Shuffled:
    """A shuffle's buckets. Each is listed when it is asked for: all at once could fill the client.

    Their files are deleted when the stage ends.
    """

    dtype: np.dtype[Any]
    #: Each group of outputs holds the next `per_group` buckets.
    groups: Sequence[MapOutputs]
    per_group: int
    buckets: int

    def __len__(self) -> int:
        return self.buckets

    def __getitem__(self, bucket: int) -> Bucket:
        group, n = divmod(bucket, self.per_group)
        ranges = (RecordRange(url, *ends[n : n + 2].tolist()) for url, ends in self.groups[group])
        return Bucket([part for part in ranges if part.stop > part.start], self.dtype)

    def __iter__(self) -> Iterator[Bucket]:
        return map(self.__getitem__, range(self.buckets))


class _Partition(Protocol):
    @property
    def stop(self) -> int: ...


@dataclass(frozen=True)
class Shuffle:
    """Sends each record of `dtype` to the bucket `record[key] // stride % buckets`.

    `key` may name a nested field, as in "link.a". Of a 128-bit hash, the first word counts.
    """

    dtype: np.dtype[Any]
    buckets: int
    fan_out: int
    key: str = "bucket"
    stride: int = 1

    @classmethod
    def by_hash(cls, budget: Budget, dtype: np.dtype[Any], count: int, key: str = "hash") -> Self:
        """For `count` records with evenly spread keys, in buckets that one task can load."""
        return cls(dtype, budget.parts(count * dtype.itemsize), budget.fan_out, key)

    @classmethod
    def by_position(
        cls,
        budget: Budget,
        dtype: np.dtype[Any],
        partitions: Sequence[_Partition],
        key: str = "position",
    ) -> Self:
        """To the partition that has the row at each record's position."""
        return cls(dtype, len(partitions), budget.fan_out, key, partitions[0].stop)

    def aligned(self, dtype: np.dtype[Any], key: str | None = None) -> Self:
        """For other records, so that equal keys of both meet in the buckets of one number."""
        return replace(self, dtype=dtype, key=key or self.key)

    @property
    def widths(self) -> list[int]:
        """The buckets in each range: as map tasks cut them, then after each merge pass."""
        passes = 1
        while self.fan_out**passes < self.buckets:
            passes += 1
        radix = max(2, math.ceil(self.buckets ** (1 / passes)))
        return [radix**n for n in reversed(range(passes))]

    def buckets_of(self, records: Records) -> Array:
        outer, _, inner = self.key.partition(".")
        keys = records[outer][inner] if inner else records[outer]
        keys = (keys[:, 0] if keys.ndim > 1 else keys) // self.stride
        # NumPy vectorises a division by one number, but not a remainder.
        remainders: Array = keys - keys // self.buckets * self.buckets
        return remainders

    def write(self, task: Task, records: Records) -> MapOutputs:
        """In a task: write records for `read`."""
        return self.write_built(task, self.buckets_of(records), records.take)

    def write_built(
        self, task: Task, buckets: Array, build: Callable[[Array], Records]
    ) -> MapOutputs:
        """The same for large records, which `build` makes from a few indices into `buckets`."""
        return _write_sorted(task, buckets, build, self.dtype, range(self.buckets), self.widths[0])

    def read(self, executor: Executor, step: str, outputs: Iterable[MapOutputs]) -> Shuffled:
        """On the driver: run any merge passes over what the map tasks wrote."""
        parts = -(-self.buckets // self.widths[0])
        shuffled = Shuffled(self.dtype, [flatten(outputs)], parts, parts)
        for wide, narrow in pairwise(self.widths):
            jobs = (
                (self, batch, range(n * wide, (n + 1) * wide), narrow)
                for n, part in enumerate(shuffled)
                for batch in part.batches(executor.budget.records(self.dtype))
            )
            groups: list[MapOutputs] = [[] for _ in range(len(shuffled))]
            for first, merged in executor.map(f"{step}{wide}/merge", _merge_pass, jobs):
                groups[first // wide] += merged
            shuffled = Shuffled(self.dtype, groups, wide // narrow, -(-self.buckets // narrow))
        return shuffled

    def written(
        self,
        executor: Executor,
        step: str,
        make: Callable[[*Args], Records],
        jobs: Iterable[tuple[*Args]],
    ) -> list[MapOutputs]:
        """`write` the records that `make(*job)` returns, with a task for each job."""
        return executor.map(step, _write_made, ((self, make, job) for job in jobs))

    def map(
        self,
        executor: Executor,
        step: str,
        make: Callable[[*Args], Records],
        jobs: Iterable[tuple[*Args]],
    ) -> Shuffled:
        """The whole shuffle of those records."""
        return self.read(executor, step, self.written(executor, step, make, jobs))

    def stored(self, executor: Executor, step: str, ranges: Ranges) -> Shuffled:
        """Shuffle records that are stored already."""
        batches = scratch.batches(ranges, executor.budget.records(self.dtype, copies=2))
        return self.map(executor, step, scratch.load, [(batch, self.dtype) for batch in batches])


def _write_made(
    task: Task, shuffle: Shuffle, make: Callable[..., Records], job: tuple[Any, ...]
) -> MapOutputs:
    return shuffle.write(task, make(*job))


def _write_sorted(
    task: Task,
    buckets: Array,
    build: Callable[[Array], Records],
    dtype: np.dtype[Any],
    span: range,
    width: int,
) -> MapOutputs:
    if not len(buckets):
        return []
    url, part = task.new_url() + PASSING, ((buckets - span.start) // width).astype(np.uint16)
    order, step = np.argsort(part, kind="stable"), max(1, _SORTED_BYTES // dtype.itemsize)
    scratch.write_arrays(url, (build(order[n : n + step]) for n in range(0, len(order), step)))
    sizes = np.bincount(part + 1, minlength=1 - len(span) // -width)
    return [MapOutput(url, np.cumsum(sizes, dtype=np.uint32))]


def _merge_pass(
    task: Task, shuffle: Shuffle, batch: Bucket, span: range, width: int
) -> tuple[int, MapOutputs]:
    records = batch.load()
    buckets = shuffle.buckets_of(records)
    return span.start, _write_sorted(task, buckets, records.take, batch.dtype, span, width)
