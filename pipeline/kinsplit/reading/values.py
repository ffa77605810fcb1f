"""Column values as text, 128-bit hashes and times, the same whatever type a shard stores."""

from collections.abc import Sequence
from functools import cache

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kinsplit.arrays import Array, Ints

#: The time of an undated row. It sorts before every real time.
UNDATED = np.iinfo(np.int64).min
#: The years 1 to 9999, in microseconds since 1970.
_TIMES = (-62_135_596_800 * 10**6, 253_402_300_800 * 10**6)


class BadValueError(ValueError):
    """A value that cannot be read, and its index in the array."""

    def __init__(self, index: int, problem: str) -> None:
        super().__init__(problem)
        self.index = index


def plain_type(kind: pa.DataType) -> pa.DataType:
    """The type without dictionary encoding, views or extensions."""
    if pa.types.is_dictionary(kind):
        return plain_type(kind.value_type)
    if isinstance(kind, pa.BaseExtensionType):
        return kind.storage_type
    return {pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}.get(kind, kind)


def plain(values: pa.Array) -> pa.Array:
    return values.cast(plain_type(values.type))


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string())


def is_bytes(kind: pa.DataType) -> bool:
    return kind in (pa.binary(), pa.large_binary()) or pa.types.is_fixed_size_binary(kind)


def _without_trailing_zeros(values: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(values.cast(pa.string()), r"\.0*$|(\..*?)0+$", r"\1")


def check_unrounded(values: pa.Array) -> None:
    """Refuse floats so large that they may be rounded integers, which would equal none."""
    if pa.types.is_floating(values.type):
        exact_below = 2.0 ** (np.finfo(f"f{values.type.byte_width}").nmant + 1)
        index = pc.index(pc.greater_equal(pc.abs(values.cast(pa.float64())), exact_below), True)
        if (row := index.as_py()) >= 0:
            raise BadValueError(row, f"the float {values[row]} is too large to be exact")


def as_bytes(values: pa.Array) -> pa.Array:
    """Each value's spelling, or null where it is null, NaN or empty. 7, 7.0 and "7" are equal."""
    if pa.types.is_floating(values.type):
        numbers = values.cast(pa.float64())
        whole = pc.and_(pc.equal(numbers, pc.floor(numbers)), pc.less(pc.abs(numbers), 2.0**63))
        integers = pc.if_else(whole, numbers, 0.0).cast(pa.int64())
        text = pc.if_else(whole, integers.cast(pa.string()), values.cast(pa.string()))
        values = pc.if_else(pc.is_nan(numbers), None, text)
    elif pa.types.is_decimal(values.type):
        values = _without_trailing_zeros(values)
    elif pa.types.is_timestamp(values.type):
        text = _without_trailing_zeros(values.cast(pa.timestamp(values.type.unit)))
        # Some writers store a day as its midnight.
        values = pc.replace_substring_regex(text, " 00:00:00$", "")
    elif not is_bytes(values.type):
        values = values.cast(pa.large_string())
    spelled = values.cast(pa.large_binary())
    return pc.if_else(pc.equal(pc.binary_length(spelled), 0), None, spelled)


def joined(parts: Sequence[pa.Array]) -> pa.Array:
    """One spelling for several parts, null if any is. Lengths keep (ab, c) apart from (a, bc)."""
    if len(parts) == 1:
        return parts[0]
    pieces = [piece for part in parts for piece in (as_bytes(pc.binary_length(part)), part)]
    return pc.binary_join_element_wise(*pieces, pa.scalar(b":", pa.large_binary()))


@cache
def _database() -> duckdb.DuckDBPyConnection:
    return duckdb.connect(
        config={
            "threads": 1,
            "enable_external_access": False,
            "autoinstall_known_extensions": False,
        }
    )


def _evaluate(expression: str, values: pa.Array, *setup: str) -> pa.Array:
    with _database().cursor() as cursor:
        for statement in setup:
            cursor.execute(statement)
        table = cursor.from_arrow(pa.table({"v": values})).project(expression).to_arrow_table()
    return table.column(0).combine_chunks()


def hash128(spellings: pa.Array) -> Array:
    """The MD5 digest of each spelling, as (rows, 2) little-endian words. Null hashes as empty."""
    if not len(spellings):
        return np.empty((0, 2), np.uint64)
    digests = _evaluate("md5_number(v)", spellings.fill_null(b""))
    words = np.frombuffer(digests.buffers()[1], np.uint64)
    return words[2 * digests.offset :][: 2 * len(digests)].reshape(-1, 2)


def can_hold_times(kind: pa.DataType) -> bool:
    return bool(is_text(kind) or pa.types.is_timestamp(kind) or pa.types.is_date(kind))


def as_microseconds(values: pa.Array) -> Ints:
    """Timestamps, dates or ISO text as microseconds since 1970. No zone means UTC."""
    if pa.types.is_null(values.type):
        return np.full(len(values), UNDATED)
    if is_text(values.type):
        text = pc.utf8_trim_whitespace(values)
        text = pc.replace_substring_regex(text, r" ([+-]\d\d:?\d\d)$", r"\1")
        dated = pc.not_equal(text, "").fill_null(False)
        # DuckDB alone would read 01-02-03 as a day in the year 1.
        parse = r"if(regexp_matches(v, '^\d{4}-'), epoch_us(try_cast(v AS TIMESTAMPTZ)), NULL)"
        times = _evaluate(parse, text, "SET TimeZone = 'UTC'").fill_null(UNDATED).to_numpy()
    else:
        dated = values.is_valid()
        stamps = values if pa.types.is_timestamp(values.type) else values.cast(pa.timestamp("s"))
        ticks = stamps.cast(pa.int64()).fill_null(0).to_numpy()
        if stamps.type.unit == "ns":
            times = ticks // 1000
        else:
            scale = {"s": 10**6, "ms": 10**3, "us": 1}[stamps.type.unit]
            times = np.clip(ticks, -(2**62) // scale, 2**62 // scale) * scale
    is_dated = dated.to_numpy(zero_copy_only=False)
    wrong = is_dated & ((times < _TIMES[0]) | (times >= _TIMES[1]))
    if wrong.any():
        index = int(wrong.argmax())
        if is_text(values.type):
            problem = f"{values[index].as_py()!r} is not an ISO time such as 2024-03-01T14:22:05"
        else:
            problem = "the time is outside the years 1 to 9999"
        raise BadValueError(index, problem)
    return np.where(is_dated, times, UNDATED)
