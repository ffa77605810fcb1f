"""Links that connect all similar rows of a set, without listing every pair of a dense clump."""

import numpy as np

from kinsplit.arrays import Array, Ints, run_heads, scramble
from kinsplit.groups import forest
from kinsplit.search import tiles
from kinsplit.search.sketch import Sketched
from kinsplit.search.tiles import Pairs

_NONE = np.empty(0, np.int64)


def first_identical(stored: Array) -> Ints:
    """For each row, an earlier row with the very same bytes, or itself."""
    words = stored.view(f"u{max(n for n in (2, 4, 8) if stored[:1].nbytes % n == 0)}")
    multipliers = scramble(np.arange(words.shape[1]), 0) | np.uint64(1)
    # Products lose their high bits, where the signs are, so those are folded down first.
    hashes = np.concatenate(
        [
            ((part ^ (part >> (4 * words.itemsize - 1))) * multipliers).sum(axis=1)
            for part in np.array_split(words, len(words) // 1024 + 1)
        ]
    )
    order = np.argsort(hashes, kind="stable")
    first = np.empty(len(order), np.int64)
    first[order] = order[run_heads(hashes[order])]
    copies = np.flatnonzero(first != np.arange(len(first)))
    differing = copies[(words[copies] != words[first[copies]]).any(axis=1)]
    first[differing] = differing
    return first


class _Links:
    """Pairs found so far, and the components that they formed when last reduced to a forest."""

    def __init__(self, rows: int) -> None:
        self.labels = np.arange(rows)
        self.reductions = 0
        self._found: list[Pairs] = [(_NONE, _NONE)]
        self._fresh = 0

    def add(self, a: Ints, b: Ints) -> None:
        new = self.labels[a] != self.labels[b]
        self._found.append((a[new], b[new]))
        self._fresh += int(new.sum())
        # So many pairs mean a clump. Most cells have none, and never pay for a reduction.
        if self._fresh > 4 * len(self.labels):
            self.reduce()

    def reduce(self) -> None:
        if self._fresh:
            a, b = self.pairs()
            kept = forest.spanning(a, b)
            self._found, self._fresh = [(a[kept], b[kept])], 0
            self.labels = forest.labels(len(self.labels), a[kept], b[kept])
            self.reductions += 1

    def pairs(self) -> Pairs:
        a, b = map(np.concatenate, zip(*self._found, strict=True))
        return a, b


def connect(vectors: Sketched, threshold: float, tile: tuple[int, int] = tiles.TILE) -> Pairs:
    """Pairs whose components are those of all the pairs, and at most a few for each row.

    A strip of rows at a time is compared with all that remain. Once a component fills a strip,
    its rows are compared with the others only, so a clump of n rows costs one strip, not n².
    """
    links = _Links(len(vectors))
    rows = np.arange(len(vectors))
    while len(rows) > 1:
        inside = _largest(links.labels[rows]) if links.reductions else _NONE
        # Reordering copies every row, so it must save more than that.
        if len(inside) >= max(tile[0], np.sqrt(tile[0] * len(rows))):
            outside = np.delete(np.arange(len(rows)), inside)
            clump, vectors = vectors.take(inside), vectors.take(outside)
            clump_rows, rows = rows[inside], rows[outside]
            for a, b in tiles.pairs(clump, vectors, threshold, tile):
                links.add(clump_rows[a], rows[b])
            continue
        before = links.reductions
        for a, b in tiles.pairs(vectors.take(slice(tile[0])), vectors, threshold, tile):
            links.add(rows[a[a < b]], rows[b[a < b]])
        if links.reductions > before:
            links.reduce()
        vectors, rows = vectors.take(slice(tile[0], None)), rows[tile[0] :]
    return links.pairs()


def _largest(labels: Ints) -> Ints:
    return np.flatnonzero(labels == np.bincount(labels).argmax())
