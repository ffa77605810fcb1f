import numpy as np
import pytest

from kinsplit import RetryError
from kinsplit.core import arrays
from kinsplit.core.arrays import records
from kinsplit.engine import Task
from kinsplit.engine.shuffle import BUCKET, Shuffle
from kinsplit.storage import scratch
from kinsplit.storage.scratch import RecordRange

ITEM = np.dtype([("value", np.int64), BUCKET])


@pytest.mark.parametrize(("buckets", "fan_out"), [(1, 2), (5, 256), (9, 3), (10, 3), (37, 2)])
def test_every_record_reaches_its_bucket_in_the_order_sent(stage, buckets, fan_out):
    executor, rng = stage(task_bytes=200 * ITEM.itemsize), np.random.default_rng(0)
    items = records(ITEM, value=np.arange(900), bucket=rng.integers(buckets, size=900))
    shuffle, task = Shuffle(ITEM, buckets, fan_out), Task(executor.url("map"), executor.budget)
    outputs = [shuffle.write(task, part) for part in np.split(items, [0, 300, 301, 700])]
    assert all(len(output.offsets) <= fan_out + 1 for output in arrays.flatten(outputs))
    shuffled = shuffle.read(executor, "items", outputs)
    assert len(shuffled) == buckets
    for number, bucket in enumerate(shuffled):
        assert np.array_equal(bucket.load(), items[items["bucket"] == number])


def test_records_go_to_the_partition_of_a_nested_position(stage):
    executor, dtype = stage(fan_out=2), np.dtype([("link", [("a", np.int64)])])
    items = np.zeros(500, dtype)
    items["link"]["a"] = positions = np.random.default_rng(0).integers(45, size=500)
    partitions = [range(start, min(start + 10, 45)) for start in range(0, 45, 10)]
    shuffle = Shuffle.by_position(executor.budget, dtype, partitions, "link.a")
    shuffled = shuffle.stored(executor, "links", scratch.put(executor.url("links"), items))
    for rows, bucket in zip(partitions, shuffled, strict=True):
        assert bucket.load()["link"]["a"].tolist() == [a for a in positions if a in rows]


def test_batches_cut_and_join_ranges():
    ranges = [RecordRange("a", 0, 7), RecordRange("b", 3, 3), RecordRange("c", 2, 4)]
    assert list(scratch.batches(ranges, 4)) == [
        [("a", 0, 4)],
        [("a", 4, 7), ("c", 2, 3)],
        [("c", 3, 4)],
    ]


def test_a_short_read_is_an_error(tmp_path):
    [record_range] = scratch.put(str(tmp_path / "items"), np.zeros(3, ITEM))
    with pytest.raises(RetryError, match="cut short"):
        scratch.load([record_range._replace(stop=4)], ITEM)
