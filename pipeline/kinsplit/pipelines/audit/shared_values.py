"""Ties between rows that need no vectors compared: links, values of keys, and groups."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kinsplit.core.arrays import (
    Ints,
    Records,
    find_hashes,
    first_equal,
    hash64,
    max_by_index,
    records,
)
from kinsplit.core.schema import EXCLUDED, SPLITS
from kinsplit.engine import BUCKET, Bucket, Executor, MapOutputs, Ranges, Shuffle, Shuffled, Task
from kinsplit.pipelines.audit.comparison import TIE
from kinsplit.pipelines.audit.given_sets import splits_of
from kinsplit.stages.components.forest import LINK
from kinsplit.stages.members import Members, MemberSource
from kinsplit.storage import scratch

#: The `key` of a tie to a row of the same group.
BY_GROUP = -2
#: The first row of the earliest set that has a value of a key, or a group, and rows by split.
_SUMMARY = [("position", np.int64), ("rows", np.uint32, len(SPLITS)), ("key", np.int32)]
_VALUE = np.dtype([("hash", np.uint64, 2), *_SUMMARY, BUCKET, ("split", np.int8)], align=True)


class GroupSums(NamedTuple):
    """Sums over the groups. Each list has an item for each of `SPLITS`."""

    groups: list[int]
    #: The sum of the squares of its groups' rows there.
    squares: list[float]
    #: Its rows whose group has a row in a later set.
    preceding: list[int]


def direct_ties(
    executor: Executor, sources: Sequence[MemberSource], ties: Ranges, links: Ranges
) -> Shuffled:
    """Shuffle `TIE` records to their rows' partitions: `ties`, and both directions of `links`.

    A link to an excluded partner is dropped.
    """
    to, size = Shuffle.by_position(executor.budget, TIE, sources), executor.budget.records(TIE, 4)
    by_partner = to.aligned(TIE, "partner")
    ends = by_partner.map(executor, "ends", _both_ways, zip(scratch.batches(links, size)))
    lookups = ((source, ends[n], to) for n, source in enumerate(sources) if ends[n])
    outputs = executor.map("answer", _with_partner_splits, lookups)
    jobs = [(batch, TIE) for batch in scratch.batches(ties, size)]
    return to.read(executor, "ties", outputs + to.written(executor, "sort", scratch.load, jobs))


def _both_ways(ranges: Ranges) -> Records:
    links = scratch.load(ranges, LINK)
    a, b, twice = links["a"], links["b"], np.tile(links, 2)
    ends = {"position": np.concatenate([a, b]), "partner": np.concatenate([b, a])}
    return records(TIE, **ends, similarity=twice["similarity"], key=twice["key"])


def _with_partner_splits(
    task: Task, source: MemberSource, bucket: Bucket, to: Shuffle
) -> MapOutputs:
    split, outputs = splits_of(source.load()), []
    for ties in bucket.stream(task):
        ties["partner_split"] = split[ties["partner"] - source.start]
        outputs += to.write(task, ties.compress(ties["partner_split"] != EXCLUDED))
    return outputs


def earliest(executor: Executor, sources: Sequence[MemberSource]) -> tuple[Shuffled, GroupSums]:
    """Find the earliest set of each value of a key, and of each group.

    Returns a bucket for each partition, to pass to `ties_by_value`, and the sums over all groups.
    """
    values = sources[-1].stop + sum(scratch.count(source.files.keys) for source in sources)
    by_value = Shuffle.by_hash(executor.budget, _VALUE, values)
    back = Shuffle(_VALUE, len(sources), executor.budget.fan_out)
    outputs, alone = zip(*executor.each("values", _send_values, sources, by_value), strict=True)
    buckets = by_value.read(executor, "values", outputs)
    results = executor.each("unite", _reply, buckets, sources[0].stop, back)
    replies, sums = zip(*results, strict=True)
    groups, squares, preceding = np.sum([*sums, *alone], axis=0)
    total = GroupSums(groups.astype(int).tolist(), squares.tolist(), preceding.astype(int).tolist())
    return back.read(executor, "replies", replies), total


def ties_by_value(source: MemberSource, rows: Members, bucket: Bucket) -> Records:
    """Return a `TIE` from each row to the first row that has its key's value, or its group.

    Only values that this partition has in a later set than their earliest are covered.
    """
    ours, theirs = _values(source, rows), bucket.load()
    index, is_found = find_hashes(theirs["hash"], ours["hash"])
    ours, theirs = ours.compress(is_found), theirs.take(index[is_found])
    partners = {"partner": theirs["position"], "partner_split": theirs["split"]}
    return records(TIE, position=ours["position"], key=ours["key"], similarity=np.nan, **partners)


def _values(source: MemberSource, rows: Members) -> Records:
    """A `_VALUE` record for each value of each row's keys, and for its group unless it is alone."""
    keyed, tied = source.keyed(), np.flatnonzero(rows.group_rows > 1)
    groups = np.repeat(hash64(rows.group[tied], 0)[:, None], 2, axis=1)
    of_keys = records(_VALUE, position=keyed["position"], hash=keyed["hash"], key=keyed["key"])
    of_groups = records(_VALUE, position=source.start + tied, hash=groups, key=BY_GROUP)
    values = np.concatenate([of_keys, of_groups])
    values["hash"] ^= hash64(values["key"], 0)[:, None]
    values["split"] = splits_of(rows)[values["position"] - source.start]
    values["rows"] = np.eye(len(SPLITS), dtype=np.uint32)[values["split"]]
    return values


def _summarised(values: Records) -> tuple[Records, Ints, Ints]:
    """Combine the records that have equal hashes.

    Returns each value's first record in its earliest set, the values' rows as (values, splits), and
    each input record's index in those.
    """
    first = first_equal(*values["hash"].T)
    index = (np.cumsum(first == np.arange(len(first))) - 1)[first]
    count = int(index.max(initial=-1)) + 1
    order = values["split"].astype(np.int64) << 48 | values["position"]
    is_head = order == -max_by_index(index, -order, count)[index]
    heads = np.empty(count, _VALUE)
    heads[index[is_head]] = values.compress(is_head)
    sums = np.transpose([np.bincount(index, column, count) for column in values["rows"].T])
    return heads, sums.astype(np.int64), index


def _send_values(task: Task, source: MemberSource, to: Shuffle) -> tuple[MapOutputs, GroupSums]:
    rows = source.load()
    heads, sums, _ = _summarised(_values(source, rows))
    heads["rows"] = sums
    alone = np.bincount(splits_of(rows)[rows.group_rows == 1], minlength=len(SPLITS)).tolist()
    return to.write(task, heads), GroupSums(alone, alone, [0] * len(SPLITS))


def _reply(
    task: Task, bucket: Bucket, partition_rows: int, to: Shuffle
) -> tuple[MapOutputs, GroupSums]:
    """Send each value's earliest row to the partitions that have the value in a later set."""
    values = bucket.load()
    heads, sums, index = _summarised(values)
    is_later = np.arange(EXCLUDED) > heads["split"][index, None]
    needs_reply = ((values["rows"][:, :EXCLUDED] > 0) & is_later).any(axis=1)
    replies = heads.take(index[needs_reply])
    replies["bucket"] = values["position"][needs_reply] // partition_rows
    sums = sums[heads["key"] == BY_GROUP]
    preceding = [int(sums[sums[:, n + 1 : EXCLUDED].any(1), n].sum()) for n in range(len(SPLITS))]
    squares = (sums.astype(np.float64) ** 2).sum(axis=0).tolist()
    groups = (sums > 0).sum(axis=0).tolist()
    return to.write(task, replies), GroupSums(groups, squares, preceding)
