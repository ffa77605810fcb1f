"""The final check across blocks: no group, key value or link is in two places."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kinsplit.arrays import Array, Ints, Mask, Records, records, run_starts
from kinsplit.assignment.rules import EXCLUDED, SPLITS, TEST, TRAIN
from kinsplit.errors import BrokenPromiseError
from kinsplit.groups.forest import LINK
from kinsplit.groups.keys import first_with_value
from kinsplit.runtime import exchange, scratch
from kinsplit.runtime.exchange import BUCKET, Exchange, Parcel, Spill
from kinsplit.runtime.tasks import Budget, Task

#: Some of a group's rows, by split, the size that they state, and their least limit.
_SHARE = np.dtype(
    [
        ("group", np.int64),
        ("stated_rows", np.int64),
        ("rows", np.uint32, len(SPLITS)),
        ("unsealed", bool),
        ("shown", bool),
        ("limit", np.int8),
        #: The fold of its rows in train, or -1.
        ("fold", np.int8),
        BUCKET,
    ]
)
#: The rows of a larger group are summed before they are sent, or it could swamp its bucket.
_SENT_APART = 1000
_VALUE = np.dtype([("hash", np.uint64, 2), ("group", np.int64), ("key", np.int32), BUCKET])
#: A link, and the group of its first row. Those of the seal and of --pairs may close a cycle.
END = np.dtype(
    [("link", LINK), ("group", np.int64), ("in_forest", bool), ("is_hidden", bool), BUCKET]
)


def broken(fault: str) -> BrokenPromiseError:
    return BrokenPromiseError(
        f"The final check failed, so nothing was published: {fault}. Unless the storage damaged "
        "the files, this is a bug in kinsplit: please report it."
    )


def require(holds: bool | np.bool_, fault: str) -> None:
    if not holds:
        raise broken(fault)


class Ties(NamedTuple):
    block_rows: int
    groups: Exchange
    values: Exchange
    links: Exchange


def plan(budget: Budget, rows: int, key_values: int, block_rows: int) -> Ties:
    return Ties(
        block_rows,
        Exchange(_SHARE, budget.parts(rows * _SHARE.itemsize), budget.fan_out),
        Exchange(_VALUE, budget.parts(key_values * _VALUE.itemsize), budget.fan_out),
        Exchange(END, -(-rows // block_rows), budget.fan_out),
    )


class Rows(NamedTuple):
    """A block's rows as its manifests have them."""

    start: int
    split: Array
    fold: Array
    group: Ints
    group_rows: Ints
    unsealed: Mask
    #: The latest split that earlier runs allow each row.
    limit: Array
    #: The rows that go to the vault.
    hidden: Mask


class Sent(NamedTuple):
    groups: list[Spill]
    values: list[Spill]
    links: list[Spill]
    #: Each row's group, as int64, for the links that end here.
    groups_url: str
    #: The hidden rows, as `INDEX`.
    hidden: list[Parcel]


def send_links(task: Task, parcels: Sequence[Parcel], in_forest: bool, ties: Ties) -> list[Spill]:
    links = exchange.load(parcels, LINK)
    ends = records(END, link=links, in_forest=in_forest, bucket=links["a"] // ties.block_rows)
    return ties.links.send(task.url("links"), ends)


def send(task: Task, ties: Ties, rows: Rows, keyed: Records, links: Sequence[Parcel]) -> Sent:
    shares = records(
        _SHARE,
        group=rows.group,
        stated_rows=rows.group_rows,
        rows=np.eye(len(SPLITS), dtype=np.uint32).take(rows.split, axis=0),
        unsealed=rows.unsealed,
        shown=~rows.hidden,
        limit=rows.limit,
        fold=rows.fold,
        bucket=rows.group % ties.groups.buckets,
    )
    is_large = rows.group_rows > _SENT_APART
    large, sums = _by_group(shares.compress(is_large))
    large["rows"] = sums

    values = records(
        _VALUE,
        hash=keyed["hash"],
        key=keyed["key"],
        group=rows.group[keyed["position"] - rows.start],
        bucket=keyed["hash"][:, 0] % ties.values.buckets,
    )
    link_spills = []
    # One row can have millions of links.
    most = task.budget.task_bytes // END.itemsize
    for number, batch in enumerate(exchange.batches(links, most)):
        ends = exchange.load(batch, END)
        ends["group"] = rows.group[ends["link"]["a"] - rows.start]
        ends["is_hidden"] = rows.hidden[ends["link"]["a"] - rows.start]
        ends["bucket"] = ends["link"]["b"] // ties.block_rows
        link_spills += ties.links.send(task.url(f"links{number}"), ends)
    scratch.write_array(task.url("group"), rows.group)
    return Sent(
        ties.groups.send(task.url("groups"), shares.compress(~is_large))
        + ties.groups.send(task.url("large"), large),
        ties.values.send(task.url("values"), _one_group_each(values)),
        link_spills,
        task.url("group"),
        exchange.put(task.url("hidden"), np.flatnonzero(rows.hidden)),
    )


def _by_group(shares: Records) -> tuple[Records, Ints]:
    """One record for each group, and its rows by split."""
    shares = shares.take(np.argsort(shares["group"]))
    starts = run_starts(shares["group"])
    sizes = run_starts(shares["group"], shares["stated_rows"])
    require(len(sizes) == len(starts), "the rows of a group disagree on its size")
    merged = shares.take(starts)
    for name in ("unsealed", "shown"):
        merged[name] = np.logical_or.reduceat(shares[name], starts)
    merged["limit"] = np.minimum.reduceat(shares["limit"], starts)
    merged["fold"] = np.maximum.reduceat(shares["fold"], starts)
    # As an unsigned byte, no fold comes last.
    least = np.minimum.reduceat(shares["fold"].view(np.uint8), starts).view(np.int8)
    require(np.array_equal(least, merged["fold"]), "a group is in two folds")
    return merged, np.add.reduceat(shares["rows"].astype(np.int64), starts)


def _one_group_each(values: Records) -> Records:
    first = first_with_value(values)
    require((values["group"] == values["group"][first]).all(), "a key's value is in two groups")
    return values.compress(first == np.arange(len(first)))


class GroupSums(NamedTuple):
    total: int
    #: For each split: the groups with rows there, and the sum of the squares of those rows.
    groups: list[int]
    squares: list[float]
    #: The groups with a row that was not sealed.
    unsealed: int


def check_groups(
    task: Task, parcels: Sequence[Parcel], is_sealed: bool, has_vault: bool
) -> GroupSums:
    groups, rows = _by_group(exchange.load(parcels, _SHARE))
    faults = {
        "crosses two splits": (rows[:, :EXCLUDED] > 0).sum(axis=1) > 1,
        "has another size than its rows state": rows.sum(axis=1) != groups["stated_rows"],
        "is held out with a row or a key's value that has trained": (
            rows[:, TRAIN + 1 : EXCLUDED].any(axis=1) & (groups["limit"] == TRAIN)
        ),
        "is in test, and shows a label that the vault hides": (rows[:, TEST] > 0)
        & groups["shown"]
        & has_vault,
        "is held out with a row that was not sealed": (
            rows[:, TRAIN + 1 : EXCLUDED].any(axis=1) & groups["unsealed"] & is_sealed
        ),
    }
    for fault, found in faults.items():
        if found.any():
            raise broken(f"group {groups['group'][found][0]} {fault}")
    squares = (rows.astype(np.float64) ** 2).sum(axis=0)
    unsealed = int(groups["unsealed"].sum())
    return GroupSums(len(groups), (rows > 0).sum(axis=0).tolist(), squares.tolist(), unsealed)


def check_values(task: Task, parcels: Sequence[Parcel]) -> int:
    return len(_one_group_each(exchange.load(parcels, _VALUE)))


def checked_links(ends: Records, groups: Ints, start: int) -> Records:
    """The forest's links among those whose second row is in the block that begins at `start`."""
    require((ends["group"] == groups[ends["link"]["b"] - start]).all(), "a link joins two groups")
    return ends.compress(ends["in_forest"])
