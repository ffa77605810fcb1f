"""What predictions are held against: a set's rows, their units, and constants from train."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kinsplit.config.commands import ScoreSettings
from kinsplit.core.arrays import Ints, flatten, max_by_index, numbered
from kinsplit.core.errors import InputError, SettingsError
from kinsplit.engine import Executor, Ranges, Task
from kinsplit.engine.executors import Executors
from kinsplit.features.history.history_files import FinishedFile
from kinsplit.splits import moments
from kinsplit.splits.finished import FinishedSplit
from kinsplit.splits.source import Source
from kinsplit.storage import scratch
from kinsplit.tables.columns import column_types, values
from kinsplit.tables.columns.canonical import canonical


class _InMemory(NamedTuple):
    rows: pa.Table

    def table(self) -> pa.Table:
        return self.rows


def held_out(finished: FinishedSplit, settings: ScoreSettings) -> pa.Table:
    """Read the set's rows, with their labels and places.

    Hidden test labels come from the vault. Raises `SettingsError` if the set is empty or the vault
    is not named, and `InputError` if the vault has other rows.
    """
    name, report = settings.split, finished.report
    if not report.sizes[name].rows:
        other = "test" if name == "validation" else "validation"
        remedy = f" Pass --split {other}." if report.sizes[other].rows else ""
        raise SettingsError(f"{finished.url} has no {name} set.{remedy}")
    files = finished.under(f"manifest/{name}")
    if report.settings["vault"] and name == "test" and not settings.vault:
        raise SettingsError("The test labels are in a vault. Name it with --vault.")
    if not settings.vault or (report.settings["vault"] and name != "test"):
        return pa.concat_tables(file.table() for file in files)
    parts = finished.in_vault(settings.vault)[""]
    table = pa.concat_tables(file.table().filter(pc.field("split") == name) for file in parts)
    ours = pa.concat_tables(file.table(["id"]) for file in files)["id"]
    if not ours.sort().equals(table["id"].sort()):
        raise InputError(f"--vault {settings.vault} has other test rows than {finished.url}.")
    return table


def units(
    finished: FinishedSplit, settings: ScoreSettings, stages: Executors, table: pa.Table
) -> Ints:
    """Number each row's independent unit from 0: its group, or its value of `--cluster-by`.

    A row without such a value stays with its group.
    """
    held = table.select(["id", "group"])
    groups = numbered(held["group"].to_numpy())[1].astype(np.int64)
    if not settings.cluster_by:
        return groups
    wanted = [("--cluster-by", name.strip()) for name in settings.cluster_by.split("+")]
    source = Source(finished, settings, stages, wanted)
    is_exact = finished.report.settings.get("exact_keys")
    for column in source.columns:
        column_types.check_single(column.what, column.kinds)
        column_types.check_comparable(column.what, column.kinds)
    cells, order = [pa.nulls(0, pa.large_binary())], [np.empty(0, np.int64)]
    for frame, rows, index in source.by_id(_InMemory(held)).frames(held):
        parts = [values.without_point_zero(frame.as_bytes(c).take(rows)) for c in source.columns]
        cells.append(values.joined(parts if is_exact else list(map(canonical, parts))))
        order.append(index)
    found = pa.array(np.concatenate(order))
    if gone := len(held) - len(found):
        raise InputError(
            f"--cluster-by: {gone:,} of the {len(held):,} rows have left the corpus, so their "
            "units are unknown. Leave it out, or name the corpus as it was with --metadata."
        )
    names = pa.concat_arrays(cells).take(pc.sort_indices(found))
    unit = np.where(names.is_valid(), numbered(names)[1], -1 - groups)
    unit = np.where(unit < 0, max_by_index(groups, unit, groups.max() + 1)[groups], unit)
    return numbered(unit)[1].astype(np.int64)


def train_classes(executor: Executor, finished: FinishedSplit) -> pa.Table:
    """Count train's classes. The commonest comes first, and ties are in sorted order."""
    jobs = [(file,) for file in finished.under("manifest/train")]
    counts = executor.tree_reduce("classes", _classes, jobs, moments.added_counts)
    return counts.sort_by([("count", "descending"), ("label", "ascending")])


def _classes(file: FinishedFile) -> pa.Table:
    return moments.class_counts(file.table(["label"])["label"])


def mean_and_median(executor: Executor, finished: FinishedSplit) -> tuple[float, float] | None:
    """Return the mean and the median of train's finite labels, or None if it has none."""
    parts = executor.map("labels", _numbers, [(f,) for f in finished.under("manifest/train")])
    ranges, total = flatten(stored for stored, _ in parts), sum(part for _, part in parts)
    median = moments.median(executor, "labels", ranges)
    return None if median is None else (total / scratch.count(ranges), median)


def _numbers(task: Task, file: FinishedFile) -> tuple[Ranges, float]:
    numbers = moments.as_numbers(file.table(["label"])["label"], has_commas=True)
    finite = numbers[np.isfinite(numbers)]
    return task.put(finite), float(finite.sum())
