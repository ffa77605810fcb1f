"""The benchmark's own checks and arithmetic."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.bench import replay, streamed_check


@pytest.mark.parametrize(
    ("change", "counts"),
    [
        ({}, [0, 0, 0]),
        ({"id": ["a", "b", "d"]}, [2, 0, 0]),
        ({"id": ["a", "b", "b"], "group": [1, 1, 1], "split": ["train"] * 3}, [2, 0, 0]),
        ({"group": [1, 3, 2]}, [0, 1, 0]),
        ({"group": [1, 1, 1]}, [0, 0, 1]),
    ],
)
def test_the_streamed_check_finds_each_fault(tmp_path, change, counts):
    (folder := tmp_path / "out/manifest/all").mkdir(parents=True)
    pq.write_table(pa.table({"id": [*"abc"], "album": [7, 7, None]}), tmp_path / "rows.parquet")
    rows = {"id": [*"abc"], "group": [1, 1, 2], "split": ["train", "train", "test"]}
    pq.write_table(pa.table(rows | change), folder / "rows.parquet")
    assert [*streamed_check.faults(tmp_path, tmp_path / "out").values()] == counts


def test_the_replay_waits_for_cores_steps_and_the_scheduler():
    first, beside = replay.Step(np.ones(3), [], 0), replay.Step(np.array([2.5]), [], 0)
    steps = [first, beside, replay.Step(np.ones(1), [0, 1], 0.25)]
    assert replay.makespan(steps, 4, 0) == 2.5 + 0.25 + 1
    assert replay.makespan(steps, 2, 0) == 1 + 2.5 + 0.25 + 1
    assert replay.makespan(steps, 4, 10) == 5 * 10 + 1
