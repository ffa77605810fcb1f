"""Moving Arrow tables through a shuffle, whose records have a fixed size.

Each bucket's rows are serialised and cut into frames. A shuffle keeps the order of what was
written, so a bucket's frames are whole tables end to end.
"""

import numpy as np
import pyarrow as pa

from kinsplit.core.arrays import Array, Records, run_starts
from kinsplit.engine.executor import Budget
from kinsplit.engine.shuffle import BUCKET, Bucket, Shuffle
from kinsplit.storage import scratch

_FRAME_BYTES = 504
FRAME = np.dtype([("data", np.uint8, _FRAME_BYTES), ("length", np.uint32), BUCKET])


def into(budget: Budget, buckets: int) -> Shuffle:
    """A shuffle for what `framed` returns."""
    return Shuffle(FRAME, buckets, budget.fan_out)


def _frames(table: pa.Table, bucket: int) -> Records:
    data = np.frombuffer(scratch.serialised(table), np.uint8)
    frames = np.zeros(-(-len(data) // _FRAME_BYTES), FRAME)
    spare = len(frames) * _FRAME_BYTES - len(data)
    frames["data"] = np.pad(data, (0, spare)).reshape(-1, _FRAME_BYTES)
    frames["length"], frames["bucket"] = _FRAME_BYTES, bucket
    frames["length"][-1] -= spare
    return frames


def framed(table: pa.Table, buckets: Array) -> Records:
    """The records that carry each row of the table to its bucket. There must be at least one."""
    order = np.argsort(buckets, kind="stable")
    runs = np.split(order, run_starts(buckets[order])[1:])
    return np.concatenate([_frames(table.take(run), buckets[run[0]]) for run in runs])


def load(bucket: Bucket) -> list[pa.Table]:
    """What each map task sent to one bucket."""
    frames = bucket.load()
    data = frames["data"][np.arange(_FRAME_BYTES) < frames["length"][:, None]]
    reader, tables = pa.BufferReader(pa.py_buffer(data)), []
    while reader.tell() < len(data):
        tables.append(pa.ipc.open_stream(reader).read_all())
    return tables
