"""Finding each name of a job among the derived columns and the tables, and checking it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain, combinations, islice
from typing import NamedTuple

import duckdb
import pyarrow as pa

from kinsplit.errors import InputError, SettingsError
from kinsplit.job import Job
from kinsplit.names import did_you_mean, folded, matching
from kinsplit.reading import column_types, columns, expressions, formats, numerals, sql, values
from kinsplit.reading.columns import METADATA, Column, Derived, Input, Stored
from kinsplit.reading.formats import Format
from kinsplit.reading.numerals import Look
from kinsplit.reading.parquet import CLASS_LABEL
from kinsplit.reading.shards import Table, in_folders

#: Positional ids alone would let the rows of one image, such as its boxes, go to different sets.
WITHOUT_IDS = (
    "If there is none, pass --positional-ids and, unless each image has just one row, --group-by "
    "with the column that names the image."
)
_REMEDIES = {
    "--id": f" Name the id column with --id. {WITHOUT_IDS}",
    "--embedding-id": " Name the vectors' id column with --embedding-id.",
    "--embedding-column": " If the vectors are in other files, name those with --embeddings.",
    "--pair-columns": " Name the two id columns with --pair-columns A,B.",
    "--predictions": " It needs id and prediction, or id and score. An index is no column.",
    "--split-column": " Name the column of sets with --split-column.",
    "--join-on": " If the two tables call it differently, pass --join-on OURS=THEIRS.",
}
_MOST_TYPINGS = 256


class Named(NamedTuple):
    """A table, and the name that tells its columns from those of another."""

    name: str
    table: Table

    @property
    def columns(self) -> list[str]:
        return list({name: None for schema in self.table.schemas for name in schema.names})


class Scope:
    def __init__(
        self, job: Job, tables: Sequence[Named], missing: Mapping[str, list[str]], is_guess: bool
    ) -> None:
        self._job, self._tables, self._missing, self._is_guess = job, tables, missing, is_guess
        self._derived: dict[str, Derived] = {}
        self._stored: dict[tuple[int, str], Stored] = {}
        for name, expression in job.derived.items():
            self._derived[name] = self.expression(columns.derive_flag(name), expression)

    @property
    def typings(self) -> dict[str, str]:
        """The types in which each derived column gets its inputs. A text table's values decide."""
        return {n: ", ".join(str(i.kind) for i in own.inputs) for n, own in self._derived.items()}

    def find(self, flag: str, name: str) -> Column:
        """A derived column hides a stored one of its name, except from earlier expressions."""
        derived = list(self._derived)
        if found := matching(name, derived):
            own = self._derived[derived[found[0]]]
            return replace(own, what=f"{name!r} ({flag})", missing=tuple(self._missing[name]))
        tables = self._having(name)
        if len(tables) > 1:
            both = " or ".join(repr(f"{self._tables[n].name}.{name}") for n in tables)
            raise InputError(f"Several tables have a column {name!r} ({flag}). Write {both}.")
        qualifier, _, rest = name.partition(".")
        qualified = matching(qualifier, [own.name for own in self._tables])
        if not tables and rest and qualified:
            return self.stored(flag, qualified[0], rest)
        return self.stored(flag, tables[0] if tables else METADATA, name)

    def _having(self, name: str) -> list[int]:
        having = [n for n, own in enumerate(self._tables) if matching(name, own.columns)]
        # A side table's join column repeats the corpus's.
        repeats = [n for n, on in enumerate(self._job.join_columns, 1) if matching(name, on[1:])]
        return [n for n in having if n not in repeats] or having[:1]

    def stored(self, flag: str, number: int, name: str) -> Stored:
        if (number, name) not in self._stored:
            kinds, look = self._survey(flag, self._tables[number], name)
            missing = tuple(self._missing[name])
            shards = self._tables[number].table.shards
            schemas = {id(shard.schema): shard.schema for shard in shards}.values()
            fields = [own.field(n) for own in schemas for n in matching(name, own.names)]
            self._stored[number, name] = Stored(
                "",
                kinds,
                missing,
                number,
                name,
                look=look,
                is_in_text=bool(look) or any(shard.looks is not None for shard in shards),
                is_class_label=any(field.metadata == CLASS_LABEL for field in fields),
            )
        return replace(self._stored[number, name], what=f"{name!r} ({flag})")

    def _survey(
        self, flag: str, own: Named, name: str
    ) -> tuple[dict[pa.DataType, str], Look | None]:
        kinds: dict[pa.DataType, str] = {}
        for schema, shard in own.table.schemas.items():
            found = matching(name, schema.names)
            if len(found) > 1:
                raise InputError(
                    f"{shard.url} has {len(found)} columns named {name!r} ({flag}). "
                    "Rename all but one."
                )
            if found:
                kinds.setdefault(values.plain_type(schema.field(found[0]).type), shard.url)
            elif not (
                formats.of(shard.url) is Format.JSON_LINES and self._may_lack(own, name, schema)
            ):
                raise self._absent(flag, name, shard.url, schema.names)
        kinds.pop(pa.null(), None)
        return kinds, self._look(own.table, name) if all(map(values.is_text, kinds)) else None

    def _may_lack(self, own: Named, name: str, schema: pa.Schema) -> bool:
        """JSON leaves out empty values, so only the whole table shows that a name is wrong."""
        having = [other for other in own.table.schemas if matching(name, other.names)]
        if not having:
            return self._is_guess and not did_you_mean(name, own.columns)
        # A like name that is never beside this one is probably the same column, renamed.
        return not did_you_mean(name, {*schema.names}.difference(*(s.names for s in having)))

    def _absent(self, flag: str, name: str, url: str, names: list[str]) -> InputError:
        known = [*names, *self._derived, *(n for own in self._tables[1:] for n in own.columns)]
        listed = ", ".join(repr(own[:40]) for own in names[:12]) + ", ..." * (len(names) > 12)
        hint = did_you_mean(name, [own for own in known if folded(own) != folded(name)])
        hint = hint or f" Its columns are {listed}."
        return InputError(f"{url} has no column {name!r} ({flag}).{hint}{_REMEDIES.get(flag, '')}")

    def _look(self, table: Table, name: str) -> Look | None:
        looks, folders, backslashes = set(), set(), {}
        for shard in table.shards:
            if shard.looks and name in shard.looks:
                looks.add(shard.looks[name])
                backslashes[shard.looks[name].backslashes] = shard.url
            elif found := in_folders(shard.url, name):
                folders.add(found[-1])
            elif shard.looks is None:
                return None
        if not self._is_guess and {"as escapes", "as text"} <= backslashes.keys():
            raise InputError(
                f"The backslashes in column {name!r} are escapes in {backslashes['as escapes']}, "
                f"but may be text in {backslashes['as text']}, so equal values might not match. "
                'Save all shards with their quotes doubled, as "".'
            )
        spelled = pa.array(sorted(filter(None, folders)), pa.string())
        forms = numerals.with_forms({}, spelled, self._missing[name])
        return numerals.widest([*sorted(looks), numerals.look(forms)])

    def expression(self, flag: str, expression: str) -> Derived:
        """Text that spells numbers is given as numbers, unless the expression needs it as text."""
        inputs, numeric, as_text = [], [], expressions.wanted_as_text(flag, expression)
        for name in expressions.check(flag, expression):
            column = self.find(flag, name)
            column_types.check_comparable(column.what, column.kinds)
            kind = column_types.for_sql(column_types.common(column.what, column.kinds))
            inputs.append(Input(name, column, kind))
            if column.look and column.look.number_type and name.lower() not in as_text:
                numeric.append(inputs[-1]._replace(kind=column.look.number_type))
        fewest_text_first = (combinations(numeric, n) for n in range(len(numeric), -1, -1))
        errors, zone = [], self._job.time_zone
        for numbers in islice(chain.from_iterable(fewest_text_first), _MOST_TYPINGS):
            typed = {own.name: own for own in (*inputs, *numbers)}
            try:
                kinds = {name: own.kind for name, own in typed.items()}
                kind = values.plain_type(expressions.result_type(expression, kinds, zone))
            except (duckdb.Error, pa.ArrowException) as error:
                errors.append(error)
            else:
                _check_order(flag, expression, list(typed.values()))
                return Derived(f"of {flag}", {kind: flag}, (), expression, (*typed.values(),), zone)
        raise SettingsError(f"{flag}: {sql.cause(errors[0])}.{_why_text(inputs)}")


def _check_order(flag: str, expression: str, inputs: Sequence[Input]) -> None:
    """One placeholder in each of two columns of numbers would put 1000 before 900."""
    ordered = expressions.ordered_together(flag, expression)
    texts = [own for own in inputs if own.name.lower() in ordered and values.is_text(own.kind)]
    for own in texts:
        if own.column.look and own.column.look.has_numbers:
            raise SettingsError(
                f"{flag} would compare the numbers in {own.name!r} by the alphabet."
                f"{_why_text(texts)} If that is meant, write ::varchar."
            )


def _why_text(inputs: Sequence[Input]) -> str:
    hints = [
        f" {own.name!r} is text, such as {own.column.look.example!r}."
        for own in inputs
        if own.column.look and own.column.look.example
    ]
    remedy = " Convert text with ::timestamptz, ::double or try_cast(... AS double)."
    return "".join(hints[:3]) + remedy * bool(hints)
