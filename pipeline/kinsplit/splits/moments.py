"""Constants from streams of values: moments, exact medians and class counts."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kinsplit.core.arrays import Array, Floats, Ints
from kinsplit.engine import Executor, Ranges
from kinsplit.storage import scratch
from kinsplit.tables.columns import numerals, values
from kinsplit.tables.columns.definitions import Column
from kinsplit.tables.frames import Frame

NUMBER = np.dtype(np.float64)
_DIGIT_BITS = 16
_SIGN = np.uint64(2**63)


class Moments(NamedTuple):
    """The count, the mean and the scatter of some vectors."""

    rows: int
    mean: Floats
    #: The sum of the products of the deviations from the mean, as (dimensions, dimensions).
    scatter: Floats


def moments(x: Array) -> Moments:
    """Compute the moments of (rows, dimensions) values, in float64."""
    mean = x.sum(axis=0, dtype=np.float64) / max(1, len(x))
    return Moments(len(x), mean, (x - mean).T @ (x - mean))


def pooled(parts: list[Moments]) -> Moments:
    """Combine moments as Chan, Golub and LeVeque (1979) do, so a large mean costs no precision."""
    rows, mean, scatter = parts[0]
    for part in (part for part in parts[1:] if part.rows):
        step, share = part.mean - mean, part.rows / (rows + part.rows)
        scatter = scatter + part.scatter + np.outer(step, step) * (rows * share)
        rows, mean = rows + part.rows, mean + step * share
    return Moments(rows, mean, scatter)


def median(executor: Executor, name: str, ranges: Ranges) -> float | None:
    """Return the exact median of stored `NUMBER` values, or None if there are none.

    Each of four passes fixes 16 bits of the two middle values.
    """
    if not (count := scratch.count(ranges)):
        return None
    batches = list(scratch.batches(ranges, executor.budget.task_bytes // (4 * NUMBER.itemsize)))
    ranks, heads = np.array([(count - 1) // 2, count // 2]), np.zeros(2, np.uint64)
    for shift in range(64 - _DIGIT_BITS, -1, -_DIGIT_BITS):
        jobs = [(batch, heads, shift) for batch in batches]
        below = np.cumsum(executor.tree_reduce(f"{name}/median", _digits, jobs, _added), axis=1)
        digits = (below <= ranks[:, None]).sum(axis=1)
        ranks = ranks - np.where(digits > 0, below[[0, 1], digits - 1], 0)
        heads = heads << np.uint64(_DIGIT_BITS) | digits.astype(np.uint64)
    low, high = np.where(heads >= _SIGN, heads ^ _SIGN, ~heads).view(NUMBER)
    return float(low / 2 + high / 2)


def _digits(ranges: Ranges, heads: Array, shift: int) -> Ints:
    bits = scratch.load(ranges, NUMBER).view(np.uint64)
    # These sort as the numbers do.
    ordered, base = np.where(bits >= _SIGN, ~bits, bits | _SIGN), 2**_DIGIT_BITS
    head, digit = np.divmod(ordered >> np.uint64(shift), base)
    return np.stack([np.bincount(digit[head == h].astype(np.int64), None, base) for h in heads])


def _added(parts: list[Ints]) -> Ints:
    return np.asarray(np.sum(parts, axis=0))


def class_counts(labels: pa.ChunkedArray) -> pa.Table:
    """Count the rows of each class, as a table of `label` and `count`. Nulls are left out.

    A row with a list counts once for each different label in it.
    """
    cells = labels.combine_chunks().drop_null()
    if pa.types.is_nested(cells.type):
        listed = pa.table({"row": pc.list_parent_indices(cells), "label": cells.flatten()})
        cells = listed.group_by(["row", "label"], use_threads=False).aggregate([])["label"]
    return added_counts([pa.table({"label": cells, "count": np.ones(len(cells), np.int64)})])


def added_counts(parts: list[pa.Table]) -> pa.Table:
    """Add up tables from `class_counts`."""
    table = pa.concat_tables(parts)
    # Tables that came over the network are unaligned, which Arrow's grouping complains of.
    table = table.take(np.arange(len(table)))
    sums = table.group_by("label", use_threads=False).aggregate([("count", "sum")])
    return sums.select(["label", "count_sum"]).rename_columns(["label", "count"])


def as_numbers(cells: pa.Array | pa.ChunkedArray, *, has_commas: bool = False) -> Floats:
    """Convert cells to float64, with NaN for empty ones. Other text raises `BadValueError`."""
    array = cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells
    if values.is_text(array.type):
        array = numerals.as_floats(numerals.with_points(array) if has_commas else array)
    return np.asarray(array.cast(pa.float64(), safe=False))


def numbers_in(frame: Frame, column: Column, rows: Ints, remedy: str) -> Floats:
    """Read some rows of a column as float64, or raise `InputError`. Others may hold anything."""
    with frame.naming(column, remedy):
        try:
            return as_numbers(frame.cells(column).take(rows))
        except values.BadValueError as error:
            raise values.BadValueError(int(rows[error.index]), error.problem) from None
