"""The classes of each row in one column: a value, a list of values, or the bin of a number."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kinsplit.core import arrays
from kinsplit.core.arrays import Array, Floats, Ints, Records, hash64, numbered, records, run_flags
from kinsplit.core.errors import InputError
from kinsplit.tables.columns import column_types, lists, values
from kinsplit.tables.columns.definitions import Column, DerivedColumn, StoredColumn, stored_in
from kinsplit.tables.columns.numerals import NO_NUMBER
from kinsplit.tables.columns.sql import identifier
from kinsplit.tables.frames import Frame
from kinsplit.tables.resolver import Resolver

Kind = Literal["class", "list", "number"]
#: A row of a partition, and one of its classes.
LISTED = np.dtype([("row", np.int64), ("hash", np.uint64)])
#: A row's number, and the row hash by which it is sampled.
SAMPLED = np.dtype([("row_hash", np.int64), ("value", np.float64)])
_BINS, _SAMPLE_ROWS = 10, 100_000
#: What R, pandas, databases and spreadsheets write for no value. `None` is often a real class.
_NA = ("NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NaN", "nan", "NULL", "null", "\\N")
#: A -1 is a finding that is not known, or not certain.
_FLAG, _SET_FLAG = r"^(?i:(0|-?1)(\.0*)?|true|false)$", "^[1tT]"


class Classes(NamedTuple):
    """A column of classes, and how its values are read."""

    column: Column
    kind: Kind
    #: The type of its values in the manifests, or of the values in its lists.
    value_type: pa.DataType
    #: The pattern of the values that mean no label, if any do.
    no_label: str = ""


def describe(scope: Resolver, flag: str, name: str, asked: str) -> Classes:
    """Find a column, and decide whether it holds classes, lists of them or numbers.

    `asked` is `auto`, `class` or `number`. With `auto`, only a column of fractions holds numbers.
    Raises `InputError` if the column cannot be read so.
    """
    column = scope.find(flag, name)
    if column.is_json:
        as_list = scope.expression(flag, f"{identifier(name)}::JSON::VARCHAR[]")
        column = replace(as_list, what=column.what, missing=column.missing)
    if column.inferred and column.inferred.is_lists and asked == "auto":
        return Classes(column, "list", pa.large_string())
    column_types.check_comparable(column.what, column.kinds)
    if any(map(pa.types.is_nested, column.kinds)):
        return _of_lists(column, asked)
    column_types.check_single(column.what, column.kinds)
    kind, text = column_types.common(column.what, column.kinds), column.inferred
    if asked == "number" and not (text.number_type if text else values.is_number(kind)):
        held = f"text such as {text.example!r}" if text else kind
        raise InputError(
            f"Column {column.what} holds {held}, and --label-type is number. Name such values "
            "with --missing, or convert them with --derive."
        )
    is_exact = [pa.types.is_integer(k) or not values.is_number(k) for k in column.kinds]
    has_fractions = text.kind == "decimal" if text else bool(is_exact) and not any(is_exact)
    is_number = has_fractions if asked == "auto" else asked == "number"
    return Classes(column, "number" if is_number else "class", kind)


def _of_lists(column: Column, asked: str) -> Classes:
    inner = column_types.item_types(column.what, column.kinds)
    for kind, source in inner.items():
        tests = (values.is_text, values.is_bytes, pa.types.is_integer, _is_only_for_flags)
        if not any(test(kind) for test in tests) or asked == "number":
            wanted = "numbers" if asked == "number" else "labels"
            problem = f"{source}: column {column.what} holds lists of {kind}, not {wanted}"
            raise InputError(f"{problem}. Make those with --derive.")
    return Classes(column, "list", column_types.common(column.what, inner))


def _is_only_for_flags(kind: pa.DataType) -> bool:
    return bool(pa.types.is_boolean(kind) or pa.types.is_floating(kind))


def with_na_as_missing(classes: Classes) -> Classes:
    """Return the classes of a label, with the usual words for no value read as no label."""
    column = classes.column
    words = {word for source in stored_in([column]) for word in _na_words(source)}
    patterns = list(map(re.escape, sorted(words)))
    if column.inferred and column.inferred.number_type:
        patterns.append(NO_NUMBER)
    return classes._replace(
        column=_without_na(column) if isinstance(column, DerivedColumn) else column,
        no_label=f"^ *({'|'.join(patterns)}) *$" if patterns else "",
    )


def _na_words(column: StoredColumn) -> tuple[str, ...]:
    return (*(_NA if column.is_in_text else ()), *(["-1"] if column.is_class_label else ()))


def _without_na(column: Column) -> Column:
    """An expression gets null for those words, or `lower` would make a class of NA."""
    if isinstance(column, StoredColumn):
        return replace(column, missing=(*column.missing, *_na_words(column)))
    assert isinstance(column, DerivedColumn)
    inputs = (source._replace(column=_without_na(source.column)) for source in column.inputs)
    return replace(column, inputs=tuple(inputs))


def read(frame: Frame, classes: Classes) -> tuple[pa.Array, pa.Array]:
    """Return each row's value, and whether it is null only because it matches `no_label`.

    A value is bytes, a list of bytes or a float. A list has nulls for its empty items.
    """
    read_cells = _read_lists if classes.kind == "list" else _read_values
    cells, is_na = read_cells(frame, classes)
    if classes.no_label and isinstance(classes.column, DerivedColumn) and cells.null_count:
        for source in stored_in([classes.column]):
            if not pa.types.is_nested((stored := frame.values(replace(source, missing=()))).type):
                had_na = values.is_missing(stored, _na_words(source))
                is_na = pc.or_(is_na, pc.and_(had_na, cells.is_null()))
    return cells, is_na


def _read_values(frame: Frame, classes: Classes) -> tuple[pa.Array, pa.Array]:
    column, is_na = classes.column, pa.repeat(False, frame.rows)
    if classes.no_label:
        is_na = _is_na(frame.as_bytes(column), classes)
    if classes.kind == "class":
        cells = frame.as_bytes(column)
    else:
        numbers = frame.input(column, pa.float64())
        cells = pc.if_else(pc.is_nan(numbers), None, numbers)
    return pc.if_else(is_na, None, cells) if is_na.true_count else cells, is_na


def _is_na(spellings: pa.Array, classes: Classes) -> pa.Array:
    if not classes.no_label:
        return pa.repeat(False, len(spellings))
    return pc.match_substring_regex(spellings, classes.no_label).fill_null(False)


def _read_lists(frame: Frame, classes: Classes) -> tuple[pa.Array, pa.Array]:
    column = classes.column
    cells, is_bare_na = frame.values(column), pa.repeat(False, frame.rows)
    if column.inferred and column.inferred.is_lists:
        text = frame.as_bytes(column)
        if classes.no_label:
            is_bare_na = pc.invert(pc.starts_with(text, "[")).fill_null(False)
        cells = lists.parse(text)
    cells = lists.as_bytes(cells, column.missing)
    items, rows = cells.flatten(), lists.row_of_items(cells)
    is_na = _is_na(items, classes)
    counts = np.bincount(rows[np.flatnonzero(is_na)], minlength=len(cells))
    is_all_na = pa.array((counts > 0) & (counts == np.bincount(rows, minlength=len(cells))))
    is_all_na = pc.or_(is_all_na, is_bare_na)
    cells = lists.regrouped(cells, pc.if_else(is_na, None, items))
    return pc.if_else(is_all_na, None, cells), is_all_na


def flag_count(cells: pa.Array) -> int | None:
    """Return the length of multi-hot lists, 0 for other lists, and None if all are empty."""
    lengths = list(filter(None, pc.list_value_length(cells).unique().to_pylist()))
    if not lengths:
        return None
    are_flags = not pc.match_substring_regex(cells.flatten().unique(), _FLAG).false_count
    return int(lengths[0]) if are_flags and len(lengths) == 1 and lengths[0] > 1 else 0


def check_not_flags(classes: Classes) -> None:
    """Raise `InputError` for lists of booleans or floats, which turned out not to be multi-hot."""
    if _is_only_for_flags(classes.value_type):
        raise InputError(
            f"Column {classes.column.what} holds lists of {classes.value_type}, which are neither "
            "labels nor multi-hot flags of one length. Make a list of labels with --derive."
        )


def labels_in(cells: pa.Array, *, are_flags: bool) -> pa.Array:
    """Return the labels in lists from `read`. In multi-hot lists they are the indices of ones."""
    items = cells.flatten()
    if are_flags:
        rows = lists.row_of_items(cells)
        places = values.as_bytes(pa.array(np.arange(len(rows)) - arrays.run_heads(rows)))
        items = pc.if_else(pc.match_substring_regex(items, _SET_FLAG), places, None)
    return lists.filtered(cells, items)


def as_label(frame: Frame, classes: Classes, cells: pa.Array) -> pa.Array:
    """Convert the single values that `read` gave to the type that the manifests store."""
    column, kind = classes.column, classes.value_type
    spelled = cells if classes.kind == "class" else frame.as_bytes(column)
    return pc.if_else(cells.is_valid(), values.converted(frame.cells(column), spelled, kind), None)


def as_label_lists(classes: Classes, cells: pa.Array) -> pa.Array:
    """Convert lists of bytes to the type that the manifests store."""
    text = pa.large_binary() if values.is_bytes(classes.value_type) else pa.large_string()
    return cells.cast(pa.large_list(text)).cast(pa.large_list(classes.value_type))


def exploded(cells: pa.Array) -> tuple[Ints, pa.Array, Array]:
    """Return an entry for each class of each row: its row, all the classes, and its index there.

    A row with a list comes once for each different label, or once with a null if it has none.
    """
    if not pa.types.is_large_list(cells.type):
        return np.arange(len(cells)), *numbered(cells)
    sizes = pc.list_value_length(cells).fill_null(0).to_numpy()
    empty = np.flatnonzero(sizes == 0)
    rows = np.concatenate([np.repeat(np.arange(len(cells)), sizes), empty])
    items = pa.concat_arrays([cells.flatten(), pa.nulls(len(empty), "large_binary")])
    names, index = numbered(items)
    keys = np.sort(rows << 32 | index)
    keys = keys[run_flags(keys)]
    return keys >> 32, names, keys & 2**32 - 1


def hashed(cells: pa.Array, column: int) -> Records:
    """Return a `LISTED` record for each class of each row, in class column number `column`."""
    rows, names, index = exploded(cells)
    # Adding the number keeps the equal values of two columns apart.
    return records(LISTED, row=rows, hash=(values.hash128(names)[:, 0] + np.uint64(column))[index])


def sample(parts: list[Records]) -> Records:
    """Merge samples of `SAMPLED` records, keeping those with the smallest row hashes."""
    merged = np.concatenate(parts)
    return merged.take(np.argsort(merged["row_hash"])[:_SAMPLE_ROWS])


def bin_edges(numbers: Floats) -> list[float]:
    """Return the ascending upper ends of the bins, which are deciles unless values are few.

    An end belongs to its bin, and the last bin has none.
    """
    different = np.unique(numbers[np.isfinite(numbers)])
    edges = different[:-1]
    if len(different) > 2 * _BINS:
        shares = np.arange(1, _BINS) / _BINS
        edges = np.quantile(numbers[np.isfinite(numbers)], shares, method="inverted_cdf")
        # A value that spans several quantiles gets a bin to itself.
        before = np.searchsorted(different, edges[~run_flags(edges)]) - 1
        edges = np.union1d(edges, different[before[before >= 0]])
    return [float(edge) for edge in edges]


def _bins(numbers: Floats, edges: Sequence[float]) -> Ints:
    return np.where(np.isnan(numbers), len(edges) + 1, np.searchsorted(edges, numbers))


def bin_hashes(numbers: Floats, edges: Sequence[float], column: int) -> Array:
    """Return the hash of each number's bin in class column number `column`. NaN has its bin."""
    return hash64(np.arange(len(edges) + 2), column)[_bins(numbers, edges)]


def bin_names(numbers: Floats, edges: Sequence[float]) -> pa.Array:
    """Return the name of each number's bin, such as `(0, 1.5]`, as bytes. NaN gets null."""
    for digits in range(6, 18):
        ends = [f"{edge:.{digits}g}" for edge in edges]
        if len(set(ends)) == len(ends):
            break
    names = [f"({low}, {high}]".encode() for low, high in pairwise(["-inf", *ends, "inf"])]
    return pa.array([*names, None], pa.large_binary()).take(_bins(numbers, edges))
