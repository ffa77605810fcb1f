"""Column values as text and 128-bit hashes, the same whatever type a shard stores."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kinsplit.core.arrays import Array
from kinsplit.tables.columns import sql


class BadValueError(ValueError):
    """A value that cannot be read, and its index in the array."""

    def __init__(self, index: int, problem: str) -> None:
        super().__init__(index, problem)
        self.index, self.problem = index, problem


def plain_type(kind: pa.DataType) -> pa.DataType:
    """The type without dictionary encoding, views or extensions."""
    if pa.types.is_dictionary(kind):
        return plain_type(kind.value_type)
    if isinstance(kind, pa.BaseExtensionType):
        return kind.storage_type
    return {pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}.get(kind, kind)


def plain(values: pa.Array) -> pa.Array:
    """Cast values to their `plain_type`."""
    return values.cast(plain_type(values.type))


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string())


def is_bytes(kind: pa.DataType) -> bool:
    return kind in (pa.binary(), pa.large_binary()) or pa.types.is_fixed_size_binary(kind)


def is_number(kind: pa.DataType) -> bool:
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
    return any(test(kind) for test in tests)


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
    """Return each value's *spelling*: its text as bytes, or null if it is null, NaN or empty.

    Equal values have one spelling whatever their types, so 7, 7.0 and "7" are equal.
    """
    if pa.types.is_floating(values.type):
        numbers = values.cast(pa.float64())
        is_int = pc.and_(pc.equal(numbers, pc.floor(numbers)), pc.less(pc.abs(numbers), 2.0**63))
        integers = pc.if_else(is_int, numbers, 0.0).cast(pa.int64())
        text = pc.if_else(is_int, integers.cast(pa.string()), values.cast(pa.string()))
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


def without_point_zero(spellings: pa.Array) -> pa.Array:
    """Pandas writes 7 as `7.0` in the text shards where some values are missing."""
    if not pc.any(pc.match_substring(spellings, ".0")).as_py():
        return spellings
    return pc.replace_substring_regex(spellings, r"^(-?\d+)\.0+$", r"\1")


def is_missing(values: pa.Array, missing: Sequence[str]) -> pa.Array:
    """Which values `--missing` names. `-1` names `-1.0` too."""
    named = pa.array([value.encode() for value in missing], pa.large_binary())
    return pc.is_in(*map(without_point_zero, (as_bytes(values), named)))


def as_type(values: pa.Array, kind: pa.DataType) -> pa.Array:
    """The values in the type that a column has across shards."""
    if values.type == kind or pa.types.is_null(values.type):
        return values.cast(kind)
    if (is_text(kind) or is_bytes(kind)) and not is_text(values.type):
        return as_bytes(values).cast(kind)
    return values.cast(kind, safe=False)


def converted(raw: pa.Array, spelled: pa.Array, kind: pa.DataType) -> pa.Array:
    """Cast values to the corpus's type. `spelled` has their bytes, or null for missing ones."""
    if is_text(kind) or is_bytes(kind):
        return spelled.cast(kind)
    cast = raw.cast(kind, safe=False)
    return pc.if_else(spelled.is_valid(), cast, None) if spelled.null_count else cast


def as_hex(values: pa.Array) -> pa.Array:
    """Write bytes as hex digits in lower case."""
    return sql.evaluate("lower(hex(v))", {"v": values}) if len(values) else pa.nulls(0, pa.string())


def shown(spelling: bytes) -> str:
    """Decode bytes for a message, with escapes for those that are not UTF-8."""
    return spelling.decode(errors="backslashreplace")


def as_strings(values: pa.ChunkedArray) -> list[str]:
    """Return a few values as text, for a message or the report."""
    return [shown(cell) for cell in as_bytes(values.combine_chunks()).to_pylist()]


def as_text(spellings: pa.Array) -> pa.Array:
    """Cast bytes to text, with null where they are not UTF-8."""
    try:
        return spellings.cast(pa.large_string())
    except pa.ArrowInvalid:
        return sql.evaluate("try(decode(v))", {"v": spellings}).cast(pa.large_string())


def joined(parts: Sequence[pa.Array]) -> pa.Array:
    """One spelling for several parts, null if any is. Lengths keep (ab, c) apart from (a, bc)."""
    if len(parts) == 1:
        return parts[0]
    fields = [field for part in parts for field in (as_bytes(pc.binary_length(part)), part)]
    return pc.binary_join_element_wise(*fields, pa.scalar(b":", pa.large_binary()))


def hash128(spellings: pa.Array) -> Array:
    """The MD5 digest of each spelling, as (rows, 2) little-endian words. Null hashes as empty."""
    if not len(spellings):
        return np.empty((0, 2), np.uint64)
    digests = sql.evaluate("md5_number(v)", {"v": spellings.fill_null(b"")})
    words = np.frombuffer(digests.buffers()[1], np.uint64)
    return words[2 * digests.offset :][: 2 * len(digests)].reshape(-1, 2)
