"""The corpus's classes: their shares, and the group that keeps each one in train."""

from typing import NamedTuple

import numpy as np

from kinsplit.arrays import Array, Floats, Ints, Mask, Records, greatest, numbered, records, totals
from kinsplit.assignment.rules import Assignment, Lot, retired
from kinsplit.errors import InputError
from kinsplit.groups.members import NEVER, Grouped
from kinsplit.groups.past import is_held_out
from kinsplit.reading.times import UNDATED

MAX_CLASSES = 1_000_000

#: `anchor` is the class's group with the highest `lot`, and `is_spread` says that it has others.
_CLASS = np.dtype(
    [
        ("hash", np.uint64),
        ("column", np.int64),
        ("rows", np.int64),
        ("lot", np.float64),
        ("anchor", np.int64),
        ("is_spread", bool),
    ],
    align=True,
)
#: The lots of groups that train anyway, and of rows that cannot.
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
        return int(self.column.max(initial=-1)) + 1

    def rows_in(self, entries: int) -> int:
        """The rows that make this many entries of a pool, which has one for each class of each."""
        return round(entries / max(1, self.share.sum()))


class Census(NamedTuple):
    labelled_rows: int
    counted_rows: int
    #: Groups that could be held out and have a row that counts.
    eligible_groups: int
    #: The first and last time of the rows that count.
    times: tuple[int, int]
    classes: Records
    lists: frozenset[int]

    def shares(self, columns: int) -> Shares:
        own = self.classes[self.classes["column"] < columns]
        return Shares(own["hash"], own["column"], own["rows"] / self.labelled_rows, self.lists)

    def are_groups(self, column: int) -> bool:
        """Whether few of the classes could be both trained on and held out."""
        own = self.classes[self.classes["column"] == column]
        is_single = ~own["is_spread"]
        shares = (is_single.mean(), own["rows"][is_single].sum() / own["rows"].sum())
        return bool(min(shares) >= _SINGLE_GROUP_SHARE)

    def anchors(self, column: int) -> Ints:
        """A random group of each class that has no rows in a group that trains anyway."""
        own = self.classes[self.classes["column"] == column]
        return np.unique(own["anchor"][(own["lot"] != _SAFE) & (own["lot"] != _UNUSABLE)])


def count(block: Grouped, rules: Assignment) -> Census:
    rows = block.load()
    eligible = rules.drawable(rows, "validation")
    lots = rules.lots(rows.group, Lot.ANCHOR)
    lots = np.where(eligible, 1 / (rows.group_rows + lots) if rules.has_minimum else lots, _SAFE)
    cannot_train = rows.bad | rules.referenced(rows) | retired(rows) | is_held_out(rows.group_mark)
    lots[cannot_train | (rows.group_fixed > 0)] = _UNUSABLE
    own, columns = np.flatnonzero(rows.labelled), []
    for column in range(rows.classes.shape[1]):
        index, hashes = rows.classes_of(own, column)
        columns.append(_classes(hashes, column, 1, lots[own[index]], rows.group[own[index]], False))
    groups = eligible & (rows.tag == rows.group)
    labelled, counted = int(rows.labelled.sum()), int(rows.counted.sum())
    dated = rows.time[rows.counted]
    times = (int(dated.min(initial=NEVER)), int(dated.max(initial=UNDATED)))
    return Census(
        labelled, counted, int(groups.sum()), times, _merged(columns), frozenset(rows.lists)
    )


def combine(parts: list[Census]) -> Census:
    return Census(
        sum(part.labelled_rows for part in parts),
        sum(part.counted_rows for part in parts),
        sum(part.eligible_groups for part in parts),
        (min(part.times[0] for part in parts), max(part.times[1] for part in parts)),
        _merged([part.classes for part in parts]),
        parts[0].lists,
    )


def _merged(parts: list[Records]) -> Records:
    own = np.concatenate([np.empty(0, _CLASS), *parts])
    classes = _classes(*(own[name].copy() for name in _CLASS.names or ()))
    return classes.take(np.argsort(classes["hash"]))


def _classes(
    hashes: Array,
    column: Ints | int,
    rows: Ints | int,
    lots: Floats,
    anchors: Ints,
    is_spread: Mask | bool,
) -> Records:
    """One record for each different hash."""
    different, index = numbered(hashes)
    if (count := len(different)) > MAX_CLASSES:
        raise InputError(
            f"--label and --stratify-by have over {MAX_CLASSES:,} different values, which is the "
            "limit. Name a column of classes, or leave them out."
        )
    best = greatest(index, lots, count)
    classes = records(
        _CLASS,
        hash=different,
        rows=totals(index, np.broadcast_to(rows, len(index)), count),
        lot=best,
        anchor=greatest(index, np.where(lots == best[index], anchors, -1), count),
    )
    classes["column"][index] = column
    classes["is_spread"][index[is_spread | (anchors != classes["anchor"].copy()[index])]] = True
    return classes
