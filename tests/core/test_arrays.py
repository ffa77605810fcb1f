import numpy as np
import pytest

from kinsplit.core.arrays import first_equal


@pytest.mark.parametrize("rows", [0, 1, 500])
@pytest.mark.parametrize("is_decided_by_the_last", [True, False])
def test_the_first_equal_row_is_that_of_a_search(rows, is_decided_by_the_last):
    a, b = np.random.default_rng(0).integers(9, size=(2, rows))
    a = b % 2 if is_decided_by_the_last else a
    listed = list(zip(a, b, strict=True))
    assert first_equal(a, b).tolist() == [listed.index(row) for row in listed]
