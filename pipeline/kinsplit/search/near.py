"""The near stage: which rows that were searched before may pair with a fresh one.

An old row stays in the cell that was its nearest, and fresh rows go to more cells than in a search.
Only codes move. The search then takes the fresh rows, and the old ones that are near one.
"""

from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from kinsplit.arrays import INDEX, Array, Codes, Ints, Mask, Records, records, run_starts
from kinsplit.reading.shards import Block
from kinsplit.reading.vectors import SPAN_BYTES, Vectors
from kinsplit.runtime import exchange, scratch, store
from kinsplit.runtime.exchange import BUCKET, Exchange, Parcel, Spill, flatten
from kinsplit.runtime.tasks import Stage, Task
from kinsplit.search import tiles
from kinsplit.search.fit import Fit
from kinsplit.search.stage import CELL, Encoded
from kinsplit.search.tiles import Sieve

#: The cell of a fresh row, which has none yet.
NO_CELL = -1
_NEAR = np.dtype([("position", np.int64), BUCKET])


class Narrowed(NamedTuple):
    #: Without identities.
    blocks: list[Encoded]
    #: For each block, the rows to search.
    rows: list[list[Parcel]]


def narrow(
    stage: Stage, fit: Fit, threshold: float, blocks: Sequence[tuple[Block, Vectors, str]]
) -> Narrowed:
    """`blocks` has each block's vectors, and the URL of its rows' cells."""
    budget, rows = stage.budget, blocks[-1][0].stop
    dtype = np.dtype([fit.field, ("position", np.int64), ("cell", CELL), BUCKET], align=True)
    to = Exchange(dtype, min(fit.cells, budget.parts(rows * dtype.itemsize)), 4 * budget.fan_out)
    routed = stage.map("route", _route, [(*block, fit, to) for block in blocks])
    old_spills, fresh_spills, encoded = zip(*routed, strict=True)
    old = to.deliver(stage, "old", flatten(old_spills))
    fresh = to.deliver(stage, "fresh", flatten(fresh_spills))

    by_block = Exchange(_NEAR, len(blocks), budget.fan_out)
    most = budget.task_bytes // dtype.itemsize
    sieve = tiles.sieve(fit.coder(), threshold, fit.search_sketch, is_exact=fit.cells == 1)
    jobs = (
        (*loads, dtype, sieve, blocks[0][0].stop, by_block)
        for left, right in zip(old, fresh, strict=True)
        for loads in product(exchange.batches(left, most), exchange.batches(right, most // 2))
    )
    near = by_block.deliver(stage, "near", flatten(stage.map("compare", _compare, jobs)))
    lists = ((block, url, own) for (block, _, url), own in zip(blocks, near, strict=True))
    return Narrowed(list(encoded), stage.map("list", _list, lists))


def _route(
    task: Task, block: Block, vectors: Vectors, cells_url: str, fit: Fit, to: Exchange
) -> tuple[list[Spill], list[Spill], Encoded]:
    tree, nearest = fit.tree(), scratch.read_array(cells_url, CELL).copy()
    old, fresh, kept_codes, bad_rows = [], [], [], []
    # A block of fresh rows has many cells for each.
    step = max(1, task.budget.task_bytes // (to.dtype.itemsize + 32 * fit.fresh_reach.most))
    for start in range(0, len(nearest), step):
        own = nearest[start : start + step]
        codes, usable = _encode(task, vectors, fit, start, start + len(own))
        kept_codes += exchange.put(task.url(f"codes{start}"), codes.view([fit.field])[:, 0])
        bad_rows.append(start + np.flatnonzero(~usable))
        send = partial(_send, to, codes, block.start + start)
        rows = np.flatnonzero(usable & (own != NO_CELL))
        old += send(task.url(f"old{start}"), rows, own[rows])

        rows = np.flatnonzero(own == NO_CELL)
        cells = tree.route(codes.take(rows, axis=0), fit.fresh_reach)[0]
        own[rows] = cells[:, 0]
        row, place = np.nonzero((cells >= 0) & usable[rows, None])
        fresh += send(task.url(f"fresh{start}"), rows[row], cells[row, place])
    bad = exchange.put(task.url("bad"), np.concatenate(bad_rows))
    return old, fresh, Encoded(kept_codes, bad, [], exchange.put(task.url("cells"), nearest))


def _encode(task: Task, vectors: Vectors, fit: Fit, start: int, stop: int) -> tuple[Codes, Mask]:
    """For a run of rows, whose vectors are held a few at a time."""
    step = min(SPAN_BYTES, task.budget.task_bytes) // np.dtype([vectors.field]).itemsize + 1
    spans = [(first, min(first + step, stop)) for first in range(start, stop, step)]
    read = store.ahead(task.prefix, lambda span: vectors.read(*span), spans)
    codes, usable = zip(*map(fit.coder().encode, read), strict=True)
    return np.concatenate(codes), np.concatenate(usable)


def _send(
    to: Exchange, codes: Codes, start: int, url: str, rows: Ints, cells: Array
) -> list[Spill]:
    buckets = cells % to.buckets

    def build(index: Ints) -> Records:
        own = {"cell": cells[index], "bucket": buckets[index], "position": start + rows[index]}
        return records(to.dtype, code=codes.take(rows[index], axis=0), **own)

    return to.send_built(url, buckets, build)


def _by_cell(rows: Records) -> dict[int, Ints]:
    order = np.argsort(rows["cell"])
    cells = rows["cell"][order]
    starts = run_starts(cells)
    return dict(zip(cells[starts].tolist(), np.split(order, starts[1:]), strict=True))


def _compare(
    task: Task,
    old_parcels: Sequence[Parcel],
    fresh_parcels: Sequence[Parcel],
    dtype: np.dtype[Any],
    sieve: Sieve,
    block_rows: int,
    by_block: Exchange,
) -> list[Spill]:
    old, fresh = exchange.load(old_parcels, dtype), exchange.load(fresh_parcels, dtype)
    is_near, old_cells = np.zeros(len(old), bool), _by_cell(old)
    for cell, members in _by_cell(fresh).items():
        left = old_cells.get(cell, members[:0])
        is_near[left] = tiles.may_pair(old["code"][left], fresh["code"][members], sieve)
    position = old["position"][is_near]
    sent = records(_NEAR, position=position, bucket=position // block_rows)
    return by_block.send(task.url("near"), sent)


def _list(task: Task, block: Block, cells_url: str, parcels: Sequence[Parcel]) -> list[Parcel]:
    wanted = scratch.read_array(cells_url, CELL) == NO_CELL
    for near in exchange.stream(task, parcels, _NEAR):
        wanted[near["position"] - block.start] = True
    return exchange.put(task.url("rows"), np.flatnonzero(wanted).astype(INDEX))
