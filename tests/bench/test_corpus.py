import numpy as np
import pyarrow.parquet as pq

from tests import reference
from tests.bench import corpus
from tests.bench.corpus import Shape


def test_the_corpus_has_copies_and_clumps_however_it_is_sharded(tmp_path):
    shape = Shape(2000, clumps=True, shard_rows=700)
    corpus.write(tmp_path, shape)
    x = np.concatenate([np.load(tmp_path / f"embeddings/part-{n}.npy") for n in range(3)])
    assert np.array_equal(x, next(corpus.pieces(shape._replace(shard_rows=2000)))[1])
    assert len(pq.read_table(tmp_path / "metadata")["id"].unique()) == 2000
    sizes = np.bincount(reference.components(len(x), reference.pairs(x, x, 0.9)))
    assert 0.6 < np.sum(sizes == 1) / len(x) < 0.85
    assert np.sum(sizes >= 30) >= 3


def test_the_corpus_can_have_a_dense_cluster_or_a_chain():
    [(_, x)] = corpus.pieces(Shape(1000, dense_share=0.9))
    assert np.bincount(reference.components(len(x), reference.pairs(x, x, 0.99))).max() == 900
    [(_, x)] = corpus.pieces(Shape(1000, chain_rows=300))
    for threshold, groups in {0.9: 1, 0.905: 300}.items():
        pairs = reference.pairs(x[700:], x[700:], threshold)
        assert len(np.unique(reference.components(300, pairs))) == groups
