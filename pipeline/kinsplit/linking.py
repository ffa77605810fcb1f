"""The stages that lead from shards to links, and what each depends on."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from kinsplit.errors import InputError
from kinsplit.groups import row_order
from kinsplit.groups.keys import Keyed, link_keys
from kinsplit.groups.known import Known, link_known
from kinsplit.groups.lookup import Naming
from kinsplit.groups.members import Source
from kinsplit.incremental import fits, key_names, ties
from kinsplit.incremental.recall import Recalled, recall
from kinsplit.incremental.remember import Chain, Searched
from kinsplit.incremental.ties import Tied
from kinsplit.output import input_notices
from kinsplit.planning import Planned
from kinsplit.reading import sides, unpacking, vectors
from kinsplit.reading.columns import METADATA, Column, Stored
from kinsplit.reading.keys import Alias
from kinsplit.reading.row_files import RowFiles
from kinsplit.reading.rows import read_rows
from kinsplit.reading.sides import Joined
from kinsplit.reading.unpacking import Unpacked
from kinsplit.reading.vectors import Vectors
from kinsplit.references import finding
from kinsplit.references.listing import Compared
from kinsplit.report import KnownPairs, Notice, SideTable
from kinsplit.runtime import exchange
from kinsplit.runtime.digests import digest
from kinsplit.runtime.exchange import Parcel, flatten
from kinsplit.runtime.tasks import Runner
from kinsplit.seal.deleted import Deleted
from kinsplit.seal.rounds import Linked
from kinsplit.seal.stage import Coded, Terms
from kinsplit.search import near
from kinsplit.search.fit import Fit, fit
from kinsplit.search.stage import Found, search

#: Past either of these, a continued split fits new cells and searches all rows again.
_MOST_FRESH_SHARE, _MOST_GROWTH = 0.25, 2


class Gathered(NamedTuple):
    """All that is known before the groups are made."""

    linked: Linked
    chain: Chain
    recalled: Recalled | None
    references: list[Compared]
    #: For each block, its files from the side tables.
    joined: list[list[str]]
    #: The links that the search found.
    searched: list[Parcel]
    #: For the report.
    inputs: dict[str, Any]
    notices: list[Notice]


def _is_plain(column: Column | None) -> bool:
    """Whether no expression and no side table has a part in the column."""
    return column is None or (isinstance(column, Stored) and column.table == METADATA)


@dataclass
class Linker:
    """Each of its stages runs when it is first needed."""

    runner: Runner
    planned: Planned
    #: A digest of what all stages so far depend on.
    key: str = ""
    inputs: dict[str, Any] = field(default_factory=dict)
    notices: list[Notice] = field(default_factory=list)
    links: list[Parcel] = field(default_factory=list)

    def __post_init__(self) -> None:
        job, self.corpus, self.listing = (
            self.planned.job,
            self.planned.corpus,
            self.planned.claim.listing,
        )
        self.job, tuning, listing = job, self.planned.tuning, self.listing
        shards = digest(
            listing.metadata, listing.embeddings, tuning, job.encoding, self.corpus.rows
        )
        made = digest(listing.joins, job.join_on, job.derive, job.where, job.missing, job.time_zone)
        self.key = digest(shards, made, job.id, job.positional_ids, job.label, job.class_columns)
        self.key = digest(self.key, job.time, job.time_format, job.group_by, job.exact_keys)
        self.naming, self.aliases = Naming(job.group_by), list[Alias]()
        if previous := self.planned.previous:
            form = self.corpus.recipe.key_form
            self.naming, self.aliases = key_names.aliases(job, previous, form)
        self.key = digest(self.key, self.aliases, job.keep_na_labels, job.trust_times)
        self.key = digest(self.key, job.label_type, job.conditions, job.more_columns)
        # The search outlives a change of keys, labels, times or filter.
        column = self.corpus.embeddings and self.corpus.embeddings.column
        is_plain = _is_plain(self.corpus.recipe.id) and _is_plain(column)
        names = (job.id, job.positional_ids, job.embedding_column, job.embedding_id)
        self.embedded = digest(shards, names, None if is_plain else made)

    def link(self) -> Gathered:
        job, corpus, run = self.job, self.corpus, self.runner.run
        files, joined = self.rows
        known, blocks = self.known(), self.vectors()
        ends: list[list[Parcel]] = [[] for _ in files]
        if blocks and (listed := flatten(own.ends for own in known)):
            ends = run("pairs", (self.key, "ends"), ties.known_by_block, listed, corpus.blocks)
        tied = [
            Tied(block, own, job.group_by, known_ends, [])
            for block, own, known_ends in zip(corpus.blocks, files, ends, strict=True)
        ]

        recalled, previous = None, self.planned.previous
        if previous:
            if blocks:
                tied = _with_digests(
                    tied, run("digests", self.embedded, ties.digest_vectors, blocks)
                )
            searched = (self.embedded, job.threshold, job.search_recall)
            self.key = digest(self.key, searched, self.listing.of("--previous"), job.roll_forward)
            self.key = digest(self.key, previous.keeps_folds(job), self.naming, previous.private)
            dangling = flatten(own.dangling for own in known)
            recalled = run("history", self.key, recall, job, previous, tied, dangling, self.naming)
            self.links += recalled.links

        sources = [
            Source(
                block, own, [], bool(job.time), past_url=recalled and recalled.urls[block.number]
            )
            for block, own in zip(corpus.blocks, files, strict=True)
        ]
        fitted, coded, search_done = None, [], None
        if blocks:
            fitted, fitted_rows, found = self._search(files, blocks, recalled)
            cells, codes = [own.cells for own in found.blocks], [own.codes for own in found.blocks]
            search_done = Searched(fitted, fitted_rows, cells, codes)
            self.links += found.links
            coded = [Coded(own, done.codes) for own, done in zip(blocks, found.blocks, strict=True)]
            sources = [
                s._replace(bad_rows=e.bad_rows) for s, e in zip(sources, found.blocks, strict=True)
            ]
            if not tied[0].vectors:
                tied = _with_digests(tied, [own.identities for own in found.blocks])
        references = self._references(sources, coded, fitted)
        sources = [
            own._replace(matched_rows=flatten(r.matched.rows[n] for r in references))
            for n, own in enumerate(sources)
        ]
        key, listed = digest(self.key, job.undated), flatten(own.links for own in known)
        absent, deleted = (recalled.absent, recalled.deleted) if recalled else ([], Deleted())
        return Gathered(
            Linked(key, sources, self.links, coded, fitted, listed, deleted),
            Chain(previous, tied, absent, search_done, deleted),
            recalled,
            references,
            joined,
            found.links if blocks else [],
            self.inputs,
            self.notices,
        )

    @cached_property
    def rows(self) -> tuple[list[RowFiles], list[list[str]]]:
        """Each block's rows, and its files from the side tables."""
        job, corpus, key, run = self.job, self.corpus, self.key, self.runner.run
        joins: list[Joined] = []
        for url in job.join:
            joins.append(run("join", (key, url), sides.join, corpus, f"--join {url}", joins))
        self.inputs["joins"] = [
            SideTable(
                table=url,
                rows=side.rows,
                matched_rows=own.matched_rows,
                unused_rows=own.unused_rows,
            )
            for url, side, own in zip(job.join, corpus.sides, joins, strict=True)
        ]
        joined = sides.files_by_block(corpus, joins)
        read = run("rows", key, read_rows, job, corpus, joined, self.aliases)
        self.inputs |= {
            "na_labels": read.na_labels,
            "wrong_times": read.doubts.undated_rows,
            "multi_hot": [job.class_columns[number] for number in read.multi_hot],
        }
        keyed = Keyed()
        if job.group_by:
            keyed = run("keys", key, link_keys, read.blocks, corpus.rows)
        self.links += keyed.links
        self.notices += run(
            "examples", key, input_notices.about_rows, job, corpus, joins, read, keyed
        )
        return read.blocks, joined

    def known(self) -> list[Known]:
        files, _ = self.rows
        job, found, counts = self.job, [], []
        for number, pairs in enumerate(self.planned.others.pairs):
            self.key = digest(self.key, self.listing.others[pairs.what], job.pair_columns)
            key = len(job.group_by) + number
            found.append(
                own := self.runner.run(
                    "pairs", self.key, link_known, pairs, key, self.corpus, files
                )
            )
            self.links += own.links
            counts.append(
                KnownPairs(
                    table=job.pairs[number],
                    rows=pairs.table.rows,
                    ties=exchange.count(own.links),
                    unknown_ids=own.unknown_ids,
                )
            )
            self.notices += input_notices.about_pairs(counts[-1], own.example)
        self.inputs["pairs"] = counts
        return found

    def vectors(self) -> list[Vectors]:
        if not (embeddings := self.corpus.embeddings):
            return []
        unpacked = Unpacked(embeddings.matrices)
        if unpacking.is_needed(embeddings):
            unpacked = self.runner.run(
                "vectors", self.embedded, unpacking.unpack, self.corpus, self.rows[1]
            )
        self.inputs["unused_vectors"] = unpacked.unused_vectors
        blocks = vectors.by_block(self.corpus, embeddings, unpacked.matrices)
        if embeddings.matrices:
            arguments = (self.corpus, self.rows[0], blocks)
            order = self.runner.run(
                "pairing", (self.key, self.embedded), row_order.check, *arguments
            )
            if not self.job.trust_row_order:
                row_order.refuse_disagreement(self.corpus, order)
            self.inputs["row_order"] = order
        return blocks

    def _search(
        self, files: list[RowFiles], blocks: list[Vectors], recalled: Recalled | None
    ) -> tuple[Fit, int, Found]:
        """The fit, the rows that it was made for, and what the search found."""
        job, rows, run, previous = (
            self.job,
            self.corpus.rows,
            self.runner.run,
            self.planned.previous,
        )
        route_from = list(zip(self.corpus.blocks, blocks, strict=True))
        fitted_rows = previous.state.proof.fitted_rows if previous and previous.state.proof else 0
        is_few = recalled and recalled.fresh_rows <= _MOST_FRESH_SHARE * rows
        if previous and recalled and is_few and rows <= _MOST_GROWTH * fitted_rows:
            fitted = run("fit", self.key, fits.restore, previous)
            # Without a sketch, the codes rule nothing out.
            if fitted.search_sketch:
                self.key = digest(self.key, fitted)
                cells = [
                    (*own, url) for own, url in zip(route_from, recalled.cell_urls, strict=True)
                ]
                encoded, only = run("near", self.key, near.narrow, fitted, job.threshold, cells)
                found = run("search", self.key, search, fitted, job.threshold, route_from, only)
                return fitted, fitted_rows, Found(found.links, encoded)
        searched = digest(self.embedded, job.threshold, job.search_recall)
        sample_from = list(zip(files, blocks, strict=True))
        fitted = run("fit", searched, fit, job, rows, sample_from, self.planned.tuning)
        # Codes belong to one fit, which another processor might not repeat to the last bit.
        searched = digest(searched, fitted)
        self.key = digest(self.key, searched)
        return fitted, rows, run("search", searched, search, fitted, job.threshold, route_from)

    def _references(
        self, sources: list[Source], coded: list[Coded], fitted: Fit | None
    ) -> list[Compared]:
        job, others, run, found = self.job, self.planned.others, self.runner.run, []
        for own in others.vectors:
            assert fitted
            self.key = digest(self.key, own.what, self.listing.others[own.what])
            terms, blocks = (
                Terms(fitted, job.threshold or 1, 1),
                list(zip(sources, coded, strict=True)),
            )
            matched = run("references", self.key, finding.by_vectors, own, terms, blocks)
            found.append(Compared(own.what, own.table, matched))
        for what, table, keys in others.tables:
            self.key = digest(self.key, what, self.listing.others[what])
            arguments = (table, keys, self.corpus.recipe.key_form, Naming(job.group_by), sources)
            matched = run("references", self.key, finding.by_values, *arguments)
            if not matched.keys:
                raise InputError(f"{what} has no value of any key, so nothing would be kept out.")
            found.append(Compared(what, table, matched))
        return found


def _with_digests(blocks: list[Tied], digests: list[list[Parcel]]) -> list[Tied]:
    return [block._replace(vectors=own) for block, own in zip(blocks, digests, strict=True)]
