import numpy as np
import pytest

from kinsplit.search import cells, cosine, margin, sketch
from kinsplit.search.cells import Reach
from tests import corpora


def fitted(x, count, parents=1):
    projection = cells.whole_projection(sketch.principal_basis(cosine.unit(x)))
    points = cells.project(x, projection)
    above = cells.k_means(points, parents)
    parent = cells.nearest(points, above)
    children = [cells.k_means(points[parent == n], count // parents) for n in range(len(above))]
    return projection, points, cells.from_children(above, children)


@pytest.mark.parametrize("width", [8, 384, 16_384])
def test_the_projection_is_exact_in_float32_for_the_worst_vectors(width):
    basis = np.linalg.qr(np.random.default_rng(0).choice([-1.0, 1], (width, 4)))[0]
    projection = cells.whole_projection(basis)
    worst = cells.quantise(np.sign(projection.T))
    assert 127 * np.abs(projection.astype(np.int64)).sum(axis=0).max() < 2**24
    assert np.array_equal(worst @ projection, worst.astype(np.int64) @ projection.astype(np.int64))


@pytest.mark.parametrize("reach", [Reach(0, 1), Reach(0.05, 8), Reach(2, 3)])
def test_routes_equal_integer_arithmetic(reach):
    _, points, tree = fitted(corpora.with_copies(np.random.default_rng(0), 600), 40)
    routes = tree.route(points, reach)
    for row, point in enumerate(points.astype(np.int64)):
        scores = tree.centroids.astype(np.int64) @ point
        best = np.argsort(-scores, kind="stable")[: reach.most]
        gaps = (scores[best[0]] - scores[best]) / (4096 * np.linalg.norm(point))
        assert routes.cell[routes.row == row].tolist() == best[gaps <= reach.margin].tolist()


@pytest.mark.parametrize("parents", [1, 9])
def test_routes_depend_on_neither_the_batch_nor_the_stored_type(parents):
    x = corpora.with_copies(np.random.default_rng(1), 900).astype(np.float16)
    projection, points, tree = fitted(x, 45, parents)
    reach = Reach(0.1, 4)
    for dtype in ("f2", "f4", "f8"):
        parts = [cells.project(part.astype(dtype), projection) for part in np.array_split(x, 77)]
        routed = np.concatenate([tree.route(part, reach).cell for part in parts])
        assert np.array_equal(routed, tree.route(points, reach).cell)


@pytest.mark.parametrize("parents", [1, 6])
def test_the_chosen_reach_gives_the_recall_on_real_pairs(parents):
    rng = np.random.default_rng(2)
    x = corpora.unrelated(rng, 9000, 32)
    projection, _, tree = fitted(x[:3000], 60, parents)
    costs = []
    for recall in (0.8, 0.97):
        reach, copies = margin.least_reach(x[3000:6000], projection, tree, 0.93, recall, 8)
        ends = (x[6000:], corpora.turned(rng, x[6000:], 0.93))
        a, b = (tree.route(cells.project(v, projection), reach) for v in ends)
        met = np.unique(np.intersect1d(a.row * 100 + a.cell, b.row * 100 + b.cell) // 100)
        assert len(met) / 3000 == pytest.approx(recall, abs=0.03)
        costs.append(copies)
    assert costs[0] < costs[1]
