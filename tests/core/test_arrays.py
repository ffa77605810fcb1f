import numpy as np
import pytest

from kinsplit.core.arrays import find, first_equal


@pytest.mark.parametrize("rows", [0, 1, 500])
@pytest.mark.parametrize("is_decided_by_the_last", [True, False])
def test_the_first_equal_row_is_that_of_a_search(rows, is_decided_by_the_last):
    a, b = np.random.default_rng(0).integers(9, size=(2, rows))
    a = b % 2 if is_decided_by_the_last else a
    listed = list(zip(a, b, strict=True))
    assert first_equal(a, b).tolist() == [listed.index(row) for row in listed]


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.uint64])
@pytest.mark.parametrize("count", [0, 20, 5000])
def test_find_gives_the_first_equal_key_among_few_or_many(dtype, count):
    rng = np.random.default_rng(count)
    # Many of these differ only above their lowest 16 bits.
    pool = (rng.integers(-40, 40, 9000) + (rng.integers(-3, 3, 9000) << 40)).astype(dtype)
    keys, wanted = pool[:count], pool[5000:]
    first = {key: n for n, key in reversed([*enumerate(keys.tolist())])}
    index, found = find(keys, wanted)
    assert found.tolist() == [value in first for value in wanted.tolist()]
    assert index.tolist() == [first.get(value, 0) for value in wanted.tolist()]
