"""The near stage: which rows that were searched before may pair with a fresh one.

An old row stays in the cell that was its nearest, and fresh rows go to more cells than in a search.
Only codes move. The search then takes the fresh rows, and the old ones that are near one.
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from kinsplit.core.arrays import Array, Codes, Ints, Mask, Records, records, run_starts
from kinsplit.engine import BUCKET, Bucket, Executor, MapOutputs, Ranges, Shuffle, Task, stage
from kinsplit.stages.ingest.ids import POSITION
from kinsplit.stages.members import RowSource
from kinsplit.stages.neighbors import tiles
from kinsplit.stages.neighbors.fit import Fit
from kinsplit.stages.neighbors.search import CELL, CodeFiles, send_rows
from kinsplit.stages.neighbors.tiles import Prefilter
from kinsplit.storage import scratch, store
from kinsplit.tables.vectors import SPAN_BYTES, Vectors

#: The cell of a fresh row, which has none yet.
NO_CELL = -1


class SearchScope(NamedTuple):
    #: Their `identities` are empty.
    partitions: list[CodeFiles]
    #: For each partition, the rows to search, as `INDEX`.
    rows: list[Ranges]


@stage("near")
def narrow_search(
    executor: Executor,
    fit: Fit,
    threshold: float,
    sources: Sequence[RowSource],
    vectors: Sequence[Vectors],
    cell_urls: Sequence[str],
) -> SearchScope:
    """Encode every row, and list those to search: the fresh ones, and old ones that may pair.

    `cell_urls` have, for each partition, each row's `CELL` from the earlier run or `NO_CELL`.
    """
    budget = executor.budget
    dtype = np.dtype([fit.field, ("position", np.int64), ("cell", CELL), BUCKET], align=True)
    buckets = min(fit.cells, budget.parts(sources[-1].stop * dtype.itemsize))
    to = Shuffle(dtype, buckets, 4 * budget.fan_out)
    routes = [(s.start, vectors[n], cell_urls[n], fit, to) for n, s in enumerate(sources)]
    old, fresh, files = zip(*executor.map("route", _route, routes), strict=True)
    sides = zip(to.read(executor, "old", old), to.read(executor, "fresh", fresh), strict=True)
    prefilter = fit.search_prefilter(threshold)
    max_old, max_fresh = budget.records(dtype), budget.records(dtype, 2)
    jobs = (
        (old_batch, fresh_batch, prefilter)
        for left, right in sides
        for old_batch, fresh_batch in product(left.batches(max_old), right.batches(max_fresh))
    )
    near = Shuffle.by_position(budget, POSITION, sources).map(executor, "compare", _compare, jobs)
    lists = ((source.start, cell_urls[n], near[n]) for n, source in enumerate(sources))
    return SearchScope(list(files), executor.map("list", _list, lists))


def _route(
    task: Task, first_row: int, vectors: Vectors, cells_url: str, fit: Fit, to: Shuffle
) -> tuple[MapOutputs, MapOutputs, CodeFiles]:
    tree, nearest = fit.tree(), scratch.read_array(cells_url, CELL).copy()
    old, fresh, code_ranges, bad_rows = [], [], [], []
    # A partition of fresh rows has many cells for each.
    step = max(1, task.budget.task_bytes // (to.dtype.itemsize + 32 * fit.fresh_probing.max_cells))
    for start in range(0, len(nearest), step):
        cell = nearest[start : start + step]
        codes, usable = _encode(task, vectors, fit, start, start + len(cell))
        code_ranges += fit.put_codes(task, codes)
        bad_rows.append(start + np.flatnonzero(~usable))
        positions = first_row + start + np.arange(len(codes))
        by_row: dict[str, Array] = {"code": codes, "position": positions}
        rows = np.flatnonzero(usable & (cell != NO_CELL))
        old += send_rows(task, to, by_row, rows, bucket=cell[rows] % to.buckets, cell=cell[rows])

        rows = np.flatnonzero(cell == NO_CELL)
        cells = tree.route(codes.take(rows, axis=0), fit.fresh_probing)[0]
        cell[rows] = cells[:, 0]
        row, place = np.nonzero((cells >= 0) & usable[rows, None])
        probed = cells[row, place]
        fresh += send_rows(task, to, by_row, rows[row], bucket=probed % to.buckets, cell=probed)
    bad = task.put(np.concatenate(bad_rows))
    return old, fresh, CodeFiles(code_ranges, bad, [], task.put(nearest))


def _encode(task: Task, vectors: Vectors, fit: Fit, start: int, stop: int) -> tuple[Codes, Mask]:
    """Encode the rows from `start` to `stop`, holding only a few of their vectors at a time."""
    step = min(SPAN_BYTES, task.budget.task_bytes) // np.dtype([vectors.field]).itemsize + 1
    spans = [(first, min(first + step, stop)) for first in range(start, stop, step)]
    read = store.ahead(task.prefix, lambda span: vectors.read(*span), spans)
    codes, usable = zip(*map(fit.quantizer().encode, read), strict=True)
    return np.concatenate(codes), np.concatenate(usable)


def _by_cell(rows: Records) -> dict[int, Ints]:
    order = np.argsort(rows["cell"])
    cells = rows["cell"][order]
    starts = run_starts(cells)
    return dict(zip(cells[starts].tolist(), np.split(order, starts[1:]), strict=True))


def _compare(old_rows: Bucket, fresh_rows: Bucket, prefilter: Prefilter) -> Records:
    old, fresh = old_rows.load(), fresh_rows.load()
    is_near, old_cells = np.zeros(len(old), bool), _by_cell(old)
    for cell, members in _by_cell(fresh).items():
        left = old_cells.get(cell, members[:0])
        is_near[left] = tiles.may_pair(old["code"][left], fresh["code"][members], prefilter)
    return records(POSITION, position=old["position"][is_near])


def _list(task: Task, start: int, cells_url: str, bucket: Bucket) -> Ranges:
    wanted = scratch.read_array(cells_url, CELL) == NO_CELL
    for near in bucket.stream(task):
        wanted[near["position"] - start] = True
    return task.put(np.flatnonzero(wanted))
