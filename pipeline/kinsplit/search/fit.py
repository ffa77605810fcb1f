"""The fit stage: the sketches' basis and the cells, from a sample chosen by id hash."""

import io
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kinsplit.arrays import Array, Records, records
from kinsplit.job import Job
from kinsplit.reading.rows import RowFiles
from kinsplit.reading.vectors import Vectors
from kinsplit.runtime import exchange, store
from kinsplit.runtime.exchange import BUCKET, Exchange, Parcel, Spill
from kinsplit.runtime.tasks import Stage, Task
from kinsplit.search import cells, cosine, margin, sketch
from kinsplit.search.cells import Cells, Reach
from kinsplit.search.cosine import Singles
from kinsplit.tuning import Tuning

#: Past this, cells grow instead, because every routing task holds all the centroids.
_MAX_CELLS = 2**19
_SAMPLE_PER_CELL = 32
#: The part of the sample that one task fits the basis on, in rows and in values.
_BASIS_SAMPLE = (8192, 2**23)


class Fit(NamedTuple):
    """The fit's files, and what was chosen from the sample."""

    basis_url: str
    cells_url: str
    cells: int
    reach: Reach
    cells_per_row: float
    search_sketch: int
    seal_sketch: int

    def basis(self, length: int) -> Singles:
        return np.ascontiguousarray(_read(self.basis_url)["basis"][:, :length], np.float32)

    def projection(self) -> Singles:
        return cells.whole_projection(_read(self.basis_url)["basis"])

    def tree(self) -> Cells:
        return Cells(**_read(self.cells_url))


def _write(url: str, **arrays: Any) -> str:
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays)
    store.write(url, buffer.getvalue())
    return url


def _read(url: str) -> dict[str, Array]:
    return dict(np.load(io.BytesIO(store.read(url)), allow_pickle=False))


def cell_count(rows: int, tuning: Tuning) -> int:
    return 1 if rows <= tuning.exact_rows else min(_MAX_CELLS, -(-rows // tuning.cell_rows))


class _Sample(NamedTuple):
    """The sample is the rows whose tag, as a share of all tags, is below `share`."""

    dtype: np.dtype[Any]
    share: float
    #: The part that the basis is fitted on and the cells are tried on. The rest fits the cells.
    basis_share: float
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
    parents = 1 if count <= tuning.flat_cells else math.isqrt(4 * count)
    basis_rows = min(max(_BASIS_SAMPLE[0], 16 * parents), _BASIS_SAMPLE[1] // vectors.width)
    basis_rows = min(basis_rows, rows // 2 + 1)
    sample = _Sample(
        dtype=np.dtype([("tag", np.int64), vectors.field]),
        share=(basis_rows + _SAMPLE_PER_CELL * count) / rows,
        basis_share=basis_rows / rows,
        cells=count,
        parents=parents,
    )
    drawn = stage.map("sample", _draw, [(*block, sample) for block in blocks])
    small, rest = (exchange.flatten(side) for side in zip(*drawn, strict=True))
    basis_url = stage.one("basis", _fit_basis, small, sample)

    point = np.dtype([("tag", np.int64), ("point", np.int8, cells.DIMENSIONS), BUCKET])
    by_parent = Exchange(point, parents, stage.budget.fan_out)
    batch_rows = stage.budget.task_bytes // sample.dtype.itemsize
    jobs = [(batch, sample, basis_url, by_parent) for batch in exchange.batches(rest, batch_rows)]
    spills = exchange.flatten(stage.map("project", _project, jobs))
    parcels = by_parent.deliver(stage, "points", spills)
    per_point = count / max(1, exchange.count(rest))
    children = stage.map("cells", _fit_cells, [(own, point, per_point) for own in parcels])
    return stage.one("choose", _choose, job, small, sample, basis_url, children, tuning)


def _draw(
    task: Task, files: RowFiles, vectors: Vectors, sample: _Sample
) -> tuple[list[Parcel], list[Parcel]]:
    tags = files.load()["tag"]
    rows = np.flatnonzero(tags < sample.share * 2.0**63)
    small, rest = [], []
    step = max(1, task.budget.task_bytes // sample.dtype.itemsize)
    for start in range(0, len(rows), step):
        part = rows[start : start + step]
        stored = vectors.take(part)
        drawn = records(sample.dtype, tag=tags[part], vector=stored)[cosine.usable(stored)]
        drawn = drawn[np.argsort(drawn["tag"])]
        cut = int(np.sum(drawn["tag"] < sample.basis_share * 2.0**63))
        for parcel in exchange.put(task.url(start), drawn):
            small.append(parcel._replace(stop=cut))
            rest.append(parcel._replace(start=cut))
    return small, rest


def _in_tag_order(parcels: Sequence[Parcel], dtype: np.dtype[Any]) -> Records:
    loaded = exchange.load(parcels, dtype)
    return loaded.take(np.argsort(loaded["tag"]))


def _small_sample(parcels: Sequence[Parcel], sample: _Sample) -> Array:
    stored = _in_tag_order(parcels, sample.dtype)["vector"]
    # If no sampled vector is usable, any basis and any one cell will do.
    return np.ascontiguousarray(stored if len(stored) else np.ones((1, stored.shape[1])))


def _fit_basis(task: Task, parcels: Sequence[Parcel], sample: _Sample) -> str:
    stored = _small_sample(parcels, sample)
    basis = sketch.principal_basis(cells.quantise(cosine.as_float32(stored)))
    points = cells.project(stored, cells.whole_projection(basis))
    return _write(task.url("npz"), basis=basis, parents=cells.k_means(points, sample.parents))


def _project(
    task: Task, parcels: Sequence[Parcel], sample: _Sample, basis_url: str, by_parent: Exchange
) -> list[Spill]:
    drawn, fitted = exchange.load(parcels, sample.dtype), _read(basis_url)
    points = cells.project(drawn["vector"], cells.whole_projection(fitted["basis"]))
    parent = cells.nearest(points, fitted["parents"])
    sent = records(by_parent.dtype, tag=drawn["tag"], bucket=parent)
    sent["point"][:, : points.shape[1]] = points
    return by_parent.send(task.url("points"), sent)


def _fit_cells(
    task: Task, parcels: Sequence[Parcel], dtype: np.dtype[Any], cells_per_point: float
) -> list[Parcel]:
    points = _in_tag_order(parcels, dtype)["point"].astype(np.float32)
    if not len(points):
        return []
    centroids = cells.k_means(points, max(1, round(len(points) * cells_per_point)))
    return exchange.put(task.url("centroids"), centroids.astype(np.int16).ravel())


def _choose(
    task: Task,
    job: Job,
    parcels: Sequence[Parcel],
    sample: _Sample,
    basis_url: str,
    children: Sequence[list[Parcel]],
    tuning: Tuning,
) -> Fit:
    assert job.threshold is not None
    stored, fitted = _small_sample(parcels, sample), _read(basis_url)
    parents, projection = fitted["parents"], cells.whole_projection(fitted["basis"])
    centroids = [
        exchange.load(own, np.dtype(np.int16)).reshape(-1, cells.DIMENSIONS)[:, : parents.shape[1]]
        for own in children[: len(parents)]
    ]
    tree = cells.from_children(parents, centroids if any(children) else [parents])
    reach, per_row = margin.least_reach(
        stored, projection, tree, job.threshold, job.search_recall, tuning.most_cells_per_row
    )

    # The seal compares unrelated rows, and the search rows of one cell, which prune less well.
    cell = tree.route(cells.project(stored, projection), Reach(0, 1)).cell
    basis = fitted["basis"].astype(np.float32)
    lengths = [
        sketch.cheapest_length(stored, sets, basis, job.threshold)
        if tuning.sketch_length is None
        else min(tuning.sketch_length, basis.shape[1])
        for sets in (cell, np.zeros_like(cell))
    ]
    count = len(tree.centroids)
    cells_url = _write(task.url("npz"), **tree._asdict())
    return Fit(basis_url, cells_url, count, reach, per_row, *lengths)
