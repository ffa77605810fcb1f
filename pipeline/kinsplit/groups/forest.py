"""Spanning forests and connected components of graphs that fit in memory."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from kinsplit.arrays import Array, Ints, Records, records, scramble
from kinsplit.kernel import sets

#: Two tied rows, by position. `key` is the number of their key, or `BY_PAIR` with a similarity.
LINK_FIELDS = [("a", np.int64), ("b", np.int64), ("similarity", np.float32), ("key", np.int32)]
LINK = np.dtype(LINK_FIELDS)
BY_PAIR = -1


def pair_links(a: Array, b: Array, similarity: Array | float) -> Records:
    return records(LINK, a=a, b=b, similarity=similarity, key=BY_PAIR)


def key_links(a: Array, b: Array, key: Array) -> Records:
    return records(LINK, a=a, b=b, similarity=np.nan, key=key)


class Connected(NamedTuple):
    #: The ascending indices of the edges that form a spanning forest. Earlier edges win.
    spanning: Ints
    #: The nodes that have an edge, and the root of each.
    nodes: Ints
    roots: Ints


def connected(u: Array, v: Array) -> Connected:
    """The components of the graph with edges (u, v). A root is the member with the least hash."""
    coded = pa.array(np.concatenate([u, v])).dictionary_encode()
    order = np.argsort(scramble(coded.dictionary.to_numpy(), 0))
    nodes, rank = coded.dictionary.to_numpy()[order], np.empty_like(order)
    rank[order] = np.arange(len(order))
    ends, joined = rank[coded.indices.to_numpy()], np.arange(len(nodes))
    is_new = sets.join(joined, ends[: len(u)], ends[len(u) :])
    roots = nodes[sets.roots(joined, np.arange(len(nodes)))]
    return Connected(np.flatnonzero(is_new), nodes, roots)


def spanning(u: Array, v: Array) -> Ints:
    """`Connected.spanning` alone, which needs no sorting."""
    coded = pa.array(np.concatenate([u, v])).dictionary_encode()
    ends, joined = coded.indices.to_numpy().astype(np.int64), np.arange(len(coded.dictionary))
    return np.flatnonzero(sets.join(joined, ends[: len(u)], ends[len(u) :]))
