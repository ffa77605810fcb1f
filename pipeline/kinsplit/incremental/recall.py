"""The history stage: give every row its past, and carry over the links that still hold.

An old group is *intact* if all its rows are there with the digests that they had. Its links and its
seal then still hold. All other rows are *fresh*.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kinsplit.arrays import Array, find, find_hashes, records, scramble
from kinsplit.errors import InputError
from kinsplit.groups import forest, lookup, past
from kinsplit.groups.known import END, first_id
from kinsplit.groups.past import ABSENT, NO_FOLD, PAST, Memory, Place
from kinsplit.incremental import bound, codes, entries, ledger
from kinsplit.incremental.ledger import ALONE, ENTRY, NO_DIGEST, Kept
from kinsplit.incremental.previous import Previous
from kinsplit.incremental.ties import Tied
from kinsplit.job import Job
from kinsplit.kernel.signatures import IDENTITY, are_alike
from kinsplit.names import quoted
from kinsplit.reading import values
from kinsplit.runtime import exchange, scratch
from kinsplit.runtime.exchange import BUCKET, Exchange, Parcel, Spill, flatten
from kinsplit.runtime.tasks import Stage, Task
from kinsplit.seal.deleted import Deleted
from kinsplit.search.near import NO_CELL
from kinsplit.search.stage import CELL

_ROW = np.dtype(
    [("hash", np.uint64, 2), *IDENTITY.descr, ("position", np.int64), BUCKET], align=True
)
#: What a row is told. Those of a broken group get a second record, with `position` alone.
_REPLY = np.dtype([("position", np.int64), BUCKET, ("cell", CELL), ("past", PAST)], align=True)
#: A row of an old group: its position then, and now unless it is absent or changed.
_MEMBER = np.dtype([("group", np.int64), ("old", np.int64), ("new", np.int64), BUCKET], align=True)
_LINK = np.dtype([("group", np.int64), ("link", forest.LINK), BUCKET], align=True)
#: What an id keeps while it is absent.
_LASTING = ("place", "limit", "used", "fold", "memory")


class Recalled(NamedTuple):
    #: For each block, a `PAST` record for each row, and its cell unless it is fresh.
    urls: list[str]
    cell_urls: list[str]
    links: list[Parcel]
    #: `ENTRY` records of the ids that the corpus now lacks.
    absent: list[Parcel]
    deleted: Deleted
    new_rows: int
    fresh_rows: int
    #: The rows that have trained with another vector than they have now.
    changed_rows: int


class _Routes(NamedTuple):
    block_rows: int
    replies: Exchange
    members: Exchange
    codes: Exchange
    is_merging: bool
    is_cleared: bool
    is_reused: bool
    is_rolling: bool
    keeps_folds: bool


class _Met(NamedTuple):
    replies: list[Spill]
    members: list[Spill]
    codes: list[Spill]
    absent: list[Parcel]
    #: In a merge, the entries of the ids that any of the splits has forgotten.
    forgotten: list[Parcel]
    found_rows: int
    changed_rows: int


def recall(
    stage: Stage,
    job: Job,
    previous: Previous,
    blocks: Sequence[Tied],
    dangling: Sequence[Parcel],
    naming: lookup.Naming,
) -> Recalled:
    """Raises `InputError` if no row has an id that an earlier run knows."""
    budget, rows, old_rows = stage.budget, blocks[-1].block.stop, previous.report.inputs.rows
    width = max(split.state.dimensions for split in previous.splits)
    size = sum(map(entries.size_in_memory, previous.splits)) + rows * _ROW.itemsize
    by_id, asked = (Exchange(dtype, budget.parts(size), budget.fan_out) for dtype in (ENTRY, _ROW))
    offers = [(file, by_id) for file in entries.files(previous)]
    old = by_id.deliver(stage, "old", flatten(stage.map("offer", entries.send_by_id, offers)))
    new = asked.deliver(stage, "new", flatten(stage.map("ask", _ask, [(b, asked) for b in blocks])))

    group_parts = budget.parts(old_rows * _MEMBER.itemsize)
    routes = _Routes(
        block_rows=blocks[0].block.stop,
        replies=Exchange(_REPLY, len(blocks), budget.fan_out),
        members=Exchange(_MEMBER, group_parts, budget.fan_out),
        codes=Exchange(codes.WANTED, len(previous.in_all(ledger.CODES)) + 1, budget.fan_out),
        is_merging=bool(previous.merged),
        is_cleared=previous.clears(job),
        is_reused=previous.proves(job),
        is_rolling=job.roll_forward,
        keeps_folds=previous.keeps_folds(job),
    )
    met = stage.map("meet", _meet, ((*own, routes) for own in zip(old, new, strict=True)))
    if not (found := sum(own.found_rows for own in met)):
        raise _no_match(stage, previous, blocks[0])
    replies = routes.replies.deliver(stage, "replies", flatten(own.replies for own in met))

    links, breaks = list[Parcel](), list[Spill]()
    if routes.is_reused:
        links, breaks = _carry_all(stage, previous, flatten(own.members for own in met), routes)
    broken = routes.replies.deliver(stage, "broken", breaks)
    absent = [own.absent for own in met]
    wanted = routes.codes.deliver(stage, "wanted", flatten(own.codes for own in met))
    ids = codes.Ids(new, _ROW, [own.forgotten for own in met])
    deleted = codes.collect(stage, previous, wanted, ids, width)
    trained = bound.by_values(stage, naming, previous, blocks)
    partners = bound.by_known_pairs(stage, dangling, absent, blocks)
    told = zip(blocks, replies, broken, trained, partners, strict=True)
    jobs = ((*own, naming, job.roll_forward, bool(deleted.codes)) for own in told)
    urls, cells, fresh = zip(*stage.map("tell", _tell, jobs), strict=True)
    counts = (rows - found, sum(fresh), sum(own.changed_rows for own in met))
    return Recalled(list(urls), list(cells), links, flatten(absent), deleted, *counts)


def _no_match(stage: Stage, previous: Previous, block: Tied) -> InputError:
    ours = stage.one("example", first_id, block.files)
    [theirs] = values.spell(previous.under("manifest/train/")[0].table(["id"])["id"][:1]) or [""]
    return InputError(
        f"{previous.output} has none of the corpus's ids. The corpus has ids such as "
        f"{quoted(ours)}, and that split such as {quoted(theirs)}. Name an earlier split of this "
        "corpus, or make the ids agree with --derive."
    )


def _ask(task: Task, tied: Tied, to: Exchange) -> list[Spill]:
    hashes = tied.files.load_hashes()
    identities = tied.identities(task)
    sent = records(
        _ROW,
        hash=hashes,
        digest=identities["digest"],
        signature=identities["signature"],
        position=tied.block.positions,
        bucket=hashes[:, 0] % to.buckets,
    )
    return to.send(task.url("rows"), sent)


def _meet(task: Task, offered: Sequence[Parcel], asked: Sequence[Parcel], routes: _Routes) -> _Met:
    old, new = exchange.load(offered, ENTRY), exchange.load(asked, _ROW)
    if not routes.keeps_folds:
        old["fold"] = NO_FOLD
    index, is_there = find_hashes(new["hash"], old["hash"])
    is_alike = is_there.copy()
    is_alike[is_there] = are_alike(old["signature"][is_there], new["signature"][index[is_there]])
    lost = codes.lost_by(old, is_alike)
    if routes.is_merging:
        old, is_first = entries.merged(old)
        index, is_there, is_alike = index[is_first], is_there[is_first], is_alike[is_first]
    known, now = old if is_there.all() else old.compress(is_there), new.take(index[is_there])
    is_same = (known["digest"] == now["digest"]) & (known["digest"] != NO_DIGEST) & routes.is_reused
    told = {name: known[name] for name in _LASTING}
    told |= {"was": known["split"], "fresh": ~is_same, "proved": is_same & known["sealed"]}
    told["clear"] = known["clear"] & is_alike[is_there] & routes.is_cleared
    bucket = now["position"] // routes.block_rows
    replies = records(_REPLY, position=now["position"], bucket=bucket, cell=known["cell"])
    for name, column in told.items():
        replies["past"][name] = column

    positions = np.full(len(old), -1)
    positions[is_there] = np.where(is_same, now["position"], -1)
    grouped = np.flatnonzero((old["group"] != ALONE) & routes.is_reused)
    group = old["group"][grouped]
    members = records(
        _MEMBER,
        group=group,
        old=old["position"][grouped],
        new=positions[grouped],
        bucket=_bucket(group, routes.members),
    )
    absent, is_forgotten = old.compress(~is_there), old["memory"] == Memory.FORGOTTEN.value
    blank = {"group": ALONE, "split": ABSENT}
    absent = records(ENTRY, **{name: absent[name] for name in ("hash", *_LASTING)}, **blank)
    if routes.is_rolling:
        absent["place"] = Place.UNUSED
    return _Met(
        routes.replies.send(task.url("replies"), replies),
        routes.members.send(task.url("members"), members),
        routes.codes.send(task.url("codes"), lost),
        exchange.put(task.url("absent"), absent),
        exchange.put(task.url("forgotten"), old.compress(is_forgotten & routes.is_merging)),
        len(known),
        int(np.sum(known["has_code"] & ~is_alike[is_there])),
    )


def _bucket(groups: Array, to: Exchange) -> Array:
    return scramble(groups, 0) % np.uint64(to.buckets)


def _carry_all(
    stage: Stage, previous: Previous, sent: Sequence[Spill], routes: _Routes
) -> tuple[list[Parcel], list[Spill]]:
    """The pair links of the intact groups, and word to the rows of the others."""
    members = routes.members.deliver(stage, "members", sent)
    by_group = Exchange(_LINK, routes.members.buckets, stage.budget.fan_out)
    state = previous.state
    starts = pa.table({"shard": list(state.starts), "start": list(state.starts.values())})
    scratch.write_table(starts_url := stage.url("starts"), starts)
    jobs = [(file, starts_url, state.giants, by_group) for file in previous.under("links/")]
    links = by_group.deliver(stage, "links", flatten(stage.map("read-links", _read_links, jobs)))
    carried = stage.map(
        "carry", _carry, ((*own, routes) for own in zip(members, links, strict=True))
    )
    return flatten(own for own, _ in carried), flatten(own for _, own in carried)


def _read_links(
    task: Task, file: Kept, starts_url: str, giants: list[int], to: Exchange
) -> list[Spill]:
    table, starts = file.table(), scratch.read_table(starts_url)
    # Keys and known pairs are linked again in any case.
    is_giant = pc.is_in(table["group"], pa.array(giants, pa.int64()))
    table = table.filter(pc.and_not(table["similarity"].is_valid(), is_giant))
    names = starts["shard"].combine_chunks().cast(pa.large_string())
    a, b = (
        starts["start"].take(pc.index_in(table[f"shard_{end}"], names)).to_numpy()
        + table[f"row_{end}"].to_numpy()
        for end in "ab"
    )
    group, links = (
        table["group"].to_numpy(),
        forest.pair_links(a, b, table["similarity"].to_numpy()),
    )
    return to.send(
        task.url("links"), records(_LINK, group=group, link=links, bucket=_bucket(group, to))
    )


def _carry(
    task: Task, member_parcels: Sequence[Parcel], link_parcels: Sequence[Parcel], routes: _Routes
) -> tuple[list[Parcel], list[Spill]]:
    members, old = exchange.load(member_parcels, _MEMBER), exchange.load(link_parcels, _LINK)
    broken = members["group"][members["new"] < 0]
    links = old["link"].compress(~find(broken, old["group"])[1])
    for end in "ab":
        links[end] = members["new"][find(members["old"], links[end])[0]]
    left = members["new"][find(broken, members["group"])[1] & (members["new"] >= 0)]
    word = records(_REPLY, position=left, bucket=left // routes.block_rows)
    return exchange.put(task.url("links"), links), routes.replies.send(task.url("broken"), word)


def _tell(
    task: Task,
    tied: Tied,
    replies: Sequence[Parcel],
    broken: Sequence[Parcel],
    trained: Sequence[Parcel],
    partners: Sequence[Parcel],
    naming: lookup.Naming,
    is_rolling: bool,
    has_deleted: bool,
) -> tuple[str, str, int]:
    start, told = tied.block.start, exchange.load(replies, _REPLY)
    own = past.unknown(tied.block.stop - start)
    rows, cells = told["position"] - start, np.empty(len(own), CELL)
    own["clear"] = False
    own.view(f"V{PAST.itemsize}")[rows] = told["past"].view(f"V{PAST.itemsize}")
    cells[rows] = told["cell"]
    rows = exchange.load(broken, _REPLY)["position"] - start
    own["fresh"][rows], own["proved"][rows] = True, False
    if trained:
        found = lookup.found(tied.in_all_forms, naming, trained)
        own["limit"][found["position"] - start] = Place.TRAIN
    for ends in exchange.stream(task, partners, END):
        own["limit"][ends["position"] - start] = Place.TRAIN
    if is_rolling:
        own["place"] = Place.NEW
    own["clear"] |= not has_deleted
    own["mark"] = past.marks(own["place"], own["limit"])
    scratch.write_array(task.url("past"), own)
    cells[own["fresh"]] = NO_CELL
    scratch.write_array(task.url("cells"), cells)
    return task.url("past"), task.url("cells"), int(own["fresh"].sum())
