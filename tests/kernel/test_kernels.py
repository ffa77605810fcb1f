"""The compiled loops against NumPy. `test_processors` runs this file for other processors too."""

import numpy as np
import pytest

from kinsplit.kernel import exact, panels, projection, rounding, scan
from kinsplit.kernel.nearest import Nearest
from kinsplit.kernel.scan import Limits
from kinsplit.kernel.union_find import roots
from tests import corpora, reference


def extreme_codes(rng, rows, length):
    """Codes on the edges of the box and the ball, with their opposites and near copies."""
    sparse = rng.random((rows, length)) < rng.choice([0.02, 0.1, 1], (rows, 1))
    x = rng.standard_normal((rows, length)) * sparse * rng.choice([3, 20, 1000], (rows, 1))
    codes = rounding.to_codes(x.astype(np.float32), np.zeros(length), 1.0)
    corner = np.zeros((1, length), np.int8)
    corner[0, :5] = [90, 90, 90, 90, 19]
    assert (corner.astype(int) ** 2).sum() == panels.RADIUS**2
    codes = np.concatenate([codes, corner, 0 * corner])
    return rng.permutation(np.concatenate([codes, -codes, codes - np.sign(codes)]))


def distances(left, right, length):
    a, b = (side[:, :length].astype(np.int64) for side in (left, right))
    return (a * a).sum(axis=1)[:, None] + (b * b).sum(axis=1) - 2 * a @ b.T


@pytest.mark.parametrize("seed", range(30))
def test_the_scan_finds_exactly_the_codes_within_both_limits(seed):
    rng = np.random.default_rng(seed)
    length, is_triangle = int(rng.choice([32, 128, 416])), seed % 2 == 1
    sketch = 4 * int(rng.integers(1, length // 4 + 1))
    left = extreme_codes(rng, int(rng.integers(1, 150)), length)
    right = left if is_triangle else extreme_codes(rng, int(rng.integers(1, 150)), length)
    short, whole = distances(left, right, sketch), distances(left, right, length)
    limits = Limits(*(int(np.quantile(d, rng.choice([0, 0.01, 0.4, 1]))) for d in (short, whole)))
    found, start = np.zeros(short.shape, int), 0
    while start < len(left):
        packed = panels.pack(right, sketch)
        start, a, b = scan.close_codes(left, start, right, packed, limits, is_triangle)
        np.add.at(found, (a, b), 1)
    # Scores count in halves of a squared distance, rounded in favour of passing.
    squares = [(side[:, :sketch].astype(int) ** 2).sum(axis=1) for side in (left, right)]
    slack = (squares[0][:, None] - limits.sketch) % 2 + squares[1] % 2
    expected = (short <= limits.sketch + slack) & (whole <= limits.code)
    assert np.array_equal(found, np.triu(expected, 1) if is_triangle else expected)


@pytest.mark.parametrize(("margin", "max_cells"), [(0, 1), (900, 8), (70_000, 3)])
@pytest.mark.parametrize("offers", [1, 5])
def test_the_nearest_centroids_are_those_of_integer_arithmetic(margin, max_cells, offers):
    rng = np.random.default_rng(0)
    codes, centroids = extreme_codes(rng, 50, 160), extreme_codes(rng, 70, 128)
    found = Nearest(codes, max_cells, margin)
    for batch in np.array_split(np.arange(len(centroids)), offers):
        found.offer(np.arange(len(codes)), panels.pack(centroids[batch], 128), int(batch[0]))
    wide = centroids.astype(np.int64)
    scores = codes[:, :128] @ wide.T - (wide**2).sum(axis=1) // 2
    best = np.argsort(-scores, axis=1, kind="stable")[:, :max_cells]
    gaps = scores.max(axis=1)[:, None] - np.take_along_axis(scores, best, axis=1)
    cells, found_gaps = found.result()
    assert np.array_equal(cells, np.where(gaps <= margin, best, -1))
    assert np.array_equal(found_gaps[cells >= 0], gaps[cells >= 0])


@pytest.mark.parametrize("length", [32, 1024])
def test_codes_are_rounded_as_numpy_rounds_them_and_stay_in_bounds(length):
    rng = np.random.default_rng(0)
    x = rng.standard_cauchy((300, length)) * rng.choice([0, 1, 1e3, 1e6], (300, 1))
    x, centre = np.rint(x).astype(np.float32), rng.integers(-9, 9, length).astype(float)
    fine = np.clip(np.rint((x - centre) * (0.01 * 16)), -90 * 16, 90 * 16)
    norms = np.sqrt((fine**2).sum(axis=1) + 1e-9)[:, None]
    expected = np.rint(fine * np.minimum(1 / 16, rounding.code_radius(length) / norms))
    assert np.array_equal(rounding.to_codes(x, centre, 0.01), expected)
    assert np.abs(expected).max() == panels.PEAK
    assert np.linalg.norm(expected, axis=1).max() <= panels.RADIUS


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize("dimensions", [1, 37, 384])
def test_integer_units_are_numpys_and_within_their_stated_error(dtype, dimensions):
    stored = np.random.default_rng(0).standard_normal((200, dimensions)).astype(dtype)
    x = stored.astype(np.float64)
    factor = 2**20 / np.abs(x).max(axis=1, keepdims=True)
    norms = np.sqrt((np.trunc(x * factor) ** 2).sum(axis=1, keepdims=True))
    units = rounding.integer_units(stored)[0]
    assert np.array_equal(units, np.rint(x * (factor * (rounding.UNIT / norms))))
    errors = np.linalg.norm(units / rounding.UNIT - corpora.unit(x), axis=1)
    assert errors.max() <= rounding.unit_error(dimensions)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_only_finite_non_zero_vectors_are_usable(dtype):
    tiny, huge = np.finfo(dtype).smallest_subnormal, np.finfo(dtype).max
    x = np.array([[1, np.nan], [-np.inf, 1], [0, -0.0], [-huge, huge], [0, -tiny]], dtype)
    assert rounding.usable(x).tolist() == [False, False, False, True, True]
    assert rounding.integer_units(x)[0].tolist() == [[0, 0]] * 3 + [[-2896, 2896], [0, -4096]]


def test_every_float16_is_read_exactly():
    values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    values = values[np.isfinite(values)]
    stored, rows = np.stack([values, np.ones_like(values)], axis=1), np.arange(len(values))
    found = exact.cosines(stored, rows, np.array([[1, 0]], np.float16), 0 * rows, -1)
    x = values.astype(np.float64)
    assert np.allclose(found, x / np.hypot(x, 1), rtol=1e-14, atol=0)


@pytest.mark.parametrize("layout", ["field", "packed", "fortran", "reversed"])
def test_vectors_are_read_from_any_layout(layout):
    x = corpora.unrelated(np.random.default_rng(0), 40, 7)
    fields = [("tag", "i1"), ("vector", "f4", 7), ("more", "i8")]
    table = np.zeros(40, np.dtype(fields, align=layout == "field"))
    table["vector"] = x
    stored = {"fortran": np.asfortranarray(x), "reversed": x[::-1].copy()[::-1]}
    a, b = np.divmod(np.arange(1600), 40)
    found = exact.cosines(stored.get(layout, table["vector"]), a, x, b, -1)
    assert np.allclose(found, reference.cosines(x, x).ravel(), rtol=0, atol=1e-14)


def test_pairs_join_sets_and_joined_rows_are_skipped():
    x = np.array([[1, 0], [1, 0.1], [1, 0.2], [0, 1]], np.float32)
    sets, a, b = np.arange(4), np.array([0, 1, 0, 0]), np.array([1, 2, 2, 3])
    found = exact.cosines(x, a, x, b, 0.99, sets)
    assert np.isnan(found).tolist() == [False, False, True, False]
    assert roots(sets, np.arange(4)).tolist() == [0, 0, 0, 3]


@pytest.mark.parametrize(
    ("rows", "dimensions", "length"), [(0, 8, 32), (13, 1, 32), (50, 385, 160)]
)
def test_a_projection_is_the_exact_product(rows, dimensions, length):
    rng = np.random.default_rng(0)
    basis = np.rint(2048 * corpora.unrelated(rng, length, dimensions)).T
    # Rows along a column have the largest sums.
    x = np.concatenate([basis.T, -basis.T, corpora.unrelated(rng, 9, dimensions)])
    units = rounding.integer_units(rng.permutation(x)[:rows])[0]
    assert np.array_equal(projection.onto(basis)(units), units.astype(int) @ basis.astype(int))
