"""The search stage: send each row to its nearest cells, and link the similar rows of each cell."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from kinsplit.core.arrays import INDEX, Array, Ints, Records, flatten, records, run_starts
from kinsplit.engine import BUCKET, Budget, Executor, MapOutputs, Ranges, Shuffle, Task, stage
from kinsplit.kernel.signatures import IDENTITY, identities
from kinsplit.stages.components import forest
from kinsplit.stages.cost_model import RECORD, CostModel
from kinsplit.stages.members import RowSource
from kinsplit.stages.neighbors import dense_clusters
from kinsplit.stages.neighbors.fit import Fit, expected_fit, routing_seconds
from kinsplit.stages.neighbors.tiles import Side
from kinsplit.storage import scratch
from kinsplit.tables.vectors import Vectors

CELL = np.dtype(np.int32)
#: For estimates: seconds to encode a value and to compare two rows of a cell, and the factor by
#: which cells of unequal size hold more comparisons.
_ENCODING_S, _COMPARISON_S, _SKEW = 4.5e-9, 0.4e-9, 1.3


class CodeFiles(NamedTuple):
    """What the search has stored about one partition's vectors."""

    #: A record with `Fit.field` for each row.
    codes: Ranges
    #: The rows whose vector is zero or not finite, as int64.
    bad_rows: Ranges
    #: The `IDENTITY` of each row's vector.
    identities: Ranges
    #: Each row's nearest `CELL`.
    cells: Ranges


class SearchResult(NamedTuple):
    #: `LINK` records.
    links: Ranges
    partitions: list[CodeFiles]


class Index(NamedTuple):
    """All that later stages need of the search."""

    fit: Fit
    #: The corpus's rows when the fit was made.
    fitted_rows: int
    links: Ranges
    partitions: list[CodeFiles]

    @property
    def identities(self) -> list[Ranges]:
        return [files.identities for files in self.partitions]


def with_codes(
    sources: Sequence[RowSource], vectors: Sequence[Vectors], files: Sequence[CodeFiles]
) -> list[RowSource]:
    """Return the sources with the vectors, codes and bad rows that an exact scan needs."""
    return [
        replace(source, vectors=vectors[n], codes=files[n].codes, bad_rows=files[n].bad_rows)
        for n, source in enumerate(sources)
    ]


class _Buckets(NamedTuple):
    """Each bucket is a run of `cells` cells. A row goes once to each that has one of its cells."""

    shuffle: Shuffle
    cells: int
    #: Expected records for each row.
    copies: float


def _plan_buckets(budget: Budget, fit: Fit, vectors: Vectors, rows: int) -> _Buckets:
    cells = ("cells", np.int32, (fit.probing.max_cells,))
    dtype = np.dtype([vectors.field, fit.field, ("position", np.int64), cells, BUCKET], align=True)
    # Similar cells are neighbours, so at least half of a row's further cells need no copy.
    copies = (1 + fit.cells_per_row) / 2
    each = max(1, fit.cells // budget.parts(int(rows * copies) * dtype.itemsize))
    # A merge pass is costly here, where the records are most of the scratch.
    return _Buckets(Shuffle(dtype, -(-fit.cells // each), 4 * budget.fan_out), each, copies)


def _estimate(model: CostModel) -> None:
    fit, rows, corpus, budget = expected_fit(model), model.rows, model.corpus, model.budget
    to, _, copies = _plan_buckets(budget, fit, model.vectors, rows)
    size = model.partition_rows * copies * to.dtype.itemsize
    chunks = math.ceil(size / budget.task_bytes)
    seconds = rows * (corpus.dimensions * _ENCODING_S + routing_seconds(fit.cells, model.tuning))
    route = model.add("search/route", model.partitions, 2 * chunks + 2, 2, seconds, size / chunks)
    route.reads_input(model.partitions * (chunks - 1) + model.shard_parts, model.vector_bytes)
    model.lasting_bytes += rows * fit.code_length
    model.cells, entries = fit.cells, fit.cells_per_row * rows
    model.search_comparisons = int(entries**2 / (2 * fit.cells) * (_SKEW if fit.cells > 1 else 1))
    seconds = model.comparing(model.search_comparisons, _COMPARISON_S) + entries * 2 * RECORD
    step = model.shuffle("search/compare", to, rows * copies, model.partitions * chunks, seconds)
    if step.load > budget.task_bytes:
        halves = math.ceil(2 * model.steps.pop().load / budget.task_bytes)
        tasks, reads = step.tasks * math.comb(halves, 2), 2 * step.reads / step.tasks / halves
        model.add(step.name, tasks, 1, reads, 2 * step.seconds, budget.task_bytes)


@stage("search", _estimate)
def search_pairs(
    executor: Executor,
    fit: Fit,
    threshold: float,
    sources: Sequence[RowSource],
    vectors: Sequence[Vectors],
    only: Sequence[Ranges] | None = None,
) -> SearchResult:
    """Link the rows that share an IVF cell and whose cosine reaches the threshold.

    Not every such pair becomes a link. But the links' components are those of all such pairs, for
    any budget.

    `only` has each partition's rows to search among, ascending. The result covers those alone.
    """
    rows = sources[-1].stop if only is None else sum(map(scratch.count, only))
    buckets = _plan_buckets(executor.budget, fit, vectors[0], rows)
    chosen = dict(enumerate(only or ()))
    routes = [(s.start, vectors[n], chosen.get(n), fit, buckets) for n, s in enumerate(sources)]
    outputs, copies, files = zip(*executor.map("route", _route, routes), strict=True)
    max_rows = max(2, executor.budget.records(buckets.shuffle.dtype))
    cells = buckets.shuffle.read(executor, "cells", outputs)
    jobs = ((load, buckets, fit, threshold) for b in cells for load in _loads(b.ranges, max_rows))
    return SearchResult(flatten([*copies, *executor.map("compare", _compare, jobs)]), list(files))


def _loads(ranges: Ranges, max_rows: int) -> Iterable[Ranges]:
    if scratch.count(ranges) <= max_rows:
        return [ranges] if ranges else []
    # Every two rows meet in some task if every two halves of a load do.
    halves = scratch.batches(ranges, max_rows // 2)
    return (first + second for first, second in combinations(halves, 2))


def _chunks(vectors: Vectors, only: Ranges | None, max_rows: int) -> Iterator[tuple[Ints, Array]]:
    """Yield a partition's rows in chunks, with their vectors: all rows, or those in `only`."""
    if only is None:
        for start, stored in vectors.chunks(max_rows):
            yield start + np.arange(len(stored)), stored
    for batch in scratch.batches(only or (), max_rows):
        rows = scratch.load(batch, INDEX)
        yield rows, vectors.take(rows)


def _route(
    task: Task, first_row: int, vectors: Vectors, only: Ranges | None, fit: Fit, buckets: _Buckets
) -> tuple[MapOutputs, Ranges, CodeFiles]:
    """Encode a partition's rows and send them to their cells' buckets.

    Also returns links between identical vectors, of which only the first is sent.
    """
    tree, quantizer, dtype = fit.tree(), fit.quantizer(), buckets.shuffle.dtype
    outputs, code_ranges = [], []
    kinds = (forest.LINK, INDEX, IDENTITY, CELL)
    copies, bad_rows, hashed, nearest = ([np.empty(0, kind)] for kind in kinds)
    max_rows = task.budget.records(dtype, buckets.copies)
    for chunk, stored in _chunks(vectors, only, max_rows):
        (codes, usable), position = quantizer.encode(stored), first_row + chunk
        hashed.append(identities(stored))
        code_ranges += fit.put_codes(task, codes)
        bad_rows.append(chunk[~usable])
        first = dense_clusters.first_identical(stored, codes)
        is_copy = first != np.arange(len(first))
        # Identical vectors have the same pairs and the same cells, so one stands for all.
        copy = np.flatnonzero(usable & is_copy)
        copies.append(forest.pair_links(position[first[copy]], position[copy], 1.0))
        cells = tree.route(codes, fit.probing)[0]
        nearest.append(cells[:, 0].copy())
        cells[is_copy | ~usable] = -1
        rows, bucket = _memberships(cells // buckets.cells)
        by_row = {"vector": stored, "code": codes, "cells": cells, "position": position}
        outputs += send_rows(task, buckets.shuffle, by_row, rows, bucket=bucket)
    links, *others = (task.put(np.concatenate(x)) for x in (copies, bad_rows, hashed, nearest))
    return outputs, links, CodeFiles(code_ranges, *others)


def _memberships(sets: Array) -> tuple[Ints, Ints]:
    """Return the rows and the sets of all distinct (row, set), sorted by set.

    `sets` has a list of sets for each row, in which -1 is no set.
    """
    row, place = np.nonzero(sets >= 0)
    packed = np.sort(sets[row, place].astype(np.int64) << 32 | row)
    packed = packed[run_starts(packed)]
    return packed & 2**32 - 1, packed >> 32


def send_rows(
    task: Task, to: Shuffle, by_row: dict[str, Array], rows: Ints, **by_record: Array
) -> MapOutputs:
    """Write a record for each of `rows`, which may repeat, without holding all the records at once.

    The fields in `by_row` have a value for each row. Those in `by_record`, which must include
    `bucket`, have one for each record.
    """

    def build(index: Ints) -> Records:
        fields = {name: values.take(rows[index], axis=0) for name, values in by_row.items()}
        return records(to.dtype, **fields, **{name: v[index] for name, v in by_record.items()})

    return to.write_built(task, by_record["bucket"], build)


def _compare(task: Task, ranges: Ranges, buckets: _Buckets, fit: Fit, threshold: float) -> Ranges:
    rows = scratch.load(ranges, buckets.shuffle.dtype)
    prefilter = fit.search_prefilter(threshold)
    cells, sets = np.ascontiguousarray(rows["cells"]), np.arange(len(rows))
    members, cell = _memberships(np.where(cells // buckets.cells == rows["bucket"][0], cells, -1))
    codes, stored, positions = rows["code"], rows["vector"], rows["position"]
    links = [records(forest.LINK, a=[])]
    for in_cell in np.split(members, run_starts(cell))[1:]:
        side = Side(codes[in_cell], in_cell, lambda: stored)
        for a, b, similarity, *_ in dense_clusters.connect(side, prefilter, sets):
            links.append(forest.pair_links(positions[a], positions[b], similarity))
    return task.put(np.concatenate(links))
