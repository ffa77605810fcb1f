"""Preprocessing constants, fitted on train rows alone."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kinsplit.config.commands import StatsSettings
from kinsplit.core.arrays import flatten
from kinsplit.core.errors import InputError, SettingsError
from kinsplit.engine import Executor, Ranges, Task
from kinsplit.engine.cluster import Client
from kinsplit.kernel import rounding
from kinsplit.results.answers import ClassWeight, ColumnStatistics, Components, Statistics
from kinsplit.splits import moments
from kinsplit.splits.corpus_join import Join, Rows, alone
from kinsplit.splits.finished import FinishedSplit
from kinsplit.splits.moments import Moments
from kinsplit.splits.source import Source
from kinsplit.storage import scratch
from kinsplit.tables.columns import classes, lists, values
from kinsplit.tables.columns.definitions import Column

#: The covariance of wider vectors takes over 128 MiB, and a task holds several.
MAX_PCA_DIMENSIONS = 4096
_CHUNK_VALUES = 2**21


class Chosen(NamedTuple):
    """Which rows are fitted on: all, or those outside a fold or, with time, before it."""

    fold: int | None = None
    is_timed: bool = False

    def of(self, file: Rows) -> pa.Table:
        """Read those rows of a manifest file."""
        table = file.table()
        if self.fold is None:
            return table
        return table.filter((pc.less if self.is_timed else pc.not_equal)(table["fold"], self.fold))


def stats(finished: FinishedSplit, settings: StatsSettings, client: Client | None) -> Statistics:
    """Fit class weights, column statistics and PCA on train, or on the rows that `settings` picks.

    Test rows are never used. Tasks run on the client or `settings.scheduler`, or else inline.
    """
    chosen, fitted_on = _chosen(finished, settings)
    sets = ["train", "validation"] if settings.with_validation else ["train"]
    with finished.executors(client) as made:
        executor, source, gone_rows = made.new("stats"), None, 0
        joins = alone(flatten(finished.under(f"manifest/{name}") for name in sets))
        if settings.columns or settings.pca or settings.metadata:
            wanted = [("--columns", name) for name in settings.columns]
            embeddings = settings.embeddings if settings.pca else None
            source = Source(finished, settings, made, wanted, embeddings)
            found = list(map(source.find, sets))
            joins, gone_rows = flatten(f.joins for f in found), sum(f.gone_rows for f in found)
        are_flags = finished.report.settings["label"] in finished.report.inputs.multi_hot
        counted = [(join.rows, chosen, finished.has_classes, are_flags) for join in joins]
        rows, counts = executor.tree_reduce("count", _count, counted, _added)
        columns, pca = {}, None
        if source:
            dimensions = source.corpus.dimensions
            if settings.pca and settings.pca > (limit := min(dimensions, rows - 1)):
                problem = f"the vectors have at most {limit:,} components"
                raise SettingsError(f"--pca {settings.pca}: {problem}.")
            if dimensions > MAX_PCA_DIMENSIONS:
                raise InputError(f"--pca takes vectors of up to {MAX_PCA_DIMENSIONS:,} dimensions.")
            fitted = _columns(executor, source.columns, joins, chosen, rows)
            columns = dict(zip(settings.columns, fitted, strict=True))
            if settings.pca:
                jobs = [(join, chosen, dimensions) for join in joins]
                total = executor.tree_reduce("scatter", _scatter, jobs, moments.pooled)
                pca = _components(total, settings.pca)
    return Statistics(
        output=finished.url,
        fitted_on=fitted_on,
        rows=rows,
        gone_rows=gone_rows,
        columns=columns,
        classes=_weights(counts),
        pca=pca,
    )


def _chosen(finished: FinishedSplit, settings: StatsSettings) -> tuple[Chosen, str]:
    report, fold = finished.report, settings.fold
    if settings.with_validation and not report.sizes["validation"].rows:
        raise SettingsError(f"--with-validation: {finished.url} has no validation set.")
    if fold is None:
        return Chosen(), "train and validation" if settings.with_validation else "train"
    is_timed = bool(report.settings["time"])
    if not report.folds:
        raise SettingsError(f"--fold: {finished.url} has no folds. Split with --folds.")
    if not is_timed <= fold < len(report.folds):
        raise SettingsError(f"--fold {fold}: give {int(is_timed)} to {len(report.folds) - 1}.")
    return Chosen(fold, is_timed), f"the folds {'before' if is_timed else 'other than'} {fold}"


def _count(file: Rows, chosen: Chosen, has_classes: bool, are_flags: bool) -> tuple[int, pa.Table]:
    table = chosen.of(file)
    labels = table["label"] if has_classes else pa.chunked_array([], pa.string())
    if are_flags:
        places = classes.labels_in(lists.as_bytes(labels.combine_chunks(), ()), are_flags=True)
        labels = pa.chunked_array([places.cast(pa.large_list(pa.int64()))])
    return len(table), moments.class_counts(labels)


def _added(parts: list[tuple[int, pa.Table]]) -> tuple[int, pa.Table]:
    return sum(rows for rows, _ in parts), moments.added_counts([counts for _, counts in parts])


def _weights(counts: pa.Table) -> dict[str, ClassWeight]:
    counts = counts.sort_by("label")
    sizes = counts["count"].to_pylist()
    each = sum(sizes) / max(1, len(sizes))
    named = zip(values.as_strings(counts["label"]), sizes, strict=True)
    return {name: ClassWeight(count=count, weight=each / count) for name, count in named}


def _columns(
    executor: Executor, columns: Sequence[Column], joins: Sequence[Join], chosen: Chosen, rows: int
) -> list[ColumnStatistics]:
    for column in columns:
        for kind, url in column.kinds.items():
            if not (values.is_number(kind) or values.is_text(kind) or pa.types.is_boolean(kind)):
                raise InputError(f"{url}: column {column.what} holds {kind}, not numbers.")
    # It checks the ids again, which the vectors rely on.
    read, found = executor.map("read", _read, [(join, chosen) for join in joins]), []
    for number, parts in enumerate(zip(*read, strict=True)):
        each = [Moments(scratch.count(p), np.array([m]), np.array([[s]])) for p, m, s in parts]
        n, means, scatter = moments.pooled(each)
        mean, std = (means.item(), (scatter.item() / n) ** 0.5) if n else (None, None)
        median = moments.median(executor, str(number), flatten(stored for stored, _, _ in parts))
        found.append(ColumnStatistics(count=n, missing=rows - n, mean=mean, std=std, median=median))
    return found


def _read(task: Task, join: Join, chosen: Chosen) -> list[tuple[Ranges, float, float]]:
    """Store each column's finite values, and return them with their mean and scatter."""
    parts = [[np.empty(0)] for _ in join.view.columns]
    for frame, rows, _ in join.frames(chosen.of(join.rows)):
        for column, part in zip(join.view.columns, parts, strict=True):
            remedy = "Name such values with --missing when you split, or correct them"
            part.append(moments.numbers_in(frame, column, rows, remedy))
    finite = (numbers[np.isfinite(numbers)] for numbers in map(np.concatenate, parts))
    found = ((task.put(numbers), moments.moments(numbers[:, None])) for numbers in finite)
    return [(stored, part.mean.item(), part.scatter.item()) for stored, part in found]


def _scatter(join: Join, chosen: Chosen, dimensions: int) -> Moments:
    total = moments.moments(np.empty((0, dimensions)))
    for stored in join.vectors(chosen.of(join.rows), max(dimensions, _CHUNK_VALUES // dimensions)):
        if not rounding.usable(stored).all():
            raise InputError("A train row's vector has become zero or not finite since the split.")
        total = moments.pooled([total, moments.moments(stored)])
    return total


def _components(total: Moments, count: int) -> Components:
    variances, directions = np.linalg.eigh(total.scatter / (total.rows - 1))
    leading, axes = variances[::-1][:count], directions.T[::-1][:count]
    if (rank := int(np.sum(variances > 1e-12 * variances[-1]))) < count:
        raise SettingsError(f"--pca {count}: the vectors vary in only {rank:,} directions.")
    axes = axes * np.sign(np.take_along_axis(axes, np.abs(axes).argmax(axis=1)[:, None], axis=1))
    return Components(
        mean=total.mean.tolist(),
        components=axes.tolist(),
        explained_variance=leading.tolist(),
        explained_share=float(leading.sum() / variances.sum()),
        whitening=(axes / np.sqrt(leading)[:, None]).tolist(),
    )
