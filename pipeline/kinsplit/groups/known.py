"""The pairs stage: link the rows whose ids a table lists side by side."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from kinsplit.arrays import find_hashes, records
from kinsplit.errors import InputError
from kinsplit.groups import forest
from kinsplit.names import quoted
from kinsplit.reading import frames, values
from kinsplit.reading.frames import View
from kinsplit.reading.others import PairList
from kinsplit.reading.row_files import RowFiles
from kinsplit.reading.rows import HASHED
from kinsplit.reading.shards import Block, Table
from kinsplit.runtime import exchange
from kinsplit.runtime.exchange import BUCKET, Delivered, Exchange, Parcel, Spill, flatten
from kinsplit.runtime.tasks import Stage, Task

#: The id in cell `cell` of the table, which has two a row, and half the hash of the id beside it.
_LISTED = np.dtype(
    [("hash", np.uint64, 2), ("cell", np.int64), ("partner", np.uint64), BUCKET], align=True
)
#: The same, with the position of the row that has the id.
END = np.dtype([("position", np.int64), ("cell", np.int64), ("partner", np.uint64), BUCKET])


class Known(NamedTuple):
    links: list[Parcel]
    #: `END` records, for every id that a row has.
    ends: list[Parcel]
    #: Those of them whose partner no row has.
    dangling: list[Parcel]
    #: The cells that hold no row's id, and the first of them.
    unknown_ids: int
    example: str | None


def link_known(
    stage: Stage, pairs: PairList, key: int, corpus: Table, blocks: Sequence[RowFiles]
) -> Known:
    """Raises `InputError` if the table has ids, and no row has any of them."""
    budget, table = stage.budget, pairs.table
    if not table.rows:
        return Known([], [], [], 0, None)
    parts = budget.parts(corpus.rows * HASHED.itemsize)
    by_cell, ids = (
        Exchange(_LISTED, parts, budget.fan_out),
        ids_by_hash(stage, corpus, blocks, parts),
    )
    view = View(pairs.ends)
    read = stage.map("read", _read, [(block, view, by_cell) for block in table.blocks])
    cells = by_cell.deliver(stage, "cells", flatten(read))

    by_block = Exchange(END, len(table.blocks), budget.fan_out)
    # One id may be in millions of pairs.
    meetings = (
        (own, batch, 2 * table.block_rows, by_block)
        for own, listed in zip(ids, cells, strict=True)
        for batch in exchange.batches(listed, budget.task_bytes // (2 * _LISTED.itemsize))
    )
    met = by_block.deliver(stage, "ends", flatten(stage.map("meet", _meet, meetings)))
    tied = stage.map(
        "tie", _tie, ((*own, view, key) for own in zip(table.blocks, met, strict=True))
    )
    ends = flatten(own.ends for own in tied)
    example = next(filter(None, (own.example for own in tied)), "")
    if not ends:
        ours = stage.one("example", first_id, blocks[0])
        raise InputError(
            f"{pairs.what}: no id matches. The corpus has ids such as {quoted(ours)}, and the "
            f"table such as {quoted(example)}. Name other columns with --pair-columns, or make the "
            "corpus's ids agree with --derive."
        )
    unknown = sum(own.unknown_ids for own in tied)
    links, dangling = flatten(own.links for own in tied), flatten(own.dangling for own in tied)
    return Known(links, ends, dangling, unknown, example if unknown else None)


def ids_by_hash(stage: Stage, corpus: Table, blocks: Sequence[RowFiles], parts: int) -> Delivered:
    """A `HASHED` record for each row, in the bucket of its hash's first word modulo `parts`."""
    to = Exchange(HASHED, parts, stage.budget.fan_out)
    jobs = [(*own, to) for own in zip(corpus.blocks, blocks, strict=True)]
    return to.deliver(stage, "ids", flatten(stage.map("ids", _send_ids, jobs)))


def first_id(task: Task, files: RowFiles) -> str:
    return values.spell(files.load_values()["id"][:1])[0]


def _send_ids(task: Task, block: Block, files: RowFiles, to: Exchange) -> list[Spill]:
    hashes = files.load_hashes()
    sent = records(HASHED, hash=hashes, position=block.positions, bucket=hashes[:, 0] % to.buckets)
    return to.send(task.url("ids"), sent)


def _read(task: Task, block: Block, view: View, to: Exchange) -> list[Spill]:
    read = [[frame.spelled(end) for end in view.columns] for frame in frames.frames(block, view)]
    # An empty cell hashes as the empty id, which no row has.
    sides = [values.hash128(pa.concat_arrays(side)) for side in zip(*read, strict=True)]
    hashes = np.stack(sides, axis=1).reshape(-1, 2)
    cells = np.arange(len(hashes))
    sent = records(
        _LISTED,
        hash=hashes,
        cell=2 * block.start + cells,
        partner=hashes[cells ^ 1, 0],
        bucket=hashes[:, 0] % to.buckets,
    )
    return to.send(task.url("cells"), sent)


def _meet(
    task: Task, ids: Sequence[Parcel], listed: Sequence[Parcel], block_cells: int, to: Exchange
) -> list[Spill]:
    ours, theirs = exchange.load(ids, HASHED), exchange.load(listed, _LISTED)
    index, is_known = find_hashes(ours["hash"], theirs["hash"])
    theirs = theirs.compress(is_known)
    ends = records(
        END,
        position=ours["position"][index[is_known]],
        cell=theirs["cell"],
        partner=theirs["partner"],
        bucket=theirs["cell"] // block_cells,
    )
    return to.send(task.url("ends"), ends)


def _tie(task: Task, block: Block, parcels: Sequence[Parcel], view: View, key: int) -> Known:
    ends, positions = exchange.load(parcels, END), np.full(2 * (block.stop - block.start), -1)
    positions[ends["cell"] - 2 * block.start] = ends["position"]
    a, b = positions.reshape(-1, 2).T
    is_dangling = positions[(ends["cell"] - 2 * block.start) ^ 1] < 0
    is_tie = (a >= 0) & (b >= 0) & (a != b)
    unknown, example = np.flatnonzero(positions < 0), None
    if len(unknown):
        row, side = divmod(int(unknown[0]), 2)
        example = frames.spell_row(block, view, (), row)[side]
    return Known(
        exchange.put(task.url("links"), forest.key_links(a[is_tie], b[is_tie], np.array(key))),
        exchange.put(task.url("ends"), ends),
        exchange.put(task.url("dangling"), ends.compress(is_dangling)),
        len(unknown),
        example,
    )
