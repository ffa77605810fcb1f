"""What predictions are held against: a set's rows, their units, and constants from train."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kinsplit.arrays import Ints, greatest, numbered
from kinsplit.errors import InputError, SettingsError
from kinsplit.incremental.ledger import Kept
from kinsplit.reading import column_types, values
from kinsplit.reading.canonical import canonical
from kinsplit.requests import Scoring
from kinsplit.runtime import exchange
from kinsplit.runtime.exchange import Parcel, flatten
from kinsplit.runtime.tasks import Stage, Task
from kinsplit.using import fitting
from kinsplit.using.finished import Finished
from kinsplit.using.source import Source
from kinsplit.using.stages import Stages


class _InMemory(NamedTuple):
    rows: pa.Table

    def table(self) -> pa.Table:
        return self.rows


def held_out(finished: Finished, settings: Scoring) -> dict[Kept, pa.Table]:
    """The files that have the set's rows with their labels and places, and those rows."""
    name, report = settings.split, finished.report
    if not report.sizes[name].rows:
        other = "test" if name == "validation" else "validation"
        remedy = f" Pass --split {other}." * bool(report.sizes[other].rows)
        raise SettingsError(f"{finished.url} has no {name} set.{remedy}")
    files = finished.under(f"manifest/{name}")
    if report.settings["vault"] and name == "test" and not settings.vault:
        raise SettingsError("The test labels are in a vault. Name it with --vault.")
    if not settings.vault or (report.settings["vault"] and name != "test"):
        return {file: file.table() for file in files}
    parts = finished.in_vault(settings.vault)[""]
    tables = {file: file.table().filter(pc.field("split") == name) for file in parts}
    ours = pa.concat_tables(file.table(["id"]) for file in files)["id"]
    theirs = pa.concat_tables(tables.values())["id"]
    if not ours.sort().equals(theirs.sort()):
        raise InputError(f"--vault {settings.vault} has other test rows than {finished.url}.")
    return tables


def units(
    finished: Finished, settings: Scoring, stages: Stages, tables: dict[Kept, pa.Table]
) -> Ints:
    """Each row's unit, from 0. A row without a value of `--cluster-by` stays with its group."""
    whole = pa.concat_tables(table.select(["id", "group"]) for table in tables.values())
    groups = numbered(whole["group"].to_numpy())[1].astype(np.int64)
    if not settings.cluster_by:
        return groups
    wanted = [("--cluster-by", name.strip()) for name in settings.cluster_by.split("+")]
    source = Source(finished, settings, stages, wanted)
    for column in source.columns:
        column_types.check_single(column.what, column.kinds)
        column_types.check_comparable(column.what, column.kinds)
    cells, order = [pa.nulls(0, pa.large_binary())], [np.empty(0, np.int64)]
    for frame, rows, index in source.by_id(_InMemory(whole)).frames(whole):
        parts = [values.without_point_zero(frame.spelled(c).take(rows)) for c in source.columns]
        is_exact = finished.report.settings.get("exact_keys")
        cells.append(values.joined(parts if is_exact else list(map(canonical, parts))))
        order.append(index)
    found = pa.array(np.concatenate(order))
    if gone := len(whole) - len(found):
        raise InputError(
            f"--cluster-by: {gone:,} of the {len(whole):,} rows have left the corpus, so their "
            "units are unknown. Leave it out, or name the corpus as it was with --metadata."
        )
    spelled = pa.concat_arrays(cells).take(pc.sort_indices(found))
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
