"""The final check across partitions: no group, key value or link is in two places.

Every check here raises `BrokenPromiseError` if it fails.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kinsplit.core.arrays import Array, Ints, Records, records, run_starts
from kinsplit.core.errors import BrokenPromiseError
from kinsplit.core.schema import EXCLUDED, SPLITS, TEST, TRAIN
from kinsplit.engine import Bucket, Budget, MapOutputs, Ranges, Shuffle, Task
from kinsplit.stages.components.forest import LINK
from kinsplit.stages.components.key_links import first_with_value
from kinsplit.stages.members import RowSource
from kinsplit.storage import scratch

#: Some of a group's rows: how many are in each split, and the group size that they state.
GROUP_PART = np.dtype(
    [
        ("group", np.int64),
        ("stated_rows", np.int64),
        ("rows", np.uint32, len(SPLITS)),
        ("unsealed", bool),
        ("shown", bool),
        #: Whether one of them has the group's number as its row hash.
        ("has_root", bool),
        #: The latest split that earlier runs allow all of them.
        ("limit", np.int8),
        #: The fold of its rows in train, or -1.
        ("fold", np.int8),
    ]
)
#: The rows of a larger group are summed before they are sent, or it could swamp its bucket.
_MAX_UNSUMMED_ROWS = 1000
_VALUE = np.dtype([("hash", np.uint64, 2), ("group", np.int64), ("key", np.int32)])
#: A link, and the group of its first row. Those of the seal and of --pairs may close a cycle.
END = np.dtype([("link", LINK), ("group", np.int64), ("in_forest", bool), ("is_hidden", bool)])


def check_failed(fault: str) -> BrokenPromiseError:
    """Return the error for a failed check. `fault` is a clause that says what is wrong."""
    return BrokenPromiseError(
        f"The final check failed, so nothing was published: {fault}. Unless the storage damaged "
        "the files, this is a bug in kinsplit: please report it."
    )


def require(holds: bool | np.bool_, fault: str) -> None:
    """Raise `BrokenPromiseError` with this fault unless the condition holds."""
    if not holds:
        raise check_failed(fault)


class TieChecks(NamedTuple):
    """The shuffles that bring together the rows of a group, a value or a link, and the terms."""

    groups: Shuffle
    values: Shuffle
    #: To the partition of a link's second row.
    links: Shuffle
    #: Whether a held-out group may have no unsealed row, and a group in test may show no row.
    is_sealed: bool
    hides_test: bool


def plan(
    budget: Budget,
    sources: Sequence[RowSource],
    tied_rows: int,
    *,
    is_sealed: bool,
    hides_test: bool,
) -> TieChecks:
    """Size the check's shuffles for these partitions, of whose rows so many are not alone."""
    key_values = sum(scratch.count(source.files.keys) for source in sources)
    return TieChecks(
        Shuffle.by_hash(budget, GROUP_PART, tied_rows, "group"),
        Shuffle.by_hash(budget, _VALUE, key_values),
        Shuffle.by_position(budget, END, sources, "link.b"),
        is_sealed,
        hides_test,
    )


class GroupSums(NamedTuple):
    """The counts of some groups, of which there are `total`."""

    total: int
    #: For each split: the groups with rows there, and the sum of the squares of those rows.
    groups: list[int]
    squares: list[float]
    #: The groups with a row that was not sealed.
    unsealed: int


class TieOutputs(NamedTuple):
    """What one partition wrote to each shuffle, and what it stored for `link_files`."""

    groups: MapOutputs
    values: MapOutputs
    links: MapOutputs
    #: The counts of its rows that are alone.
    alone: GroupSums
    #: The hidden rows, as `INDEX`.
    hidden: Ranges


def as_ends(links: Ranges, in_forest: bool) -> Records:
    """Load `LINK` records as `END` records, whose groups `send` fills in."""
    return records(END, link=scratch.load(links, LINK), in_forest=in_forest)


def send(
    task: Task,
    ties: TieChecks,
    rows: Mapping[str, Array],
    start: int,
    keyed: Records,
    links: Bucket,
) -> TieOutputs:
    """Check a partition's rows that are alone, and shuffle its other groups, values and links.

    `rows` has the fields of `GROUP_PART` for each row, from position `start` on, as the manifests
    have them, with `split` in place of `rows`. `keyed` has the rows' `KEYED` records, and `links`
    the `END` records whose first row is here.
    """
    group, is_hidden = rows["group"], ~rows["shown"]
    # Row hashes are unique, and each group must have its root. So no other row is in such a group.
    is_alone = (rows["stated_rows"] == 1) & rows["has_root"]
    alone, tied = (
        {n: v.take(index) for n, v in rows.items()}
        for index in map(np.flatnonzero, (is_alone, ~is_alone))
    )
    in_split = np.eye(len(SPLITS), dtype=np.uint32).take(tied.pop("split"), axis=0)
    parts = records(GROUP_PART, **tied, rows=in_split)
    is_large = parts["stated_rows"] > _MAX_UNSUMMED_ROWS
    large, sums = _by_group(parts.compress(is_large))
    large["rows"], groups = sums.T, group[keyed["position"] - start]
    values = records(_VALUE, hash=keyed["hash"], key=keyed["key"], group=groups)
    link_outputs = []
    # One row can have millions of links.
    for ends in links.stream(task):
        first = ends["link"]["a"] - start
        ends["group"], ends["is_hidden"] = group[first], is_hidden[first]
        link_outputs += ties.links.write(task, ends)
    return TieOutputs(
        ties.groups.write(task, parts.compress(~is_large)) + ties.groups.write(task, large),
        ties.values.write(task, _one_group_each(values)),
        link_outputs,
        _checked_sums(
            alone, alone["split"] == np.arange(len(SPLITS), dtype=np.int8)[:, None], ties
        ),
        task.put(np.flatnonzero(is_hidden)),
    )


def _by_group(parts: Records) -> tuple[Records, Ints]:
    """Return one record for each group, and (splits, groups) row counts. Its parts must agree."""
    parts = parts.take(np.argsort(parts["group"]))
    starts = run_starts(parts["group"])
    sizes = run_starts(parts["group"], parts["stated_rows"])
    require(len(sizes) == len(starts), "the rows of a group disagree on its size")
    merged = parts.take(starts)
    for name in ("unsealed", "shown", "has_root"):
        merged[name] = np.logical_or.reduceat(parts[name], starts)
    merged["limit"] = np.minimum.reduceat(parts["limit"], starts)
    merged["fold"] = np.maximum.reduceat(parts["fold"], starts)
    # As an unsigned byte, -1 (no fold) is the largest.
    min_fold = np.minimum.reduceat(parts["fold"].view(np.uint8), starts).view(np.int8)
    require(np.array_equal(min_fold, merged["fold"]), "a group is in two folds")
    return merged, np.add.reduceat(parts["rows"].T.astype(np.int64, "C"), starts, axis=1)


def _one_group_each(values: Records) -> Records:
    first = first_with_value(values)
    require((values["group"] == values["group"][first]).all(), "a key's value is in two groups")
    return values.compress(first == np.arange(len(first)))


def check_groups(task: Task, bucket: Bucket, ties: TieChecks) -> GroupSums:
    """Check that each group in a bucket has its stated size and is in one split, and count them.

    A held-out group must have no row that is limited to train.
    """
    return _checked_sums(*_by_group(bucket.load()), ties)


def _checked_sums(groups: Records | Mapping[str, Array], rows: Array, ties: TieChecks) -> GroupSums:
    is_held, must_hide = rows[TRAIN + 1 : EXCLUDED].any(axis=0), (rows[TEST] > 0) & ties.hides_test
    must_train, is_unsealed = groups["limit"] == TRAIN, groups["unsealed"] & ties.is_sealed
    faults = {
        "crosses two splits": (rows[:EXCLUDED] > 0).sum(axis=0, dtype=np.int8) > 1,
        "has another size than its rows state": rows.sum(axis=0) != groups["stated_rows"],
        "has the number of a row outside it": ~groups["has_root"],
        "is held out, but one of its rows or key values was in train": is_held & must_train,
        "is in test, and shows a label that the vault hides": must_hide & groups["shown"],
        "is held out with a row that was not sealed": is_held & is_unsealed,
    }
    for fault, found in faults.items():
        if found.any():
            raise check_failed(f"group {groups['group'][found][0]} {fault}")
    sizes = [of_split[of_split > 0].astype(np.float64) for of_split in rows]
    squares = [float(of_split @ of_split) for of_split in sizes]
    return GroupSums(rows.shape[1], [*map(len, sizes)], squares, int(groups["unsealed"].sum()))


def check_values(task: Task, bucket: Bucket) -> int:
    """Check that each key value in a bucket is in one group, and return the number of values."""
    return len(_one_group_each(bucket.load()))


def checked_links(ends: Records, groups: Ints, start: int) -> Records:
    """Check that both rows of each link are in one group, and return the links of the forest.

    Each link's second row is in the partition that begins at `start`, whose rows have `groups`.
    """
    require((ends["group"] == groups[ends["link"]["b"] - start]).all(), "a link joins two groups")
    return ends.compress(ends["in_forest"])
