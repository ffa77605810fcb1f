"""The search stage: send each row to its nearest cells, and link the similar rows of each cell."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from kinsplit.arrays import INDEX, Array, Ints, Records, records, run_starts
from kinsplit.groups import forest
from kinsplit.kernel.signatures import IDENTITY, identities
from kinsplit.reading.shards import Block
from kinsplit.reading.vectors import Vectors
from kinsplit.runtime import exchange
from kinsplit.runtime.exchange import BUCKET, Exchange, Parcel, Spill
from kinsplit.runtime.tasks import Budget, Stage, Task
from kinsplit.search import clumps, tiles
from kinsplit.search.fit import Fit
from kinsplit.search.tiles import Side

CELL = np.dtype(np.int32)


class Encoded(NamedTuple):
    """What the search learnt of one block's vectors."""

    #: A record with `Fit.field` for each row.
    codes: list[Parcel]
    #: The rows whose vector is zero or not finite, as int64.
    bad_rows: list[Parcel]
    #: The `IDENTITY` of each row's vector.
    identities: list[Parcel]
    #: Each row's nearest `CELL`.
    cells: list[Parcel]


class Found(NamedTuple):
    links: list[Parcel]
    blocks: list[Encoded]


class Buckets(NamedTuple):
    """Each bucket is a run of `cells` cells. A row goes once to each that has a cell of its."""

    exchange: Exchange
    cells: int
    #: Expected records for each row.
    copies: float


def plan_buckets(budget: Budget, fit: Fit, vectors: Vectors, rows: int) -> Buckets:
    cells = ("cells", np.int32, (fit.reach.most,))
    dtype = np.dtype([vectors.field, fit.field, ("position", np.int64), cells, BUCKET], align=True)
    # Similar cells are neighbours, so at least half of a row's further cells need no copy.
    copies = (1 + fit.cells_per_row) / 2
    each = max(1, fit.cells // budget.parts(int(rows * copies) * dtype.itemsize))
    # A pass of relays is dear here, where the records are most of the scratch.
    return Buckets(Exchange(dtype, -(-fit.cells // each), 4 * budget.fan_out), each, copies)


def search(
    stage: Stage,
    fit: Fit,
    threshold: float,
    blocks: Sequence[tuple[Block, Vectors]],
    only: Sequence[list[Parcel]] | None = None,
) -> Found:
    """Links whose components are those of all pairs that share a cell, for any budget.

    `only` has each block's rows to search among, ascending. `Found.blocks` is then of those alone.
    """
    last, vectors = blocks[-1]
    rows = last.stop if only is None else sum(map(exchange.count, only))
    buckets = plan_buckets(stage.budget, fit, vectors, rows)
    routes = [(*block, only and only[n], fit, buckets) for n, block in enumerate(blocks)]
    routed = stage.map("route", _route, routes)
    spills, copies, encoded = zip(*routed, strict=True)

    most_rows = max(2, stage.budget.task_bytes // buckets.exchange.dtype.itemsize)
    delivered = buckets.exchange.deliver(stage, "cells", exchange.flatten(spills))
    jobs = ((load, buckets, fit, threshold) for own in delivered for load in _loads(own, most_rows))
    links = stage.map("compare", _compare, jobs)
    return Found(exchange.flatten([*copies, *links]), list(encoded))


def _loads(parcels: list[Parcel], most_rows: int) -> Iterable[list[Parcel]]:
    if exchange.count(parcels) <= most_rows:
        return [parcels] if parcels else []
    # Every two rows meet in some task if every two halves of a load do.
    halves = exchange.batches(parcels, most_rows // 2)
    return (first + second for first, second in combinations(halves, 2))


def _chunks(
    vectors: Vectors, only: Sequence[Parcel] | None, most_rows: int
) -> Iterator[tuple[Ints, Array]]:
    """Rows of a block, and their vectors."""
    if only is None:
        for start, stored in vectors.chunks(most_rows):
            yield start + np.arange(len(stored)), stored
    for batch in exchange.batches(only or (), most_rows):
        rows = exchange.load(batch, INDEX)
        yield rows, vectors.take(rows)


def _route(
    task: Task,
    block: Block,
    vectors: Vectors,
    only: Sequence[Parcel] | None,
    fit: Fit,
    buckets: Buckets,
) -> tuple[list[Spill], list[Parcel], Encoded]:
    tree, coder, dtype = fit.tree(), fit.coder(), buckets.exchange.dtype
    spills, kept_codes = [], []
    kinds = (forest.LINK, INDEX, IDENTITY, CELL)
    copies, bad_rows, hashed, nearest = ([np.empty(0, own)] for own in kinds)
    most_rows = int(task.budget.task_bytes / buckets.copies / dtype.itemsize)
    for own, stored in _chunks(vectors, only, most_rows):
        (codes, usable), start, position = coder.encode(stored), own[0], block.start + own
        hashed.append(identities(stored))
        kept_codes += exchange.put(task.url(f"codes{start}"), codes.view([fit.field])[:, 0])
        bad_rows.append(own[~usable])
        first = clumps.first_identical(stored, codes)
        is_copy = first != np.arange(len(first))
        # Identical vectors have the same pairs and the same cells, so one stands for all.
        copy = np.flatnonzero(usable & is_copy)
        copies.append(forest.pair_links(position[first[copy]], position[copy], 1.0))
        cells = tree.route(codes, fit.reach)[0]
        nearest.append(cells[:, 0].copy())
        cells[is_copy | ~usable] = -1
        rows, bucket = _memberships(cells // buckets.cells)
        by_row = {"vector": stored, "code": codes, "cells": cells, "position": position}
        build = partial(_build, dtype, by_row, rows, bucket)
        spills += buckets.exchange.send_built(task.url(start), bucket, build)
    kept = {"copies": copies, "bad": bad_rows, "identities": hashed, "cells": nearest}
    links, *others = (exchange.put(task.url(n), np.concatenate(own)) for n, own in kept.items())
    return spills, links, Encoded(kept_codes, *others)


def _memberships(sets: Array) -> tuple[Ints, Ints]:
    """Each different (row, set), by set, from a list of sets for each row. -1 is no set."""
    row, place = np.nonzero(sets >= 0)
    keys = np.sort(sets[row, place].astype(np.int64) << 32 | row)
    keys = keys[run_starts(keys)]
    return keys & 2**32 - 1, keys >> 32


def _build(
    dtype: np.dtype[Any], by_row: dict[str, Array], rows: Ints, buckets: Ints, index: Ints
) -> Records:
    fields = {name: values.take(rows[index], axis=0) for name, values in by_row.items()}
    return records(dtype, bucket=buckets[index], **fields)


def _compare(
    task: Task, parcels: Sequence[Parcel], buckets: Buckets, fit: Fit, threshold: float
) -> list[Parcel]:
    rows = exchange.load(parcels, buckets.exchange.dtype)
    sieve = tiles.sieve(fit.coder(), threshold, fit.search_sketch, is_exact=fit.cells == 1)
    cells, sets = np.ascontiguousarray(rows["cells"]), np.arange(len(rows))
    members, cell = _memberships(np.where(cells // buckets.cells == rows["bucket"][0], cells, -1))
    codes, stored, positions = rows["code"], rows["vector"], rows["position"]
    links = [records(forest.LINK, a=[])]
    for own in np.split(members, run_starts(cell))[1:]:
        for found in clumps.connect(Side(codes[own], own, lambda: stored), sieve, sets):
            links.append(
                forest.pair_links(positions[found.a], positions[found.b], found.similarity)
            )
    return exchange.put(task.url("links"), np.concatenate(links))
