"""An assignment of groups to splits, as small rules that any task can apply to its rows."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np

from kinsplit.core.arrays import Array, Floats, Ints, Mask, find, uniform
from kinsplit.core.schema import NO_REASON, SPLITS, TRAIN
from kinsplit.engine import Executor, Ranges
from kinsplit.stages.bounds import NO_FOLD, Mark
from kinsplit.stages.members import NEVER, Cut, Members
from kinsplit.stages.sampling.sizing import SizeTarget
from kinsplit.storage import scratch
from kinsplit.storage.scratch import RecordRange
from kinsplit.tables.columns.times import UNDATED


class Salt(IntEnum):
    """The uses of randomness. Each is hashed with the seed, so the numbers must not change."""

    POOL = 1
    OLD = 2
    ANCHOR = 3
    SEAL = 4
    DRAW = 5
    RARE = 6
    FOLD = 7


def write_groups(executor: Executor, groups: Ints) -> Ranges:
    """Store a list of groups in a scratch file that is named for its content."""
    return scratch.put(executor.url(hashlib.sha256(groups.tobytes()).hexdigest()), groups)


def read_groups(ranges: Sequence[RecordRange]) -> Ints:
    """Return what `write_groups` stored, as a read-only array that the process caches."""
    return _read_groups(tuple(ranges))


@lru_cache(maxsize=8)
def _read_groups(ranges: tuple[RecordRange, ...]) -> Ints:
    """Every task asks for the same few files, which are named for their content."""
    groups = scratch.load(ranges, np.dtype(np.int64))
    groups.flags.writeable = False
    return groups


class Window(NamedTuple):
    """The times from `start` to just before `end`."""

    start: int = UNDATED + 1
    end: int = NEVER
    #: Of the groups that began before `start`, the share that may be drawn too.
    old_share: float = 0.0

    def holds(self, times: Ints) -> Mask:
        """Return which of the times are in the window."""
        return (times >= self.start) & (times < self.end)


class Selection(NamedTuple):
    """The groups of one held-out set."""

    name: str
    window: Window
    size_target: SizeTarget
    #: Every candidate whose random key is below this is in the set. It is 0 unless the set is
    #: too large to draw in one task.
    bulk: float
    #: The set's other groups, ascending.
    groups: Ranges
    rows: int
    #: What keeps the set below its need, if anything turns out to.
    limit: Literal["cap", "scarce", "train", "fixed"]

    @property
    def split(self) -> int:
        """The set's index in `SPLITS`."""
        return SPLITS.index(self.name)


class Folds(NamedTuple):
    """The fold of each group in train."""

    folds: int
    #: With time, where each fold but the first begins.
    cutoffs: Sequence[int] = ()
    #: Else the groups that were placed, fold by fold, and where each fold ends among them. Any
    #: other keeps its earlier fold, or gets a random one.
    groups: Sequence[RecordRange] = ()
    ends: Sequence[int] = ()


@dataclass(frozen=True)
class Assignment:
    """Which groups are held out, and in which fold the others are.

    A method that takes a partition's `rows` returns an array with an item for each row. `is_timed`
    says whether the job has `--time`, and `gap` is in microseconds.
    """

    seed: int
    is_timed: bool
    gap: int
    undated_train: bool
    max_group_rows: int
    #: Groups that stay in train although they are small enough to be held out, ascending.
    anchors: Ranges
    #: Whether the sets and the cutoffs are those of an earlier split.
    keeps_sets: bool = False
    #: Test first: a later selection is made from what the earlier ones left.
    selections: tuple[Selection, ...] = ()
    #: The splits that a condition decides.
    fixed: tuple[int, ...] = ()
    folds: Folds | None = None
    #: Whether the sets take rare classes first, so that small groups make the best anchors.
    has_minimum: bool = False
    #: Whether the label is the group, so that its classes are neither balanced nor kept in train.
    holds_out_classes: bool = False

    def random_keys(self, groups: Ints, use: Salt, name: str = "train") -> Floats:
        """Return a number in [0, 1) for each group, independent for each use and each set."""
        return uniform(groups, self.seed, use, SPLITS.index(name))

    def eligible(self, rows: Members) -> Mask:
        """Return the rows whose group is small enough to be held out, and is not an anchor."""
        return (rows.group_rows <= self.max_group_rows) & ~self.is_anchor(rows)

    def is_anchor(self, rows: Members) -> Mask:
        return find(read_groups(self.anchors), rows.group)[1]

    def exclusions(self, rows: Members) -> Array:
        """Return each row's reason for exclusion whatever is drawn, or `NO_REASON`.

        The reason comes from a constraint on the row or on its group. The array is new.
        """
        of_group = np.minimum(rows.exclusion, rows.group_exclusion)
        return np.where(self.is_group_excluded(rows), of_group, rows.exclusion)

    def is_group_excluded(self, rows: Members) -> Mask:
        """Return the rows whose group is excluded with one of its rows. A giant never is."""
        result: Mask = (rows.group_exclusion < NO_REASON) & (rows.group_rows <= self.max_group_rows)
        return result

    def drawable(self, rows: Members, name: str) -> Mask:
        """Return the rows of eligible groups that have a counted row and may be in this set."""
        min_mark = Mark.NEW if name == "test" else Mark.NOT_TEST
        is_open = (rows.group_mark >= min_mark.value) & (rows.group_exclusion == NO_REASON)
        is_open &= (rows.group_fixed == TRAIN) & (rows.group_cut != Cut.OLD_PIECE.value)
        result: Mask = self.eligible(rows) & (rows.group_counted > 0) & is_open
        return result

    def candidates(self, rows: Members, name: str, window: Window) -> Mask:
        """Return the rows whose group is drawable, in no set yet, and belongs to the window."""
        free = self.drawable(rows, name)
        if self.selections:
            free &= self.group_splits(rows) == TRAIN
        return free & self._belongs(rows, name, window)

    def _belongs(self, rows: Members, name: str, window: Window) -> Mask:
        if not self.is_timed:
            return np.ones(len(rows.group), bool)
        belongs = window.holds(rows.group_start)
        if window.old_share:
            admitted = self.random_keys(rows.group, Salt.OLD, name) < window.old_share
            belongs |= admitted & (rows.group_start < window.start)
        return belongs

    def group_splits(self, rows: Members) -> Array:
        """Return the split of each row's group: the set that bounds, a condition or a draw gave it.

        Any other group is in train. `placement.place` may still exclude the row.
        """
        splits = np.where(rows.group_mark > Mark.TEST.value, rows.group_fixed, rows.group_mark)
        for selection in self.selections:
            taken = find(read_groups(selection.groups), rows.group)[1]
            if selection.bulk:
                taken |= (
                    (self.random_keys(rows.group, Salt.POOL, selection.name) < selection.bulk)
                    & (splits == TRAIN)
                    & self.drawable(rows, selection.name)
                    & self._belongs(rows, selection.name, selection.window)
                )
            splits[taken] = selection.split
        return splits

    def fold_of(self, rows: Members) -> Array:
        """Return the fold that each row is in if it trains. There must be `folds`."""
        assert self.folds
        if self.is_timed:
            return np.searchsorted(self.folds.cutoffs, fold_starts(rows), "right")
        at_random = (self.random_keys(rows.group, Salt.FOLD) * self.folds.folds).astype(np.int8)
        folds = np.where(rows.group_fold == NO_FOLD, at_random, rows.group_fold)
        index, is_placed = find(read_groups(self.folds.groups), rows.group)
        folds[is_placed] = np.searchsorted(self.folds.ends, index[is_placed], "right")
        return folds

    @property
    def held_out_rows(self) -> int:
        return sum(selection.rows for selection in self.selections)

    @property
    def next_end(self) -> int:
        """Where the window of the next selection ends or, after the last, train's."""
        return self.first_cutoff - self.gap if self.selections and self.is_timed else NEVER

    @property
    def first_cutoff(self) -> int:
        """The start of the earliest held-out window so far, or `NEVER`."""
        return self.selections[-1].window.start if self.selections and self.is_timed else NEVER


def fold_starts(rows: Members) -> Ints:
    """Return for each row the time that decides its group's fold: the group's start.

    Train-only rows decide it only in a group that has no other dated row.
    """
    return np.where(rows.group_start == NEVER, rows.group_trainable, rows.group_start)
