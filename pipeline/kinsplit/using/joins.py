"""Reading the corpus's columns and vectors for the rows of a manifest."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kinsplit.arrays import Array, Ints
from kinsplit.errors import InputError
from kinsplit.reading import column_types, frames, values
from kinsplit.reading.columns import Column
from kinsplit.reading.frames import Frame, View
from kinsplit.reading.shards import Block
from kinsplit.reading.vectors import Vectors


class Rows(Protocol):
    """Some rows of a manifest, wherever they are kept."""

    def table(self) -> pa.Table: ...


class Part(NamedTuple):
    """A block of the corpus as it is now."""

    block: Block
    joined: list[str]
    vectors: Vectors | None

    def places(self) -> tuple[pa.Array, pa.Array]:
        """Each row's shard, and its row there."""
        pieces = self.block.pieces
        piece = np.repeat(np.arange(len(pieces)), [p.stop - p.start for p in pieces])
        rows = np.concatenate([np.arange(p.start, p.stop) for p in pieces])
        return pa.array([p.name for p in pieces], pa.large_string()).take(piece), pa.array(rows)

    def ids(self, column: Column | None, where: Sequence[Column]) -> pa.Array:
        """Each row's id as bytes. Without a column, the ids are positional."""
        if column:
            return frames.spelled(self.block, View([column], where), self.joined)
        colon = pa.scalar(b":", pa.large_binary())
        return pc.binary_join_element_wise(*map(values.as_bytes, self.places()), colon)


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
        """Where each row should be, or -1 if no part has its id."""
        if self.starts is not None:
            shard = pc.index_in(manifest["shard"], pa.array(self.starts, pa.large_string()))
            starts = np.array([*self.starts.values()], np.int64)
            result: Ints = starts[shard.to_numpy()] + manifest["row"].to_numpy()
            return result
        wanted, positions = ids_in(manifest), np.full(len(manifest), -1)
        for part in self.parts:
            index = pc.index_in(part.ids(self.id, self.view.where), wanted)
            positions[index.drop_null()] = part.block.start + np.flatnonzero(index.is_valid())
        return positions

    def is_in_place(self) -> bool:
        """Whether every row's place still has its id."""
        manifest = self.rows.table()
        return all(
            part.ids(self.id, self.view.where).take(rows).equals(ids_in(manifest).take(index))
            for part, rows, index in self._by_part(manifest)
        )

    def _by_part(self, manifest: pa.Table) -> Iterator[tuple[Part, Ints, Ints]]:
        """For each block: its wanted rows, ascending, and their indices in the manifest."""
        positions = self.positions(manifest)
        order = np.argsort(positions)
        for part in self.parts:
            index = order[slice(*np.searchsorted(positions[order], part.block[1:3]))]
            if len(index):
                yield part, positions[index] - part.block.start, index

    def frames(self, manifest: pa.Table) -> Iterator[tuple[Frame, Ints, Ints]]:
        """Frames of the corpus, the wanted rows of each, and their indices in the manifest."""
        view = self.view._replace(columns=[*self.view.columns, *filter(None, [self.id])])
        for part, rows, index in self._by_part(manifest):
            start = 0
            for frame in frames.frames(part.block, view, part.joined):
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
        agree = pc.equal(frame.spelled(self.id).take(rows), values.as_bytes(ids.combine_chunks()))
        if (n := pc.index(agree.fill_null(False), False).as_py()) >= 0:
            raise InputError(
                f"{frame.piece.url} has changed since it was opened: row {frame.start + rows[n]} "
                f"no longer has the id {values.spell(ids[n : n + 1])[0]!r}. Try again."
            )

    def batches(self, schema: pa.Schema) -> Iterator[pa.Table]:
        """The rows with the view's columns after them, whose fields end the schema."""
        manifest = self.rows.table()
        if not self.view.columns:
            yield (
                manifest
                if self.starts is not None
                else manifest.filter(self.positions(manifest) >= 0)
            )
        elif self.starts is not None:
            yield from (table for table, _ in self._extended(manifest, schema))
        elif found := list(self._extended(manifest, schema)):
            # The corpus's order would tell the labels of hidden rows.
            tables, indices = zip(*found, strict=True)
            yield pa.concat_tables(tables).take(np.argsort(np.concatenate(indices)))

    def _extended(self, manifest: pa.Table, schema: pa.Schema) -> Iterator[tuple[pa.Table, Ints]]:
        for frame, rows, index in self.frames(manifest):
            more = [frame.in_type(own, type_of(own)).take(rows) for own in self.view.columns]
            yield pa.table([*manifest.take(index).columns, *more], schema=schema), index

    def vectors(self, manifest: pa.Table, most_rows: int) -> Iterator[Array]:
        for part, rows, _ in self._by_part(manifest):
            assert part.vectors
            for start in range(0, len(rows), most_rows):
                yield part.vectors.take(rows[start : start + most_rows])


def ids_in(manifest: pa.Table) -> pa.Array:
    return values.as_bytes(manifest["id"].combine_chunks())


def type_of(column: Column) -> pa.DataType:
    return column_types.common(column.what, column.kinds)


def alone(files: Sequence[Rows]) -> list[Join]:
    """For the manifests without any column of the corpus."""
    return [Join(file, [], {}, None, View([])) for file in files]
