"""The publish stage: stage the manifests and links, read them back and check them."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from kinsplit.assignment.rules import EXCLUDED, SPLITS
from kinsplit.groups.forest import LINK
from kinsplit.job import Job
from kinsplit.output import (
    check_rows,
    check_ties,
    coverage,
    hidden,
    links,
    manifest,
    tallies,
    weights,
)
from kinsplit.output.check_rows import Proof
from kinsplit.output.check_ties import Ties, require
from kinsplit.output.files import Staged
from kinsplit.output.manifest import Private
from kinsplit.reading.corpus import Corpus
from kinsplit.report import Balance, Coverage
from kinsplit.runtime import exchange, scratch
from kinsplit.runtime.exchange import Delivered, flatten
from kinsplit.runtime.tasks import Stage
from kinsplit.seal.rounds import Sealed


class Published(NamedTuple):
    """The checked files, and figures that were counted from them."""

    files: list[Staged]
    #: Rows by split, reason and fold.
    rows: dict[str, int]
    train_only: dict[str, int]
    groups: dict[str, int]
    squares: dict[str, float]
    times: dict[str, tuple[int, int]]
    never_held_out: int
    late_rows: int
    bad_positions: list[int]
    balance: dict[str, Balance]
    coverage: dict[str, Coverage]
    #: What goes to the vault, and how many rows it hides.
    private: list[Private]
    hidden_rows: int


def publish(stage: Stage, job: Job, corpus: Corpus, sealed: Sealed, output: str) -> Published:
    """Raises `BrokenPromiseError` unless the manifests, as read back, keep the promises."""
    blocks, assignment = sealed.blocks, sealed.assignment
    extras = manifest.Extras(bool(job.train_only), bool(job.vault), _weighing(stage, job, sealed))
    writes = [(block, assignment, extras, output) for block in blocks]
    manifests, aside = zip(*stage.map("write", manifest.write_block, writes), strict=True)

    key_values = sum(exchange.count(block.source.files.keys) for block in blocks)
    ties = check_ties.plan(stage.budget, corpus.rows, key_values, corpus.block_rows)
    first_ends = _links_by_first_row(stage, sealed, ties)
    jobs = [
        (
            job,
            manifests[n],
            Proof(block, sealed.rows_of(n), first_ends[n], aside[n], sealed.is_screened),
            assignment,
            ties,
        )
        for n, block in enumerate(blocks)
    ]
    checked = stage.map("check-rows", check_rows.check_block, jobs)
    times = time_ranges([own.times for own in checked])
    folds = [check_rows.fold_name(n) for n in range(job.folds or 0)]
    check_rows.check_time(times, SPLITS[:EXCLUDED], assignment.gap)
    check_rows.check_time(times, folds, assignment.gap)

    by_value = ties.values.deliver(stage, "values", flatten(c.sent.values for c in checked))
    stage.map("check-keys", check_ties.check_values, [(own,) for own in by_value if own])
    by_group = ties.groups.deliver(stage, "groups", flatten(c.sent.groups for c in checked))
    is_sealed = job.has_vectors and sealed.share == 1
    group_jobs = [(parcels, is_sealed, bool(job.vault)) for parcels in by_group]
    sums = stage.map("check-groups", check_ties.check_groups, group_jobs)
    unsealed = sum(own.unsealed for own in sums)
    require(unsealed <= 1 or sealed.fold_share < 1, "groups in the folds were not sealed")

    second_ends = ties.links.deliver(stage, "second", flatten(c.sent.links for c in checked))
    shards_url = links.write_shards(stage.url("shards"), corpus)
    link_jobs = [
        (block, own, done.sent, shards_url, job.link_names, output)
        for block, own, done in zip(corpus.blocks, second_ends, checked, strict=True)
    ]
    link_files, hidden_links, counts = zip(
        *stage.map("links", links.write_block, link_jobs), strict=True
    )
    require(
        sum(counts) + sum(own.total for own in sums) == corpus.rows,
        "the links are not a spanning forest of the groups",
    )

    parts = flatten(aside)
    rows, train_only = Counter[str](), Counter[str]()
    for own in checked:
        rows.update(own.rows)
        train_only.update(own.train_only)
    return Published(
        files=flatten(
            [*manifests, *link_files, hidden.publish(stage, output, parts, corpus.block_rows)]
        ),
        rows=dict(rows),
        train_only=dict(+train_only),
        groups=dict(zip(SPLITS, np.sum([s.groups for s in sums], axis=0).tolist(), strict=True)),
        squares=dict(zip(SPLITS, np.sum([s.squares for s in sums], axis=0).tolist(), strict=True)),
        times=times,
        never_held_out=sum(own.never_held_out for own in checked),
        late_rows=sum(own.late_rows for own in checked),
        bad_positions=flatten(own.bad_positions for own in checked)[:5],
        balance=tallies.balances(stage, job, corpus, [own.tally_url for own in checked]),
        coverage=coverage.by_set([own.coverage for own in checked]),
        private=parts + flatten(hidden_links),
        hidden_rows=sum(part.rows for part in parts),
    )


def _weighing(stage: Stage, job: Job, sealed: Sealed) -> tuple[int, str] | None:
    if not job.min_per_class:
        return None
    column = job.label_column
    jobs = [(block, sealed.assignment, column) for block in sealed.blocks]
    classes = stage.fold("weights", weights.count, jobs, weights.combine)
    scratch.write_array(url := stage.url("classes"), classes)
    return column, url


def _links_by_first_row(stage: Stage, sealed: Sealed, ties: Ties) -> Delivered:
    most = stage.budget.task_bytes // (2 * LINK.itemsize)
    jobs = [
        (batch, in_forest, ties)
        for parcels, in_forest in ((sealed.grouping.forest, True), (sealed.others, False))
        for batch in exchange.batches(parcels, most)
    ]
    return ties.links.deliver(
        stage, "first", flatten(stage.map("sort", check_ties.send_links, jobs))
    )


def time_ranges(blocks: list[dict[str, tuple[int, int]]]) -> dict[str, tuple[int, int]]:
    names = {name: None for own in blocks for name in own}
    times = {name: flatten(own.get(name, ()) for own in blocks) for name in names}
    return {name: (min(own), max(own)) for name, own in times.items()}
