"""Arrays, tables and results in the work folder.

Each object ends with its length, so that one request both reads it and shows that it is complete.
"""

import struct
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from kinsplit.core.arrays import Array, Records
from kinsplit.storage import store
from kinsplit.storage.store import Bytes

#: The ending of a task's or a stage's result.
DONE = ".done"
#: The ending of files that only the stage that wrote them reads. They are most of the scratch.
PASSING = ".passing"
_LENGTH = struct.Struct("<Q")


class RecordRange(NamedTuple):
    """Records `start` to `stop` of a stored array."""

    url: str
    start: int
    stop: int


#: Stored records: the ranges' records, end to end. Tasks pass these around in place of data.
Ranges = list[RecordRange]


def _framed(chunks: Iterable[Bytes]) -> Iterator[Bytes]:
    length = 0
    for chunk in chunks:
        length += len(chunk)
        yield chunk
    yield _LENGTH.pack(length + _LENGTH.size)


def _is_complete(data: bytes) -> bool:
    return data[-_LENGTH.size :] == _LENGTH.pack(len(data))


def write(url: str, data: Bytes) -> None:
    """Store bytes for `read`, in place of any object at the URL."""
    store.write_chunks(url, _framed([data]))


def read(url: str) -> memoryview:
    """Return an object's bytes, after checking that none are missing."""
    return memoryview(store.read(url, _is_complete))[: -_LENGTH.size]


def create(url: str, data: bytes) -> bytes:
    """Write unless the object exists, and return what it then holds."""
    return store.create(url, b"".join(_framed([data])), is_durable=False)[: -_LENGTH.size]


def write_arrays(url: str, arrays: Iterable[Array]) -> None:
    """Store the arrays' bytes end to end. Each is written before the next is asked for."""
    chunks = (np.ascontiguousarray(array).reshape(-1).view(np.uint8).data for array in arrays)
    store.write_chunks(url, _framed(chunks))


def write_array(url: str, array: Array) -> None:
    write_arrays(url, [array])


def read_array(url: str, dtype: np.dtype[Any]) -> Records:
    """Read a whole object as a flat array, which is read-only."""
    return np.frombuffer(read(url), dtype)


def put(url: str, records: Records) -> Ranges:
    """Store records for `load`. Nothing is written for an empty array."""
    if not len(records):
        return []
    write_array(url, records)
    return [RecordRange(url, 0, len(records))]


def count(ranges: Iterable[RecordRange]) -> int:
    """Return the number of records in the ranges, without reading them."""
    return sum(stop - start for _, start, stop in ranges)


def load(ranges: Iterable[RecordRange], dtype: np.dtype[Any]) -> Records:
    """Read the ranges' records, end to end, into a new array."""
    size = dtype.itemsize
    return store.read_ranges(
        [(url, start * size, stop * size) for url, start, stop in ranges], dtype
    )


def batches(ranges: Iterable[RecordRange], max_records: int) -> Iterator[Ranges]:
    """Cut the ranges, in order, into batches of `max_records` records and a shorter last one."""
    batch: Ranges = []
    room = max_records = max(1, max_records)
    for url, start, stop in ranges:
        while start < stop:
            taken = min(room, stop - start)
            batch.append(RecordRange(url, start, start + taken))
            start, room = start + taken, room - taken
            if not room:
                yield batch
                batch, room = [], max_records
    if batch:
        yield batch


def serialised(table: pa.Table, codec: str | None = None) -> memoryview:
    """Return the table as an Arrow IPC stream."""
    sink, options = (
        pa.BufferOutputStream(),
        pa.ipc.IpcWriteOptions(compression=codec, use_threads=False),
    )
    with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
        writer.write_table(table)
    return memoryview(sink.getvalue())


def parsed(data: Bytes) -> pa.Table:
    """Return the table that `serialised` was given."""
    options = pa.ipc.IpcReadOptions(use_threads=False)
    return pa.ipc.open_stream(pa.py_buffer(data), options=options).read_all()


def write_table(url: str, table: pa.Table) -> None:
    write(url, serialised(table, "lz4"))


def read_table(url: str) -> pa.Table:
    return parsed(read(url))
