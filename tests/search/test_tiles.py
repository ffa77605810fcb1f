import numpy as np
import pytest

from kinsplit.search import clumps, cosine, sketch, tiles
from tests import corpora, reference


def prepared(x, length):
    basis = sketch.principal_basis(cosine.unit(x))[:, :length].astype(np.float32)
    return sketch.sketched(x, basis)


def found(left, right, threshold, tile=tiles.TILE):
    listed = [
        p for a, b in tiles.pairs(left, right, threshold, tile) for p in zip(a, b, strict=True)
    ]
    assert len(listed) == len(set(listed))
    return set(listed)


@pytest.mark.parametrize("seed", range(25))
def test_pairs_equal_brute_force(seed):
    rng = np.random.default_rng(seed)
    width = int(rng.choice([1, 2, 7, 48, 130]))
    x = corpora.with_copies(rng, 500, width) if width > 1 else rng.standard_normal((500, 1))
    x = x.astype(rng.choice(["f2", "f4", "f8"]))
    threshold = float(rng.choice([0.3, 0.7, 0.9, 0.99, 1]))
    both = prepared(x, int(rng.choice([0, 1, 15, 47])))
    tile = (int(rng.integers(16, 300)), int(rng.integers(16, 600)))
    expected = reference.pairs(x[:200], x, threshold)
    assert found(both.take(slice(200)), both, threshold, tile) == expected


@pytest.mark.parametrize("tile", [(1, 1000), (7, 13), (256, 768)])
@pytest.mark.parametrize("length", [0, 15, 63])
def test_pairs_a_hair_from_the_threshold_are_decided_as_float64_decides(tile, length):
    rng = np.random.default_rng(0)
    x = corpora.unrelated(rng, 100).astype(np.float64)
    x = np.concatenate([x, corpora.turned(rng, x, 0.9 + np.tile([1e-7, -1e-7], 50))])
    both = prepared(x, length)
    near = found(both.take(slice(100)), both.take(slice(100, None)), 0.9, tile)
    assert near == {(n, n) for n in range(0, 100, 2)}


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_exact_copies_pair_at_threshold_one(dtype):
    x = corpora.unrelated(np.random.default_rng(0), 300, 384).astype(dtype)
    assert found(prepared(x, 31), prepared(x, 31), 1.0) == {(n, n) for n in range(300)}


@pytest.mark.parametrize(("dtype", "scale"), [("f2", 2**11), ("f4", 2**120), ("f8", 2.0**1000)])
def test_huge_and_tiny_values_are_compared_like_any_others(dtype, scale):
    x = np.rint(16 * corpora.unit(corpora.with_copies(np.random.default_rng(0), 200)), dtype=float)
    expected = reference.pairs(x, x, 0.9)
    for factor in (float(scale), 2.0**-10 / scale):
        both = prepared((x * factor).astype(dtype), 15)
        assert found(both, both, 0.9) == expected


def test_float16_is_converted_exactly():
    values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    values = values[np.isfinite(values)].reshape(-1, 8)
    assert np.array_equal(cosine.as_float32(values), values.astype(np.float32))


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_only_finite_non_zero_vectors_are_usable(dtype):
    x = np.array([[1, np.nan], [-np.inf, 1], [0, -0.0], [-300, 300], [0, -6e-8]], dtype)
    assert cosine.usable(x).tolist() == [False, False, False, True, True]


@pytest.mark.parametrize("length", [1, 15, 47])
def test_sketches_bound_the_cosine_even_under_a_basis_from_other_data(length):
    rng = np.random.default_rng(length)
    basis = sketch.principal_basis(corpora.unrelated(rng, 100, 48))[:, :length].astype(np.float32)
    # Vectors inside the basis's span leave a remainder that rounding could make negative.
    x = np.concatenate([corpora.with_copies(rng, 300), (basis @ rng.normal(size=(length, 50))).T])
    sketches = sketch.sketched(x, basis).sketch
    assert (sketches @ sketches.T >= reference.cosines(x, x)).all()


def test_the_sketch_length_follows_the_spectrum():
    rng = np.random.default_rng(0)
    flat = rng.standard_normal((2000, 768))
    lengths = []
    for x in (flat, flat / (np.arange(768) + 10)):
        basis = sketch.principal_basis(x[1000:]).astype(np.float32)
        lengths.append(sketch.cheapest_length(x[:1000], np.zeros(1000), basis, 0.8))
    assert lengths[0] == 0
    assert 0 < lengths[1] <= 63


@pytest.mark.parametrize("seed", range(8))
def test_clumps_get_their_exact_components_from_few_links(seed):
    rng = np.random.default_rng(seed)
    centres = corpora.unrelated(rng, 3, 48)
    spreads = [(0.99, 1), (0.94, 0.955), (0.9, 0.95)]
    sizes = rng.integers(50, 700, size=3)
    x = [
        corpora.turned(rng, np.tile(centre, (size, 1)), rng.uniform(*spread, size))
        for centre, size, spread in zip(centres, sizes, spreads, strict=True)
    ]
    x = rng.permutation(np.concatenate([*x, corpora.with_copies(rng, 400)]))
    a, b = clumps.connect(prepared(x, 15), 0.9, (16, 64))
    truth = reference.pairs(x, x, 0.9)
    assert set(zip(a, b, strict=True)) <= truth
    assert len(a) <= 5 * len(x)
    ours, theirs = (reference.components(len(x), e) for e in (zip(a, b, strict=True), truth))
    assert reference.partition(ours) == reference.partition(theirs)


def test_a_clump_costs_comparisons_in_proportion_to_its_rows(monkeypatch):
    rng = np.random.default_rng(0)
    x = corpora.turned(rng, np.tile(corpora.unrelated(rng, 1), (20_000, 1)), 0.99)
    compared, pairs = [], tiles.pairs

    def counting(left, right, *rest):
        compared.append(len(left) * len(right))
        return pairs(left, right, *rest)

    monkeypatch.setattr(tiles, "pairs", counting)
    a, b = clumps.connect(prepared(x, 15), 0.9)
    assert len(set(reference.components(len(x), zip(a, b, strict=True)))) == 1
    assert sum(compared) < len(x) ** 2 / 30


@pytest.mark.parametrize("width", [1, 3, 6, 8])
def test_identical_rows_are_found(width):
    x = np.random.default_rng(0).choice([-1, 1], (500, width)).astype(np.float16)
    _, first, inverse = np.unique(x, axis=0, return_index=True, return_inverse=True)
    assert np.array_equal(clumps.first_identical(x), first[inverse])
