"""Why a row is where it is, in words."""

from collections.abc import Mapping
from typing import Any

from kinsplit.answers import Placed
from kinsplit.report import Report

_EXCLUDED = {
    "filtered": "it does not pass --where",
    "bad_embedding": "its vector is missing, zero or not finite",
    "reference": "it, or a row of its group, matches a reference",
    "bridge": "it is tied to a row of an earlier split, or may pair with a deleted one, so it "
    "could leak if it were held out",
    "train_only": "it may only train, and its group is held out",
    "near_held_out": "it is tied to a held-out row, and cannot be in that row's set",
    "undated": "it has no time",
    "gap": "its time lies in the gap before a cutoff",
    "outside_window": "its time lies outside the window of its group's split",
    "unlabelled": "it has no label, and its group or its time keeps it from train",
    "surplus": "its group or its time keeps it from train, and the held-out set is full without it",
}


def why(report: Report, row: Placed, cells: Mapping[str, Any]) -> str:
    """`cells` are all that the manifest has of the row."""
    settings, groups = report.settings, report.groups
    assert groups
    group = f"its group of {row.group_rows:,} rows" if row.group_rows > 1 else "it"
    if row.reason:
        text = f"It is excluded as {row.reason}: {_EXCLUDED.get(row.reason, 'see the manual')}."
    elif condition := settings.get(f"{row.split}_where"):
        text = f"It is in {row.split} because it passes --{row.split}-where {condition!r}."
    elif row.split != "train":
        when = " in this run or an earlier one" * bool(report.previous)
        text = f"It is in {row.split} because {group} was drawn for that set by lot{when}."
    elif row.group_rows > groups.max_group_rows:
        text = (
            f"It trains because {group} is a giant: only groups of up to "
            f"{groups.max_group_rows:,} rows are held out."
        )
    elif cells.get("train_only"):
        text = "It trains because it passes --train-only, and its group is not held out."
    elif settings["label"] and cells["label"] is None:
        text = "It trains because it has no label, and its group is not held out."
    elif all(
        settings[f"{name}_where"] for name in ("validation", "test") if report.sizes[name].rows
    ):
        text = "It trains because no row of its group passes the condition of a held-out set."
    elif settings["time"] and row.time is None:
        text = "It trains because it has no time, and --undated train was given."
    elif settings["time"] and not settings["hold_out_old_groups"]:
        text = "It trains because its time is before the held-out sets begin."
    else:
        never = " Once a row has trained, it is never held out." * bool(report.previous)
        text = f"It trains because {group} was not drawn for a held-out set.{never}"
    cutoffs = [
        f"{name} from {s.cutoff:%Y-%m-%d %H:%M:%S}" for name, s in report.sizes.items() if s.cutoff
    ]
    if row.time and cutoffs:
        text += f" Its time is {row.time:%Y-%m-%d %H:%M:%S} UTC, with {' and '.join(cutoffs)}."
    if groups.cut_giants:
        text += (
            " Giants were cut, so its group may be a piece: pairs between pieces are not listed."
        )
    return text + (f" It is in fold {row.fold}." if row.fold is not None else "")
