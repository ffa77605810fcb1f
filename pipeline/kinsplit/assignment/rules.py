"""An assignment as rules that any task can apply to its own rows."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np

from kinsplit.arrays import Array, Floats, Ints, Mask, find, uniform
from kinsplit.assignment.sizing import Need
from kinsplit.groups.members import NEVER, Cut, Members
from kinsplit.groups.past import NO_FOLD, Mark, Place, is_held_out
from kinsplit.reading.times import UNDATED
from kinsplit.runtime import exchange
from kinsplit.runtime.exchange import Parcel
from kinsplit.runtime.tasks import Stage

SPLITS = ("train", "validation", "test", "excluded")
TRAIN, TEST, EXCLUDED = (SPLITS.index(name) for name in ("train", "test", "excluded"))
#: A row gets the first of these that applies.
REASONS = (
    "filtered",
    "bad_embedding",
    "reference",
    "bridge",
    "train_only",
    "near_held_out",
    "undated",
    "gap",
    "outside_window",
    "unlabelled",
    "surplus",
)


class Lot(IntEnum):
    """The uses of chance. Each is a separate hash of the seed."""

    POOL = 1
    OLD = 2
    ANCHOR = 3
    SEAL = 4
    DRAW = 5
    RARE = 6
    FOLD = 7


def write_groups(stage: Stage, groups: Ints) -> list[Parcel]:
    return exchange.put(stage.url(hashlib.sha256(groups.tobytes()).hexdigest()), groups)


def read_groups(parcels: Sequence[Parcel]) -> Ints:
    return _read_groups(tuple(parcels))


@lru_cache(maxsize=8)
def _read_groups(parcels: tuple[Parcel, ...]) -> Ints:
    """Every task asks for the same few files, which are named for their content."""
    groups = exchange.load(parcels, np.dtype(np.int64))
    groups.flags.writeable = False
    return groups


class Window(NamedTuple):
    """The times from `start` to just before `end`."""

    start: int = UNDATED + 1
    end: int = NEVER
    #: The share of groups that began earlier which may be drawn too.
    old_share: float = 0.0

    def holds(self, times: Ints) -> Mask:
        return (times >= self.start) & (times < self.end)


class Pick(NamedTuple):
    """The groups of one held-out set."""

    name: str
    window: Window
    need: Need
    #: Candidates whose lot is below this are taken unseen, for sets too large to draw in one task.
    bulk: float
    #: The other groups, ascending.
    groups: list[Parcel]
    rows: int
    #: What keeps the set below its need, if anything turns out to.
    limit: Literal["cap", "scarce", "train", "fixed"]

    @property
    def split(self) -> int:
        return SPLITS.index(self.name)


class Folds(NamedTuple):
    """The fold of each group in train."""

    folds: int
    #: With time, where each fold but the first begins.
    cutoffs: Sequence[int] = ()
    #: Else the groups that were placed, fold by fold, and where each fold ends among them. Any
    #: other keeps its earlier fold, or gets one by lot.
    groups: Sequence[Parcel] = ()
    ends: Sequence[int] = ()


class Verdict(NamedTuple):
    """Each row's index in `SPLITS`, and its index in `REASONS` or -1."""

    split: Array
    reason: Array
    #: Rows that came after the draw, and are excluded since the cutoffs have not moved.
    late: Mask


@dataclass(frozen=True)
class Assignment:
    seed: int
    timed: bool
    gap: int
    undated_train: bool
    max_group_rows: int
    #: Groups kept in train although they are small enough to be held out, ascending.
    kept: list[Parcel]
    #: Whether the sets and the cutoffs are those of an earlier split.
    keeps_sets: bool = False
    #: Test first: a later pick is made from what the earlier ones left.
    picks: tuple[Pick, ...] = ()
    #: The splits that a condition decides.
    fixed: tuple[int, ...] = ()
    folds: Folds | None = None
    #: Whether the sets take rare classes first, which then need their kept groups in train.
    has_minimum: bool = False
    #: Whether the label is the group, so that its classes are neither balanced nor kept in train.
    holds_out_classes: bool = False

    def lots(self, groups: Ints, use: Lot, name: str = "train") -> Floats:
        return uniform(groups, self.seed, use, SPLITS.index(name))

    def eligible(self, rows: Members) -> Mask:
        """Rows whose group could be held out."""
        return (rows.group_rows <= self.max_group_rows) & ~self.is_kept(rows)

    def is_kept(self, rows: Members) -> Mask:
        return find(read_groups(self.kept), rows.group)[1]

    def referenced(self, rows: Members) -> Mask:
        """Rows that a reference keeps out."""
        return rows.matched | self._goes_whole(rows)

    def _goes_whole(self, rows: Members) -> Mask:
        result: Mask = (rows.group_clear == 0) & (rows.group_rows <= self.max_group_rows)
        return result

    def trains(self, rows: Members) -> Mask:
        """Rows whose group has a row in train."""
        is_left: Mask = (self.group_splits(rows) == TRAIN) & ~self._goes_whole(rows)
        return is_left & (rows.group_trainable < self.next_end)

    def drawable(self, rows: Members, name: str) -> Mask:
        """Rows of eligible groups that no reference and no earlier run keeps from the set."""
        least = Mark.NEW if name == "test" else Mark.NOT_TEST
        is_open = (rows.group_mark >= least.value) & (rows.group_clear > 0)
        is_open &= (rows.group_fixed == TRAIN) & (rows.group_cut != Cut.OLD_PIECE.value)
        return self.eligible(rows) & (rows.group_counted > 0) & is_open

    def candidates(self, rows: Members, name: str, window: Window) -> Mask:
        """Rows whose group the next pick may take."""
        free = self.drawable(rows, name)
        if self.picks:
            free &= self.group_splits(rows) == TRAIN
        return free & self._belongs(rows, name, window)

    def _belongs(self, rows: Members, name: str, window: Window) -> Mask:
        if not self.timed:
            return np.ones(len(rows.group), bool)
        belongs = window.holds(rows.group_start)
        if window.old_share:
            admitted = self.lots(rows.group, Lot.OLD, name) < window.old_share
            belongs |= admitted & (rows.group_start < window.start)
        return belongs

    def group_splits(self, rows: Members) -> Array:
        splits = np.where(rows.group_mark > Mark.TEST.value, rows.group_fixed, rows.group_mark)
        for pick in self.picks:
            taken = find(read_groups(pick.groups), rows.group)[1]
            if pick.bulk:
                taken |= (
                    (self.lots(rows.group, Lot.POOL, pick.name) < pick.bulk)
                    & (splits == TRAIN)
                    & self.drawable(rows, pick.name)
                    & self._belongs(rows, pick.name, pick.window)
                )
            splits[taken] = pick.split
        return splits

    def fold_of(self, rows: Members) -> Array:
        """Each row's fold, should it train."""
        assert self.folds
        if self.timed:
            return np.searchsorted(self.folds.cutoffs, fold_starts(rows), "right")
        by_lot = (self.lots(rows.group, Lot.FOLD) * self.folds.folds).astype(np.int8)
        folds = np.where(rows.group_fold == NO_FOLD, by_lot, rows.group_fold)
        index, is_placed = find(read_groups(self.folds.groups), rows.group)
        folds[is_placed] = np.searchsorted(self.folds.ends, index[is_placed], "right")
        return folds

    @property
    def next_end(self) -> int:
        """Where the window of the next pick ends or, after the last, train's."""
        return self.picks[-1].window.start - self.gap if self.picks and self.timed else NEVER

    @property
    def first_cutoff(self) -> int:
        return self.picks[-1].window.start if self.picks and self.timed else NEVER

    def judge(self, rows: Members) -> Verdict:
        group_split = self.group_splits(rows)
        held = group_split != TRAIN
        undated, gap, outside, surplus = np.zeros((4, len(held)), bool)
        if self.timed:
            undated = (rows.time == UNDATED) & (held | (not self.undated_train))
            outside = ~held & (rows.time >= self.next_end)
            for pick in self.picks:
                inside = pick.window.holds(rows.time)
                gap |= (rows.time < pick.window.start) & (rows.time >= pick.window.start - self.gap)
                outside |= (group_split == pick.split) & ~inside
                surplus |= ~held & inside & pick.window.holds(rows.group_start)
            surplus &= self.eligible(rows)
        if self.folds and self.timed:
            cutoffs = np.array([*self.folds.cutoffs, NEVER])
            outside |= ~held & (rows.time >= cutoffs[self.fold_of(rows)])
            following = cutoffs[np.searchsorted(cutoffs, rows.time, "right")]
            gap |= ~held & (rows.time >= following - self.gap)
        unlabelled = (held | surplus) & ~rows.labelled & ~rows.train_only
        place = rows.past["place"]
        joined = is_held_out(rows.group_mark) & (place != rows.group_mark) & (rows.fixed == TRAIN)
        is_named = (rows.fixed == group_split) | (
            (rows.fixed == TRAIN) & ~np.isin(group_split, self.fixed)
        )
        # Only the past keeps a row's group from the set that the row is fixed in.
        is_barred = rows.fixed > np.minimum(group_split, rows.past["limit"])
        first = [rows.filtered, rows.bad, self.referenced(rows), retired(rows) | is_barred]
        first += [rows.train_only & held, ~is_named | (rows.near > group_split)]
        applies = [*first, undated, gap, outside & ~surplus, unlabelled, surplus | joined]
        reason = np.full(len(held), -1, np.int8)
        for code, mask in reversed(list(enumerate(applies))):
            reason[mask] = code
        # For a row that came after the draw, that is the cause, and not what else applies.
        added = (reason >= len(first)) & (place >= Place.ADDED.value)
        late = added & self.keeps_sets & (rows.time >= self.first_cutoff)
        reason[added & joined] = REASONS.index("surplus")
        reason[late] = REASONS.index("outside_window")
        split = np.where(reason >= 0, np.int8(EXCLUDED), group_split)
        return Verdict(split, reason, late)


def fold_starts(rows: Members) -> Ints:
    """The time that decides a group's fold. Train-only rows have a say only if it has no other."""
    return np.where(rows.group_start == NEVER, rows.group_trainable, rows.group_start)


def bridged(rows: Members) -> Mask:
    """Held-out rows that this run finds tied to an earlier split."""
    return is_held_out(rows.past["place"]) & (rows.group_mark < rows.past["place"])


def retired(rows: Members) -> Mask:
    """Those of any run. Their bridge may be gone since, but it has been used."""
    result: Mask = bridged(rows) | (rows.past["place"] == Place.RETIRED.value)
    return result
