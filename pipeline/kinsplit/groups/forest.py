"""Spanning forests and connected components of graphs that fit in memory."""

from typing import NamedTuple

import numpy as np

from kinsplit.arrays import Array, Ints, Records, records, run_flags, scramble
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


def _numbered(u: Array, v: Array) -> tuple[Ints, Ints, Ints]:
    """The nodes in the order of their hashes, and each end's index among them."""
    # A hash table would be no faster, and three times as large.
    ends = np.concatenate([u, v])
    order = np.argsort(scramble(ends, 0))
    ordered = ends.take(order)
    is_new = run_flags(ordered)
    ends[order] = np.cumsum(is_new) - 1
    return ordered[is_new], ends[: len(u)], ends[len(u) :]


def connected(u: Array, v: Array) -> Connected:
    """The components of the graph with edges (u, v). A root is the member with the least hash."""
    nodes, a, b = _numbered(u, v)
    joined = np.arange(len(nodes))
    is_new = sets.join(joined, a, b)
    roots = nodes[sets.roots(joined, np.arange(len(nodes)))]
    return Connected(np.flatnonzero(is_new), nodes, roots)


def spanning(u: Array, v: Array) -> Ints:
    """`Connected.spanning` alone."""
    nodes, a, b = _numbered(u, v)
    return np.flatnonzero(sets.join(np.arange(len(nodes)), a, b))
