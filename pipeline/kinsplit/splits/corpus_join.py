"""Reading the corpus's columns and vectors for the rows of a manifest."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kinsplit.core.arrays import Array, Ints
from kinsplit.core.errors import InputError
from kinsplit.tables import frames
from kinsplit.tables.columns import column_types, values
from kinsplit.tables.columns.definitions import Column
from kinsplit.tables.frames import Frame, View
from kinsplit.tables.shards import Partition
from kinsplit.tables.vectors import Vectors


class Rows(Protocol):
    """Some rows of a manifest, wherever they are stored."""

    def table(self) -> pa.Table: ...


class Part(NamedTuple):
    """A partition of the corpus as it is now, with its files of joined columns and its vectors."""

    partition: Partition
    joined: list[str]
    vectors: Vectors | None

    def ids(self, column: Column | None, where: Sequence[Column]) -> pa.Array:
        """Each row's id as bytes. Without a column, the ids are positional."""
        if column:
            return frames.read_bytes(self.partition, View([column], where), self.joined)
        colon = pa.scalar(b":", pa.large_binary())
        return pc.binary_join_element_wise(*map(values.as_bytes, self.partition.places()), colon)


class Join(NamedTuple):
    """Rows of a manifest, and all that a task needs to find them in the corpus."""

    rows: Rows
    parts: list[Part]
    #: Each shard's first position in the corpus as it is now. Without it, rows are found by id,
    #: and those that no part has are left out.
    starts: dict[str, int] | None
    id: Column | None
    view: View

    def positions(self, manifest: pa.Table) -> Ints:
        """Return the position where each row should be, or -1 if no part has its id."""
        if self.starts is not None:
            shard = pc.index_in(manifest["shard"], pa.array(self.starts, pa.large_string()))
            starts = np.array([*self.starts.values()], np.int64)
            return np.asarray(starts[shard.to_numpy()] + manifest["row"].to_numpy())
        wanted, positions = ids_in(manifest), np.full(len(manifest), -1)
        for part in self.parts:
            index = pc.index_in(part.ids(self.id, self.view.where), wanted)
            positions[index.drop_null()] = part.partition.start + np.flatnonzero(index.is_valid())
        return positions

    def is_in_place(self) -> bool:
        """Whether every row's place still has its id."""
        manifest = self.rows.table()
        return all(
            part.ids(self.id, self.view.where).take(rows).equals(ids_in(manifest).take(index))
            for part, rows, index in self._by_part(manifest)
        )

    def _by_part(self, manifest: pa.Table) -> Iterator[tuple[Part, Ints, Ints]]:
        """For each partition: its wanted rows, ascending, and their indices in the manifest."""
        positions = self.positions(manifest)
        order = np.argsort(positions)
        for part in self.parts:
            index = order[slice(*np.searchsorted(positions[order], part.partition[1:3]))]
            if len(index):
                yield part, positions[index] - part.partition.start, index

    def frames(self, manifest: pa.Table) -> Iterator[tuple[Frame, Ints, Ints]]:
        """Yield frames of the corpus, the wanted rows of each, and their indices in the manifest.

        Raises `InputError` if a row no longer has its id.
        """
        view = self.view._replace(columns=[*self.view.columns, *filter(None, [self.id])])
        for part, rows, index in self._by_part(manifest):
            start = 0
            for frame in frames.frames(part.partition, view, part.joined):
                first, end = np.searchsorted(rows, [start, start + frame.rows])
                if end > first:
                    wanted = rows[first:end] - start
                    self._check(frame, wanted, manifest["id"].take(index[first:end]))
                    yield frame, wanted, index[first:end]
                if end == len(rows):
                    break
                start += frame.rows

    def _check(self, frame: Frame, rows: Ints, ids: pa.ChunkedArray) -> None:
        if self.id is None:
            return
        agree = pc.equal(frame.as_bytes(self.id).take(rows), values.as_bytes(ids.combine_chunks()))
        if (n := pc.index(agree.fill_null(False), False).as_py()) >= 0:
            raise InputError(
                f"{frame.part.url} has changed since it was opened: row {frame.start + rows[n]} "
                f"no longer has the id {values.as_strings(ids[n : n + 1])[0]!r}. Try again."
            )

    def batches(self, schema: pa.Schema) -> Iterator[pa.Table]:
        """Yield the rows as tables of `schema`, whose last fields are the view's columns."""
        manifest, is_by_id = self.rows.table(), self.starts is None
        if not self.view.columns:
            yield manifest.filter(self.positions(manifest) >= 0) if is_by_id else manifest
        elif not is_by_id:
            yield from (table for table, _ in self._extended(manifest, schema))
        elif found := list(self._extended(manifest, schema)):
            # The corpus's order would tell the labels of hidden rows.
            tables, indices = zip(*found, strict=True)
            yield pa.concat_tables(tables).take(np.argsort(np.concatenate(indices)))

    def _extended(self, manifest: pa.Table, schema: pa.Schema) -> Iterator[tuple[pa.Table, Ints]]:
        for frame, rows, index in self.frames(manifest):
            more = [frame.in_type(c, type_of(c)).take(rows) for c in self.view.columns]
            yield pa.table([*manifest.take(index).columns, *more], schema=schema), index

    def vectors(self, manifest: pa.Table, max_rows: int) -> Iterator[Array]:
        """Yield the rows' vectors in the corpus's order, as (at most `max_rows`, dimensions)."""
        for part, rows, _ in self._by_part(manifest):
            assert part.vectors
            for start in range(0, len(rows), max_rows):
                yield part.vectors.take(rows[start : start + max_rows])


def ids_in(manifest: pa.Table) -> pa.Array:
    """Return a manifest's ids as bytes."""
    return values.as_bytes(manifest["id"].combine_chunks())


def type_of(column: Column) -> pa.DataType:
    """Return the one type that holds the column's values from all shards."""
    return column_types.common(column.what, column.kinds)


def alone(files: Sequence[Rows]) -> list[Join]:
    """Make joins that give the rows of manifest files, and read nothing of the corpus."""
    return [Join(file, [], {}, None, View([])) for file in files]
