"""The values of a job's columns in a batch of rows: read, joined, derived and made empty."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from kinsplit.core.errors import InputError
from kinsplit.storage import scratch
from kinsplit.tables.columns import definitions, expressions, numerals, values
from kinsplit.tables.columns.definitions import METADATA, Column, DerivedColumn, StoredColumn
from kinsplit.tables.formats.parquet import BATCH_ROWS
from kinsplit.tables.shards import Partition, ShardPart


class View(NamedTuple):
    """The columns to read of table number `table`, and the conditions that its rows should pass."""

    columns: Sequence[Column]
    where: Sequence[Column] = ()
    table: int = METADATA


@dataclass
class Frame:
    """A batch of `rows` consecutive rows of one shard. Each method gives one value a row."""

    part: ShardPart
    #: The first row, in the shard.
    start: int
    rows: int
    #: By table and name.
    _stored: dict[tuple[int, str], pa.Array]
    #: The rows that pass every --where. An expression may fail in the others.
    passes_where: pa.Array
    _derived: dict[tuple[str, int], pa.Array] = field(default_factory=dict)

    @contextmanager
    def naming(self, column: Column, remedy: str) -> Iterator[None]:
        """Turn a `BadValueError` into an `InputError` that names the shard, row and column."""
        try:
            yield
        except values.BadValueError as error:
            place = f"{self.part.url}, row {self.start + error.index}, column {column.what}"
            raise InputError(f"{place}: {error.problem}. {remedy}.") from None

    def values(self, column: Column) -> pa.Array:
        """Return the column as it is stored or derived, with null for its `missing` values."""
        cells = self._read(column) if isinstance(column, StoredColumn) else self._derive(column)
        if column.missing and not pa.types.is_nested(cells.type):
            cells = pc.if_else(values.is_missing(cells, column.missing), None, cells)
        return cells

    def cells(self, column: Column) -> pa.Array:
        """Return the `values`, with a point for each decimal comma."""
        cells = self.values(column)
        has_commas = column.inferred and column.inferred.has_decimal_commas
        return numerals.with_points(cells) if has_commas and values.is_text(cells.type) else cells

    def as_bytes(self, column: Column) -> pa.Array:
        """Return the `cells` as bytes, which are equal for equal values of any stored type."""
        cells = values.as_bytes(self._exact(column, self.cells(column)))
        return values.without_point_zero(cells) if column.is_key else cells

    def in_type(self, column: Column, kind: pa.DataType) -> pa.Array:
        """Return the `values` cast to a type, or raise `InputError` if one may be rounded."""
        return self._exact(column, values.as_type(self._exact(column, self.values(column)), kind))

    def _exact(self, column: Column, cells: pa.Array) -> pa.Array:
        if len(column.kinds) > 1:
            with self.naming(column, "Store the column in one type in all shards"):
                values.check_unrounded(cells)
        return cells

    def _read(self, column: StoredColumn) -> pa.Array:
        cells = values.plain(self._stored[column.table, column.name])
        is_trimmed = column.is_trimmed and values.is_text(cells.type)
        return pc.utf8_trim(cells, " ") if is_trimmed else cells

    def input(self, column: Column, kind: pa.DataType) -> pa.Array:
        """Return a column in the type that an expression gets it in."""
        if column.inferred and values.is_number(kind):
            with self.naming(column, "Use the column as text, with ::varchar"):
                return numerals.as_numbers(self.values(column).cast(pa.string()), kind)
        return self.in_type(column, kind)

    def _derive(self, column: Column) -> pa.Array:
        assert isinstance(column, DerivedColumn)
        key = (column.expression, id(column.inputs))
        if key not in self._derived:
            inputs = {name: self.input(source, kind) for name, source, kind, _ in column.inputs}
            with self.naming(column, "Correct the row, or let try(...) make it null"):
                cells = expressions.evaluate(
                    column.expression, inputs, self.passes_where, column.zone
                )
            self._derived[key] = values.plain(cells)
        return self._derived[key]


def frames(
    partition: Partition, view: View, joined: Sequence[str] = (), batch_rows: int = BATCH_ROWS
) -> Iterator[Frame]:
    """Yield all a partition's rows in order, those that fail the view's conditions too.

    `joined` has the partition's file from each side table that was joined so far.
    """
    wanted = {(c.table, c.name) for c in definitions.stored_in([*view.columns, *view.where])}
    names = sorted(name for table, name in wanted if table == view.table)
    sides = {n: scratch.read_table(joined[n - 1]) for n in {n for n, _ in wanted} - {view.table}}
    at, used = 0, definitions.used_fields([*view.columns, *view.where], view.table)
    for part in partition.parts:
        start = part.start
        for rows, batch in part.read(names, batch_rows, used):
            stored = {(view.table, name): batch[name] for name in names}
            for n, name in wanted - stored.keys():
                stored[n, name] = sides[n][name].slice(at, rows).combine_chunks()
            frame = Frame(part, start, rows, stored, pa.repeat(True, rows))
            for condition in view.where:
                frame.passes_where = pc.and_(
                    frame.passes_where, frame.values(condition).fill_null(False)
                )
            yield frame
            start, at = start + rows, at + rows


def read_bytes(partition: Partition, view: View, joined: Sequence[str] = ()) -> pa.Array:
    """Read the view's first column as bytes, for all the rows of a partition."""
    return pa.concat_arrays([f.as_bytes(view.columns[0]) for f in frames(partition, view, joined)])


def frame_with(
    partition: Partition, view: View, joined: Sequence[str], row: int
) -> tuple[Frame, int]:
    """Return the frame that has a row of the partition, and the row's index in it."""
    for frame in frames(partition, view, joined):
        if row < frame.rows:
            return frame, row
        row -= frame.rows
    raise IndexError(row)


def row_text(partition: Partition, view: View, joined: Sequence[str], row: int) -> list[str]:
    """Return one row's values as text, for a message."""
    frame, row = frame_with(partition, view, joined, row)
    return [values.shown(frame.as_bytes(column)[row].as_py() or b"") for column in view.columns]
