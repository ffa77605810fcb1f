"""The audit's seal: compare held-out rows with every row, exactly, and note their best partners."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kinsplit.arrays import INDEX, Array, Mask, Records, records, uniform
from kinsplit.assignment.rules import EXCLUDED, Lot
from kinsplit.auditing.given import splits_of
from kinsplit.groups import merge
from kinsplit.groups.forest import BY_PAIR
from kinsplit.groups.members import Grouped, Members
from kinsplit.groups.merge import BRIDGE
from kinsplit.groups.past import is_held_out
from kinsplit.runtime import exchange
from kinsplit.runtime.exchange import Parcel, flatten
from kinsplit.runtime.tasks import Stage, Task
from kinsplit.seal import stage as seal
from kinsplit.seal.stage import Coded, Terms

#: A row, and one that it is tied to. `key` and `similarity` are as in a link.
TIE = np.dtype(
    [
        ("position", np.int64),
        ("partner", np.int64),
        ("similarity", np.float64),
        ("key", np.int32),
        ("partner_split", np.int8),
        exchange.BUCKET,
    ],
    align=True,
)


class Scrutiny(NamedTuple):
    terms: Terms
    seed: int
    #: The label's place among the class columns, if labels can disagree.
    label_column: int | None

    def is_sampled(self, rows: Members) -> Mask:
        return uniform(rows.tag, self.seed, Lot.SEAL) < self.terms.share

    def labels(self, rows: Members) -> Array:
        column = self.label_column
        return np.zeros(len(rows.tag), np.uint64) if column is None else rows.label_hashes(column)


class Compared(NamedTuple):
    #: `TIE` records: each row's best partner in an earlier set, and one in its own.
    ties: list[Parcel]
    #: What joins the groups that the search left apart, as links and as `BRIDGE`.
    missed: list[Parcel]
    bridges: list[Parcel]
    labelled_pairs: int
    disagreeing_pairs: int
    met_itself: int


def compare(
    stage: Stage,
    scrutiny: Scrutiny,
    blocks: Sequence[tuple[Grouped, Coded]],
    sealed: Sequence[list[Parcel]],
) -> tuple[list[list[Parcel]], Compared]:
    """One round. Returns each block's rows that are sealed by now, and what the new ones showed."""
    jobs = [(*block, done, scrutiny) for block, done in zip(blocks, sealed, strict=True)]
    rows, queries = zip(*stage.map("select", _select, jobs), strict=True)
    more = (("split", np.int8), ("label", np.uint64))
    query = seal.query_dtype(blocks[0][1].vectors, scrutiny.terms.fit, *more)
    batches = seal.batched(stage, "gather", flatten(queries), query, len(blocks))
    found = stage.map(
        "compare", _compare, [(*b, own, query, scrutiny) for own in batches for b in blocks]
    )
    whole = Compared(
        flatten(own.ties for own in found),
        flatten(own.missed for own in found),
        flatten(own.bridges for own in found),
        sum(own.labelled_pairs for own in found),
        sum(own.disagreeing_pairs for own in found),
        sum(own.met_itself for own in found),
    )
    seal.check_met(whole.met_itself, exchange.count(flatten(queries)))
    return [before + new for before, new in zip(sealed, rows, strict=True)], whole


def count_unsealed(stage: Stage, blocks: Sequence[Grouped], sealed: Sequence[list[Parcel]]) -> int:
    """The rows that the next round of an exact seal would take."""
    jobs = list(zip(blocks, sealed, strict=True))
    return stage.fold("count", _count_unsealed, jobs, lambda counts: sum(counts))


def _count_unsealed(block: Grouped, sealed: Sequence[Parcel]) -> int:
    return int(_is_unsealed(block.load(), sealed).sum())


def _is_unsealed(members: Members, sealed: Sequence[Parcel]) -> Mask:
    # A chain to train may run through rows that are in no set, until the group has reached it.
    wanted = (is_held_out(splits_of(members)) | is_held_out(members.group_mark)) & ~members.bad
    wanted[exchange.load(sealed, INDEX)] = False
    return wanted


def _select(
    task: Task, block: Grouped, coded: Coded, sealed: Sequence[Parcel], scrutiny: Scrutiny
) -> tuple[list[Parcel], list[Parcel]]:
    members = block.load()
    split = splits_of(members)
    rows = np.flatnonzero(_is_unsealed(members, sealed) & scrutiny.is_sampled(members))
    more = {"split": split, "label": scrutiny.labels(members)}
    queries = seal.queries_of(task, block, members, coded, scrutiny.terms.fit, rows, **more)
    parcels = flatten(exchange.put(task.url(part[0]), own) for part, own in queries)
    return exchange.put(task.url("rows"), rows), parcels


def _compare(
    task: Task,
    block: Grouped,
    coded: Coded,
    batch: Sequence[Parcel],
    query: np.dtype[np.void],
    scrutiny: Scrutiny,
) -> Compared:
    members, queries, first = block.load(), exchange.load(batch, query), block.source.block.start
    split, label, is_query = (
        splits_of(members),
        scrutiny.labels(members),
        scrutiny.is_sampled(members),
    )
    is_query &= is_held_out(split)
    own, own_split, own_label = (queries[name].copy() for name in ("position", "split", "label"))
    own_group, own = queries["of"]["group"].copy(), own - first
    # For each query, a row of an earlier set and one of its own.
    best, partner = np.zeros(2 * len(own)), np.full(2 * len(own), -1)
    missed, counts = np.empty(0, BRIDGE), np.zeros(3, np.int64)
    for start, batches in seal.pairs_with(task, coded, scrutiny.terms, queries, members.bad, own):
        for found in batches:
            rows, b = start + found.a, found.b
            is_other, is_held = rows != own[b], own_split[b] != EXCLUDED
            tied = np.flatnonzero(is_other & is_held & (split[rows] <= own_split[b]))
            slots = 2 * b[tied] + (split[rows[tied]] == own_split[b[tied]])
            _keep_best(best, partner, slots, found.similarity[tied], rows[tied])
            # Two queries meet twice.
            is_counted = is_held & ((rows < own[b]) | ~is_query[rows]) & (split[rows] != EXCLUDED)
            is_counted &= (label[rows] != 0) & (own_label[b] != 0)
            differ = is_counted & (label[rows] != own_label[b])
            counts += [is_counted.sum(), differ.sum(), np.sum(~is_other)]
            if len(apart := np.flatnonzero(members.group[rows] != own_group[b])):
                new = seal.bridges(block, members, queries, start, found, apart)
                missed = merge.spanning(np.concatenate([missed, new]))
    slots = np.flatnonzero(partner >= 0)
    ties = records(
        TIE,
        position=first + own[slots // 2],
        partner=first + partner[slots],
        similarity=best[slots],
        key=BY_PAIR,
        partner_split=split[partner[slots]],
    )
    kept: dict[str, Records] = {"ties": ties, "missed": missed["link"], "bridges": missed}
    parcels = [exchange.put(task.url(name), some) for name, some in kept.items()]
    return Compared(parcels[0], parcels[1], parcels[2], *counts.tolist())


def _keep_best(best: Array, partner: Array, slots: Array, similarity: Array, rows: Array) -> None:
    """Of equals, the first row stays, however the pairs are batched."""
    before = best[slots]
    np.maximum.at(best, slots, similarity)
    partner[slots[best[slots] > before]] = np.iinfo(partner.dtype).max
    wins = similarity == best[slots]
    np.minimum.at(partner, slots[wins], rows[wins])
