"""The stages of `calibrate`, from shards to its report."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from kinsplit.arrays import Ints, Records
from kinsplit.assignment import sizing
from kinsplit.assignment.rules import write_groups
from kinsplit.calibration import figures, graph, known
from kinsplit.calibration.figures import Surveyed, Whole
from kinsplit.calibration.graph import EDGE, Graph
from kinsplit.calibration.survey import ASKED, Ask, Scale, Survey, survey
from kinsplit.groups.forest import LINK
from kinsplit.groups.members import Grouped, Source
from kinsplit.groups.stage import group
from kinsplit.inspection_reports import CalibrationReport
from kinsplit.inspections import Calibration
from kinsplit.linking import Linker
from kinsplit.output import examples, overview
from kinsplit.output.figures import inspected
from kinsplit.output.files import Staged
from kinsplit.planning import Planned
from kinsplit.report import Notice, Report
from kinsplit.runtime import exchange
from kinsplit.runtime.digests import digest
from kinsplit.runtime.exchange import flatten
from kinsplit.runtime.tasks import Runner, Stage
from kinsplit.seal.stage import Coded
from kinsplit.search import encoding
from kinsplit.search.fit import fit

T = TypeVar("T")

#: The rows of the first, small sample, and those whose groups are followed.
_PILOT_ROWS, _SEEDS = 200, 1000
#: Following goes on for this many rounds, each of at most this many rows.
_ROUNDS, _ROUND_ROWS = 5, 2500
_MOST_NEIGHBOURS, _LEAST_GIANT = 100, 10
#: A pair costs as much as this many comparisons.
_PAIR_COST = 50


def thresholds(job: Calibration) -> list[float]:
    given = {job.min_threshold, job.threshold or 1}
    return sorted(given | {n / 100 for n in range(101) if n / 100 > min(given)})


def produce(
    runner: Runner, planned: Planned, plan: Report
) -> tuple[CalibrationReport, list[Staged]]:
    assert isinstance(planned.job, Calibration)
    return _Calibrator(runner, planned, planned.job).report(plan), []


@dataclass
class _Calibrator:
    runner: Runner
    planned: Planned
    job: Calibration

    def __post_init__(self) -> None:
        job, corpus, tuning = self.job, self.planned.corpus, self.planned.tuning
        self.key, self.linker = (
            digest(self.planned.claim.fingerprint, tuning),
            Linker(self.runner, self.planned),
        )
        files, _ = self.linker.rows
        steps, vectors, label = thresholds(job), self.linker.vectors(), corpus.recipe.label
        lowest = job.model_copy(update={"threshold": steps[0]})
        one_cell = replace(tuning, exact_rows=corpus.rows)
        fitted = self._run(
            "fit", fit, lowest, corpus.rows, list(zip(files, vectors, strict=True)), one_cell
        )
        self.key = digest(self.key, fitted)
        encoded = self._run("encode", encoding.encode, fitted, vectors)
        sources = [
            Source(block, own, bad_rows, False)
            for block, own, (_, bad_rows) in zip(corpus.blocks, files, encoded, strict=True)
        ]
        # Known pairs are what is measured here, so only keys tie rows beforehand.
        keyed = self._run("group", group, sources, self.linker.links, False)
        self.blocks = [
            (Grouped(source, url), Coded(own, codes))
            for source, url, own, (codes, _) in zip(
                sources, keyed.urls, vectors, encoded, strict=True
            )
        ]
        self.bad_rows = sum(exchange.count(bad_rows) for _, bad_rows in encoded)
        # In a small corpus, even one group of all the rows would be no giant.
        limit = min(
            sizing.group_limit(job, keyed.sizes),
            max(_LEAST_GIANT, (corpus.rows - self.bad_rows) // 5),
        )
        self.whole = Whole(steps, job.group_by, keyed.sizes, job.max_group_rows or limit)
        column = job.label_column if label and label.kind != "number" else None
        neighbours = min(_MOST_NEIGHBOURS, self.whole.most_rows)
        self.scale = Scale(fitted, steps, job.seed, column, len(job.group_by), neighbours)

    def _run(self, name: str, build: Callable[..., T], *arguments: Any) -> T:
        self.key = digest(self.key, name)
        return self.runner.run(name, self.key, build, *arguments)

    def report(self, plan: Report) -> CalibrationReport:
        job, corpus, whole = self.job, self.planned.corpus, self.whole
        surveys = self._surveys()
        surveyed = [self._surveyed(*own) for own in surveys]
        levels = {n: f for own in surveyed for n, f in figures.by_level(whole, own).items()}
        counts, is_sample = list[int](), False
        if listed := flatten(own.links for own in self.linker.known()):
            vectors = [coded.vectors for _, coded in self.blocks]
            counts, is_sample = self._run(
                "known", known.levels, self.scale, listed, vectors, corpus.block_rows
            )
        rows = figures.with_known(levels, counts, is_sample)
        level, reason = figures.suggestion(rows, whole.most_rows, 1 - self.bad_rows / corpus.rows)
        shown = len(rows) - 1 if level is None else level
        members, sizes = figures.groups_at(
            whole, [s for s in surveyed if s.level <= shown][-1], shown
        )
        links = examples.some_pairs([exchange.load(own.links, LINK) for _, own in surveys])
        blocks = [block for block, _ in self.blocks]
        described = examples.Rows.of(job, corpus, blocks, self.linker.rows[1], None)
        return CalibrationReport(
            **inspected(plan, self.linker.inputs),
            suggested_threshold=None if level is None else rows[level].threshold,
            reason=reason,
            compared_rows=exchange.count(surveys[-1][1].asked),
            max_group_rows=whole.most_rows,
            known_pairs=sum(counts) or None,
            thresholds=rows,
            warnings=[*self.linker.notices, *self._bad_vectors()],
            group_sizes=overview.group_sizes(sizes),
            examples=self._run("publish", examples.describe, described, links, members),
        )

    def _bad_vectors(self) -> list[Notice]:
        count = self.bad_rows
        message = f"{count:,} vectors are missing, zero or not finite, and pair with nothing."
        return [Notice(code="bad_embedding", message=message, remedy="Embed them again.")] * bool(
            count
        )

    def _survey(self, name: str, ask: Ask) -> tuple[Ask, Survey]:
        return ask, self._run(name, survey, self.scale, ask, self.blocks)

    def _surveys(self) -> list[tuple[Ask, Survey]]:
        """The main one last. A pilot covers the low thresholds whose pairs are too many for it."""
        rows, tuning = self.planned.corpus.rows, self.planned.tuning
        if rows * rows <= 2 * tuning.calibration_pairs and rows <= tuning.calibration_exact_rows:
            return [self._survey("compare", Ask(0, 1))]
        pilot = self._survey("pilot", Ask(0, min(0.5, _PILOT_ROWS / rows)))
        counts = np.array(pilot[1].counts)[:, 0]
        per_row = np.cumsum(counts[::-1])[::-1] / max(1, exchange.count(pilot[1].asked))
        # With every row compared, each pair is met once.
        options: list[tuple[float, float]] = [(1, rows / 2)] * (
            rows <= tuning.calibration_exact_rows
        )
        sampled = min(rows // 2, tuning.calibration_sample_rows)
        for share, queries in (*options, (sampled / rows, sampled)):
            most_pairs = tuning.calibration_pairs + queries * rows / _PAIR_COST
            if len(affordable := np.flatnonzero(queries * per_row <= most_pairs)):
                return [pilot, self._survey("compare", Ask(int(affordable[0]), share))][
                    not affordable[0] :
                ]
        return [pilot]

    def _surveyed(self, ask: Ask, own: Survey) -> Surveyed:
        edges, counts = (
            graph.strongest_forest([exchange.load(own.edges, EDGE)]),
            np.array(own.counts),
        )
        if ask.share == 1:
            return Surveyed(ask.level, counts, graph.graph_of(edges), None)
        asked = exchange.load(own.asked, ASKED)
        seeds = asked.take(np.argsort(asked["lot"])[:_SEEDS])
        return Surveyed(
            ask.level,
            counts,
            self._followed(ask, graph.graph_of(edges), asked, seeds),
            (asked, seeds),
        )

    def _followed(self, ask: Ask, found: Graph, asked: Records, seeds: Records) -> Graph:
        """A sample's own pairs show no chain, so the rows that it reaches are compared in turn."""
        most_rows, levels = self.whole.most_rows, len(self.scale.thresholds)
        seen = asked["group"][asked["rows"] == 1]
        for _ in range(_ROUNDS):
            nodes = found.frontier(seeds["group"], seen, levels, most_rows)
            nodes = nodes[np.cumsum(found.rows[nodes]) <= _ROUND_ROWS]
            if not len(nodes):
                break
            self.key = digest(self.key, found.nodes[nodes].tolist())
            more = self._run(
                "follow", _follow, self.scale, ask.level, found.nodes[nodes], self.blocks
            )
            seen = np.concatenate([seen, found.nodes[nodes]])
            found = graph.graph_of(
                graph.strongest_forest([found.edges, exchange.load(more.edges, EDGE)])
            )
        return found


def _follow(
    stage: Stage, scale: Scale, level: int, groups: Ints, blocks: list[tuple[Grouped, Coded]]
) -> Survey:
    return survey(stage, scale, Ask(level, groups=write_groups(stage, groups)), blocks)
