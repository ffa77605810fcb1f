"""The rows of giants that pair with a set's pieces, found exactly, as in the seal."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kinsplit.arrays import INDEX, records
from kinsplit.assignment.rules import Assignment
from kinsplit.groups import forest
from kinsplit.groups.members import Grouped
from kinsplit.runtime import exchange
from kinsplit.runtime.exchange import Parcel, flatten
from kinsplit.runtime.tasks import Stage, Task
from kinsplit.seal import stage as seal
from kinsplit.seal.stage import Coded, Terms


class Neighbours(NamedTuple):
    #: For each block, as `INDEX`. The pieces' own rows are among them.
    rows: list[list[Parcel]]
    #: Links to rows that cannot be excluded: an earlier run had them in an earlier split, or they
    #: keep a rare class in train.
    ties: list[Parcel]


def find(
    stage: Stage,
    terms: Terms,
    assignment: Assignment,
    split: int,
    blocks: Sequence[tuple[Grouped, Coded]],
) -> Neighbours:
    query = seal.query_dtype(blocks[0][1].vectors, terms.fit)
    queries = flatten(
        stage.map("select", _select, [(*b, assignment, split, terms) for b in blocks])
    )
    batches = seal.batched(stage, "gather", queries, query, len(blocks))
    jobs = [(*block, batch, assignment, split, terms) for block in blocks for batch in batches]
    found, each = stage.map("compare", _compare, jobs), len(batches)
    by_block = [(flatten(r for r, _ in found[n * each :][:each]),) for n in range(len(blocks))]
    return Neighbours(stage.map("unite", _unite, by_block), flatten(own for _, own in found))


def _select(
    task: Task, block: Grouped, coded: Coded, assignment: Assignment, split: int, terms: Terms
) -> list[Parcel]:
    members = block.load()
    rows = np.flatnonzero((assignment.judge(members).split == split) & (members.group_cut > 0))
    queries = seal.queries_of(task, block, members, coded, terms.fit, rows)
    return flatten(exchange.put(task.url(part[0]), own) for part, own in queries)


def _compare(
    task: Task,
    block: Grouped,
    coded: Coded,
    batch: Sequence[Parcel],
    assignment: Assignment,
    split: int,
    terms: Terms,
) -> tuple[list[Parcel], list[Parcel]]:
    members, first = block.load(), block.source.block.start
    queries = exchange.load(batch, seal.query_dtype(coded.vectors, terms.fit))
    is_near, skipped = np.zeros(len(members.bad), bool), members.bad | (members.group_cut == 0)
    must_stay = (members.past["used"] < split) | (
        assignment.is_kept(members) & assignment.has_minimum
    )
    ties = records(forest.LINK, a=np.full(len(queries), -1))
    for start, batches in seal.pairs_with(task, coded, terms, queries, skipped, np.empty(0, INDEX)):
        for found in batches:
            is_near[rows := start + found.a] = True
            is_tie = must_stay[rows] & (members.group[rows] != queries["of"]["group"][found.b])
            links = forest.pair_links(first + rows, queries["position"][found.b], found.similarity)
            ties[found.b[is_tie]] = links[is_tie]
    near = exchange.put(task.url("near"), np.flatnonzero(is_near))
    return near, exchange.put(task.url("ties"), ties.compress(ties["a"] >= 0))


def _unite(task: Task, parcels: Sequence[Parcel]) -> list[Parcel]:
    rows = np.empty(0, INDEX)
    for more in exchange.stream(task, parcels, INDEX):
        rows = np.union1d(rows, more)
    return exchange.put(task.url("rows"), rows)
