"""The rows of giants that pair with a set's pieces, found by an exact scan."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kinsplit.core.arrays import INDEX, flatten, records
from kinsplit.engine import Bucket, Executor, Ranges, Task, stage
from kinsplit.stages.components import forest
from kinsplit.stages.members import MemberSource
from kinsplit.stages.neighbors.fit import Fit
from kinsplit.stages.sampling.assignment import Assignment
from kinsplit.stages.sampling.placement import place
from kinsplit.stages.seal.exact_scan import OF_GROUP, Scan


class Neighbors(NamedTuple):
    #: For each partition, as `INDEX`. The pieces' own rows are among them.
    rows: list[Ranges]
    #: Links to rows that cannot be excluded: they have been in an earlier split, or train
    #: needs them for a rare class.
    ties: Ranges


@stage("seal")
def find_neighbors(
    executor: Executor,
    sources: Sequence[MemberSource],
    assignment: Assignment,
    split: int,
    fit: Fit,
    threshold: float,
) -> Neighbors:
    """Compare the rows of giants that are in `split` with all rows of giants, exactly."""
    scan = Scan.of(fit, threshold, sources[0].vectors, OF_GROUP)
    queries = flatten(executor.each("select", _select, sources, scan, assignment, split))
    found = scan.run(executor, queries, sources, _compare, assignment, split)
    rows = executor.each("unite", _unite, (flatten(near for near, _ in part) for part in found))
    return Neighbors(rows, flatten(ties for _, ties in flatten(found)))


def _select(
    task: Task, source: MemberSource, scan: Scan, assignment: Assignment, split: int
) -> Ranges:
    members = source.load()
    rows = np.flatnonzero((place(assignment, members).split == split) & (members.group_cut > 0))
    return scan.write_queries(task, source, rows, of=members.groups(rows))


def _compare(
    task: Task, source: MemberSource, batch: Bucket, scan: Scan, assignment: Assignment, split: int
) -> tuple[Ranges, Ranges]:
    members, queries = source.load(), batch.load()
    is_near, must_stay = np.zeros(len(members.bad), bool), members.bounds["used"] < split
    must_stay |= assignment.is_anchor(members) & assignment.has_minimum
    ties = records(forest.LINK, a=np.full(len(queries), -1))
    skipped = members.bad | (members.group_cut == 0)
    for rows, index, similarity in scan.pairs(task, source, queries, skipped):
        is_near[rows] = True
        is_tie = must_stay[rows] & (members.group[rows] != queries["of"]["group"][index])
        links = forest.pair_links(source.start + rows, queries["position"][index], similarity)
        ties[index[is_tie]] = links[is_tie]
    return task.put(np.flatnonzero(is_near)), task.put(ties.compress(ties["a"] >= 0))


def _unite(task: Task, ranges: Ranges) -> Ranges:
    rows = np.empty(0, INDEX)
    for more in task.stream(ranges, INDEX):
        rows = np.union1d(rows, more)
    return task.put(rows)
