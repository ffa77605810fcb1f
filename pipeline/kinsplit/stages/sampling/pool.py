"""Bounded views of the candidates for a set: a survey of them all, and a pool of some."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from kinsplit.core.arrays import Array, Ints, Mask, Records, find, records, run_flags, run_starts
from kinsplit.core.schema import NO_REASON, SPLITS
from kinsplit.stages.members import Members, MemberSource
from kinsplit.stages.sampling.assignment import Assignment, Salt, Window, read_groups
from kinsplit.storage.scratch import RecordRange

#: The group of the entries that sum up a set's bulk.
BULK = -1
#: The `count` rows of a group that have one class and enter at one time. A row may have many
#: classes, so it adds to the `rows` and `squares` of its first entry alone.
ENTRY = np.dtype(
    [(name, np.int64) for name in ("group", "start", "time", "rows", "squares", "count")]
    + [("class", np.uint64)]
)
#: From one point of a timeline to the next, the rows from then on grow by this factor.
_TIMELINE_STEP = 1.02
#: Groups are counted in integers, so that the sum does not depend on the order of the rows.
_GROUP_UNITS = 2**30


class Candidates(NamedTuple):
    """The candidates of one set, in one window."""

    rules: Assignment
    name: str
    window: Window

    def select(self, source: MemberSource) -> tuple[Members, Mask]:
        """Load a partition's rows, and mark those that would count if their group were drawn."""
        rows = source.load()
        chosen = self.rules.candidates(rows, self.name, self.window) & rows.counted
        chosen &= rows.near <= SPLITS.index(self.name)
        return rows, self.in_window(rows, chosen)

    def in_window(self, rows: Members, mask: Mask) -> Mask:
        """Return the mask without the rows outside the window, if the job has times."""
        return mask & self.window.holds(rows.time) if self.rules.is_timed else mask


class Pool(NamedTuple):
    """Candidate groups, with an item for each, and the sums over the set's bulk."""

    group: Ints
    rows: Ints
    #: (groups, classes) row counts.
    classes: csr_array
    #: The hash of each group's commonest class in the first column or, with lists, its rarest.
    main_class: Array
    bulk_rows: int
    bulk_squares: int
    bulk_classes: Ints

    def take(self, index: Ints) -> "Pool":
        """Return the groups at these indices, with the same bulk."""
        return self._replace(**{name: getattr(self, name)[index] for name in self._fields[:4]})


class Timeline(NamedTuple):
    """Descending times, and for each a close lower bound on the rows that enter by then."""

    times: Ints
    rows: Ints

    def reaching(self, rows: float) -> int:
        """Return the index of the latest time with that many rows, or else of the earliest."""
        return min(int(np.searchsorted(self.rows, rows)), len(self.rows) - 1)


def _timeline(times: Ints, rows: Ints) -> Timeline:
    order = np.argsort(times)
    starts = run_starts(times[order])
    times = times[order[starts]][::-1]
    total = np.cumsum(np.add.reduceat(rows[order], starts)[::-1])
    step = np.floor(np.log(total) / np.log(_TIMELINE_STEP))
    is_point = run_flags(step) | run_flags(step[::-1])[::-1]
    return Timeline(times[is_point], total[is_point])


class Survey(NamedTuple):
    """Sums over all of a set's candidates. `largest` is the counted rows of the largest group."""

    rows: int
    #: The sum of the squares of the groups' sizes. A group that outlasts the window counts whole.
    squares: int
    largest: int
    #: The groups, in units of `_GROUP_UNITS`. Each row adds its share of one.
    group_units: int
    timeline: Timeline

    @property
    def mean_rows(self) -> float:
        """The rows that there are for each group."""
        return self.rows * _GROUP_UNITS / max(1, self.group_units)


def survey(source: MemberSource, scope: Candidates) -> Survey:
    """Sum up the candidates in one partition. The timeline is empty unless the job has times."""
    rows, chosen = scope.select(source)
    sizes = rows.group_counted[chosen]
    # The latest cutoff that would admit each row.
    times = (rows.time if scope.window.old_share else rows.group_start)[
        chosen & scope.rules.is_timed
    ]
    timeline = _timeline(times, np.ones(len(times), np.int64))
    units = int(np.sum(_GROUP_UNITS // sizes.clip(1)))
    return Survey(len(sizes), int(sizes.sum()), int(sizes.max(initial=0)), units, timeline)


def combine_surveys(parts: list[Survey]) -> Survey:
    times = np.concatenate([part.timeline.times for part in parts])
    rows = np.concatenate([np.diff(part.timeline.rows, prepend=0) for part in parts])
    return Survey(
        sum(part.rows for part in parts),
        sum(part.squares for part in parts),
        max(part.largest for part in parts),
        sum(part.group_units for part in parts),
        _timeline(times, rows),
    )


class Request(NamedTuple):
    """Which candidates to gather, with their classes in the first `columns` class columns.

    Groups with a random key below `bulk` are summed as `BULK`. The others with one below `below`
    make the pool.
    """

    columns: int
    bulk: float
    below: float
    #: Ascending times that entry times are rounded down to. Without them, times are left out.
    times: Ints | None = None
    #: Whatever their random keys: groups that join the bulk, and groups left to the next set.
    taken: Sequence[RecordRange] = ()
    spared: Sequence[RecordRange] = ()


def entries_of(
    rows: Members, index: Ints, columns: int, group: Ints | int, time: Ints | int = 0
) -> Records:
    """Return the summed `ENTRY` records of the rows at `index`, which must ascend.

    `group` and `time` are what each of those rows is entered under.
    """
    sizes = {"rows": 1, "squares": rows.group_counted[index]}
    by_row = records(ENTRY, start=rows.group_start[index], group=group, time=time, **sizes)
    parts = [] if columns else [by_row]
    for column in range(columns):
        of_row, hashes = rows.classes_of(index, column)
        parts.append(entries := by_row.take(of_row))
        entries["class"], entries["count"] = hashes, 1
        for name in sizes:
            entries[name] *= run_flags(of_row) & (column == 0)
    return combine_entries(parts)


def gather(source: MemberSource, scope: Candidates, request: Request) -> Records:
    """Return the `ENTRY` records of the requested candidates in one partition."""
    rows, chosen = scope.select(source)
    random_keys = scope.rules.random_keys(rows.group, Salt.POOL, scope.name)
    in_bulk, in_pool = random_keys < request.bulk, random_keys < request.below
    if request.taken or request.spared:
        in_bulk |= find(read_groups(request.taken), rows.group)[1]
        in_pool &= ~find(read_groups(request.spared), rows.group)[1]
    index = np.flatnonzero(chosen & (in_bulk | in_pool))
    group, grid = np.where(in_bulk[index], BULK, rows.group[index]), request.times
    time = 0 if grid is None else grid[np.searchsorted(grid, rows.time[index], "right") - 1]
    return entries_of(rows, index, request.columns, group, time)


def standing(source: MemberSource, scopes: Sequence[Candidates], columns: int) -> list[Records]:
    """Return for each set the rows that stay in it from an earlier split, as `BULK` entries."""
    rows, found = source.load(), []
    for scope in scopes:
        split = SPLITS.index(scope.name)
        stays = (rows.bounds["place"] == split) & (rows.group_mark == split) & (rows.near <= split)
        stays &= rows.counted & (scope.rules.exclusions(rows) == NO_REASON) & (rows.fixed == 0)
        found.append(entries_of(rows, np.flatnonzero(scope.in_window(rows, stays)), columns, BULK))
    return found


def combine_standing(parts: list[list[Records]]) -> list[Records]:
    return [combine_entries(list(of_set)) for of_set in zip(*parts, strict=True)]


def combine_entries(parts: list[Records]) -> Records:
    """Add up entries of the same group, time and class, and return them by ascending group."""
    entries = np.concatenate(parts)
    entries = entries.take(np.lexsort((entries["class"], entries["time"], entries["group"])))
    starts = run_starts(entries["group"], entries["time"], entries["class"])
    merged = entries.take(starts)
    for name in ("rows", "squares", "count"):
        merged[name] = np.add.reduceat(entries[name], starts)
    return merged
