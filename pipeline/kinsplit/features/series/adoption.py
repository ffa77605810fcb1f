"""Beginning a series with the splits that its folder holds already."""

import os
from functools import partial
from graphlib import TopologicalSorter
from typing import NamedTuple

from kinsplit.core.errors import InputError
from kinsplit.features.series import series_log, siblings
from kinsplit.results.answers import Run
from kinsplit.results.report import Report
from kinsplit.stages.publish.output_files import CLAIM, REPORT, SUCCESS
from kinsplit.stages.publish.verify import read_success
from kinsplit.storage import store
from kinsplit.tables.listing import natural_order


class Adoption(NamedTuple):
    """The finished splits in a folder, in the order in which a new series lists them."""

    #: Each after the split that it continues, and otherwise by name. The series continues the last.
    runs: list[Run]
    #: The others that no split continues: fresh draws and forks. Their histories are merged.
    branches: list[str]


def _split(root: str, name: str) -> tuple[Run, Report] | None:
    """Return the finished split in this folder, or None if there is none.

    Raises `InputError` if its report is damaged, since a model may have been trained on it.
    """
    output = f"{root}/{name}"
    is_output = any(store.stat(f"{output}/{file}") for file in (CLAIM, REPORT))
    if not (is_output and store.stat(f"{output}/{SUCCESS}")):
        return None
    if read_success(output).command != "run":
        return None
    if (report := siblings.finished(Report, REPORT, output)) is None:
        raise InputError(f"{output}/{REPORT} cannot be read. Restore it, or move that split away.")
    return series_log.as_run(name, report, store.modified(f"{output}/{SUCCESS}")), report


def find(root: str) -> Adoption:
    """Return the finished splits directly in `root`. Raises `InputError` if one is damaged."""
    names = sorted(siblings.candidates(store.folders_in(root)), key=lambda n: (natural_order(n), n))
    found = list(filter(None, store.in_threads(partial(_split, root), names)))
    # Of two with one fingerprint, the first by name stands for both, unless it is only a link.
    found.sort(key=lambda split: os.path.islink(f"{root}/{split[0].name}"))
    splits = {run.fingerprint: (run, report) for run, report in found[::-1]}
    # If only the log was lost, `latest.json` still knows which came last.
    latest, places = series_log.announced(root), {name: place for place, name in enumerate(names)}
    rank = {
        f: (bool(latest and latest.fingerprint == f), places[run.name])
        for f, (run, _) in splits.items()
    }
    earlier = {f: siblings.continued(report) & splits.keys() for f, (_, report) in splits.items()}
    order, ready, sorter = [], list[str](), TopologicalSorter(earlier)
    sorter.prepare()
    while sorter.is_active():
        ready = sorted([*ready, *sorter.get_ready()], key=rank.__getitem__, reverse=True)
        order.append(first := ready.pop())
        sorter.done(first)
    ends = splits.keys() - set[str]().union(*earlier.values())
    branches = [splits[fingerprint][0].name for fingerprint in order[:-1] if fingerprint in ends]
    return Adoption([splits[fingerprint][0] for fingerprint in order], branches)
