"""Reading a partition's vectors by row."""

import numpy as np
import pytest

from kinsplit.storage import store
from kinsplit.tables import vectors
from kinsplit.tables.formats import npy
from kinsplit.tables.vectors import Vectors


def stored(folder, parts, dtype):
    """A partition that lacks the first and the last row of each matrix, and its vectors."""
    spans = []
    for number, part in enumerate(parts):
        np.save(path := folder / f"{number}.npy", part)
        spans.append((npy.read_header(store.stat(str(path))), 1, len(part) - 1))
    expected = np.concatenate([part[1:-1] for part in parts]).astype(dtype)
    return Vectors(spans, parts[0].shape[1], dtype), expected


@pytest.mark.parametrize("seed", range(12))
def test_any_rows_are_read_as_indexing_gives_them(tmp_path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(vectors, "SPAN_BYTES", int(rng.choice([100, 3000, 2**23])))
    monkeypatch.setattr(vectors, "GAP_BYTES", (int(rng.choice([0, 200])), 0))
    parts = [rng.standard_normal((rows, 5)).astype("f4") for rows in rng.integers(3, 900, size=4)]
    parts[2] = [parts[2], parts[2].astype("f2"), np.asfortranarray(parts[2])][seed % 3]
    partition, expected = stored(tmp_path, parts, "<f4")
    for count in (0, 1, 40, 3000):
        rows = np.sort(rng.integers(len(expected), size=count))
        assert np.array_equal(partition.take(rows), expected[rows])
    starts, chunks = zip(*partition.stream(2, len(expected), 1000), strict=True)
    assert np.array_equal(np.concatenate(chunks), expected[2:])
    assert np.array_equal([chunk[0] for chunk in chunks], expected[[*starts]])


def test_rows_that_are_far_apart_are_read_alone(tmp_path, monkeypatch):
    partition, _ = stored(tmp_path, [np.ones((1000, 256), "f4")], "<f4")
    read, sizes = store.read_ranges, []

    def counted(ranges, dtype):
        sizes.extend(stop - start for _, start, stop in ranges)
        return read(ranges, dtype)

    monkeypatch.setattr(store, "read_ranges", counted)
    partition.take(np.array([3, 5, 500, 990]))
    assert sizes == [3 * 1024, 1024, 1024]
