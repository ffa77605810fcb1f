"""The corpus's classes: their shares, and the group that keeps each one in train."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kinsplit.core.arrays import (
    Array,
    Floats,
    Ints,
    Mask,
    Records,
    max_by_index,
    numbered,
    records,
    totals,
)
from kinsplit.core.errors import InputError
from kinsplit.core.schema import NO_REASON
from kinsplit.stages.bounds import is_held_out
from kinsplit.stages.members import NEVER, MemberSource
from kinsplit.stages.sampling.assignment import Assignment, Salt
from kinsplit.stages.sampling.placement import retired
from kinsplit.tables.columns.times import UNDATED

MAX_CLASSES = 1_000_000

#: `anchor` is the class's group with the highest `random_key`, and `is_spread` says it has more.
_CLASS = np.dtype(
    [
        ("hash", np.uint64),
        ("column", np.int64),
        ("rows", np.int64),
        ("random_key", np.float64),
        ("anchor", np.int64),
        ("is_spread", bool),
    ],
    align=True,
)
#: The random keys of groups that train anyway, and of rows that cannot.
_SAFE, _UNUSABLE = 2.0, -1.0
#: The label is the group if this share of its classes live in one, and have this share of its rows.
_SINGLE_GROUP_SHARE = 0.75


class Shares(NamedTuple):
    """The classes to balance, by ascending hash. A share is of the labelled rows."""

    hashes: Array
    column: Ints
    share: Floats
    #: The columns with lists. The shares of any other add up to one.
    lists: frozenset[int] = frozenset()

    @property
    def columns(self) -> int:
        """The number of class columns that are balanced."""
        return int(self.column.max(initial=-1)) + 1

    def rows_in(self, entries: int) -> int:
        """Return how many rows make this many pool entries, at one for each class of a row."""
        return round(entries / max(1, self.share.sum()))


class ClassCounts(NamedTuple):
    """The counts of a partition or of the corpus. `classes` is by ascending hash."""

    labelled_rows: int
    counted_rows: int
    #: Groups that could be held out and have a row that counts.
    eligible_groups: int
    #: The first and last time of the rows that count.
    times: tuple[int, int]
    classes: Records
    lists: frozenset[int]

    def shares(self, columns: int) -> Shares:
        """Return the shares of the classes in the first `columns` class columns."""
        classes = self.classes[self.classes["column"] < columns]
        return Shares(
            classes["hash"], classes["column"], classes["rows"] / self.labelled_rows, self.lists
        )

    def are_groups(self, column: int) -> bool:
        """Return whether most of a column's classes lie in one group each.

        Few of them could then be both trained on and held out.
        """
        classes = self.classes[self.classes["column"] == column]
        is_single = ~classes["is_spread"]
        shares = (is_single.mean(), classes["rows"][is_single].sum() / classes["rows"].sum())
        return bool(min(shares) >= _SINGLE_GROUP_SHARE)

    def anchors(self, column: int) -> Ints:
        """Return a random group of each class that has no row in a group that trains anyway."""
        classes = self.classes[self.classes["column"] == column]
        return np.unique(classes["anchor"][~np.isin(classes["random_key"], (_SAFE, _UNUSABLE))])


def count(source: MemberSource, rules: Assignment) -> ClassCounts:
    """Count a partition's rows and classes. Raises `InputError` above `MAX_CLASSES` classes."""
    rows = source.load()
    eligible = rules.drawable(rows, "validation")
    random_keys = rules.random_keys(rows.group, Salt.ANCHOR)
    if rules.has_minimum:
        # The smallest group wins, which leaves the sets the most rows of a rare class.
        random_keys = 1 / (rows.group_rows + random_keys)
    random_keys[~eligible] = _SAFE
    is_excluded = (rules.exclusions(rows) < NO_REASON) | retired(rows)
    random_keys[is_excluded | is_held_out(rows.group_mark) | (rows.group_fixed > 0)] = _UNUSABLE
    labelled, columns = np.flatnonzero(rows.labelled), []
    for column in range(rows.classes.shape[1]):
        index, hashes = rows.classes_of(labelled, column)
        index = labelled[index]
        columns.append(_classes(hashes, column, 1, random_keys[index], rows.group[index], False))
    groups = int(np.sum(eligible & (rows.row_hash == rows.group)))
    dated, lists = rows.time[rows.counted], frozenset(rows.files.lists)
    times = (int(dated.min(initial=NEVER)), int(dated.max(initial=UNDATED)))
    return ClassCounts(len(labelled), len(dated), groups, times, _merged(columns), lists)


def combine(parts: list[ClassCounts]) -> ClassCounts:
    """Add up the counts of several partitions, with the same limit as `count`."""
    labelled, counted, groups, times, classes, lists = zip(*parts, strict=True)
    span = min(first for first, _ in times), max(last for _, last in times)
    return ClassCounts(sum(labelled), sum(counted), sum(groups), span, _merged(classes), lists[0])


def _merged(parts: Sequence[Records]) -> Records:
    stacked = np.concatenate([np.empty(0, _CLASS), *parts])
    classes = _classes(*(stacked[name].copy() for name in _CLASS.names or ()))
    return classes.take(np.argsort(classes["hash"]))


def _classes(
    hashes: Array,
    column: Ints | int,
    rows: Ints | int,
    random_keys: Floats,
    anchors: Ints,
    is_spread: Mask | bool,
) -> Records:
    """Merge the fields of `_CLASS` into one record for each different hash."""
    different, index = numbered(hashes)
    if (count := len(different)) > MAX_CLASSES:
        raise InputError(
            f"--label and --stratify-by have over {MAX_CLASSES:,} different values, which is the "
            "limit. Name a column of classes, or leave them out."
        )
    best = max_by_index(index, random_keys, count)
    classes = records(
        _CLASS,
        hash=different,
        rows=totals(index, np.broadcast_to(rows, len(index)), count),
        random_key=best,
        anchor=max_by_index(index, np.where(random_keys == best[index], anchors, -1), count),
    )
    classes["column"][index] = column
    classes["is_spread"][index[is_spread | (anchors != classes["anchor"].copy()[index])]] = True
    return classes
