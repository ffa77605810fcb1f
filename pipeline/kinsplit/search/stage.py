"""The search stage: send each row to its nearest cells, and link the similar rows of each cell."""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from kinsplit.arrays import Array, Ints, Records, run_starts
from kinsplit.groups import forest
from kinsplit.reading.corpus import Block
from kinsplit.reading.vectors import Vectors
from kinsplit.runtime import exchange
from kinsplit.runtime.exchange import BUCKET, Exchange, Parcel, Spill
from kinsplit.runtime.tasks import Stage, Task
from kinsplit.search import cells, clumps, cosine, sketch
from kinsplit.search.fit import Fit

_NONE = np.empty(0, np.int64)


class Found(NamedTuple):
    links: list[Parcel]
    #: For each block, the rows whose vector is zero or not finite, as int64.
    bad_rows: list[list[Parcel]]


def search(
    stage: Stage, fit: Fit, threshold: float, blocks: Sequence[tuple[Block, Vectors]]
) -> Found:
    """Links whose components are those of all pairs that share a cell, for any budget."""
    budget = stage.budget
    last, vectors = blocks[-1]
    dtype = np.dtype([("position", np.int64), ("cell", np.int32), BUCKET, vectors.field])
    buckets = min(fit.cells, budget.parts(int(last.stop * fit.cells_per_row) * dtype.itemsize))
    by_cell = Exchange(dtype, buckets, budget.fan_out)
    routed = stage.map("route", _route, [(*block, fit, by_cell) for block in blocks])
    spills, copies, bad_rows = zip(*routed, strict=True)

    most_rows = max(2, budget.task_bytes // dtype.itemsize)
    loads = []
    for parcels in by_cell.deliver(stage, "cells", exchange.flatten(spills)):
        if exchange.count(parcels) > most_rows:
            # Every two rows meet in some task if every two halves of a load do.
            halves = exchange.batches(parcels, most_rows // 2)
            loads += [first + second for first, second in combinations(halves, 2)]
        elif parcels:
            loads.append(parcels)
    links = stage.map("compare", _compare, [(load, by_cell, fit, threshold) for load in loads])
    return Found(exchange.flatten([*copies, *links]), list(bad_rows))


def _route(
    task: Task, block: Block, vectors: Vectors, fit: Fit, by_cell: Exchange
) -> tuple[list[Spill], list[Parcel], list[Parcel]]:
    tree, projection = fit.tree(), fit.projection()
    spills, copies, bad_rows = [], [], []
    chunk_rows = int(task.budget.task_bytes / (fit.cells_per_row * by_cell.dtype.itemsize))
    for start, stored in vectors.chunks(chunk_rows):
        usable, first = cosine.usable(stored), clumps.first_identical(stored)
        is_copy = first != np.arange(len(first))
        bad_rows.append(start + np.flatnonzero(~usable))
        # Identical vectors have the same pairs and the same cells, so one stands for all.
        copy, origin = np.flatnonzero(usable & is_copy), block.start + start
        copies.append(forest.pair_links(origin + first[copy], origin + copy, 1.0))
        rows = np.flatnonzero(usable & ~is_copy)
        points = cells.project(stored if len(rows) == len(stored) else stored[rows], projection)
        routes = tree.route(points, fit.reach)
        rows, cell = rows[routes.row], routes.cell
        # Built in bucket order, the records need no second copy to be sent.
        order = np.argsort(cell % by_cell.buckets, kind="stable")
        rows, cell = rows[order], cell[order]
        sent = np.empty(len(rows), by_cell.dtype)
        sent["position"], sent["cell"], sent["bucket"] = origin + rows, cell, cell % by_cell.buckets
        for part in cosine.slices(len(rows), vectors.width):
            sent["vector"][part] = stored[rows[part]]
        spills += by_cell.send(task.url(start), sent)
    return (
        spills,
        exchange.put(task.url("copies"), np.concatenate(copies)),
        exchange.put(task.url("bad"), np.concatenate(bad_rows)),
    )


def _compare(
    task: Task, parcels: Sequence[Parcel], by_cell: Exchange, fit: Fit, threshold: float
) -> list[Parcel]:
    rows, basis = exchange.load(parcels, by_cell.dtype), fit.basis(fit.search_sketch)
    stored, order = rows["vector"], np.argsort(rows["cell"], kind="stable")
    found = [(_NONE, _NONE)]
    for members in np.split(order, run_starts(rows["cell"][order]))[1:]:
        a, b = clumps.connect(sketch.sketched(stored[members], basis), threshold)
        found.append((members[a], members[b]))
    a, b = map(np.concatenate, zip(*found, strict=True))
    return exchange.put(task.url("links"), _as_forest(rows["position"], stored, a, b))


def _as_forest(positions: Ints, stored: Array, a: Ints, b: Ints) -> Records:
    kept = forest.spanning(positions[a], positions[b])
    a, b = a[kept], b[kept]
    return forest.pair_links(positions[a], positions[b], cosine.exact(stored, a, stored, b))
