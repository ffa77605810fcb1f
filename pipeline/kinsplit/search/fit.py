"""The fit stage: the coder and the cells, from a sample chosen by id hash."""

import io
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from kinsplit.arrays import Array, Records, records
from kinsplit.job import Job
from kinsplit.kernel import rounding
from kinsplit.reading.row_files import RowFiles
from kinsplit.reading.vectors import Vectors
from kinsplit.runtime import exchange, scratch
from kinsplit.runtime.exchange import BUCKET, Exchange, Parcel, Spill
from kinsplit.runtime.tasks import Stage, Task
from kinsplit.search import cells, lengths, margin
from kinsplit.search.cells import Cells, Reach
from kinsplit.search.codes import Coder, principal_directions
from kinsplit.tuning import Tuning

#: Past this, cells grow instead, because every routing task holds all the centroids.
_MAX_CELLS = 2**19
_SAMPLE_PER_CELL = 32
#: The size of a part of the sample that one task loads, in rows and in values.
_PART = (8192, 2**23)
#: A row's best cell may lie under a parent that is not its nearest, so parents get a wider reach.
_PARENT_FACTOR = 2
#: A fresh row may go to this many times as many cells.
_FRESH_FACTOR = 4
#: Routing among all cells finds better ones, and is affordable for more cells than fitting is.
_FLAT_ROUTING_FACTOR = 4
#: Cells grow by up to this factor before they are routed in two levels.
_GROWTH = 2.5


class Fit(NamedTuple):
    """The fit's files, and what was chosen from the sample."""

    coder_url: str
    cells_url: str
    cells: int
    reach: Reach
    cells_per_row: float
    code_length: int
    search_sketch: int
    seal_sketch: int
    #: That of a fresh row, which must find old rows in their nearest cells.
    fresh_reach: Reach

    @property
    def field(self) -> tuple[str, str, tuple[int]]:
        """The field of a record that holds one code."""
        return ("code", "i1", (self.code_length,))

    def coder(self) -> Coder:
        return read_coder(self.coder_url)

    def tree(self) -> Cells:
        own = _read(self.cells_url)
        return Cells(own["parents"], Reach(*own["reach"].tolist()), own["centroids"], own["starts"])


def _write(url: str, **arrays: Any) -> str:
    buffer = io.BytesIO()
    np.savez_compressed(buffer, allow_pickle=False, **arrays)
    scratch.write(url, buffer.getvalue())
    return url


def _read(url: str) -> dict[str, Array]:
    return dict(np.load(io.BytesIO(scratch.read(url)), allow_pickle=False))


def read_coder(url: str) -> Coder:
    return _read_coder(url)[0]


@lru_cache(maxsize=1)
def _read_coder(url: str) -> tuple[Coder, Array]:
    """The coder, and the cells' parents. No two attempts at a fit write to one URL."""
    own = _read(url)
    coder = Coder(own["basis"], own["centre"], float(own["gain"]), float(own["stretch"]))
    return coder, own["parents"]


def cell_count(rows: int, tuning: Tuning) -> int:
    if rows <= tuning.exact_rows:
        return 1
    small = -(-rows // tuning.cell_rows)
    return min(small, _MAX_CELLS, max(most_flat_cells(tuning), math.ceil(small / _GROWTH)))


def parent_count(cells: int, tuning: Tuning) -> int:
    return 1 if cells <= tuning.flat_cells else math.isqrt(4 * cells)


def most_flat_cells(tuning: Tuning) -> int:
    """The most cells that a row is offered all of."""
    return _FLAT_ROUTING_FACTOR * tuning.flat_cells


def sample_rows(rows: int, width: int, tuning: Tuning) -> tuple[int, int]:
    """The rows of the sample's first part, and of all of it.

    Every choice is tried on the first part. The rest fits the cells, and a second part within it
    gives the principal directions.
    """
    count = cell_count(rows, tuning)
    part = min(max(_PART[0], 16 * parent_count(count, tuning)), _PART[1] // width, rows // 2 + 1)
    return part, part + max(part, _SAMPLE_PER_CELL * count)


class _Sample(NamedTuple):
    """The sample is the rows whose tag, as a share of all tags, is below `share`."""

    dtype: np.dtype[Any]
    share: float
    part_share: float
    cells: int
    parents: int


def fit(
    stage: Stage,
    job: Job,
    rows: int,
    blocks: Sequence[tuple[RowFiles, Vectors]],
    tuning: Tuning,
) -> Fit:
    vectors = blocks[0][1]
    count = cell_count(rows, tuning)
    parents = parent_count(count, tuning)
    part_rows, all_rows = sample_rows(rows, vectors.width, tuning)
    sample = _Sample(
        dtype=np.dtype([("tag", np.int64), vectors.field]),
        share=all_rows / rows,
        part_share=part_rows / rows,
        cells=count,
        parents=parents,
    )
    drawn = stage.map("sample", _draw, [(*block, sample) for block in blocks])
    first, second, rest = (exchange.flatten(side) for side in zip(*drawn, strict=True))
    coder_url = stage.one("coder", _fit_coder, job, first, second, sample)

    children = []
    if count > 1:
        point = np.dtype([("tag", np.int64), ("code", np.int8, cells.DIMENSIONS), BUCKET])
        by_parent = Exchange(point, parents, stage.budget.fan_out)
        rest_bytes = exchange.count(rest) * sample.dtype.itemsize
        batch_rows = -(-exchange.count(rest) // stage.budget.parts(rest_bytes))
        jobs = [(own, sample, coder_url, by_parent) for own in exchange.batches(rest, batch_rows)]
        spills = exchange.flatten(stage.map("encode", _encode, jobs))
        parcels = by_parent.deliver(stage, "points", spills)
        per_point = count / max(1, exchange.count(rest))
        children = stage.map("cells", _fit_cells, [(own, point, per_point) for own in parcels])
    return stage.one("choose", _choose, job, first, sample, coder_url, children, tuning)


def _draw(
    task: Task, files: RowFiles, vectors: Vectors, sample: _Sample
) -> tuple[list[Parcel], list[Parcel], list[Parcel]]:
    tags = files.load()["tag"]
    rows = np.flatnonzero(tags < sample.share * 2.0**63)
    first, second, rest = [], [], []
    step = max(1, task.budget.task_bytes // sample.dtype.itemsize)
    for start in range(0, len(rows), step):
        part = rows[start : start + step]
        stored = vectors.take(part)
        drawn = records(sample.dtype, tag=tags[part], vector=stored)[rounding.usable(stored)]
        drawn = drawn[np.argsort(drawn["tag"])]
        cut, end = (int(np.sum(drawn["tag"] < n * sample.part_share * 2.0**63)) for n in (1, 2))
        for parcel in exchange.put(task.url(start), drawn):
            first.append(parcel._replace(stop=cut))
            second.append(parcel._replace(start=cut, stop=end))
            rest.append(parcel._replace(start=cut))
    return first, second, rest


def _in_tag_order(parcels: Sequence[Parcel], dtype: np.dtype[Any]) -> Records:
    loaded = exchange.load(parcels, dtype)
    return loaded.take(np.argsort(loaded["tag"]))


def _load_part(parcels: Sequence[Parcel], sample: _Sample) -> Array:
    stored = _in_tag_order(parcels, sample.dtype)["vector"]
    width = stored.shape[1]
    # If no sampled vector is usable, any coder and any one cell will do.
    return np.ascontiguousarray(stored if len(stored) else np.ones((1, width), stored.dtype))


def _fit_coder(
    task: Task, job: Job, first: Sequence[Parcel], second: Sequence[Parcel], sample: _Sample
) -> str:
    assert job.threshold is not None
    directions = principal_directions(rounding.whole_units(_load_part(second, sample))[0])
    stored = _load_part(first, sample)
    coder = lengths.cheapest_coder(directions, stored, job.threshold)
    parents = cells.k_means(coder.encode(stored)[0], sample.parents)
    return _write(task.url("npz"), parents=parents, **coder._asdict())


def _encode(
    task: Task, parcels: Sequence[Parcel], sample: _Sample, coder_url: str, by_parent: Exchange
) -> list[Spill]:
    drawn, (coder, parents) = exchange.load(parcels, sample.dtype), _read_coder(coder_url)
    codes = coder.encode(drawn["vector"])[0]
    sent = records(by_parent.dtype, tag=drawn["tag"], bucket=cells.nearest(codes, parents))
    sent["code"][:, : coder.length] = codes[:, : cells.DIMENSIONS]
    return by_parent.send(task.url("points"), sent)


def _fit_cells(
    task: Task, parcels: Sequence[Parcel], dtype: np.dtype[Any], cells_per_point: float
) -> list[Parcel]:
    codes = np.ascontiguousarray(_in_tag_order(parcels, dtype)["code"])
    if not len(codes):
        return []
    centroids = cells.k_means(codes, max(1, round(len(codes) * cells_per_point)))
    return exchange.put(task.url("centroids"), centroids.ravel())


def _choose(
    task: Task,
    job: Job,
    parcels: Sequence[Parcel],
    sample: _Sample,
    coder_url: str,
    children: Sequence[list[Parcel]],
    tuning: Tuning,
) -> Fit:
    threshold, recall, most = job.threshold, job.search_recall, tuning.most_cells_per_row
    assert threshold is not None
    stored, (coder, parents) = _load_part(parcels, sample), _read_coder(coder_url)
    pairs, tree = margin.trial_pairs(stored, coder, threshold), cells.flat(parents)
    if any(children):
        centroids = [
            exchange.load(own, np.dtype(np.int8)).reshape(-1, cells.DIMENSIONS)[:, : coder.length]
            for own in children[: len(parents)]
        ]
        if sample.cells <= most_flat_cells(tuning):
            tree = cells.flat(np.concatenate(centroids))
        else:
            above, _ = margin.least_reach(pairs, tree, recall, most)
            wider = Reach(_PARENT_FACTOR * above.margin, _PARENT_FACTOR * most)
            tree = cells.from_children(parents, wider, centroids)
    reach, per_row = margin.least_reach(pairs, tree, recall, most)
    # Such a pair must then meet in the usual way too, so half as many may be lost here.
    aim = ((1 + recall) / 2, _FRESH_FACTOR * most)
    fresh_reach, _ = margin.least_reach(pairs, tree, *aim, is_one_sided=True)

    # The seal compares unrelated rows, and the search rows of one cell, which prune less well.
    codes, units = coder.encode(stored)[0], rounding.whole_units(stored)[0]
    cell = tree.route(codes, cells.ONLY_NEAREST)[0][:, 0]
    sketches = [
        lengths.cheapest_sketch(coder, codes, lengths.trials(units, sets, threshold), threshold)[1]
        if tuning.sketch_length is None
        else min(tuning.sketch_length, coder.length)
        for sets in (cell, np.zeros_like(cell))
    ]
    arrays = {"parents": tree.parents, "centroids": tree.centroids, "starts": tree.starts}
    cells_url = _write(task.url("npz"), reach=tree.parent_reach, **arrays)
    urls, (search, seal) = (coder_url, cells_url), sketches
    return Fit(*urls, len(tree.centroids), reach, per_row, coder.length, search, seal, fresh_reach)
