"""Constants from streams of values: moments, exact medians and class counts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kinsplit.arrays import Array, Floats, Ints
from kinsplit.reading import numerals, values
from kinsplit.reading.columns import Column
from kinsplit.reading.frames import Frame
from kinsplit.runtime import exchange
from kinsplit.runtime.exchange import Parcel
from kinsplit.runtime.tasks import Stage

NUMBER = np.dtype(np.float64)
_DIGIT_BITS = 16
_SIGN = np.uint64(2**63)


class Moments(NamedTuple):
    rows: int
    mean: Floats
    #: The sum of the products of the deviations from the mean, as (width, width).
    scatter: Floats


def moments(x: Array) -> Moments:
    """Of (rows, width) values."""
    mean = x.sum(axis=0, dtype=np.float64) / max(1, len(x))
    return Moments(len(x), mean, (x - mean).T @ (x - mean))


def pooled(parts: list[Moments]) -> Moments:
    """As Chan, Golub and LeVeque (1979) do it, so that a large mean costs no precision."""
    rows, mean, scatter = parts[0]
    for own in (own for own in parts[1:] if own.rows):
        step, share = own.mean - mean, own.rows / (rows + own.rows)
        scatter = scatter + own.scatter + np.outer(step, step) * (rows * share)
        rows, mean = rows + own.rows, mean + step * share
    return Moments(rows, mean, scatter)


def median(stage: Stage, name: str, parcels: Sequence[Parcel]) -> float | None:
    """Of stored `NUMBER` values, exactly: four passes each fix 16 bits of the two middle ones."""
    if not (count := exchange.count(parcels)):
        return None
    batches = list(exchange.batches(parcels, stage.budget.task_bytes // (4 * NUMBER.itemsize)))
    ranks, heads = np.array([(count - 1) // 2, count // 2]), np.zeros(2, np.uint64)
    for shift in range(64 - _DIGIT_BITS, -1, -_DIGIT_BITS):
        jobs = [(own, heads, shift) for own in batches]
        below = np.cumsum(stage.fold(f"{name}/median", _digits, jobs, _added), axis=1)
        digits = (below <= ranks[:, None]).sum(axis=1)
        ranks = ranks - np.where(digits > 0, below[[0, 1], digits - 1], 0)
        heads = heads << np.uint64(_DIGIT_BITS) | digits.astype(np.uint64)
    low, high = np.where(heads >= _SIGN, heads ^ _SIGN, ~heads).view(NUMBER)
    return float(low / 2 + high / 2)


def _digits(parcels: Sequence[Parcel], heads: Array, shift: int) -> Ints:
    bits = exchange.load(parcels, NUMBER).view(np.uint64)
    # These sort as the numbers do.
    head, digit = np.divmod(
        np.where(bits >= _SIGN, ~bits, bits | _SIGN) >> np.uint64(shift), 2**_DIGIT_BITS
    )
    return np.stack(
        [np.bincount(digit[head == h].astype(np.int64), None, 2**_DIGIT_BITS) for h in heads]
    )


def _added(parts: list[Ints]) -> Ints:
    total: Ints = np.sum(parts, axis=0)
    return total


def class_counts(labels: pa.ChunkedArray) -> pa.Table:
    """`label` and `count`. A row with a list counts once for each different label in it."""
    own = labels.combine_chunks().drop_null()
    if pa.types.is_nested(own.type):
        listed = pa.table({"row": pc.list_parent_indices(own), "label": own.flatten()})
        own = listed.group_by(["row", "label"], use_threads=False).aggregate([])["label"]
    return added_counts([pa.table({"label": own, "count": np.ones(len(own), np.int64)})])


def added_counts(parts: list[pa.Table]) -> pa.Table:
    table = pa.concat_tables(parts)
    # Tables that came over the network are unaligned, which Arrow's grouping complains of.
    table = table.take(np.arange(len(table)))
    sums = table.group_by("label", use_threads=False).aggregate([("count", "sum")])
    return sums.select(["label", "count_sum"]).rename_columns(["label", "count"])


def as_numbers(cells: pa.Array | pa.ChunkedArray, *, has_commas: bool = False) -> Floats:
    """NaN where there is none. Raises `BadValueError` for text that spells no number."""
    own = cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells
    if values.is_text(own.type):
        own = numerals.as_floats(numerals.with_points(own) if has_commas else own)
    numbers: Floats = own.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return numbers


def numbers_in(frame: Frame, column: Column, rows: Ints, remedy: str) -> Floats:
    """Only these rows need hold numbers."""
    with frame.naming(column, remedy):
        try:
            return as_numbers(frame.cells(column).take(rows))
        except values.BadValueError as error:
            raise values.BadValueError(int(rows[error.index]), error.problem) from None
