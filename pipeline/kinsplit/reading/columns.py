"""The columns that a job reads, checked in every shard, and their types across shards."""

from collections.abc import Iterable, Mapping

import pyarrow as pa

from kinsplit.errors import InputError
from kinsplit.job import Job, did_you_mean
from kinsplit.reading import values


def key_parts(key: str) -> list[str]:
    return key.split("+")


def wanted(job: Job) -> list[tuple[str, str]]:
    """The flag and name of each scalar column that the job reads."""
    named = [
        ("--id", None if job.positional_ids else job.id),
        ("--label", job.label),
        ("--time", job.time),
        *(("--stratify-by", name) for name in job.stratify_by),
        *(("--group-by", name) for key in job.group_by for name in key_parts(key)),
    ]
    return [(flag, name) for flag, name in named if name]


def _type_of(url: str, schema: pa.Schema, flag: str, name: str) -> pa.DataType:
    found = schema.names.count(name)
    if found > 1:
        raise InputError(f"{url} has {found} columns named {name!r} ({flag}). Rename all but one.")
    if not found:
        listed = ", ".join(map(repr, schema.names[:12])) + (", ..." if len(schema) > 12 else "")
        hint = did_you_mean(name, schema.names) or f" Its columns are {listed}."
        remedy = " Name the id column with --id, or pass --positional-ids." * (flag == "--id")
        raise InputError(f"{url} has no column {name!r} ({flag}).{hint}{remedy}")
    return values.plain_type(schema.field(name).type)


def check(job: Job, url: str, schema: pa.Schema) -> None:
    """Refuse a shard that lacks a column of the job, or has it in a type that cannot serve."""
    for flag, name in wanted(job):
        kind = _type_of(url, schema, flag, name)
        if pa.types.is_nested(kind):
            raise InputError(
                f"{url}: column {name!r} ({flag}) is a {kind}. Name one with a single value a row."
            )
        if flag == "--time" and not (values.can_hold_times(kind) or pa.types.is_null(kind)):
            raise InputError(
                f"{url}: column {name!r} (--time) holds {kind}. "
                "Store times as timestamps, dates or ISO text."
            )


def vector_type(url: str, schema: pa.Schema, name: str) -> pa.DataType:
    """The type of the numbers in an embedding column."""
    kind = _type_of(url, schema, "--embedding-column", name)
    if pa.types.is_null(kind) or pa.types.is_null(getattr(kind, "value_type", kind)):
        return pa.float16()
    inner = getattr(kind, "value_type", pa.null())
    if not (pa.types.is_floating(inner) or pa.types.is_integer(inner)):
        raise InputError(
            f"{url}: column {name!r} (--embedding-column) holds {kind}, not lists of numbers."
        )
    return inner


def _family(kind: pa.DataType) -> str:
    """Equal values of the types in one family have the same spelling."""
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
    if is_number or values.is_text(kind) or kind in (pa.binary(), pa.large_binary()):
        return "text"
    return "time" if pa.types.is_date(kind) or pa.types.is_timestamp(kind) else str(kind)


def mixed(job: Job, examples: Mapping[pa.Schema, str]) -> list[str]:
    """The compared columns whose type differs between shards, given a shard of each schema.

    Refuses those whose values could not be matched, since a key would then silently not tie.
    """
    names = []
    for flag, name in wanted(job):
        kinds = {values.plain_type(s.field(name).type): url for s, url in examples.items()}
        kinds.pop(pa.null(), None)
        if flag == "--time" or len(kinds) < 2:
            continue
        families = {_family(kind): f"{kind} in {url}" for kind, url in kinds.items()}
        if len(families) > 1:
            raise InputError(
                f"Column {name!r} ({flag}) is {' but '.join(families.values())}, so equal values "
                "would not match. Store it in one type."
            )
        names.append(name)
    return names


def common_type(schemas: Iterable[pa.Schema], name: str) -> pa.DataType:
    """One type for a column: the widest if the shards agree in kind, else text."""
    kinds = {values.plain_type(schema.field(name).type) for schema in schemas} - {pa.null()}
    if len(kinds) == 1:
        return kinds.pop()
    if kinds and all(map(pa.types.is_integer, kinds)) and pa.uint64() not in kinds:
        return pa.int64()
    if kinds and all(pa.types.is_integer(k) or pa.types.is_floating(k) for k in kinds):  # noqa: SIM102
        # Pandas stores integers as floats in the shards where some are missing.
        if any(map(pa.types.is_floating, kinds)):
            return pa.float64()
    return pa.large_binary() if any(map(values.is_bytes, kinds)) else pa.large_string()
