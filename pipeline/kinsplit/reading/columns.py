"""The columns that a job names: stored in a table, or derived from others by an expression."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa

from kinsplit.errors import SettingsError
from kinsplit.job import Job
from kinsplit.names import did_you_mean, folded
from kinsplit.reading import expressions
from kinsplit.reading.numerals import Look
from kinsplit.settings import flag

#: The number of the metadata among the tables. Side tables follow in the job's order.
METADATA = 0


@dataclass(frozen=True, eq=False)
class Column:
    #: How messages name it.
    what: str
    #: The types that it comes in, each with a shard that has it.
    kinds: dict[pa.DataType, str]
    #: The spellings that mean empty.
    missing: tuple[str, ...]
    #: For a stored column of text tables or of partition folders.
    look: Look | None = field(default=None, kw_only=True)
    #: Whether it ties or joins rows, so that the text `7.0` must equal 7.
    is_key: bool = field(default=False, kw_only=True)


@dataclass(frozen=True, eq=False)
class Stored(Column):
    table: int
    name: str
    #: Whether spaces around a value are dropped.
    is_trimmed: bool = False
    #: Whether some of its shards are text tables, and whether some call it a `ClassLabel`.
    is_in_text: bool = False
    is_class_label: bool = False


class Input(NamedTuple):
    """A column as an expression gets it."""

    name: str
    column: Column
    kind: pa.DataType


@dataclass(frozen=True, eq=False)
class Derived(Column):
    expression: str
    inputs: tuple[Input, ...]
    zone: str


def stored_in(columns: Iterable[Column]) -> Iterator[Stored]:
    """The stored columns that these are, or are made from."""
    waiting, seen = list(columns), set()
    while waiting:
        if (column := waiting.pop()) not in seen:
            seen.add(column)
            if isinstance(column, Stored):
                yield column
            elif isinstance(column, Derived):
                waiting += [own.column for own in column.inputs]


def last_table(column: Column) -> int:
    return max((own.table for own in stored_in([column])), default=METADATA)


def key_parts(key: str) -> list[str]:
    return key.split("+")


def derive_flag(name: str) -> str:
    return f"--derive {name}"


def where_flag(expression: str) -> str:
    return f"--where {expression[:60]!r}"


def _names(job: Job) -> list[str]:
    named = [
        None if job.positional_ids else job.id,
        job.label,
        job.time,
        job.embedding_column,
        job.embedding_id,
        *job.stratify_by,
        *(name for _, name in job.more_columns),
        *job.more_names,
        *(job.pair_columns.split(",") if job.pairs else ()),
        *(name for key in job.group_by for name in key_parts(key)),
        *(name for pair in job.join_columns for name in pair),
    ]
    for name, expression in job.derived.items():
        named += expressions.check(derive_flag(name), expression)
    for expression in job.where:
        named += expressions.check(where_flag(expression), expression)
    for name, expression in job.conditions.items():
        named += expressions.check(flag(name), expression)
    # What precedes a dot may be a table's name.
    return list(
        {own: None for name in named if name for own in (name, name.partition(".")[2]) if own}
    )


def mentioned(job: Job) -> dict[str, list[str]]:
    """Every name that the job may mean a column by, and the values that mean empty in it."""
    names = _names(job)
    known = {folded(name) for name in (*names, *job.derived)}
    scoped: dict[str, list[str]] = {"": []}
    for text in job.missing:
        column, is_pair, value = text.partition("=")
        scope = folded(column) if is_pair and folded(column) in known else ""
        if is_pair and not scope and (hint := did_you_mean(column, [*names, *job.derived])):
            raise SettingsError(f"--missing {text!r}: no setting uses the column {column!r}.{hint}")
        scoped.setdefault(scope, []).append(value if scope else text)
    return {name: scoped[""] + scoped.get(folded(name), []) for name in names}
