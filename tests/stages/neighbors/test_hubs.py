"""Huge near-identical clusters are linked through hubs, and few of their rows are searched."""

from functools import wraps

import numpy as np
import pytest

from kinsplit.config.tuning import Tuning
from kinsplit.core.arrays import records
from kinsplit.stages.neighbors import hubs
from kinsplit.stages.neighbors.search import link_candidates
from kinsplit.storage import scratch
from kinsplit.tables.vectors import Vectors
from tests import corpora
from tests.steps import replace_work


def cluster(rng, rows, cosine=0.995):
    return corpora.turned(rng, np.tile(corpora.unrelated(rng, 1, 64), (rows, 1)), cosine)


@pytest.mark.parametrize("threshold", [0.9, 1])
def test_each_large_cluster_has_one_hub_and_true_links_to_it(threshold):
    rng, vectors = np.random.default_rng(0), Vectors([], 64, "<f4")
    sizes = [9000, 4000, 500]
    x = [cluster(rng, rows, max(threshold, 0.995)) for rows in sizes]
    x = np.concatenate([*x, corpora.unrelated(rng, 6500, 64)]).astype(np.float32)
    kind, drawn = np.repeat(range(4), [*sizes, 6500]), rng.choice(len(x), 2000, replace=False)
    sample = records(np.dtype([("position", int), vectors.field]), position=drawn, vector=x[drawn])
    found = hubs.find(sample, 1000 / len(x), threshold, hubs.hub_dtype(vectors))
    assert kind[found["position"]].tolist() == [0, 1]
    x[bad := np.setdiff1d(range(9000), drawn)[:2]] = [[0], [np.nan]]
    row_hashes = rng.integers(2**50, size=len(x))
    links, is_thinned = hubs.followers(found, threshold, x, np.arange(len(x)), row_hashes)
    assert sorted([*links["b"], *found["position"], *bad]) == [*range(13_000)]
    assert np.allclose(links["similarity"], np.vecdot(x[links["a"]], x[links["b"]]), atol=1e-6)
    assert np.isin(np.flatnonzero(is_thinned), links["b"]).all()
    assert np.allclose(np.bincount(kind[~is_thinned])[:2], 1000, rtol=0.2)


@pytest.mark.slow
def test_the_seal_finds_the_pairs_of_rows_that_were_not_searched(split, tmp_path, monkeypatch):
    rng, work, searched = np.random.default_rng(0), link_candidates.work, []
    dense = cluster(rng, 900, 0.99)
    # Each of these lies beyond one row of the cluster, and pairs with no other.
    away = corpora.unit(dense[:60] - dense.mean(axis=0))
    away = corpora.unit(away - np.vecdot(away, dense[:60])[:, None] * dense[:60])
    x = [dense, 0.901 * dense[:60] + np.sqrt(1 - 0.901**2) * away, corpora.unrelated(rng, 400, 64)]

    @wraps(work)
    def watched(executor, fit, threshold, sources, found):
        searched.append(sum(map(scratch.count, found.rows)))
        return work(executor, fit, threshold, sources, found)

    replace_work(monkeypatch, link_candidates, watched)
    corpus = corpora.write(tmp_path, np.concatenate(x))
    tuning = Tuning(exact_rows=0, cell_rows=50, partition_rows=500, searched_followers=20)
    result = split(corpus, tuning, test_size=100, validation_size=0, max_group_rows=50).check()
    assert len({*result["group"][:900]}) == 1
    assert result.report.recall.missed_pairs > 0
    assert searched[0] < 200
