"""Moving records between tasks through storage.

A sender writes one object, sorted by bucket; a receiver reads its byte range of each. With more
buckets than `fan_out`, ranges hold several buckets and relay tasks sort them further, as in a radix
sort, so that requests never grow as senders times buckets.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kinsplit.arrays import Records
from kinsplit.runtime import store
from kinsplit.runtime.tasks import Stage, Task

#: The field that every exchanged record has.
BUCKET = ("bucket", np.uint32)


class Parcel(NamedTuple):
    """Records `start` to `stop` of a stored array."""

    url: str
    start: int
    stop: int


class Spill(NamedTuple):
    """A sender's object, and the record at which each of its ranges begins."""

    url: str
    offsets: list[int]


def put(url: str, records: Records) -> list[Parcel]:
    """Store records for any one reader."""
    if not len(records):
        return []
    store.write_array(url, records)
    return [Parcel(url, 0, len(records))]


def count(parcels: Iterable[Parcel]) -> int:
    return sum(parcel.stop - parcel.start for parcel in parcels)


def load(parcels: Iterable[Parcel], dtype: np.dtype[Any]) -> Records:
    size = dtype.itemsize
    return store.read_ranges([(p.url, p.start * size, p.stop * size) for p in parcels], dtype)


def batches(parcels: Iterable[Parcel], most_records: int) -> Iterator[list[Parcel]]:
    """The parcels in order, cut and joined into batches of `most_records`."""
    batch: list[Parcel] = []
    room = most_records = max(1, most_records)
    for url, start, stop in parcels:
        while start < stop:
            taken = min(room, stop - start)
            batch.append(Parcel(url, start, start + taken))
            start, room = start + taken, room - taken
            if not room:
                yield batch
                batch, room = [], most_records
    if batch:
        yield batch


def flatten(lists: Iterable[Iterable[Any]]) -> list[Any]:
    return [item for items in lists for item in items]


@dataclass(frozen=True)
class Exchange:
    """Delivers records to the bucket that their `bucket` field names, in the senders' order."""

    dtype: np.dtype[Any]
    buckets: int
    fan_out: int

    def send(self, url: str, records: Records) -> list[Spill]:
        return _spill(url, records, range(self.buckets), self._width(self.buckets))

    def deliver(self, stage: Stage, step: str, spills: Iterable[Spill]) -> list[list[Parcel]]:
        """Each bucket's parcels."""
        width = self._width(self.buckets)
        parcels = _ranges(spills, -(-self.buckets // width))
        while width > 1:
            narrower = self._width(width)
            jobs = [
                (batch, self.dtype, range(n * width, (n + 1) * width), narrower)
                for n, own in enumerate(parcels)
                for batch in batches(own, stage.budget.task_bytes // self.dtype.itemsize)
            ]
            relayed: list[list[Spill]] = [[] for _ in parcels]
            for job, sent in zip(
                jobs, stage.map(f"{step}{width}/relay", _relay, jobs), strict=True
            ):
                relayed[job[2].start // width] += sent
            parcels = flatten(_ranges(own, width // narrower) for own in relayed)
            width = narrower
        return parcels[: self.buckets]

    def _width(self, buckets: int) -> int:
        """The buckets in each range, when this many are cut at most `fan_out` ways."""
        levels = 1
        while self.fan_out**levels < self.buckets:
            levels += 1
        radix = max(2, math.ceil(self.buckets ** (1 / levels)))
        width = 1
        while width * radix < buckets:
            width *= radix
        return width


def _spill(url: str, records: Records, buckets: range, width: int) -> list[Spill]:
    if not len(records):
        return []
    part = ((records["bucket"] - buckets.start) // width).astype(np.uint16)
    if (part[1:] < part[:-1]).any():
        records = records.take(np.argsort(part, kind="stable"))
    store.write_array(url, records)
    sizes = np.bincount(part, minlength=-(-len(buckets) // width))
    return [Spill(url, [0, *np.cumsum(sizes).tolist()])]


def _ranges(spills: Iterable[Spill], parts: int) -> list[list[Parcel]]:
    parcels: list[list[Parcel]] = [[] for _ in range(parts)]
    for url, offsets in spills:
        for own, start, stop in zip(parcels, offsets[:-1], offsets[1:], strict=True):
            if stop > start:
                own.append(Parcel(url, start, stop))
    return parcels


def _relay(
    task: Task, parcels: Sequence[Parcel], dtype: np.dtype[Any], buckets: range, width: int
) -> list[Spill]:
    return _spill(task.url("records"), load(parcels, dtype), buckets, width)
