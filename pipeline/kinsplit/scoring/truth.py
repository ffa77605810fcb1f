"""What predictions are held against: a set's rows, their units, and constants from train."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kinsplit.arrays import Ints, greatest, numbered
from kinsplit.errors import InputError, SettingsError
from kinsplit.history.ledger import Kept
from kinsplit.output import claim, vault
from kinsplit.output.files import SUCCESS, Success
from kinsplit.reading import column_types, values
from kinsplit.requests import Scoring
from kinsplit.runtime import exchange, store
from kinsplit.runtime.exchange import Parcel, flatten
from kinsplit.runtime.tasks import Stage, Task
from kinsplit.using import fitting
from kinsplit.using.finished import Finished, absolute
from kinsplit.using.source import Source
from kinsplit.using.stages import Stages


def held_out(finished: Finished, settings: Scoring) -> list[pa.Table]:
    """The rows of each of the set's manifest files, with their labels and weights."""
    name, report = settings.split, finished.report
    if not report.sizes[name].rows:
        other = "test" if name == "validation" else "validation"
        remedy = f" Pass --split {other}." * bool(report.sizes[other].rows)
        raise SettingsError(f"{finished.url} has no {name} set.{remedy}")
    files = finished.under(f"manifest/{name}")
    if settings.vault and not report.settings["vault"]:
        raise SettingsError(f"{finished.url} was split without a vault. Leave out --vault.")
    if name != "test" or not report.settings["vault"]:
        return [own.table() for own in files]
    if not settings.vault:
        raise SettingsError("The test labels are in a vault. Name it with --vault.")
    url = vault.folder(absolute("--vault", settings.vault), report.fingerprint)
    if (data := store.read_if_present(f"{url}/{SUCCESS}")) is None:
        raise InputError(
            f"--vault {settings.vault} has no labels of this split: {url} is not there."
        )
    hidden = {own.path: Kept(url, own) for own in claim.parse(Success, url, data).files}
    tables = []
    for file in files:
        public, own = file.table(), hidden.get(file.file.path.rpartition("/")[2])
        table = own.table() if own else public[:0]
        tables.append(table.filter(pc.equal(table["split"], name)))
        if not tables[-1]["id"].equals(public["id"]):
            raise InputError(f"{url} has other test rows than {finished.url}.")
    return tables


def units(finished: Finished, settings: Scoring, stages: Stages, tables: list[pa.Table]) -> Ints:
    """Each row's unit, from 0. A row without a value of `--cluster-by` stays with its group."""
    groups = numbered(np.concatenate([own["group"].to_numpy() for own in tables]))[1].astype(
        np.int64
    )
    if not settings.cluster_by:
        return groups
    wanted = [("--cluster-by", name.strip()) for name in settings.cluster_by.split("+")]
    source, parts = Source(finished, settings, stages, wanted), []
    for column in source.columns:
        column_types.check_single(column.what, column.kinds)
        column_types.check_comparable(column.what, column.kinds)
    for join, table in zip(
        source.joins(finished.under(f"manifest/{settings.split}")), tables, strict=True
    ):
        cells, order = [pa.nulls(0, pa.large_binary())], [np.empty(0, np.int64)]
        for frame, rows, index in join.frames(table):
            own = [values.without_point_zero(frame.spelled(c).take(rows)) for c in source.columns]
            cells.append(values.joined(own))
            order.append(index)
        parts.append(pa.concat_arrays(cells).take(np.argsort(np.concatenate(order))))
    spelled = pa.concat_arrays(parts)
    unit = np.where(spelled.is_valid(), numbered(spelled)[1], -1 - groups)
    unit = np.where(unit < 0, greatest(groups, unit, groups.max() + 1)[groups], unit)
    return numbered(unit)[1].astype(np.int64)


def train_classes(stage: Stage, finished: Finished) -> pa.Table:
    """Train's classes, the commonest first, and then in sorted order."""
    jobs = [(own,) for own in finished.under("manifest/train")]
    counts = stage.fold("classes", _classes, jobs, fitting.added_counts)
    return counts.sort_by([("count", "descending"), ("label", "ascending")])


def _classes(file: Kept) -> pa.Table:
    return fitting.class_counts(file.table(["label"])["label"])


def mean_and_median(stage: Stage, finished: Finished) -> tuple[float, float] | None:
    parts = stage.map("labels", _numbers, [(own,) for own in finished.under("manifest/train")])
    parcels = flatten(own for own, _ in parts)
    median = fitting.median(stage, "labels", parcels)
    return (
        None if median is None else (sum(own for _, own in parts) / exchange.count(parcels), median)
    )


def _numbers(task: Task, file: Kept) -> tuple[list[Parcel], float]:
    numbers = fitting.as_numbers(file.table(["label"])["label"], has_commas=True)
    finite = numbers[np.isfinite(numbers)]
    return exchange.put(task.url("labels"), finite), float(finite.sum())
