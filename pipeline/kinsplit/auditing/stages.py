"""The stages of `audit`, from shards to its report."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from kinsplit.assignment.rules import EXCLUDED, SPLITS, TRAIN
from kinsplit.auditing import figures, given, judging, listing, repair
from kinsplit.auditing.comparing import Compared, Scrutiny, compare, count_unsealed
from kinsplit.groups import merge
from kinsplit.groups.members import Grouped
from kinsplit.groups.stage import Grouping, group
from kinsplit.inspection_reports import AuditReport, Disagreements
from kinsplit.inspections import Audit
from kinsplit.linking import Linker
from kinsplit.output import examples, overview
from kinsplit.output.figures import inspected
from kinsplit.output.files import Staged
from kinsplit.planning import Planned
from kinsplit.report import Report
from kinsplit.runtime import exchange
from kinsplit.runtime.digests import digest
from kinsplit.runtime.exchange import Parcel, flatten
from kinsplit.runtime.tasks import Runner, Stage, Task
from kinsplit.seal import cost
from kinsplit.seal.rounds import Linked
from kinsplit.seal.stage import Coded, Terms
from kinsplit.search.stage import search

T = TypeVar("T")


def produce(
    runner: Runner, planned: Planned, plan: Report, *, is_kept: bool, origin: Report | None
) -> tuple[AuditReport, list[Staged]]:
    """The leaking rows are listed only if the output `is_kept`.

    `origin` is the report of the kinsplit output that is audited, if one is.
    """
    assert isinstance(planned.job, Audit)
    return _Auditor(runner, planned, planned.job, origin).report(plan, is_kept)


@dataclass
class _Auditor:
    runner: Runner
    planned: Planned
    job: Audit
    origin: Report | None
    key: str = ""
    rounds: list[Compared] = field(default_factory=list)

    def _run(self, name: str, build: Callable[..., T], *arguments: Any) -> T:
        self.key = digest(self.key, name)
        return self.runner.run(name, self.key, build, *arguments)

    def report(self, plan: Report, is_kept: bool) -> tuple[AuditReport, list[Staged]]:
        job, planned, corpus = self.job, self.planned, self.planned.corpus
        linker, self.key = (
            Linker(self.runner, planned),
            digest(planned.claim.fingerprint, planned.tuning),
        )
        sets = self._run("splits", given.read_splits, job, planned.headers, corpus, *linker.rows)
        held_out = sets.rows["validation"] + sets.rows["test"]
        cost.check(job, held_out, corpus.rows)
        gathered = linker.link()
        linked, self.key = gathered.linked, digest(self.key, gathered.linked.key)
        sources = [
            s._replace(past_url=url) for s, url in zip(linked.sources, sets.urls, strict=True)
        ]
        grouping = self._run("group", group, sources, linked.links, False)
        blocks = list(map(Grouped, sources, grouping.urls))
        scrutiny, links, is_sample = self._scrutiny(linked, held_out), linked.known, False
        if scrutiny:
            blocks, grouping = self._sealed(scrutiny, blocks, linked.coded, grouping)
            is_sample = scrutiny.terms.share < 1
            coded = list(zip(blocks, linked.coded, strict=True))
            # With a sample, the search's pairs stand in for those of the other held-out rows.
            links = links + self._run("twins", _twins, scrutiny.terms, coded)
            links += gathered.searched * is_sample
        ties = flatten(own.ties for own in self.rounds)
        judged = self._run("judge", judging.judge, job, corpus, sets, blocks, scrutiny, ties, links)

        leaks, mended = figures.leaks(job, sets, judged, is_sample), None
        if passed := figures.is_within(job, leaks):
            figures.refuse_unchecked(job, sets, judged)

        self.key, files = digest(self.key, planned.claim.token), []
        if is_kept:
            files = self._run(
                "publish", listing.write, job.output, job.link_names, blocks, judged.leaks
            )
        rows = examples.Rows.of(job, corpus, blocks, gathered.joined, given.placed)
        seen = self._run("publish", overview.survey, rows, judged.pairs, sets.times)
        if is_kept and any(own.rows for own in leaks.values()):
            mended = repair.repair(job, planned, sets, judged, self.origin)
        labels = Disagreements(
            pairs=sum(own.labelled_pairs for own in self.rounds),
            disagreeing=sum(own.disagreeing_pairs for own in self.rounds),
        )
        common = inspected(plan, gathered.inputs)
        report = AuditReport(
            **common,
            passed=passed,
            coverage=judged.coverage,
            unknown_ids=dict(zip(SPLITS, sets.unknown_ids, strict=False)),
            verdict=figures.verdict(job, common["inputs"], sets, judged, leaks, self.origin),
            seal="sample" if is_sample else "exact" if scrutiny else "none",
            leaks=leaks,
            sizes=figures.sizes(job, sets, judged),
            duplicates={name: judged.counts[f"{name} duplicates"] for name in SPLITS[:EXCLUDED]},
            balance=judged.balance,
            labels=labels if scrutiny and scrutiny.label_column is not None else None,
            repair=mended.command if mended else None,
            repair_keeps_sets=mended.keeps_sets if mended else None,
            warnings=[
                *gathered.notices,
                *figures.notices(job, sets, judged),
                *figures.about_origin(job, self.origin),
            ],
            group_sizes=overview.group_sizes(grouping.sizes),
            timeline=seen.timeline,
            examples=seen.examples,
        )
        return report, files

    def _scrutiny(self, linked: Linked, held_out_rows: int) -> Scrutiny | None:
        job, label = self.job, self.planned.corpus.recipe.label
        if linked.fit is None or job.threshold is None:
            return None
        most = self.planned.tuning.seal_sample_rows if job.seal == "sample" else held_out_rows
        terms = Terms(linked.fit, job.threshold, min(1, most / held_out_rows))
        return Scrutiny(
            terms, job.seed, job.label_column if label and label.kind != "number" else None
        )

    def _sealed(
        self, scrutiny: Scrutiny, blocks: list[Grouped], coded: Sequence[Coded], grouping: Grouping
    ) -> tuple[list[Grouped], Grouping]:
        """Seal until no pair leaves a group that has a held-out row and has not reached train."""
        sources, sealed = [block.source for block in blocks], [list[Parcel]() for _ in blocks]
        while True:
            if cost.may_be_refused(self.job, rows := self.planned.corpus.rows):
                cost.check(self.job, self._run("outlook", count_unsealed, blocks, sealed), rows)
            own = list(zip(blocks, coded, strict=True))
            sealed, found = self._run("seal", compare, scrutiny, own, sealed)
            self.rounds.append(found)
            if not found.missed:
                return blocks, grouping
            if merge.fits(self.runner.budget, found.bridges):
                grouping = self._run("group", merge.merge, grouping, found.bridges)
            else:
                grouping = self._run("group", group, sources, grouping.forest + found.missed, False)
            blocks = list(map(Grouped, sources, grouping.urls))


def _twins(stage: Stage, terms: Terms, blocks: Sequence[tuple[Grouped, Coded]]) -> list[Parcel]:
    """Pairs that the seal does not see: a link for each train row that pairs with another.

    The first search's links may run through another set instead.
    """
    only = stage.map("choose", _tied_in_train, [(block,) for block, _ in blocks])
    own = [(block.source.block, coded.vectors) for block, coded in blocks]
    return search(stage, terms.fit, terms.threshold, own, only).links if any(only) else []


def _tied_in_train(task: Task, block: Grouped) -> list[Parcel]:
    rows = block.load()
    is_tied = (given.splits_of(rows) == TRAIN) & (rows.group_rows > 1)
    return exchange.put(task.url("rows"), np.flatnonzero(is_tied))
