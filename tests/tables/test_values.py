import hashlib
from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from kinsplit.core.arrays import records
from kinsplit.stages.ingest import row_hashing
from kinsplit.stages.ingest.rows import HASHED
from kinsplit.tables.columns import values

NOON = datetime(2024, 3, 1, 12, tzinfo=UTC)


def test_hashes_are_md5():
    spellings = [b"a", b"\xff\x00", "é".encode() * 100]
    hashes = values.hash128(pa.array([b"skipped", *spellings], pa.large_binary())[1:])
    assert [row.tobytes() for row in hashes] == [hashlib.md5(s).digest() for s in spellings]


@pytest.mark.parametrize(
    ("array", "spelling"),
    [
        (pa.array([700], pa.uint16()), "700"),
        (pa.array([700.0], pa.float32()), "700"),
        (pa.array([1e15]), "1000000000000000"),
        (pa.array([-0.0]), "0"),
        (pa.array([Decimal("700.00")]), "700"),
        (pa.array([Decimal("7.50")]), "7.5"),
        (pa.array([date(2024, 3, 1)]), "2024-03-01"),
        (pa.array([NOON], pa.timestamp("ns", "Asia/Tokyo")), "2024-03-01 12:00:00"),
        (pa.array([NOON], pa.timestamp("s")), "2024-03-01 12:00:00"),
    ],
)
def test_a_value_has_one_spelling_in_every_type(array, spelling):
    assert values.as_bytes(array).to_pylist() == [spelling.encode()]


def test_different_ids_with_one_tag_are_moved_apart_whatever_their_order():
    last = 2**20 - 1
    hashes = [[2 * last, 3], [2 * last + 1, 1], [2 * last, 2], [0, 9], [50, 9]]
    ids = records(HASHED, hash=np.array(hashes, np.uint64), position=np.arange(5))
    assert (
        row_hashing.resolve_collisions(ids)
        == row_hashing.resolve_collisions(ids[::-1])
        == ([], [(0, 1), (1, 2)])
    )
