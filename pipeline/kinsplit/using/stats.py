"""Preprocessing constants, fitted on train rows alone."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from distributed import Client

from kinsplit.answers import ClassWeight, ColumnStatistics, Components, Statistics
from kinsplit.errors import InputError, SettingsError
from kinsplit.job import Job
from kinsplit.kernel import rounding
from kinsplit.reading import classes, lists, values
from kinsplit.reading.columns import Column
from kinsplit.requests import Fitting
from kinsplit.runtime import cluster, exchange
from kinsplit.runtime.exchange import Parcel, flatten
from kinsplit.runtime.tasks import Stage, Task
from kinsplit.using import fitting, stages
from kinsplit.using.finished import Finished
from kinsplit.using.fitting import Moments
from kinsplit.using.joins import Join, Rows, alone
from kinsplit.using.source import Source

#: The covariance of wider vectors takes over 128 MiB, and a task holds several.
MAX_PCA_DIMENSIONS = 4096
_CHUNK_VALUES = 2**21


class Chosen(NamedTuple):
    """The rows of a manifest file that are fitted on."""

    fold: int | None = None
    is_timed: bool = False

    def of(self, file: Rows) -> pa.Table:
        table = file.table()
        if self.fold is None:
            return table
        return table.filter((pc.less if self.is_timed else pc.not_equal)(table["fold"], self.fold))


def stats(finished: Finished, settings: Fitting, client: Client | None) -> Statistics:
    chosen, fitted_on = _chosen(finished, settings)
    sets = ["train", *["validation"] * settings.with_validation]
    job = Job(metadata=".", output=".", scheduler=settings.scheduler, patience=settings.patience)
    connected = cluster.connect(job, client) if client or settings.scheduler else nullcontext()
    with finished.reached(), connected as own, stages.passing(settings.work, own) as made:
        stage, source, gone_rows = made.new("stats"), None, 0
        joins = alone(flatten(finished.under(f"manifest/{name}") for name in sets))
        if settings.columns or settings.pca or settings.metadata:
            wanted = [("--columns", name) for name in settings.columns]
            embeddings = settings.embeddings if settings.pca else None
            source = Source(finished, settings, made, wanted, embeddings)
            found = list(map(source.find, sets))
            joins, gone_rows = flatten(f.joins for f in found), sum(f.gone_rows for f in found)
        are_flags = finished.report.settings["label"] in finished.report.inputs.multi_hot
        counted = [(join.rows, chosen, finished.has_classes, are_flags) for join in joins]
        rows, counts = stage.fold("count", _count, counted, _added)
        columns, pca = {}, None
        if source:
            if settings.pca and settings.pca > (most := min(source.corpus.width, rows - 1)):
                raise SettingsError(
                    f"--pca {settings.pca}: the vectors have at most {most:,} components."
                )
            if source.corpus.width > MAX_PCA_DIMENSIONS:
                raise InputError(f"--pca takes vectors of up to {MAX_PCA_DIMENSIONS:,} dimensions.")
            columns = dict(
                zip(
                    settings.columns,
                    _columns(stage, source.columns, joins, chosen, rows),
                    strict=True,
                )
            )
            if settings.pca:
                jobs = [(join, chosen, source.corpus.width) for join in joins]
                pca = _components(
                    stage.fold("scatter", _scatter, jobs, fitting.pooled), settings.pca
                )
    return Statistics(
        output=finished.url,
        fitted_on=fitted_on,
        rows=rows,
        gone_rows=gone_rows,
        columns=columns,
        classes=_weights(counts),
        pca=pca,
    )


def _chosen(finished: Finished, settings: Fitting) -> tuple[Chosen, str]:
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
        places = classes.labels_in(lists.spelled(labels.combine_chunks(), ()), are_flags=True)
        labels = pa.chunked_array([places.cast(pa.large_list(pa.int64()))])
    return len(table), fitting.class_counts(labels)


def _added(parts: list[tuple[int, pa.Table]]) -> tuple[int, pa.Table]:
    return sum(rows for rows, _ in parts), fitting.added_counts([own for _, own in parts])


def _weights(counts: pa.Table) -> dict[str, ClassWeight]:
    counts = counts.sort_by("label")
    sizes = counts["count"].to_pylist()
    each = sum(sizes) / max(1, len(sizes))
    named = zip(values.spell(counts["label"]), sizes, strict=True)
    return {name: ClassWeight(count=count, weight=each / count) for name, count in named}


def _columns(
    stage: Stage, columns: Sequence[Column], joins: Sequence[Join], chosen: Chosen, rows: int
) -> list[ColumnStatistics]:
    for column in columns:
        for kind, url in column.kinds.items():
            if not (values.is_number(kind) or values.is_text(kind) or pa.types.is_boolean(kind)):
                raise InputError(f"{url}: column {column.what} holds {kind}, not numbers.")
    # It checks the ids again, which the vectors rely on.
    read = stage.map("read", _read, [(join, chosen) for join in joins])
    found = []
    for number, parts in enumerate(zip(*read, strict=True)):
        whole = fitting.pooled(
            [Moments(exchange.count(p), np.array([m]), np.array([[s]])) for p, m, s in parts]
        )
        found.append(
            ColumnStatistics(
                count=whole.rows,
                missing=rows - whole.rows,
                mean=whole.mean.item() if whole.rows else None,
                std=(whole.scatter.item() / whole.rows) ** 0.5 if whole.rows else None,
                median=fitting.median(stage, str(number), flatten(own for own, _, _ in parts)),
            )
        )
    return found


def _read(task: Task, join: Join, chosen: Chosen) -> list[tuple[list[Parcel], float, float]]:
    """For each column: its values, their mean and their scatter."""
    parts = [[np.empty(0)] for _ in join.view.columns]
    for frame, rows, _ in join.frames(chosen.of(join.rows)):
        for column, own in zip(join.view.columns, parts, strict=True):
            remedy = "Name such values with --missing when you split, or correct them"
            own.append(fitting.numbers_in(frame, column, rows, remedy))
    found = []
    for number, numbers in enumerate(map(np.concatenate, parts)):
        finite = numbers[np.isfinite(numbers)]
        _, mean, scatter = fitting.moments(finite[:, None])
        found.append((exchange.put(task.url(number), finite), mean.item(), scatter.item()))
    return found


def _scatter(join: Join, chosen: Chosen, width: int) -> Moments:
    whole = fitting.moments(np.empty((0, width)))
    for stored in join.vectors(chosen.of(join.rows), max(width, _CHUNK_VALUES // width)):
        if not rounding.usable(stored).all():
            raise InputError("A train row's vector has become zero or not finite since the split.")
        whole = fitting.pooled([whole, fitting.moments(stored)])
    return whole


def _components(whole: Moments, count: int) -> Components:
    variances, directions = np.linalg.eigh(whole.scatter / (whole.rows - 1))
    leading, axes = variances[::-1][:count], directions.T[::-1][:count]
    if (rank := int(np.sum(variances > 1e-12 * variances[-1]))) < count:
        raise SettingsError(f"--pca {count}: the vectors vary in only {rank:,} directions.")
    axes = axes * np.sign(np.take_along_axis(axes, np.abs(axes).argmax(axis=1)[:, None], axis=1))
    return Components(
        mean=whole.mean.tolist(),
        components=axes.tolist(),
        explained_variance=leading.tolist(),
        explained_share=float(leading.sum() / variances.sum()),
        whitening=(axes / np.sqrt(leading)[:, None]).tolist(),
    )
