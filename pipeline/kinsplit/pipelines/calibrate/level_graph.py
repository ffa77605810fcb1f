"""Groups at every threshold at once, from the pairs between the groups that keys make."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kinsplit.core.arrays import Ints, Records, find, rank_within, totals
from kinsplit.kernel import union_find
from kinsplit.stages.components import forest

#: Rows `a` and `b`, their key groups `u` and `v` with the sizes of those, and the highest
#: threshold that their cosine reaches. A threshold's index is called its level.
EDGE = np.dtype(
    [(name, np.int64) for name in ("a", "b", "u", "v", "u_rows", "v_rows")] + [("level", np.int8)]
)


def strongest_forest(parts: list[Records]) -> Records:
    """Edges that make the same groups as all of them at every level (Kruskal, 1956)."""
    edges = np.concatenate(parts)
    edges = edges.take(np.argsort(-edges["level"], kind="stable"))
    return edges.take(forest.spanning(edges["u"], edges["v"]))


def nearest(max_edges: int, parts: list[Records]) -> Records:
    """Keep the `max_edges` strongest edges of each row `a`."""
    edges = np.concatenate(parts)
    edges = edges.take(np.lexsort((edges["b"], -edges["level"])))
    return edges.compress(rank_within(edges["a"]) < max_edges)


class Graph(NamedTuple):
    """The key groups as nodes, and the pairs between them as `EDGE` records."""

    edges: Records
    #: The key groups that have an edge, ascending, their sizes, and a row of each.
    nodes: Ints
    rows: Ints
    positions: Ints

    def levels(self, count: int) -> Iterator[tuple[int, Ints, Ints]]:
        """Yield each level from `count - 1` down, with each node's root and its group's rows."""
        joined, index = np.arange(len(self.nodes)), np.arange(len(self.nodes))
        u, v = (np.searchsorted(self.nodes, self.edges[end]) for end in "uv")
        for level in reversed(range(count)):
            is_new = self.edges["level"] == level
            union_find.join(joined, u[is_new], v[is_new])
            roots = union_find.roots(joined, index)
            yield level, roots, totals(roots, self.rows, len(roots))[roots]

    def sizes_of(self, groups: Ints, group_rows: Ints, node_rows: Ints) -> Ints:
        """Return the rows that key groups have at one level, given `node_rows` from `levels`.

        A group without an edge keeps its size in `group_rows`.
        """
        index, has_edge = find(self.nodes, groups)
        sizes = group_rows.copy()
        sizes[has_edge] = node_rows[index[has_edge]]
        return sizes

    def frontier(self, seeds: Ints, seen: Ints, count: int, max_rows: int) -> Ints:
        """Return the indices of unseen nodes that could still make a seed's group a giant.

        `seeds` and `seen` are key groups. The nodes that join a seed at the highest level come
        first.
        """
        is_seed, is_open = np.isin(self.nodes, seeds), ~np.isin(self.nodes, seen)
        found = []
        for _, roots, rows in self.levels(count):
            is_new = is_open & (rows <= max_rows) & np.isin(roots, roots[is_seed])
            found.append(np.flatnonzero(is_new))
            is_open &= ~is_new
        return np.concatenate(found)


def graph_of(edges: Records) -> Graph:
    nodes, first = np.unique(np.concatenate([edges["u"], edges["v"]]), return_index=True)
    rows = np.concatenate([edges["u_rows"], edges["v_rows"]])[first]
    return Graph(edges, nodes, rows, np.concatenate([edges["a"], edges["b"]])[first])
