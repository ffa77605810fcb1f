"""The corpus that a split was made from: its columns and vectors, for the rows of a manifest.

Rows are found by shard and row while their ids agree, and otherwise by id, as are those whose
places a vault hides. Their other values may change. Rows that have left the corpus are left out.
"""

import logging
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from kinsplit.arrays import Ints
from kinsplit.errors import DeniedError, InputError, RetryError, SettingsError
from kinsplit.events import tell
from kinsplit.incremental.ledger import Kept
from kinsplit.job import Job
from kinsplit.names import folded
from kinsplit.output.claim import Claim
from kinsplit.output.files import CLAIM
from kinsplit.reading import columns, copies, sides, unpacking, vectors
from kinsplit.reading.columns import Derived
from kinsplit.reading.corpus import Corpus, describe
from kinsplit.reading.frames import View
from kinsplit.reading.headers import Headers, read_headers
from kinsplit.reading.listing import Listing, absolute, list_corpus
from kinsplit.reading.shards import overlaps
from kinsplit.reading.sides import Joined
from kinsplit.reading.vectors import Vectors
from kinsplit.requests import Opening
from kinsplit.runtime.exchange import Delivered
from kinsplit.runtime.tasks import Task
from kinsplit.series import siblings
from kinsplit.tuning import Tuning
from kinsplit.using import relocating
from kinsplit.using.finished import Finished, block_of, is_hidden
from kinsplit.using.joins import Join, Part, Rows, type_of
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


class Found(NamedTuple):
    """The rows of a set in the corpus as it is now."""

    joins: list[Join]
    gone_rows: int = 0
    #: Whether some rows have other places than the manifests gave them.
    has_moved: bool = False


def _reader(
    finished: Finished,
    settings: Opening,
    wanted: Sequence[tuple[str, str]] = (),
    embeddings: Sequence[str] | None = None,
) -> Reader:
    names = [n for n, field in Job.names().items() if Job.describe(field)["changes_answer"]]
    job = Job(**finished.stated(*names), output=finished.url)
    if embeddings is not None and not job.has_vectors:
        raise SettingsError(f"--pca needs vectors, and {finished.url} was split without any.")
    own = {n: getattr(job, n) for n in (*_COLUMNS, *_VECTORS * (embeddings is not None))}
    moved = {"metadata": settings.metadata, "embeddings": embeddings}
    own |= {name: tuple(map(absolute, urls)) for name, urls in moved.items() if urls}
    # A published corpus may lack its labels, but `--missing` may still name their column.
    optional = tuple(columns.mentioned(job))
    return Reader.model_construct(
        **own, output=job.output, exact_keys=True, wanted=tuple(wanted), optional=optional
    )


def _is_as_split(finished: Finished, listing: Listing) -> bool:
    """Whether every table that the split read is still there, in the version that it had."""

    def tables(listing: Listing) -> set[object]:
        return {shard for table in (listing.metadata, *listing.joins) for shard in table}

    claim = siblings.finished(Claim, CLAIM, finished.url)
    is_versioned = claim and not claim.listing.unversioned
    return bool(claim and is_versioned and tables(claim.listing) <= tables(listing))


def may_have_changed(finished: Finished, settings: Opening) -> bool:
    """By its listing alone. A split is often published without its corpus, which is no error."""
    try:
        return not _is_as_split(finished, list_corpus(_reader(finished, settings))[0])
    except (InputError, DeniedError, RetryError) as error:
        if settings.metadata:
            raise
        message = f"The rows are given as they were split, since the corpus is not at hand: {error}"
        tell("no_corpus", message, logging.WARNING)
        return False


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
        self._stages = stages
        self._finished, self._names = finished, [name for _, name in wanted]
        job = _reader(finished, settings, wanted, embeddings)
        headers = read_whole(stages, read_headers(job, list_corpus(job)[0]))
        self.corpus = corpus = describe(job, headers, Tuning())
        self._starts = self._placed(corpus, headers)
        self._is_as_split = _is_as_split(finished, headers.listing)
        joins: list[Joined] = []
        for url in job.join:
            joins.append(sides.join(stages.new("join"), corpus, f"--join {url}", joins))
        joined, blocks = sides.files_by_block(corpus, joins), list[Vectors | None]()
        if found := corpus.embeddings:
            matrices = found.matrices
            if unpacking.is_needed(found):
                matrices = unpacking.unpack(stages.new("vectors"), corpus, joined).matrices
            blocks += vectors.by_block(corpus, found, matrices)
        self._parts = list(map(Part, corpus.blocks, joined, blocks or [None] * len(joined)))
        self.columns = [corpus.recipe.more[name] for name in self._names]
        was, now = finished.state.typings, corpus.recipe.typings
        changed = [name for name in now if _plain(was[name]) != _plain(now[name])]
        if changed and any(isinstance(own, Derived) for own in self.columns):
            raise InputError(
                f"--derive {changed[0]} got {was[changed[0]]} when the corpus was split, and now "
                f"gets {now[changed[0]]}, so any row may give another value. Correct the new "
                "values of its columns, or split again."
            )

    def _placed(self, corpus: Corpus, headers: Headers) -> dict[str, int]:
        """The first position now of each shard that the split had, unless it is gone or cut."""
        state, now = self._finished.state, {own.name: n for n, own in enumerate(corpus.shards)}
        sizes = {own.name: own.file.size for own in headers.listing.metadata}
        old_sizes = {own.name: own.file.size for own in state.shards.get("--metadata", ())}
        starts = {}
        for name, rows in zip(state.starts, np.diff(self._old_starts).tolist(), strict=True):
            if name not in now:
                continue
            shard = corpus.shards[now[name]]
            if name in old_sizes and (shard.rows < rows or old_sizes[name] != sizes[name]):
                raise InputError(
                    f"{shard.url} has changed since it was split, and with --positional-ids its "
                    "rows cannot be recognised. Restore it, or remove it to leave its rows out."
                )
            if shard.rows >= rows:
                starts[name] = int(corpus.starts[now[name]])
        return starts

    @property
    def _old_starts(self) -> Ints:
        return np.array([*self._finished.state.starts.values(), self._finished.report.inputs.rows])

    def schema(self, manifest: pa.Schema) -> pa.Schema:
        """A column that has the name of one of the manifest's gets `source_` before it."""
        schema = manifest
        for name, column in zip(self._names, self.columns, strict=True):
            while folded(name) in map(folded, schema.names):
                name = f"source_{name}"
            schema = schema.append(pa.field(name, type_of(column)))
        return schema

    def find(self, name: str) -> Found:
        """Raises `InputError` if the corpus has none of the set's rows, and none of train's."""
        files, rows = (
            self._finished.under(f"manifest/{name}"),
            self._finished.report.sizes[name].rows,
        )
        if self._is_as_split:
            return Found([join for join in map(self._in_place, files) if join])
        found = self._found(files)
        if rows and found.gone_rows == rows:
            if name == "train":
                raise InputError(
                    f"The corpus has none of the ids of {self._finished.url}'s train set. If it "
                    "has moved, name it with --metadata."
                )
            self.find("train")
        if gone := found.gone_rows:
            message = f"{name}: {gone:,} of {rows:,} rows have left the corpus, and are left out"
            tell("gone_rows", message, logging.WARNING, split=name, rows=gone)
        return found

    def by_id(self, rows: Rows) -> Join:
        return self._join(rows, self._parts, None)

    def _join(self, rows: Rows, parts: list[Part], starts: dict[str, int] | None) -> Join:
        recipe = self.corpus.recipe
        return Join(rows, parts, starts, recipe.id, View(self.columns, recipe.where))

    def _in_place(self, file: Kept) -> Join | None:
        """For a file's rows where they were, unless one of their shards is gone or cut."""
        if is_hidden(file):
            return self.by_id(file)
        state, old, each = self._finished.state, self._old_starts, self.corpus.block_rows
        start, names = block_of(file) * state.block_rows, list(state.starts)
        starts, numbers = {}, set[int]()
        for n, first, end in overlaps(old, start, min(start + state.block_rows, old[-1])):
            if (at := self._starts.get(names[n])) is None:
                return None
            starts[names[n]] = at
            numbers.update(range((at + first) // each, (at + end - 1) // each + 1))
        return self._join(file, [self._parts[n] for n in sorted(numbers)], starts)

    def _found(self, files: Sequence[Kept]) -> Found:
        stage, joins = self._stages.new("find"), list(map(self._in_place, files))
        counts = stage.map("check", _gone_rows, [(join,) for join in joins])
        checked = list(zip(files, joins, counts, strict=True))
        kept = [join for _, join, gone in checked if join and gone is not None]
        gone_rows = sum(filter(None, counts))
        if not (others := [file for file, _, gone in checked if gone is None]):
            return Found(kept, gone_rows)
        moved, more = relocating.relocate(stage, others, self._parts, self._ids)
        starts = dict(
            zip((s.name for s in self.corpus.shards), self.corpus.starts.tolist(), strict=False)
        )
        for rows in moved:
            part = self._parts[rows.block]
            kept.append(
                self._join(rows, [part], {p.name: starts[p.name] for p in part.block.pieces})
            )
        return Found(kept, gone_rows + more, has_moved=True)

    @cached_property
    def _ids(self) -> Delivered:
        recipe, rows = self.corpus.recipe, self._finished.report.inputs.rows
        stage = self._stages.new("index")
        return relocating.index_ids(stage, self._parts, recipe.id, recipe.where, rows)


def _plain(types: str) -> str:
    """Writers differ in the size of their offsets, which no expression sees."""
    return types.replace("large_", "")


def _gone_rows(task: Task, join: Join | None) -> int | None:
    """How many of its rows a join leaves out, or None if it would look in the wrong places."""
    if join and join.starts is None:
        return int(np.sum(join.positions(join.rows.table()) < 0))
    return 0 if join and join.is_in_place() else None
