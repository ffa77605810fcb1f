"""Spanning forests and connected components of graphs that fit in memory."""

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree

from kinsplit.arrays import Array, Ints, Records, records

#: Two tied rows, by position. `key` is the number of their key, or `BY_PAIR` with a similarity.
LINK_FIELDS = [("a", np.int64), ("b", np.int64), ("similarity", np.float32), ("key", np.int32)]
LINK = np.dtype(LINK_FIELDS)
BY_PAIR = -1


def pair_links(a: Array, b: Array, similarity: Array | float) -> Records:
    return records(LINK, a=a, b=b, similarity=similarity, key=BY_PAIR)


def key_links(a: Array, b: Array, key: Array) -> Records:
    return records(LINK, a=a, b=b, similarity=np.nan, key=key)


def _numbered(u: Array, v: Array) -> tuple[Array, Array, Array]:
    nodes, numbers = np.unique(np.concatenate([u, v]), return_inverse=True)
    return nodes, numbers[: len(u)], numbers[len(u) :]


def spanning(u: Array, v: Array) -> Ints:
    """The ascending indices of edges (u, v) that form a spanning forest. Earlier edges win."""
    if not len(u):
        return np.empty(0, np.int64)
    nodes, u, v = _numbered(u, v)
    low, high = np.minimum(u, v), np.maximum(u, v)
    # SciPy would add up the weights of parallel edges.
    edges = np.unique(low * len(nodes) + high, return_index=True)[1]
    edges = edges[low[edges] != high[edges]]
    graph = csr_array((edges + 1.0, (low[edges], high[edges])), shape=(len(nodes), len(nodes)))
    return np.sort(minimum_spanning_tree(graph, overwrite=True).data.astype(np.int64) - 1)


def labels(nodes: int, u: Array, v: Array) -> Ints:
    """The component of each of the nodes 0 to `nodes` - 1, numbered from 0."""
    graph = csr_array((np.ones(len(u), bool), (u, v)), shape=(nodes, nodes))
    return connected_components(graph, directed=False)[1].astype(np.int64)


def components(u: Array, v: Array) -> tuple[Array, Ints]:
    """The nodes that have an edge, ascending, and the component of each."""
    nodes, u, v = _numbered(u, v)
    return nodes, labels(len(nodes), u, v)
