"""The usual approximate ways to split: `python -m tests.bench.baselines METHOD CORPUS OUTPUT`.

Each finds pairs in memory with faiss, on all cores. It joins them with the albums, and holds out
random groups. None stratifies or verifies the split.
"""

import math
import sys
from pathlib import Path

import faiss
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

THRESHOLD = 0.9
_PROBES, _NEIGHBORS, _QUERIES_AT_ONCE = 4, 2, 20_000
#: The rows of each held-out set, and of the largest group that may be in one.
_SET_ROWS, _MAX_GROUP_ROWS = 8000, 100


def _cells(x):
    """An index of about √n centroids, and each row's nearest."""
    options = {"niter": 10, "spherical": True, "max_points_per_centroid": 64}
    means = faiss.Kmeans(x.shape[1], math.isqrt(len(x)), **options)
    means.train(x)
    return faiss.clone_index(means.index), means.assign(x)[1]


def one_cell(x):
    """All pairs within each k-means cell, as in SemDeDup."""
    _, cell = _cells(x)
    order = np.argsort(cell)
    for rows in np.split(order, np.flatnonzero(np.diff(cell[order])) + 1):
        inside = x[rows]
        a, b = np.divmod(np.flatnonzero(inside @ inside.T >= THRESHOLD), len(rows))
        yield rows[a], rows[b]


def ivf(x):
    centroids, cell = _cells(x)
    index = faiss.IndexIVFFlat(centroids, x.shape[1], centroids.ntotal, faiss.METRIC_INNER_PRODUCT)
    index.add_core(len(x), faiss.swig_ptr(x), None, faiss.swig_ptr(cell))
    index.nprobe, order = _PROBES, np.argsort(cell)
    for start in range(0, len(x), _QUERIES_AT_ONCE):
        rows = order[start : start + _QUERIES_AT_ONCE]
        ends, _, found = index.range_search(x[rows], THRESHOLD)
        yield rows.repeat(np.diff(ends.astype(np.int64))), found


def hnsw(x):
    index = faiss.IndexHNSWFlat(x.shape[1], 32, faiss.METRIC_INNER_PRODUCT)
    index.add(x)
    cosines, found = index.search(x, 1 + _NEIGHBORS)
    yield np.nonzero(cosines >= THRESHOLD)[0], found[cosines >= THRESHOLD]


METHODS = {"one-cell": one_cell, "ivf": ivf, "hnsw": hnsw}


def split(method, corpus, output):
    shards = sorted((corpus / "metadata").iterdir())
    rows = pq.read_table(shards, columns=["id", "album"])
    matrices = [np.load(corpus / f"embeddings/{shard.stem}.npy", "r") for shard in shards]
    faiss.normalize_L2(x := np.concatenate(matrices, dtype=np.float32))
    # Each album is a node after the rows.
    album = rows["album"].combine_chunks().dictionary_encode().indices.fill_null(-1).to_numpy()
    in_album = np.flatnonzero(album >= 0)
    links = [*METHODS[method](x), (in_album, len(x) + album[in_album])]
    a, b = map(np.concatenate, zip(*links, strict=True))
    graph = coo_array((np.ones(len(a), bool), (a, b)), shape=(2 * len(x), 2 * len(x)))
    group = connected_components(graph, directed=False)[1][: len(x)]
    sizes = np.bincount(group)
    drawn = np.random.default_rng(0).permutation(np.flatnonzero(sizes <= _MAX_GROUP_ROWS))
    place = np.full(len(sizes), 2)
    place[drawn] = np.minimum(2, np.cumsum(sizes[drawn]) // _SET_ROWS)
    names = pa.array(["test", "validation", "train"]).take(place[group])
    output.mkdir()
    pq.write_table(pa.table({"id": rows["id"], "split": names}), output / "manifest.parquet")


if __name__ == "__main__":
    split(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
