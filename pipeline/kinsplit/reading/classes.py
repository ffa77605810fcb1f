"""The classes of each row in one column: a value, a list of values, or the bin of a number."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kinsplit.arrays import (
    Array,
    Floats,
    Ints,
    Records,
    numbered,
    records,
    run_flags,
    run_heads,
    scramble,
)
from kinsplit.errors import InputError
from kinsplit.reading import column_types, lists, values
from kinsplit.reading.columns import Column, Derived, Input, Stored, stored_in
from kinsplit.reading.frames import Frame
from kinsplit.reading.numerals import NO_NUMBER
from kinsplit.reading.scope import Scope
from kinsplit.reading.sql import identifier

Kind = Literal["class", "list", "number"]
#: A row of a block, and one of its classes.
LISTED = np.dtype([("row", np.int64), ("hash", np.uint64)])
#: A row's number, and the tag by which it is sampled.
SAMPLED = np.dtype([("tag", np.int64), ("value", np.float64)])
_BINS, _SAMPLE_ROWS = 10, 100_000
#: What R, pandas, databases and spreadsheets write for no value. `None` is often a real class.
_NA = ("NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NaN", "nan", "NULL", "null", "\\N")
#: A -1 is a finding that is not known, or not certain.
_FLAG, _SET_FLAG = r"^(?i:(0|-?1)(\.0*)?|true|false)$", "^[1tT]"


class Classes(NamedTuple):
    column: Column
    kind: Kind
    #: The type of its values in the manifests, or of the values in its lists.
    value_type: pa.DataType
    #: The pattern of the values that mean no label, if any do.
    no_label: str = ""


def describe(scope: Scope, flag: str, name: str, asked: str) -> Classes:
    """`asked` is `auto`, `class` or `number`."""
    column = scope.find(flag, name)
    if column.look and column.look.kind == "nested":
        as_list = scope.expression(flag, f"{identifier(name)}::JSON::VARCHAR[]")
        column = replace(as_list, what=column.what, missing=column.missing)
    if column.look and column.look.is_lists and asked == "auto":
        return Classes(column, "list", pa.large_string())
    column_types.check_comparable(column.what, column.kinds)
    if any(map(pa.types.is_nested, column.kinds)):
        return _of_lists(column, asked)
    column_types.check_single(column.what, column.kinds)
    own, look = column_types.common(column.what, column.kinds), column.look
    if asked == "number" and not (look.number_type if look else values.is_number(own)):
        held = f"text such as {look.example!r}" if look else own
        raise InputError(
            f"Column {column.what} holds {held}, and --label-type is number. Name such values "
            "with --missing, or convert them with --derive."
        )
    is_whole = [pa.types.is_integer(k) or not values.is_number(k) for k in column.kinds]
    has_fractions = look.kind == "decimal" if look else bool(is_whole) and not any(is_whole)
    is_number = has_fractions if asked == "auto" else asked == "number"
    return Classes(column, "number" if is_number else "class", own)


def _of_lists(column: Column, asked: str) -> Classes:
    inner = column_types.item_types(column.what, column.kinds)
    for kind, source in inner.items():
        tests = (values.is_text, values.is_bytes, pa.types.is_integer, _is_only_for_flags)
        if not any(test(kind) for test in tests) or asked == "number":
            raise InputError(
                f"{source}: column {column.what} holds lists of {kind}, which are no "
                f"{'numbers' if asked == 'number' else 'labels'}. Make those with --derive."
            )
    return Classes(column, "list", column_types.common(column.what, inner))


def _is_only_for_flags(kind: pa.DataType) -> bool:
    return bool(pa.types.is_boolean(kind) or pa.types.is_floating(kind))


def with_na_as_missing(classes: Classes) -> Classes:
    """A label's column, in which its sources' usual words for no value are no class."""
    column = classes.column
    words = {word for source in stored_in([column]) for word in _na_words(source)}
    patterns = list(map(re.escape, sorted(words)))
    if column.look and column.look.number_type:
        patterns.append(NO_NUMBER)
    return classes._replace(
        column=_without_na(column) if isinstance(column, Derived) else column,
        no_label=f"^ *({'|'.join(patterns)}) *$" if patterns else "",
    )


def _na_words(column: Stored) -> tuple[str, ...]:
    return (*(_NA if column.is_in_text else ()), *(["-1"] if column.is_class_label else ()))


def _without_na(column: Column) -> Column:
    """An expression gets null for those words, or `lower` would make a class of NA."""
    if isinstance(column, Stored):
        return replace(column, missing=(*column.missing, *_na_words(column)))
    assert isinstance(column, Derived)
    inputs = (own._replace(column=_without_na(own.column)) for own in column.inputs)
    return replace(column, inputs=tuple(inputs))


def read(frame: Frame, classes: Classes) -> tuple[pa.Array, pa.Array]:
    """Each row's value, and whether it is null since it only spells `no_label`.

    A value is a spelling, a list of them or a float. A list has nulls for its empty items.
    """
    read_cells = _read_lists if classes.kind == "list" else _read_values
    cells, is_na = read_cells(frame, classes)
    if classes.no_label and isinstance(classes.column, Derived) and cells.null_count:
        for source in stored_in([classes.column]):
            if not pa.types.is_nested((stored := frame.values(replace(source, missing=()))).type):
                had_na = values.is_missing(stored, _na_words(source))
                is_na = pc.or_(is_na, pc.and_(had_na, cells.is_null()))
    return cells, is_na


def _read_values(frame: Frame, classes: Classes) -> tuple[pa.Array, pa.Array]:
    column, is_na = classes.column, pa.repeat(False, frame.rows)
    if classes.no_label:
        is_na = _is_na(frame.spelled(column), classes)
    if classes.kind == "class":
        cells = frame.spelled(column)
    else:
        numbers = frame.input(Input("", column, pa.float64()))
        cells = pc.if_else(pc.is_nan(numbers), None, numbers)
    return pc.if_else(is_na, None, cells) if is_na.true_count else cells, is_na


def _is_na(spellings: pa.Array, classes: Classes) -> pa.Array:
    if not classes.no_label:
        return pa.repeat(False, len(spellings))
    return pc.match_substring_regex(spellings, classes.no_label).fill_null(False)


def _read_lists(frame: Frame, classes: Classes) -> tuple[pa.Array, pa.Array]:
    column = classes.column
    cells, is_bare_na = frame.values(column), pa.repeat(False, frame.rows)
    if column.look and column.look.is_lists:
        text = frame.spelled(column)
        if classes.no_label:
            is_bare_na = pc.invert(pc.starts_with(text, "[")).fill_null(False)
        cells = lists.parse(text)
    cells = lists.spelled(cells, column.missing)
    items, rows = cells.flatten(), lists.row_of_items(cells)
    is_na = _is_na(items, classes)
    counts = np.bincount(rows[np.flatnonzero(is_na)], minlength=len(cells))
    is_all_na = pa.array((counts > 0) & (counts == np.bincount(rows, minlength=len(cells))))
    is_all_na = pc.or_(is_all_na, is_bare_na)
    cells = lists.regrouped(cells, pc.if_else(is_na, None, items))
    return pc.if_else(is_all_na, None, cells), is_all_na


def flag_count(cells: pa.Array) -> int | None:
    """The length of multi-hot lists, 0 for other lists, and None if all are null or empty."""
    lengths = list(filter(None, pc.list_value_length(cells).unique().to_pylist()))
    if not lengths:
        return None
    are_flags = not pc.match_substring_regex(cells.flatten().unique(), _FLAG).false_count
    return int(lengths[0]) if are_flags and len(lengths) == 1 and lengths[0] > 1 else 0


def check_not_flags(classes: Classes) -> None:
    if _is_only_for_flags(classes.value_type):
        raise InputError(
            f"Column {classes.column.what} holds lists of {classes.value_type}, which are neither "
            "labels nor multi-hot flags of one length. Make a list of labels with --derive."
        )


def labels_in(cells: pa.Array, *, are_flags: bool) -> pa.Array:
    """The labels in lists from `read`. Those of multi-hot lists are the places of the ones."""
    items = cells.flatten()
    if are_flags:
        rows = lists.row_of_items(cells)
        places = values.as_bytes(pa.array(np.arange(len(rows)) - run_heads(rows)))
        items = pc.if_else(pc.match_substring_regex(items, _SET_FLAG), places, None)
    return lists.filtered(cells, items)


def as_label(frame: Frame, classes: Classes, own: pa.Array) -> pa.Array:
    """For the manifests, from the single values that `read` gave."""
    column, kind = classes.column, classes.value_type
    spelled = own if classes.kind == "class" else frame.spelled(column)
    return pc.if_else(own.is_valid(), values.converted(frame.cells(column), spelled, kind), None)


def as_label_lists(classes: Classes, cells: pa.Array) -> pa.Array:
    """For the manifests, from lists of spellings."""
    text = pa.large_binary() if values.is_bytes(classes.value_type) else pa.large_string()
    return cells.cast(pa.large_list(text)).cast(pa.large_list(classes.value_type))


def exploded(own: pa.Array) -> tuple[Ints, pa.Array, Array]:
    """Rows, the different spellings, and each row's index in those.

    A row with a list comes once for each different label, or else with a null.
    """
    if not pa.types.is_large_list(own.type):
        return np.arange(len(own)), *numbered(own)
    sizes = pc.list_value_length(own).fill_null(0).to_numpy()
    empty = np.flatnonzero(sizes == 0)
    rows = np.concatenate([np.repeat(np.arange(len(own)), sizes), empty])
    names, index = numbered(pa.concat_arrays([own.flatten(), pa.nulls(len(empty), "large_binary")]))
    keys = np.sort(rows << 32 | index)
    keys = keys[run_flags(keys)]
    return keys >> 32, names, keys & 2**32 - 1


def hashed(own: pa.Array, column: int) -> Records:
    """`LISTED` records."""
    rows, names, index = exploded(own)
    # Adding the number keeps the equal values of two columns apart.
    return records(LISTED, row=rows, hash=(values.hash128(names)[:, 0] + np.uint64(column))[index])


def sample(parts: list[Records]) -> Records:
    """Of `SAMPLED` records, those with the least tags."""
    own = np.concatenate(parts)
    return own.take(np.argsort(own["tag"])[:_SAMPLE_ROWS])


def bin_edges(numbers: Floats) -> list[float]:
    """Ascending upper ends, which belong to their bins. The last bin has none."""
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
    return scramble(np.arange(len(edges) + 2), column)[_bins(numbers, edges)]


def bin_names(numbers: Floats, edges: Sequence[float]) -> pa.Array:
    for digits in range(6, 18):
        ends = [f"{edge:.{digits}g}" for edge in edges]
        if len(set(ends)) == len(ends):
            break
    names = [f"({low}, {high}]".encode() for low, high in pairwise(["-inf", *ends, "inf"])]
    return pa.array([*names, None], pa.large_binary()).take(_bins(numbers, edges))
