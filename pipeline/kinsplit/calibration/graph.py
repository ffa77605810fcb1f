"""Groups at every threshold at once, from the pairs between the groups that keys make."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kinsplit.arrays import Ints, Records, find, rank_within, totals
from kinsplit.groups import forest
from kinsplit.kernel import sets

#: Rows `a` and `b`, their key groups `u` and `v` with the sizes of those, and the highest
#: threshold that they reach, by its number.
EDGE = np.dtype(
    [(name, np.int64) for name in ("a", "b", "u", "v", "u_rows", "v_rows")] + [("level", np.int8)]
)


def strongest_forest(parts: list[Records]) -> Records:
    """Edges that make the same groups as all of them at every level (Kruskal, 1956)."""
    edges = np.concatenate(parts)
    edges = edges.take(np.argsort(-edges["level"], kind="stable"))
    return edges.take(forest.spanning(edges["u"], edges["v"]))


def nearest(most: int, parts: list[Records]) -> Records:
    """The strongest edges of each row `a`."""
    edges = np.concatenate(parts)
    edges = edges.take(np.lexsort((edges["b"], -edges["level"])))
    return edges.compress(rank_within(edges["a"]) < most)


class Graph(NamedTuple):
    edges: Records
    #: The key groups that have an edge, ascending, their sizes, and a row of each.
    nodes: Ints
    rows: Ints
    positions: Ints

    def levels(self, count: int) -> Iterator[tuple[int, Ints, Ints]]:
        """From the highest level down: each node's root, and the rows of its group."""
        joined, index = np.arange(len(self.nodes)), np.arange(len(self.nodes))
        u, v = (np.searchsorted(self.nodes, self.edges[end]) for end in "uv")
        for level in reversed(range(count)):
            sets.join(joined, u[self.edges["level"] == level], v[self.edges["level"] == level])
            roots = sets.roots(joined, index)
            yield level, roots, totals(roots, self.rows, len(roots))[roots]

    def sizes_of(self, groups: Ints, own_rows: Ints, rows: Ints) -> Ints:
        """For key groups of `own_rows` rows, given each node's."""
        index, has_edge = find(self.nodes, groups)
        sizes = own_rows.copy()
        sizes[has_edge] = rows[index[has_edge]]
        return sizes

    def frontier(self, seeds: Ints, seen: Ints, count: int, most_rows: int) -> Ints:
        """The unseen nodes that could still make a seed's group a giant, the nearest first."""
        is_seed, is_open = np.isin(self.nodes, seeds), ~np.isin(self.nodes, seen)
        found = []
        for _, roots, rows in self.levels(count):
            is_new = is_open & (rows <= most_rows) & np.isin(roots, roots[is_seed])
            found.append(np.flatnonzero(is_new))
            is_open &= ~is_new
        return np.concatenate(found)


def graph_of(edges: Records) -> Graph:
    nodes, first = np.unique(np.concatenate([edges["u"], edges["v"]]), return_index=True)
    rows = np.concatenate([edges["u_rows"], edges["v_rows"]])[first]
    return Graph(edges, nodes, rows, np.concatenate([edges["a"], edges["b"]])[first])
