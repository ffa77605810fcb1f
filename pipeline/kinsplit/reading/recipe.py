"""The column behind each of a job's settings, checked for that use."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from kinsplit.errors import InputError, SettingsError
from kinsplit.job import Job
from kinsplit.names import folded
from kinsplit.reading import classes, column_types, columns, times, values
from kinsplit.reading.classes import Classes
from kinsplit.reading.columns import METADATA, Column, Derived, Stored
from kinsplit.reading.frames import View
from kinsplit.reading.keys import KeyForm
from kinsplit.reading.scope import Scope
from kinsplit.reading.sql import identifier
from kinsplit.settings import flag


class Join(NamedTuple):
    """What the corpus and another table are matched on, and the columns fetched from that."""

    ours: Column
    theirs: Column
    fetched: list[Stored]


class Recipe(NamedTuple):
    #: None for positional ids.
    id: Column | None
    id_type: pa.DataType
    #: In the order of `Job.class_columns`.
    classes: list[Classes]
    label: Classes | None
    keys: list[list[Column]]
    key_form: KeyForm
    time: Column | None
    where: list[Column]
    joins: list[Join]
    #: As in `Job.conditions`.
    conditions: dict[str, Column]
    #: `Job.more_columns`, by name.
    more: dict[str, Column]
    typings: dict[str, str]

    @property
    def columns(self) -> list[Column]:
        """All that the rows stage reads."""
        named = [self.id, self.time, *self.conditions.values()]
        named += [own.column for own in self.classes] + [part for key in self.keys for part in key]
        return [column for column in named if column]

    def where_before(self, table: int) -> list[Column]:
        """The conditions that need none of the tables from this one on."""
        return [own for own in self.where if columns.last_table(own) < table]

    def vector_view(self, column: Column) -> View:
        """Only an expression, which may fail in a filtered row, needs the conditions."""
        return View([column], self.where_before(1) if isinstance(column, Derived) else ())


def _single(column: Column, *, is_compared: bool = True) -> Column:
    """Refuse a column whose values have no spelling, or spellings that could not match."""
    is_json = bool(column.look and column.look.kind == "nested")
    column_types.check_single(column.what, column.kinds, is_json=is_json)
    if is_compared:
        column_types.check_comparable(column.what, column.kinds)
    return column


def _key(column: Column) -> Column:
    return replace(column, is_key=True)


def _identifying(column: Column) -> Column:
    """Spaces around a cell of a text table are no part of what identifies a row."""
    if isinstance(column, Stored) and column.look:
        column = replace(
            column, is_trimmed=True, look=column.look._replace(has_decimal_commas=False)
        )
    return _single(column)


def id_column(column: Column) -> Column:
    """An id may be spelled like a missing value."""
    return _identifying(replace(column, missing=()))


def key_columns(scope: Scope, key: str) -> list[Column]:
    """A key's parts in one order, so that `a+b` and `b+a` hash alike in every job."""
    parts = [_key(scope.find("--group-by", name)) for name in columns.key_parts(key)]
    for part in parts:
        column_types.item_types(part.what, part.kinds)
    return sorted(parts, key=lambda part: folded(part.what))


def _time(job: Job, column: Column) -> Column:
    times.check_settings(job.time_format, job.time_zone)
    for kind, source in _single(column, is_compared=False).kinds.items():
        if not times.can_be_in(kind):
            raise InputError(
                f"{source}: column {column.what} holds {kind}. "
                "Name one with timestamps, dates, text or epoch numbers."
            )
    return column


def _check_text(column: Column) -> None:
    for kind, source in _single(column).kinds.items():
        if not values.is_text(kind):
            raise InputError(
                f"{source}: column {column.what} holds {kind}, not paths or URLs. Make those "
                "with --derive."
            )


def _condition(scope: Scope, what: str, expression: str) -> Column:
    own = scope.expression(what, expression)
    [kind] = own.kinds
    if not (pa.types.is_boolean(kind) or pa.types.is_integer(kind) or values.is_text(kind)):
        raise SettingsError(f"{what} gives {kind}, not true or false.")
    return replace(own, expression=f"({expression}\n)::BOOLEAN", kinds={pa.bool_(): ""})


def make_recipe(job: Job, scope: Scope) -> Recipe:
    own_id = None if job.positional_ids else id_column(scope.find("--id", job.id))
    described = {
        name: classes.describe(scope, "--label", name, job.label_type)
        if name == job.label
        else classes.describe(scope, "--stratify-by", name, "auto")
        for name in job.class_columns
    }
    if job.label and not job.keep_na_labels:
        described[job.label] = classes.with_na_as_missing(described[job.label])
    label = described[job.label] if job.label else None
    if job.min_per_class and label and label.kind == "list":
        raise SettingsError(
            f"--min-per-class needs one class a row, and {label.column.what} holds lists: no "
            "weight of a row could restore the shares of all its labels. Derive one class for it."
        )
    recipe = Recipe(
        id=own_id,
        id_type=column_types.of_ids(own_id.what, own_id.kinds) if own_id else pa.large_string(),
        classes=list(described.values()),
        label=label,
        keys=[key_columns(scope, key) for key in job.group_by],
        key_form="exact" if job.exact_keys else "canonical",
        time=_time(job, scope.find("--time", job.time)) if job.time else None,
        where=[_condition(scope, columns.where_flag(sql), sql) for sql in job.where],
        joins=[],
        conditions={n: _condition(scope, flag(n), sql) for n, sql in job.conditions.items()},
        more={name: scope.find(what, name) for what, name in job.more_columns},
        typings=scope.typings,
    )
    if job.image_column:
        _check_text(recipe.more[job.image_column])
    ours = [_key(_identifying(scope.find("--join-on", name))) for name, _ in job.join_columns]
    used = list(columns.stored_in([*recipe.columns, *recipe.where, *recipe.more.values(), *ours]))
    for number, (own, (_, theirs)) in enumerate(zip(ours, job.join_columns, strict=True), 1):
        if columns.last_table(own) >= number:
            raise InputError(
                f"Column {own.what} is not in the corpus before --join {job.join[number - 1]} "
                "adds to it. Name the corpus's column too, as --join-on OURS=THEIRS."
            )
        fetched = {column.name: column for column in used if column.table == number}
        for column in fetched.values():
            column_types.check_comparable(column.what, column.kinds)
        # Each use applies its own missing values and trimming, after the join.
        plain = [replace(column, missing=(), is_trimmed=False) for column in fetched.values()]
        recipe.joins.append(
            Join(own, _key(_identifying(scope.stored("--join-on", number, theirs))), plain)
        )
    return recipe


def vector_column(scope: Scope, name: str) -> tuple[Column, list[np.dtype[np.generic]]]:
    """The embedding column, and the types of its numbers."""
    what = "--embedding-column"
    column = scope.find(what, name)
    if column.look and not column.look.number_type:
        column = replace(scope.expression(what, f"{identifier(name)}::DOUBLE[]"), what=column.what)
    if columns.last_table(column) != METADATA:
        raise SettingsError(
            f"Column {column.what} comes from a side table. Pass that as --embeddings."
        )
    dtypes = []
    for kind, source in column.kinds.items():
        inner = getattr(kind, "value_type", pa.bool_())
        if pa.types.is_floating(inner) or pa.types.is_integer(inner):
            dtypes.append(pa.array([], inner).to_numpy().dtype)
        elif not pa.types.is_null(inner):
            raise InputError(f"{source}: column {column.what} holds {kind}, not lists of numbers.")
    return replace(column, missing=()), dtypes
