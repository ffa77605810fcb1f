"""The values of a key in some rows, and their hashes. A row with a list has several."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kinsplit.core.arrays import Ints, Records, first_equal, records
from kinsplit.tables import frames
from kinsplit.tables.columns import lists, values
from kinsplit.tables.columns.canonical import canonical
from kinsplit.tables.columns.definitions import Column
from kinsplit.tables.frames import Frame, View
from kinsplit.tables.shards import Partition

#: What is hashed of a value. `cell`, which format 1 stored, is `exact` with no list read in text.
KeyForm = Literal["canonical", "exact", "cell"]
#: The hash of a value of key number `key`, a row that has it, and how many rows do. `spelling` is
#: a hash of the value as that row writes it, and `is_text` tells names from numbers and dates.
KEYED = np.dtype(
    [
        ("hash", np.uint64, 2),
        ("spelling", np.uint64),
        ("position", np.int64),
        ("rows", np.int64),
        ("key", np.int16),
        ("is_text", bool),
    ],
    align=True,
)


class _Values(NamedTuple):
    #: Ascending, with an entry for each value of each row.
    rows: Ints
    #: The spelling of each of the key's parts, for each entry.
    parts: list[pa.Array]


def read_part(frame: Frame, column: Column) -> pa.Array:
    """Read one column of a key, as bytes or as lists of bytes. A record raises `InputError`."""
    if any(map(lists.is_list, column.kinds)):
        return lists.as_bytes(frame.values(column), column.missing)
    spelled = frame.as_bytes(column)
    if column.is_json:
        is_record = pc.match_substring_regex(spelled, r"^[\[{]")
        is_record = pc.and_not(is_record, lists.are_lists(spelled))
        if (row := pc.index(is_record, True).as_py()) >= 0:
            with frame.naming(column, "Make a value or a list of values with --derive"):
                raise values.BadValueError(row, "a record, or a list of lists, cannot be a key")
    return spelled


def _items(cells: pa.Array, column: Column, form: KeyForm) -> tuple[Ints, pa.Array]:
    """The row of each value that is not empty, and its spelling."""
    if not lists.is_list(cells.type) and form != "cell" and lists.are_lists(cells).true_count:
        coded = cells.dictionary_encode()
        cells = lists.as_bytes(lists.parse(coded.dictionary), column.missing).take(coded.indices)
    rows = np.arange(len(cells))
    if lists.is_list(cells.type):
        rows, cells = lists.row_of_items(cells), values.without_point_zero(cells.flatten())
    return rows[np.flatnonzero(cells.is_valid())], cells.drop_null()


def _values(cells: Sequence[pa.Array], columns: Sequence[Column], form: KeyForm) -> _Values:
    """A row has each combination of the values of its parts."""
    rows, first = _items(cells[0], columns[0], form)
    parts = [first]
    for more, column in zip(cells[1:], columns[1:], strict=True):
        their_rows, items = _items(more, column, form)
        starts, ends = (np.searchsorted(their_rows, rows, side) for side in ("left", "right"))
        entry = np.repeat(np.arange(len(rows)), ends - starts)
        item = np.arange(len(entry)) + (ends - np.cumsum(ends - starts))[entry]
        rows, parts = rows[entry], [*(part.take(entry) for part in parts), items.take(item)]
    return _Values(rows, parts)


class Alias(NamedTuple):
    """Another way to hash a key's values, in which an earlier run may have stored them."""

    key: int
    form: KeyForm
    #: The order of the key's parts, and the number that its records get as their `key`.
    order: Sequence[int]
    number: int


def hashed(
    cells: Sequence[pa.Array], columns: Sequence[Column], form: KeyForm, key: int, start: int
) -> Records:
    """`KEYED` records by ascending position, one for each different value of each row.

    `cells` has what `read_part` gave for each of the columns, in the rows from position `start`.
    """
    rows, parts = _values(cells, columns, form)
    coded = values.joined(parts).dictionary_encode()
    index, compared = coded.indices.to_numpy(), coded.dictionary
    spellings = values.hash128(compared)
    hashes = spellings.copy()
    if form == "canonical":
        examples = np.empty(len(hashes), np.int64)
        examples[index] = np.arange(len(index))
        compared = values.joined([canonical(part.take(examples)) for part in parts])
        differs = pc.not_equal(compared, coded.dictionary).fill_null(False)
        hashes[np.flatnonzero(differs)] = values.hash128(compared.filter(differs))
    is_text = pc.invert(pc.match_substring_regex(compared, r"^[-+.:/ \deTt]*$")).fill_null(False)
    keyed = records(
        KEYED,
        position=start + rows,
        hash=hashes[index],
        spelling=spellings[index, 0],
        rows=1,
        key=key,
        is_text=is_text.to_numpy(zero_copy_only=False)[index] & (len(parts) == 1),
    )
    is_used = compared.is_valid().to_numpy(zero_copy_only=False)[index]
    if (rows[1:] == rows[:-1]).any():
        is_used = is_used & (first_equal(rows, *keyed["hash"].T) == np.arange(len(rows)))
    return keyed if is_used.all() else keyed.compress(is_used)


def spell_value(
    partition: Partition, view: View, joined: Sequence[str], row: int, spelling: int
) -> str:
    """For a message, return that value of a row whose hash is `spelling`.

    The view has the key's parts.
    """
    frame, row = frames.frame_with(partition, view, joined, row)
    cells = [read_part(frame, column)[row : row + 1] for column in view.columns]
    parts = _values(cells, view.columns, "exact").parts
    at = np.argmax(values.hash128(values.joined(parts))[:, 0] == spelling)
    return "+".join(values.shown(part[at].as_py()) for part in parts)
