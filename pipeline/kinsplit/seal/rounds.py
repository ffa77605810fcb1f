"""Group, assign and seal, again and again, until every held-out group is a whole component."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from kinsplit.assignment import outlook, sizing
from kinsplit.assignment.outlook import Outlook
from kinsplit.assignment.rules import Assignment, Pick
from kinsplit.assignment.stage import Continued, Earlier, assign
from kinsplit.groups import cutting, merge
from kinsplit.groups.members import Grouped, Source
from kinsplit.groups.stage import Grouping, group
from kinsplit.job import Job
from kinsplit.runtime import exchange
from kinsplit.runtime.digests import digest
from kinsplit.runtime.exchange import Parcel, flatten
from kinsplit.runtime.tasks import Runner
from kinsplit.seal import cost, neighbours
from kinsplit.seal.deleted import Deleted, screen
from kinsplit.seal.stage import Coded, Round, Terms, seal
from kinsplit.search.fit import Fit
from kinsplit.tuning import Tuning

T = TypeVar("T")
#: Raises if the first assignment cannot become a split that the job accepts. There is an outlook
#: only where a seal is still to pay for.
Vet = Callable[[list[Grouped], Assignment, Outlook | None], None]


@dataclass(frozen=True)
class Linked:
    """The corpus after the search, and a digest of all that went into it."""

    key: str
    sources: list[Source]
    links: list[Parcel]
    coded: Sequence[Coded]
    fit: Fit | None
    #: The links of `--pairs`, which are among the others too.
    known: list[Parcel]
    deleted: Deleted


@dataclass(frozen=True)
class Sealed:
    blocks: list[Grouped]
    grouping: Grouping
    assignment: Assignment
    rounds: list[Round]
    #: The share of held-out rows that were compared with the corpus.
    share: float
    #: Links besides the forest's, whose ends must be in one group too.
    others: list[Parcel]
    #: The share of the folds' rows that were compared with the corpus.
    fold_share: float
    #: How many of the giants that were cut had each number of rows.
    cut_giants: dict[int, int]
    #: Whether the held-out rows were compared with the codes of deleted training rows, if any.
    is_screened: bool

    @property
    def suspect_rows(self) -> int:
        return sum(exchange.count(block.source.suspect_rows) for block in self.blocks)

    def rows_of(self, block: int) -> list[Parcel]:
        return [parcel for done in self.rounds for parcel in done.sealed[block]]


def split(
    runner: Runner, job: Job, tuning: Tuning, linked: Linked, continued: Continued, vet: Vet
) -> Sealed:
    """Each round seals rows that none did before or joins groups, so the rounds end.

    The last one finds no pair that leaves a group. Every row of a held-out group has then been
    compared with every row, in that round or an earlier one, and all its pairs are in its group.
    """
    return _Rounds(runner, job, tuning, linked, continued, vet).run()


@dataclass
class _Rounds:
    runner: Runner
    job: Job
    tuning: Tuning
    linked: Linked
    continued: Continued
    vet: Vet
    share: float = 1.0
    rounds: list[Round] = field(default_factory=list)
    #: Pairs that tie rows even within a giant.
    ties: list[Parcel] = field(default_factory=list)
    #: What the next screen may spend on rows that are not held out yet.
    comparisons_ahead: int = 0

    def __post_init__(self) -> None:
        self.key, self.rows = self.linked.key, self.linked.sources[-1].block.stop
        self.sources = self.linked.sources
        # The first groups outlive a change of sizes or seed.
        arguments = (self.linked.sources, self.linked.links, self.job.undated == "train")
        self.whole = self.runner.run("group", self.key, group, *arguments)
        self.is_cut = self.job.giant_groups == "cut"
        if self.is_cut and not self.job.max_group_rows:
            # The limit is that of the pieces, or a few giants would raise it to their own size.
            # It then stays, so that a row which is cut stays cut.
            links = self._cut(self.linked.links, 0).links
            limit = sizing.group_limit(self.job, self._group(self.linked.sources, links).sizes)
            self.job = self.job.model_copy(update={"max_group_rows": limit})

    def _run(self, name: str, build: Callable[..., T], *arguments: Any) -> T:
        self.key = digest(self.key, self.job.answer_settings(), name)
        return self.runner.run(name, self.key, build, *arguments)

    def _group(self, sources: list[Source], links: list[Parcel]) -> Grouping:
        return self._run("group", group, sources, links, self.job.undated == "train")

    def _cut(self, links: list[Parcel], most_rows: int) -> cutting.Pieces:
        block_rows = self.linked.sources[0].block.stop
        return self._run("group", cutting.cut, self.whole, links, most_rows, block_rows)

    def _grouped(self) -> tuple[list[Grouped], Grouping, list[Parcel]]:
        """The blocks, their groups or pieces, and the links that those must respect."""
        sources, grouping = self.sources, self.whole
        missed = flatten(done.missed for done in self.rounds)
        others = self.linked.known + missed
        if self.is_cut:
            pieces = self._cut(self.linked.links + missed, self.job.max_group_rows or 0)
            sources = [s._replace(cut_url=url) for s, url in zip(sources, pieces.urls, strict=True)]
            grouping, others = self._group(sources, pieces.links + self.ties), pieces.links
        return list(map(Grouped, sources, grouping.urls)), grouping, others

    def run(self) -> Sealed:
        earlier, (blocks, grouping, others) = Earlier(), self._grouped()
        fold_share = cost.fold_share(self.job, self.rows, self.tuning.seal_sample_rows)
        while True:
            arguments = (self.job, self.tuning, blocks, grouping, earlier, self.continued)
            assignment = self._run("assign", assign, *arguments)
            held_out = sum(pick.rows for pick in assignment.picks)
            deleted_rows = exchange.count(self.linked.deleted.codes)
            is_screened = not cost.skips_screen(self.job, held_out, deleted_rows)
            if is_screened and deleted_rows:
                if not (clear := self._screened(blocks, assignment)):
                    earlier, (blocks, grouping, others) = Earlier(assignment.picks), self._grouped()
                    continue
                blocks = clear
            facts = (others, fold_share, self._giants(), is_screened)
            result = Sealed(blocks, grouping, assignment, self.rounds, 1, *facts)
            if self.linked.fit is None or self.job.threshold is None:
                self.vet(blocks, assignment, None)
                return result
            done = [result.rows_of(block) for block in range(len(blocks))]
            self._look_ahead(blocks, assignment, done)
            spared = grouping.largest if fold_share == 1 else None
            terms = Terms(self.linked.fit, self.job.threshold, self.share, fold_share, spared)
            coded = list(zip(blocks, self.linked.coded, strict=True))
            self.rounds.append(self._run("seal", seal, terms, assignment, coded, done))
            if self.rounds[-1].missed:
                self._join(self.rounds[-1])
            elif not (self.is_cut and assignment.picks):
                return replace(result, share=self.share)
            elif near := self._beside(blocks, terms, assignment, assignment.picks[earlier.settled]):
                # Validation is drawn again, from what the test set's neighbours leave.
                blocks, earlier = near, Earlier(assignment.picks, earlier.settled + 1)
                if earlier.settled == len(assignment.picks):
                    return replace(result, blocks=blocks, share=self.share)
                continue
            earlier, (blocks, grouping, others) = Earlier(assignment.picks), self._grouped()

    def _screened(self, blocks: list[Grouped], assignment: Assignment) -> list[Grouped] | None:
        """The blocks with the held-out rows clear, unless suspects make the sets be drawn again.

        Each such round looks further ahead, so they are few even if most new rows are suspects.
        """
        deleted, fit, threshold = self.linked.deleted, self.linked.fit, self.job.threshold
        assert fit
        assert threshold
        share = self.comparisons_ahead / (self.rows * exchange.count(deleted.codes))
        coded = list(zip(blocks, self.linked.coded, strict=True))
        terms = Terms(fit, threshold, 1)
        found = self._run("screen", screen, deleted, terms, assignment, coded, share)
        self.sources = list(map(found.applied, self.sources))
        if not any(found.suspects):
            return [Grouped(found.applied(source), url) for source, url in blocks]
        self.comparisons_ahead = 4 * self.comparisons_ahead or self.tuning.screen_comparisons
        self.whole = self._group(self.sources, self.whole.forest)
        return None

    def _giants(self) -> dict[int, int]:
        limit = self.job.max_group_rows or 0
        return {size: n for size, n in self.whole.sizes.items() if self.is_cut and size > limit}

    def _look_ahead(
        self, blocks: list[Grouped], assignment: Assignment, sealed: list[list[Parcel]]
    ) -> None:
        """Refuse now what a round would be wasted on. The first call also sets the `share`."""
        if self.rounds and not cost.may_be_refused(self.job, self.rows):
            return
        ahead = self._run("outlook", outlook.survey, blocks, assignment, sealed)
        if not self.rounds:
            self.vet(blocks, assignment, ahead)
            held_out = sum(pick.rows for pick in assignment.picks)
            most = self.tuning.seal_sample_rows
            self.share = cost.held_out_share(self.job, held_out, ahead.unsealed_rows, most)
        cost.check(self.job, ahead.unsealed_rows, self.rows)

    def _join(self, done: Round) -> None:
        # With pieces, the bridges name other groups than the whole ones.
        if merge.fits(self.runner.budget, done.bridges) and not self.is_cut:
            self.whole = self._run("group", merge.merge, self.whole, done.bridges)
        else:
            self.whole = self._group(self.sources, self.whole.forest + done.missed)

    def _beside(
        self, blocks: list[Grouped], terms: Terms, assignment: Assignment, pick: Pick
    ) -> list[Grouped] | None:
        """The blocks with the set's neighbours marked, unless pieces must be tied first."""
        coded = list(zip(blocks, self.linked.coded, strict=True))
        found = self._run("seal", neighbours.find, terms, assignment, pick.split, coded)
        if found.ties:
            self.ties += found.ties
            return None
        return [
            Grouped(source._replace(near_rows=[*source.near_rows, (pick.split, rows)]), url)
            for (source, url), rows in zip(blocks, found.rows, strict=True)
        ]
