"""The inputs beside the corpus, checked against their headers: known pairs, references, ids."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa

from kinsplit.errors import InputError
from kinsplit.job import Job
from kinsplit.names import matching
from kinsplit.reading import columns, expressions, recipe, values
from kinsplit.reading.columns import METADATA, Column
from kinsplit.reading.corpus import Corpus, Embeddings, in_column, in_matrices
from kinsplit.reading.headers import Headers
from kinsplit.reading.listing import Listed
from kinsplit.reading.scope import Named, Scope
from kinsplit.reading.shards import Shard, Table


class PairList(NamedTuple):
    what: str
    table: Table
    #: The two id columns, unless the table has no rows.
    ends: list[Column]


class IdList(NamedTuple):
    table: Table
    id: Column


class ReferenceVectors(NamedTuple):
    what: str
    #: For matrices, it has their names and rows alone.
    table: Table
    embeddings: Embeddings


class ReferenceTable(NamedTuple):
    what: str
    table: Table
    #: The columns of each key that the table has, by the key's number.
    keys: dict[int, list[Column]]


class Others(NamedTuple):
    pairs: Sequence[PairList] = ()
    vectors: Sequence[ReferenceVectors] = ()
    tables: Sequence[ReferenceTable] = ()
    #: That of `--forget`, if it has rows.
    forgotten: IdList | None = None

    @property
    def reference_vectors(self) -> int:
        return sum(own.table.rows for own in self.vectors)


def describe_others(job: Job, headers: Headers, corpus: Corpus) -> Others:
    own = _Describer(job, headers, corpus)
    return Others(
        [own.pairs(*given) for given in headers.listing.of("--pairs").items()],
        [own.vectors(*given) for given in headers.listing.of("--reference-embeddings").items()],
        [own.values(*given) for given in headers.listing.of("--reference-metadata").items()],
        own.ids(headers.listing.others[f"--forget {job.forget}"]) if job.forget else None,
    )


def scope_of(job: Job, headers: Headers, table: Table, derive: Sequence[str] = ()) -> Scope:
    """For a table that stands apart from the corpus."""
    alone = job.model_copy(update={"derive": tuple(derive), "join": (), "join_on": ()})
    missing = defaultdict(list, headers.request.missing)
    return Scope(alone, [Named("metadata", table)], missing, headers.is_guess)


class _Describer(NamedTuple):
    job: Job
    headers: Headers
    corpus: Corpus

    def _table(self, shards: Sequence[Shard]) -> Table:
        return Table([shard for shard in shards if shard.rows], self.corpus.block_rows)

    def _reference(self, what: str, shards: Sequence[Shard]) -> Table:
        if not (table := self._table(shards)).rows:
            raise InputError(f"{what}: the shards hold no rows, so nothing would be kept out.")
        return table

    def _scope(self, table: Table, derive: Sequence[str] = ()) -> Scope:
        return scope_of(self.job, self.headers, table, derive)

    def pairs(self, what: str, listed: Sequence[Listed]) -> PairList:
        table = self._table([self.headers.shards[own] for own in listed])
        names = self.job.pair_columns.split(",") if table.rows else []
        return PairList(what, table, [self._ids("--pair-columns", table, name) for name in names])

    def ids(self, listed: Sequence[Listed]) -> IdList | None:
        shards, names = [self.headers.shards[own] for own in listed], [self.job.id, "id"]
        # A list of one id without a header has no rows, and must not pass for an empty one.
        for shard in shards:
            if not any(matching(name, shard.schema.names) for name in names):
                raise InputError(
                    f"--forget: {shard.url} has no column {self.job.id!r}. Give the column of ids "
                    "that name, in a first line if it is a plain list."
                )
        if not (table := self._table(shards)).rows:
            return None
        name = next(name for name in names if matching(name, Named("", table).columns))
        return IdList(table, self._ids("--forget", table, name))

    def _ids(self, flag: str, table: Table, name: str) -> Column:
        column = recipe.id_column(self._scope(table).stored(flag, METADATA, name))
        # Pandas writes the id 7 as 7.0 in a column with gaps.
        return replace(column, is_key=values.is_number(self.corpus.recipe.id_type))

    def vectors(self, what: str, listed: Sequence[Listed]) -> ReferenceVectors:
        if matrices := self.headers.reference_matrices.get(what):
            shards = [
                Shard(own.name, own.file.url, [0, matrix.rows], pa.schema([]))
                for own, matrix in zip(listed, matrices, strict=True)
            ]
            table = self._reference(what, shards)
            found = in_matrices([matrix for matrix in matrices if matrix.rows])
        else:
            table = self._reference(what, [self.headers.shards[own] for own in listed])
            name = self._vector_column(what, table)
            found = in_column(self._scope(table), name, table, None, self.headers.is_guess)
        if found.width != self.corpus.width and not self.headers.is_guess:
            raise InputError(
                f"{what} has vectors of {found.width:,} dimensions, and the corpus of "
                f"{self.corpus.width:,}. Embed both with one model."
            )
        return ReferenceVectors(what, table, found)

    def _vector_column(self, what: str, table: Table) -> str:
        """That of the corpus if the table has one of its name, else its only list of numbers."""
        schema, name = table.shards[0].schema, self.job.embedding_column
        if name and matching(name, schema.names):
            return name
        lists = [
            own.name
            for own in schema
            if pa.types.is_nested(own.type)
            and values.is_number(getattr(own.type, "value_type", pa.null()))
        ]
        if len(lists) != 1:
            raise InputError(
                f"{what} has {len(lists) or 'no'} columns with lists of numbers"
                f"{f', and none named {name!r}' * bool(name)}. Save its vectors as .npy."
            )
        return str(lists[0])

    def values(self, what: str, listed: Sequence[Listed]) -> ReferenceTable:
        table = self._reference(what, [self.headers.shards[own] for own in listed])
        stored, keys = Named("", table).columns, {}
        for number, key in enumerate(self.job.group_by):
            needs = [self._steps(part, stored, self.job.derive) for part in columns.key_parts(key)]
            if None not in needs:
                steps = [step for step in self.job.derive if any(step in n for n in needs if n)]
                keys[number] = recipe.key_columns(self._scope(table, steps), key)
        if not keys:
            raise InputError(
                f"{what} has the columns of no --group-by key "
                f"({', '.join(map(repr, self.job.group_by))}). Its columns are "
                f"{', '.join(repr(name[:40]) for name in stored[:12])}."
            )
        return ReferenceTable(what, table, keys)

    def _steps(self, name: str, stored: list[str], derive: Sequence[str]) -> set[str] | None:
        """The derivations that make a column from the stored ones, or None if nothing does."""
        for number in matching(name, [step.partition("=")[0] for step in derive])[:1]:
            inputs = expressions.check(columns.derive_flag(name), derive[number].partition("=")[2])
            needs = [self._steps(own, stored, derive[:number]) for own in inputs]
            if None not in needs:
                return {derive[number]}.union(*filter(None, needs))
        return set() if matching(name, stored) else None
