"""One type for a column that shards store in several."""

from collections.abc import Collection, Mapping

import pyarrow as pa

from kinsplit.core.errors import InputError
from kinsplit.tables.columns import values


def _is_time(kind: pa.DataType) -> bool:
    return bool(pa.types.is_date(kind) or pa.types.is_timestamp(kind))


def _family(kind: pa.DataType) -> str:
    """Equal values of the types in one family have the same spelling."""
    if values.is_number(kind) or values.is_text(kind) or kind in (pa.binary(), pa.large_binary()):
        return "text"
    if _is_time(kind):
        return "instant" if getattr(kind, "tz", None) else "time"
    return "nested" if pa.types.is_nested(kind) else str(kind)


def check_comparable(what: str, kinds: Mapping[pa.DataType, str]) -> None:
    """Refuse types whose values could not be matched, since a key would then silently not tie."""
    families = {_family(kind): f"{kind} in {url}" for kind, url in kinds.items()}
    if len(families) > 1:
        problem = f"Column {what} is {' but '.join(families.values())}"
        raise InputError(f"{problem}, so equal values would not match. Store it in one type.")


def check_single(what: str, kinds: Mapping[pa.DataType, str], *, is_json: bool = False) -> None:
    """Raise `InputError` if a column holds lists, records or intervals."""
    for kind, source in kinds.items():
        if is_json or pa.types.is_nested(kind) or pa.types.is_interval(kind):
            raise InputError(
                f"{source}: column {what} is a {'list or record' if is_json else kind}. "
                "Name one with a single value a row, or make one with --derive."
            )


def item_types(what: str, kinds: Mapping[pa.DataType, str]) -> dict[pa.DataType, str]:
    """The types within a column of lists. Refuses records, and items that could not be matched."""
    check_comparable(what, kinds)
    items = {values.plain_type(getattr(kind, "value_type", kind)): kinds[kind] for kind in kinds}
    items.pop(pa.null(), None)
    for item, source in items.items():
        if pa.types.is_nested(item) or pa.types.is_interval(item):
            problem = f"{source}: column {what} holds {item}, which is not a single value"
            raise InputError(f"{problem}. Make a value or a list of values with --derive.")
    check_comparable(what, items)
    return items


def common(what: str, kinds: Collection[pa.DataType]) -> pa.DataType:
    """Return one type for a column: the widest if the shards agree in kind, or else text."""
    if len(kinds) < 2:
        return next(iter(kinds), pa.large_string())
    if all(map(pa.types.is_integer, kinds)) and pa.uint64() not in kinds:
        return pa.int64()
    # Pandas stores integers as floats in the shards where some are missing.
    if all(map(values.is_number, kinds)) and any(map(pa.types.is_floating, kinds)):
        return pa.float64()
    if all(map(_is_time, kinds)):
        return pa.timestamp("us", "UTC" if any(getattr(k, "tz", None) for k in kinds) else None)
    if all(map(pa.types.is_nested, kinds)):
        try:
            schemas = [pa.schema([("v", kind)]) for kind in kinds]
            return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
        except pa.ArrowException as error:
            raise InputError(f"Column {what} differs between shards: {error}.") from None
    return pa.large_binary() if any(map(values.is_bytes, kinds)) else pa.large_string()


def of_ids(what: str, kinds: Collection[pa.DataType]) -> pa.DataType:
    """As `common`, but never a type that would round an id."""
    kind = common(what, kinds)
    is_lossy = pa.types.is_floating(kind) and not all(map(pa.types.is_floating, kinds))
    return pa.large_string() if is_lossy or (_is_time(kind) and len(kinds) > 1) else kind


def for_sql(kind: pa.DataType) -> pa.DataType:
    """Return the nearest type that DuckDB has. It has no half-precision floats."""
    if getattr(kind, "value_type", None) == pa.float16():
        return pa.large_list(pa.float32())
    return pa.float32() if kind == pa.float16() else kind
