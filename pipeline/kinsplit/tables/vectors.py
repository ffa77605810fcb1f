"""Each partition's vectors, readable in order or by row, wherever the corpus stores them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kinsplit.core.arrays import Array, Ints, flatten
from kinsplit.storage import access, store
from kinsplit.tables.corpus import Embeddings
from kinsplit.tables.formats.npy import Matrix
from kinsplit.tables.shards import Table, overlaps

#: Reading this much that is not wanted costs less than another request: to a disk, and to a store.
_GAP_BYTES = (2**18, 2**22)
#: Scattered rows are read up to this much at a time.
SPAN_BYTES = 2**23
_SPANS_AT_ONCE = 4


class Vectors(NamedTuple):
    """A partition's vectors: rows `start` to `stop` of each of some matrices."""

    spans: list[tuple[Matrix, int, int]]
    dimensions: int
    dtype: str

    @property
    def field(self) -> tuple[str, str, tuple[int]]:
        """The field of a record that holds one vector."""
        return ("vector", self.dtype, (self.dimensions,))

    @property
    def _starts(self) -> Ints:
        return np.cumsum([0] + [stop - start for _, start, stop in self.spans])

    def read(self, start: int, stop: int) -> Array:
        """Read rows `start` to `stop` of the partition, as (rows, dimensions)."""
        parts = []
        for number, first, end in overlaps(self._starts, start, stop):
            matrix, offset, _ = self.spans[number]
            parts.append((matrix, offset + first, offset + end))
        stores = {(m.dtype, m.fortran, access.protocol(m.url)) for m, _, _ in parts}
        if stores == {(self.dtype, False, access.protocol(parts[0][0].url))}:
            ranges = flatten(matrix.ranges(*rows) for matrix, *rows in parts)
            return store.read_ranges(ranges, np.dtype(self.dtype)).reshape(-1, self.dimensions)
        vectors = np.concatenate([matrix.read(*rows) for matrix, *rows in parts])
        return np.ascontiguousarray(vectors, self.dtype)

    def chunks(self, rows: int) -> Iterator[tuple[int, Array]]:
        """Yield (first row, vectors) for the whole partition, up to `rows` at a time."""
        total, rows = int(self._starts[-1]), max(1, rows)
        for start in range(0, total, rows):
            yield start, self.read(start, min(total, start + rows))

    def take(self, rows: Ints) -> Array:
        """Read ascending rows, as (rows, dimensions). Rows that are near share a request."""
        result = np.empty((len(rows), self.dimensions), self.dtype)
        if not len(rows):
            return result
        row_bytes = self.dimensions * result.itemsize
        apart = np.diff(rows * row_bytes // SPAN_BYTES) > 0
        is_remote = bool(access.protocol(self.spans[0][0].url))
        if not any(matrix.fortran for matrix, _, _ in self.spans):
            apart |= np.diff(rows) * row_bytes > _GAP_BYTES[is_remote]

        def fetch(run: Ints) -> None:
            first, last = int(rows[run[0]]), int(rows[run[-1]])
            result[run] = self.read(first, last + 1)[rows[run] - first]

        runs = np.split(np.arange(len(rows)), np.flatnonzero(apart) + 1)
        store.in_threads(fetch, runs, _SPANS_AT_ONCE if is_remote else 1)
        return result


def by_partition(table: Table, embeddings: Embeddings, matrices: Sequence[Matrix]) -> list[Vectors]:
    """Return each partition's vectors, from matrices that hold the table's rows in order."""
    starts, found = np.cumsum([0] + [matrix.rows for matrix in matrices]), []
    for _, start, stop, _ in table.partitions:
        spans = [(matrices[n], first, end) for n, first, end in overlaps(starts, start, stop)]
        found.append(Vectors(spans, embeddings.dimensions, embeddings.dtype))
    return found
