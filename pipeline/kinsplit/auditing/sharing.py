"""What rows share across blocks without a comparison: links, keys' values and groups."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kinsplit.arrays import Ints, Records, find_hashes, first_equal, greatest, records, scramble
from kinsplit.assignment.rules import EXCLUDED, SPLITS
from kinsplit.auditing.comparing import TIE
from kinsplit.auditing.given import splits_of
from kinsplit.groups.forest import LINK
from kinsplit.groups.members import Grouped, Members
from kinsplit.reading.keys import KEYED
from kinsplit.runtime import exchange
from kinsplit.runtime.exchange import BUCKET, Delivered, Exchange, Parcel, Spill, flatten
from kinsplit.runtime.tasks import Stage, Task

#: The `key` of a tie to a row of the same group.
BY_GROUP = -2
#: Some rows with one value of a key, or in one group: the first of the earliest set among them,
#: and how many are in each split.
_VALUE = np.dtype(
    [
        ("hash", np.uint64, 2),
        ("position", np.int64),
        ("rows", np.uint32, len(SPLITS)),
        ("key", np.int32),
        BUCKET,
        ("split", np.int8),
    ],
    align=True,
)


class GroupSums(NamedTuple):
    """For each split."""

    groups: list[int]
    #: The sum of the squares of its groups' rows there.
    squares: list[float]
    #: Its rows whose group has a row in a later set.
    preceding: list[int]


def deliver_ties(
    stage: Stage, blocks: Sequence[Grouped], ties: Sequence[Parcel], links: Sequence[Parcel]
) -> Delivered:
    """For each block, the `TIE` records of its rows: these, and both ways of each link."""
    to, block_rows = Exchange(TIE, len(blocks), stage.budget.fan_out), blocks[0].source.block.stop
    most = stage.budget.task_bytes // (4 * TIE.itemsize)
    jobs = [(own, block_rows, to) for own in exchange.batches(links, most)]
    asked = to.deliver(stage, "ends", flatten(stage.map("ends", _send_ends, jobs)))
    answers = ((b, own, block_rows, to) for b, own in zip(blocks, asked, strict=True) if own)
    sent = stage.map("answer", _answer, answers)
    jobs = [(own, block_rows, to) for own in exchange.batches(ties, most)]
    return to.deliver(stage, "ties", flatten(sent + stage.map("sort", _send_ties, jobs)))


def _send_ends(task: Task, parcels: Sequence[Parcel], block_rows: int, to: Exchange) -> list[Spill]:
    links = exchange.load(parcels, LINK)
    partner, own = np.concatenate([links["b"], links["a"]]), np.tile(links, 2)
    ties = records(
        TIE,
        position=np.concatenate([links["a"], links["b"]]),
        partner=partner,
        similarity=own["similarity"],
        key=own["key"],
        bucket=partner // block_rows,
    )
    return to.send(task.url("ends"), ties)


def _answer(
    task: Task, block: Grouped, parcels: Sequence[Parcel], block_rows: int, to: Exchange
) -> list[Spill]:
    split, spills = splits_of(block.load()), []
    for number, ties in enumerate(exchange.stream(task, parcels, TIE)):
        ties["partner_split"] = split[ties["partner"] - block.source.block.start]
        ties["bucket"] = ties["position"] // block_rows
        spills += to.send(task.url(number), ties.compress(ties["partner_split"] != EXCLUDED))
    return spills


def _send_ties(task: Task, parcels: Sequence[Parcel], block_rows: int, to: Exchange) -> list[Spill]:
    ties = exchange.load(parcels, TIE)
    ties["bucket"] = ties["position"] // block_rows
    return to.send(task.url("ties"), ties)


def earliest(stage: Stage, blocks: Sequence[Grouped]) -> tuple[Delivered, GroupSums]:
    """For each block, the parcels for `ties_by_value`."""
    budget, rows = stage.budget, blocks[-1].source.block.stop
    values = rows + sum(exchange.count(block.source.files.keys) for block in blocks)
    by_value = Exchange(_VALUE, budget.parts(values * _VALUE.itemsize), budget.fan_out)
    by_block = Exchange(_VALUE, len(blocks), budget.fan_out)
    offered, alone = zip(*stage.map("offer", _offer, [(b, by_value) for b in blocks]), strict=True)
    buckets = by_value.deliver(stage, "values", flatten(offered))
    jobs = ((own, blocks[0].source.block.stop, by_block) for own in buckets)
    replies, sums = zip(*stage.map("meet", _meet, jobs), strict=True)
    groups, squares, preceding = np.sum([*sums, *alone], axis=0)
    whole = GroupSums(groups.astype(int).tolist(), squares.tolist(), preceding.astype(int).tolist())
    return by_block.deliver(stage, "replies", flatten(replies)), whole


def ties_by_value(block: Grouped, rows: Members, parcels: Sequence[Parcel]) -> Records:
    """A `TIE` for each value, and each group, of a row that an earlier set has too."""
    own, theirs = _values(block, rows), exchange.load(parcels, _VALUE)
    index, is_found = find_hashes(theirs["hash"], own["hash"])
    own, theirs = own.compress(is_found), theirs.take(index[is_found])
    partners = {"partner": theirs["position"], "partner_split": theirs["split"]}
    return records(TIE, position=own["position"], key=own["key"], similarity=np.nan, **partners)


def _values(block: Grouped, rows: Members) -> Records:
    start, keyed = block.source.block.start, exchange.load(block.source.files.keys, KEYED)
    tied = np.flatnonzero(rows.group_rows > 1)
    groups = np.repeat(scramble(rows.group[tied], 0)[:, None], 2, axis=1)
    own = np.concatenate(
        [
            records(_VALUE, position=keyed["position"], hash=keyed["hash"], key=keyed["key"]),
            records(_VALUE, position=start + tied, hash=groups, key=BY_GROUP),
        ]
    )
    own["hash"] ^= scramble(own["key"], 0)[:, None]
    own["split"] = splits_of(rows)[own["position"] - start]
    own["rows"] = np.eye(len(SPLITS), dtype=np.uint32)[own["split"]]
    return own


def _united(values: Records) -> tuple[Records, Ints, Ints]:
    """The first record of each value's earliest set, its rows by split, and each one's index."""
    first = first_equal(*values["hash"].T)
    index = (np.cumsum(first == np.arange(len(first))) - 1)[first]
    count = int(index.max(initial=-1)) + 1
    order = values["split"].astype(np.int64) << 48 | values["position"]
    least = -greatest(index, -order, count)
    heads = np.empty(count, _VALUE)
    heads[index[order == least[index]]] = values.compress(order == least[index])
    sums = np.transpose([np.bincount(index, own, count) for own in values["rows"].T])
    return heads, sums.astype(np.int64), index


def _offer(task: Task, block: Grouped, to: Exchange) -> tuple[list[Spill], GroupSums]:
    rows = block.load()
    heads, sums, _ = _united(_values(block, rows))
    heads["rows"], heads["bucket"] = sums, heads["hash"][:, 0] % to.buckets
    alone = np.bincount(splits_of(rows)[rows.group_rows == 1], minlength=len(SPLITS)).tolist()
    return to.send(task.url("values"), heads), GroupSums(alone, alone, [0] * len(SPLITS))


def _meet(
    task: Task, parcels: Sequence[Parcel], block_rows: int, to: Exchange
) -> tuple[list[Spill], GroupSums]:
    values = exchange.load(parcels, _VALUE)
    heads, sums, index = _united(values)
    is_later = np.arange(EXCLUDED) > heads["split"][index, None]
    asks = ((values["rows"][:, :EXCLUDED] > 0) & is_later).any(axis=1)
    replies = heads.take(index[asks])
    replies["bucket"] = values["position"][asks] // block_rows
    sums = sums[heads["key"] == BY_GROUP]
    preceding = [
        int(sums[sums[:, n + 1 : EXCLUDED].any(axis=1), n].sum()) for n in range(len(SPLITS))
    ]
    squares = (sums.astype(np.float64) ** 2).sum(axis=0).tolist()
    return to.send(task.url("replies"), replies), GroupSums(
        (sums > 0).sum(axis=0).tolist(), squares, preceding
    )
