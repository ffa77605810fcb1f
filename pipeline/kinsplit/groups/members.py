"""A block's rows with their groups: what assignment, the seal and the manifests work from."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import NamedTuple

import numpy as np

from kinsplit.arrays import INDEX, Array, Ints, Mask, Records, records
from kinsplit.groups.past import PAST, Mark, Place, unknown
from kinsplit.reading.classes import LISTED
from kinsplit.reading.row_files import RowFiles
from kinsplit.reading.shards import Block
from kinsplit.reading.times import UNDATED
from kinsplit.runtime import exchange, scratch, store
from kinsplit.runtime.exchange import Parcel

#: What each row knows of its group.
GROUP_FIELDS = [
    ("group", np.int64),
    ("group_rows", np.int64),
    #: In a group that stays held out, only the set's rows count.
    ("group_counted", np.int64),
    #: Its earliest time, and that of its rows that could train.
    ("group_start", np.int64),
    ("group_trainable", np.int64),
    #: The least `Mark` and earlier fold of its rows, and the latest split that one is fixed in.
    ("group_mark", np.int8),
    ("group_fold", np.int8),
    ("group_fixed", np.int8),
    #: 1 unless a row matches a reference.
    ("group_clear", np.int8),
    ("group_cut", np.int32),
]
GROUP = np.dtype(GROUP_FIELDS)


class Cut(IntEnum):
    """Whether a row's group is a piece of a giant."""

    WHOLE = 0
    PIECE = 1
    #: Earlier runs have used the giant, so no more pieces of it are drawn.
    OLD_PIECE = 2


#: The start of a group with no dated row.
NEVER = np.iinfo(np.int64).max


@dataclass(frozen=True)
class Rows:
    tag: Ints
    time: Ints
    classes: Array
    lists: dict[int, list[Parcel]]
    #: False for a filtered or train-only row.
    labelled: Mask
    filtered: Mask
    train_only: Mask
    #: The split whose condition a row passes, or 0.
    fixed: Array
    #: The latest split with a piece that a row pairs with, its own included, or 0.
    near: Array
    bad: Mask
    #: Rows that match a reference themselves.
    matched: Mask
    #: Rows that count towards a size: labelled, with a usable vector and a time, where asked for.
    counted: Mask
    past: Records

    def classes_of(self, rows: Ints, column: int) -> tuple[Ints, Array]:
        """For each class of each of these ascending rows: the index in `rows`, and its hash."""
        if column not in self.lists:
            return np.arange(len(rows)), self.classes[rows, column]
        listed, places = exchange.load(self.lists[column], LISTED), np.full(len(self.tag), -1)
        places[rows] = np.arange(len(rows))
        index = places[listed["row"]]
        return index[index >= 0], listed["hash"][index >= 0]

    def label_hashes(self, column: int) -> Array:
        """Equal for rows with the same class, or set of classes, and zero for unlabelled ones."""
        labelled, result = np.flatnonzero(self.labelled), np.zeros(len(self.tag), np.uint64)
        index, hashes = self.classes_of(labelled, column)
        np.add.at(result, labelled[index], hashes)
        return result


@dataclass(frozen=True)
class Members(Rows):
    group: Ints
    group_rows: Ints
    group_counted: Ints
    group_start: Ints
    group_trainable: Ints
    group_mark: Array
    group_fold: Array
    group_fixed: Array
    group_clear: Array
    group_cut: Array

    def groups(self, rows: Ints) -> Records:
        return records(GROUP, **{name: getattr(self, name)[rows] for name, _ in GROUP_FIELDS})


class Source(NamedTuple):
    """A block's rows before they are grouped."""

    block: Block
    files: RowFiles
    bad_rows: list[Parcel]
    timed: bool
    matched_rows: Sequence[Parcel] = ()
    #: A `PAST` record for each row, if an earlier split is continued.
    past_url: str | None = None
    #: Each row's `Cut`, as int8, if giants are cut.
    cut_url: str | None = None
    #: Each split with held-out pieces, and the rows that pair with one.
    near_rows: Sequence[tuple[int, list[Parcel]]] = ()
    #: The rows that were compared with the codes of deleted training rows, and those that may pair.
    screened_rows: Sequence[Parcel] = ()
    suspect_rows: Sequence[Parcel] = ()

    def load(self) -> Rows:
        rows = self.files.load()
        bad, matched = np.zeros((2, len(rows)), bool)
        bad[exchange.load(self.bad_rows, INDEX)] = True
        matched[exchange.load(self.matched_rows, INDEX)] = True
        past = scratch.read_array(self.past_url, PAST) if self.past_url else unknown(len(rows))
        if self.screened_rows:
            past, suspects = past.copy(), exchange.load(self.suspect_rows, INDEX)
            past["clear"][exchange.load(self.screened_rows, INDEX)] = True
            for name, value in (("clear", False), ("limit", Place.TRAIN), ("mark", Mark.TRAIN)):
                past[name][suspects] = value
        counted = rows["labelled"] & ~bad & ~matched
        if self.timed:
            counted &= rows["time"] != UNDATED
        stored = {name: rows[name] for name in rows.dtype.names or ()}
        near = np.zeros(len(rows), np.int8)
        for split, parcels in sorted(self.near_rows):
            near[exchange.load(parcels, INDEX)] = split
        found = {"bad": bad, "matched": matched, "counted": counted, "near": near, "past": past}
        return Rows(**stored, **found, lists=self.files.lists)


class Grouped(NamedTuple):
    """A block's rows after they are grouped."""

    source: Source
    url: str

    def load(self) -> Members:
        read = partial(scratch.read_array, self.url, GROUP)
        rows, groups = store.together(self.url, self.source.load, read)
        return Members(**vars(rows), **{n: groups[n] for n, _ in GROUP_FIELDS})
