"""The values of a job's columns in a batch of rows: read, joined, derived and made empty."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from kinsplit.errors import InputError
from kinsplit.reading import expressions, numerals, parquet, values
from kinsplit.reading.columns import METADATA, Column, Derived, Input, Stored, stored_in
from kinsplit.reading.shards import Block, Piece
from kinsplit.runtime import scratch


class View(NamedTuple):
    """What is read of a table."""

    columns: Sequence[Column]
    where: Sequence[Column] = ()
    table: int = METADATA


@dataclass
class Frame:
    piece: Piece
    #: The first row, in the shard.
    start: int
    rows: int
    #: By table and name.
    _stored: dict[tuple[int, str], pa.Array]
    #: The rows that pass every --where. An expression may fail in the others.
    kept: pa.Array
    _derived: dict[tuple[str, int], pa.Array] = field(default_factory=dict)

    @contextmanager
    def naming(self, column: Column, remedy: str) -> Iterator[None]:
        try:
            yield
        except values.BadValueError as error:
            place = f"{self.piece.url}, row {self.start + error.index}, column {column.what}"
            raise InputError(f"{place}: {error.problem}. {remedy}.") from None

    def values(self, column: Column) -> pa.Array:
        own = self._stored_values(column) if isinstance(column, Stored) else self._derive(column)
        if column.missing and not pa.types.is_nested(own.type):
            own = pc.if_else(values.is_missing(own, column.missing), None, own)
        return own

    def cells(self, column: Column) -> pa.Array:
        """The values as a setting uses them, with a point for a decimal comma."""
        own = self.values(column)
        has_commas = column.look and column.look.has_decimal_commas
        return numerals.with_points(own) if has_commas and values.is_text(own.type) else own

    def spelled(self, column: Column) -> pa.Array:
        own = values.as_bytes(self._exact(column, self.cells(column)))
        return values.without_point_zero(own) if column.is_key else own

    def in_type(self, column: Column, kind: pa.DataType) -> pa.Array:
        return self._exact(column, values.as_type(self._exact(column, self.values(column)), kind))

    def _exact(self, column: Column, own: pa.Array) -> pa.Array:
        if len(column.kinds) > 1:
            with self.naming(column, "Store the column in one type in all shards"):
                values.check_unrounded(own)
        return own

    def _stored_values(self, column: Stored) -> pa.Array:
        own = values.plain(self._stored[column.table, column.name])
        is_trimmed = column.is_trimmed and values.is_text(own.type)
        return pc.utf8_trim(own, " ") if is_trimmed else own

    def input(self, own: Input) -> pa.Array:
        if own.column.look and values.is_number(own.kind):
            with self.naming(own.column, "Use the column as text, with ::varchar"):
                return numerals.as_numbers(self.values(own.column).cast(pa.string()), own.kind)
        return self.in_type(own.column, own.kind)

    def _derive(self, column: Column) -> pa.Array:
        assert isinstance(column, Derived)
        key = (column.expression, id(column.inputs))
        if key not in self._derived:
            inputs = {own.name: self.input(own) for own in column.inputs}
            with self.naming(column, "Correct the row, or let try(...) make it null"):
                own = expressions.evaluate(column.expression, inputs, self.kept, column.zone)
            self._derived[key] = values.plain(own)
        return self._derived[key]


def frames(
    block: Block, view: View, joined: Sequence[str] = (), batch_rows: int = parquet.BATCH_ROWS
) -> Iterator[Frame]:
    """A block's rows. `joined` has the block's file from each side table that was joined so far."""
    wanted = {(own.table, own.name) for own in stored_in([*view.columns, *view.where])}
    names = sorted(name for table, name in wanted if table == view.table)
    sides = {n: scratch.read_table(joined[n - 1]) for n in {n for n, _ in wanted} - {view.table}}
    at = 0
    for piece in block.pieces:
        start = piece.start
        for rows, own in piece.read(names, batch_rows):
            stored = {
                (n, name): sides[n][name].slice(at, rows).combine_chunks()
                if n in sides
                else own[name]
                for n, name in wanted
            }
            frame = Frame(piece, start, rows, stored, pa.repeat(True, rows))
            for condition in view.where:
                frame.kept = pc.and_(frame.kept, frame.values(condition).fill_null(False))
            yield frame
            start, at = start + rows, at + rows


def spelled(block: Block, view: View, joined: Sequence[str] = ()) -> pa.Array:
    """The spellings of the view's one column."""
    return pa.concat_arrays([own.spelled(view.columns[0]) for own in frames(block, view, joined)])


def frame_with(block: Block, view: View, joined: Sequence[str], row: int) -> tuple[Frame, int]:
    """The frame that has a row of the block, and the row's index in it."""
    for frame in frames(block, view, joined):
        if row < frame.rows:
            return frame, row
        row -= frame.rows
    raise IndexError(row)


def spell_row(block: Block, view: View, joined: Sequence[str], row: int) -> list[str]:
    """One row's values, for a message."""
    frame, row = frame_with(block, view, joined, row)
    return [values.shown(frame.spelled(own)[row].as_py() or b"") for own in view.columns]
