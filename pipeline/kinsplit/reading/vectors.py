"""Each block's vectors, readable in order or by row, wherever the corpus keeps them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kinsplit.arrays import Array, Ints
from kinsplit.errors import InputError
from kinsplit.reading import parquet, values
from kinsplit.reading.corpus import Corpus, Piece, overlaps
from kinsplit.reading.npy import Matrix
from kinsplit.runtime import exchange, store
from kinsplit.runtime.tasks import Stage, Task

#: Reading this much that is not wanted costs less than another request: to a disk, and to a store.
_GAP_BYTES = (2**18, 2**22)
#: Scattered rows are read up to this much at a time.
SPAN_BYTES = 2**23


class Vectors(NamedTuple):
    """A block's vectors: rows `start` to `stop` of each of some matrices."""

    spans: list[tuple[Matrix, int, int]]
    width: int
    dtype: str

    @property
    def field(self) -> tuple[str, str, tuple[int]]:
        """The field of a record that holds one vector."""
        return ("vector", self.dtype, (self.width,))

    @property
    def _starts(self) -> Ints:
        return np.cumsum([0] + [stop - start for _, start, stop in self.spans])

    def read(self, start: int, stop: int) -> Array:
        """Rows `start` to `stop` of the block, as (rows, width)."""
        parts = []
        for number, first, end in overlaps(self._starts, start, stop):
            matrix, offset, _ = self.spans[number]
            parts.append((matrix, offset + first, offset + end))
        stores = {
            (matrix.dtype, matrix.fortran, store.protocol(matrix.url)) for matrix, *_ in parts
        }
        if stores == {(self.dtype, False, store.protocol(parts[0][0].url))}:
            ranges = exchange.flatten(matrix.ranges(*rows) for matrix, *rows in parts)
            return store.read_ranges(ranges, np.dtype(self.dtype)).reshape(-1, self.width)
        whole = np.concatenate([matrix.read(*rows) for matrix, *rows in parts])
        return np.ascontiguousarray(whole, self.dtype)

    def chunks(self, rows: int) -> Iterator[tuple[int, Array]]:
        """(first row, vectors) for the whole block."""
        total, rows = int(self._starts[-1]), max(1, rows)
        for start in range(0, total, rows):
            yield start, self.read(start, min(total, start + rows))

    def take(self, rows: Ints) -> Array:
        """The vectors of ascending rows of the block. Nearby ones share a request."""
        result = np.empty((len(rows), self.width), self.dtype)
        if not len(rows):
            return result
        row_bytes = self.width * result.itemsize
        apart = np.diff(rows * row_bytes // SPAN_BYTES) > 0
        if not any(matrix.fortran for matrix, _, _ in self.spans):
            is_remote = bool(store.protocol(self.spans[0][0].url))
            apart |= np.diff(rows) * row_bytes > _GAP_BYTES[is_remote]
        for run in np.split(np.arange(len(rows)), np.flatnonzero(apart) + 1):
            first, last = int(rows[run[0]]), int(rows[run[-1]])
            result[run] = self.read(first, last + 1)[rows[run] - first]
        return result


def by_block(corpus: Corpus, matrices: list[Matrix]) -> list[Vectors]:
    """Each block's vectors, from matrices that hold the corpus's rows in order."""
    starts = np.cumsum([0] + [matrix.rows for matrix in matrices])
    return [
        Vectors(
            [(matrices[n], first, end) for n, first, end in overlaps(starts, b.start, b.stop)],
            corpus.width,
            corpus.vector_dtype,
        )
        for b in corpus.blocks
    ]


def copy_column(stage: Stage, corpus: Corpus, column: str) -> list[Matrix]:
    """Decode an embedding column once, into matrices that later stages can read by byte range."""
    jobs = [
        (Piece(shard.name, shard.url, start, stop), column, corpus.width, corpus.vector_dtype)
        for shard in corpus.shards
        for start, stop in zip(shard.cuts, shard.cuts[1:], strict=False)
    ]
    return exchange.flatten(stage.map("copy", _copy, jobs))


def _copy(task: Task, piece: Piece, column: str, width: int, dtype: str) -> list[Matrix]:
    matrices: list[Matrix] = []
    row = piece.start
    batch_rows = max(1, min(task.budget.task_bytes, 2**26) // (8 * width))
    for batch in parquet.read_batches(piece.url, [column], piece.start, piece.stop, batch_rows):
        try:
            vectors = _as_matrix(values.plain(batch[0]), width, np.dtype(dtype))
        except values.BadValueError as error:
            raise InputError(
                f"{piece.url}, row {row + error.index}, column {column!r}: {error}. "
                "All vectors must come from one model."
            ) from None
        matrices.append(Matrix(task.url(len(matrices)), 0, dtype, len(vectors), width))
        store.write_array(matrices[-1].url, vectors)
        row += len(vectors)
    return matrices


def _as_matrix(lists: pa.Array, width: int, dtype: np.dtype[Any]) -> Array:
    """Lists as rows. One that is null, empty or has a null becomes a bad vector: zero, or NaN."""
    vectors = np.zeros((len(lists), width), dtype)
    if pa.types.is_null(lists.type):
        return vectors
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    wrong = (lengths != 0) & (lengths != width)
    if wrong.any():
        index = int(wrong.argmax())
        raise values.BadValueError(
            index, f"the vector has shape ({lengths[index]},), but the first one has ({width},)"
        )
    numbers = lists.flatten().cast(pa.from_numpy_dtype(dtype), safe=False)
    vectors[lengths > 0] = numbers.to_numpy(zero_copy_only=False).reshape(-1, width)
    return vectors
