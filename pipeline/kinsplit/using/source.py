"""The corpus that a split was made from: its columns and vectors, for the rows of a manifest.

Rows are found by shard and row, and their ids must still agree. Their other values may change.
Rows whose places a vault hides are found by id.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kinsplit.arrays import Array, Ints
from kinsplit.errors import InputError, SettingsError
from kinsplit.incremental.ledger import Kept
from kinsplit.job import Job
from kinsplit.names import folded
from kinsplit.reading import (
    column_types,
    columns,
    copies,
    frames,
    sides,
    unpacking,
    values,
    vectors,
)
from kinsplit.reading.columns import Column, Derived
from kinsplit.reading.corpus import Corpus, describe
from kinsplit.reading.frames import Frame, View
from kinsplit.reading.headers import Headers, read_headers
from kinsplit.reading.listing import absolute, list_corpus
from kinsplit.reading.shards import Block, overlaps
from kinsplit.reading.sides import Joined
from kinsplit.reading.vectors import Vectors
from kinsplit.requests import Opening
from kinsplit.tuning import Tuning
from kinsplit.using.finished import Finished, block_of, is_hidden
from kinsplit.using.stages import Stages

#: The settings that say how columns are read, and those that say how vectors are.
_COLUMNS = (
    *("metadata", "id", "positional_ids", "encoding", "join", "join_on", "derive", "where"),
    *("missing", "time_zone", "previous", "vault"),
)
_VECTORS = ("embeddings", "embedding_column", "embedding_id")


class Reader(Job):
    """A job that only reads some columns."""

    wanted: tuple[tuple[str, str], ...] = ()
    #: Names that a table may or may not have.
    optional: tuple[str, ...] = ()

    @property
    def more_columns(self) -> list[tuple[str, str]]:
        return list(self.wanted)

    @property
    def more_names(self) -> list[str]:
        return list(self.optional)


def read_whole(stages: Stages, headers: Headers) -> Headers:
    """With the text shards copied, and so no longer guessed."""
    urls = headers.text_urls
    return headers.copied(
        copies.copy_all(stages.new("text"), urls, headers.request) if urls else []
    )


class _Part(NamedTuple):
    block: Block
    joined: list[str]
    vectors: Vectors | None


class Join(NamedTuple):
    """A manifest file, and all that a task needs to find its rows in the corpus."""

    file: Kept
    parts: list[_Part]
    #: Each shard's first position in the corpus as it is now.
    starts: dict[str, int]
    id: Column | None
    view: View

    def _positions(self, manifest: pa.Table) -> Ints:
        shards, rows = manifest["shard"], manifest["row"]
        if is_hidden(self.file):
            if self.id:
                return self._found_by_id(self.id, manifest["id"])
            places = pc.extract_regex(manifest["id"], r"(?s)^(?P<shard>.*):(?P<row>\d+)$")
            shards, rows = places.flatten()
        shard = pc.index_in(shards, pa.array(self.starts, pa.large_string())).to_numpy()
        positions: Ints = (
            np.array([*self.starts.values()])[shard] + rows.cast(pa.int64()).to_numpy()
        )
        return positions

    def _found_by_id(self, column: Column, ids: pa.ChunkedArray) -> Ints:
        wanted, positions = values.as_bytes(ids.combine_chunks()), np.full(len(ids), -1)
        for block, joined, _ in self.parts:
            index = pc.index_in(
                frames.spelled(block, View([column], self.view.where), joined), wanted
            )
            positions[index.drop_null()] = block.start + np.flatnonzero(index.is_valid())
        for n in np.flatnonzero(positions < 0)[:1].tolist():
            raise InputError(
                f"The corpus no longer has the id {values.spell(ids[n : n + 1])[0]!r}. Restore "
                "it, or split again with --previous."
            )
        return positions

    def _rows(self, manifest: pa.Table) -> Iterator[tuple[_Part, Ints, Ints]]:
        """For each block: its wanted rows, ascending, and their indices in the manifest."""
        positions = self._positions(manifest)
        order = np.argsort(positions)
        for part in self.parts:
            own = order[slice(*np.searchsorted(positions[order], part.block[1:3]))]
            if len(own):
                yield part, positions[own] - part.block.start, own

    def frames(self, manifest: pa.Table) -> Iterator[tuple[Frame, Ints, Ints]]:
        """Frames of the corpus, the wanted rows of each, and their indices in the manifest."""
        view = self.view._replace(columns=[*self.view.columns, *filter(None, [self.id])])
        for part, rows, index in self._rows(manifest):
            start = 0
            for frame in frames.frames(part.block, view, part.joined):
                first, end = np.searchsorted(rows, [start, start + frame.rows])
                if end > first:
                    self._check(
                        frame, own := rows[first:end] - start, manifest["id"].take(index[first:end])
                    )
                    yield frame, own, index[first:end]
                if end == len(rows):
                    break
                start += frame.rows

    def _check(self, frame: Frame, rows: Ints, ids: pa.ChunkedArray) -> None:
        if self.id is None:
            return
        agree = pc.equal(frame.spelled(self.id).take(rows), values.as_bytes(ids.combine_chunks()))
        if (n := pc.index(agree.fill_null(False), False).as_py()) >= 0:
            raise InputError(
                f"{frame.piece.url}, row {frame.start + rows[n]} no longer has the id "
                f"{values.spell(ids[n : n + 1])[0]!r}. Restore the shard, or split again with "
                "--previous."
            )

    def batches(self, manifest: pa.Table, schema: pa.Schema) -> Iterator[pa.Table]:
        """The manifest's rows with the view's columns after them, whose fields end the schema."""
        if not self.view.columns:
            yield manifest
            return
        if not is_hidden(self.file):
            yield from (table for table, _ in self._extended(manifest, schema))
            return
        # The corpus's order would tell the labels.
        tables, indices = zip(*self._extended(manifest, schema), strict=True)
        yield pa.concat_tables(tables).take(np.argsort(np.concatenate(indices)))

    def _extended(self, manifest: pa.Table, schema: pa.Schema) -> Iterator[tuple[pa.Table, Ints]]:
        for frame, rows, index in self.frames(manifest):
            more = [frame.in_type(own, _type_of(own)).take(rows) for own in self.view.columns]
            yield pa.table([*manifest.take(index).columns, *more], schema=schema), index

    def vectors(self, manifest: pa.Table, most_rows: int) -> Iterator[Array]:
        for part, rows, _ in self._rows(manifest):
            assert part.vectors
            for start in range(0, len(rows), most_rows):
                yield part.vectors.take(rows[start : start + most_rows])


def _type_of(column: Column) -> pa.DataType:
    return column_types.common(column.what, column.kinds)


class Source:
    """`wanted` has each column's flag and name."""

    def __init__(
        self,
        finished: Finished,
        settings: Opening,
        stages: Stages,
        wanted: Sequence[tuple[str, str]],
        embeddings: Sequence[str] | None = None,
    ) -> None:
        """Vectors are read if `embeddings` is given: from there, or else from where they were."""
        self._finished, self._names = finished, [name for _, name in wanted]
        names = [n for n, field in Job.names().items() if Job.describe(field)["changes_answer"]]
        job = Job(**finished.stated(*names), output=finished.url)
        if embeddings is not None and not job.has_vectors:
            raise SettingsError(f"--pca needs vectors, and {finished.url} was split without any.")
        own = {n: getattr(job, n) for n in (*_COLUMNS, *_VECTORS * (embeddings is not None))}
        moved = {"metadata": settings.metadata, "embeddings": embeddings}
        own |= {name: tuple(map(absolute, urls)) for name, urls in moved.items() if urls}
        # A published corpus may lack its labels, but `--missing` may still name their column.
        optional = tuple(columns.mentioned(job))
        job = Reader.model_construct(
            **own, output=job.output, exact_keys=True, wanted=tuple(wanted), optional=optional
        )
        headers = read_whole(stages, read_headers(job, list_corpus(job)[0]))
        self.corpus = corpus = describe(job, headers, Tuning())
        self._starts = self._placed(corpus, headers)
        joins: list[Joined] = []
        for url in job.join:
            joins.append(sides.join(stages.new("join"), corpus, f"--join {url}", joins))
        joined, blocks = sides.files_by_block(corpus, joins), list[Vectors | None]()
        if found := corpus.embeddings:
            matrices = found.matrices
            if unpacking.is_needed(found):
                matrices = unpacking.unpack(stages.new("vectors"), corpus, joined).matrices
            blocks += vectors.by_block(corpus, found, matrices)
        self._parts = list(map(_Part, corpus.blocks, joined, blocks or [None] * len(joined)))
        self.columns = [corpus.recipe.more[name] for name in self._names]
        was, now = finished.state.typings, corpus.recipe.typings
        changed = [name for name in now if was[name] != now[name]]
        if changed and any(isinstance(own, Derived) for own in self.columns):
            raise InputError(
                f"--derive {changed[0]} got {was[changed[0]]} when the corpus was split, and now "
                f"gets {now[changed[0]]}, so any row may give another value. Correct the new "
                "values of its columns, or split again."
            )

    def _placed(self, corpus: Corpus, headers: Headers) -> dict[str, int]:
        """The first position now of each shard that the split had."""
        state, now = self._finished.state, {own.name: n for n, own in enumerate(corpus.shards)}
        sizes = {own.name: own.file.size for own in headers.listing.metadata}
        old_sizes = {own.name: own.file.size for own in state.shards.get("--metadata", ())}
        for name, rows in zip(state.starts, np.diff(self._old_starts).tolist(), strict=True):
            if name not in now:
                raise InputError(
                    f"The corpus no longer has the shard {name!r}. If it has moved, name it with "
                    "--metadata."
                )
            shard = corpus.shards[now[name]]
            # Without ids, nothing else would show that the rows are others.
            if shard.rows < rows or old_sizes.get(name, sizes[name]) != sizes[name]:
                raise InputError(f"{shard.url} has changed since it was split. Restore it.")
        return {name: int(corpus.starts[now[name]]) for name in state.starts}

    @property
    def _old_starts(self) -> Ints:
        return np.array([*self._finished.state.starts.values(), self._finished.report.inputs.rows])

    def schema(self, manifest: pa.Schema) -> pa.Schema:
        """A column that has the name of one of the manifest's gets `source_` before it."""
        schema = manifest
        for name, column in zip(self._names, self.columns, strict=True):
            while folded(name) in map(folded, schema.names):
                name = f"source_{name}"
            schema = schema.append(pa.field(name, _type_of(column)))
        return schema

    def joins(self, files: Sequence[Kept]) -> list[Join]:
        size, old, names = self._finished.state.block_rows, self._old_starts, list(self._starts)
        recipe, each, found = self.corpus.recipe, self.corpus.block_rows, []
        for file in files:
            start, starts, numbers = block_of(file) * size, {}, set[int]()
            span = (0, old[-1]) if is_hidden(file) else (start, min(start + size, old[-1]))
            for n, first, end in overlaps(old, *span):
                starts[names[n]] = at = self._starts[names[n]]
                numbers.update(range((at + first) // each, (at + end - 1) // each + 1))
            parts = [self._parts[n] for n in sorted(numbers)]
            found.append(Join(file, parts, starts, recipe.id, View(self.columns, recipe.where)))
        return found


def alone(files: Sequence[Kept]) -> list[Join]:
    """For the manifests without any column of the corpus."""
    return [Join(file, [], {}, None, View([])) for file in files]
