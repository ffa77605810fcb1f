"""Beginning a series with the splits that its folder holds already."""

import os
from functools import partial
from graphlib import TopologicalSorter
from typing import NamedTuple

from kinsplit.answers import Run
from kinsplit.errors import InputError
from kinsplit.output.files import CLAIM, REPORT, SUCCESS
from kinsplit.output.verify import read_success
from kinsplit.reading.listing import natural_order
from kinsplit.report import Report
from kinsplit.runtime import store
from kinsplit.series import log, siblings


class Adopted(NamedTuple):
    #: Each after the split that it continues, and otherwise by name. The series continues the last.
    runs: list[Run]
    #: The others that no split continues: fresh draws and forks. Their histories are merged.
    branches: list[str]


def _split(root: str, name: str) -> tuple[Run, Report] | None:
    """Raises `InputError` for a damaged split, since it may have been trained on."""
    output = f"{root}/{name}"
    has_own = any(store.stat(f"{output}/{name}") for name in (CLAIM, REPORT))
    if not (has_own and store.stat(f"{output}/{SUCCESS}")) or read_success(output).command != "run":
        return None
    if (report := siblings.finished(Report, REPORT, output)) is None:
        raise InputError(f"{output}/{REPORT} cannot be read. Restore it, or move that split away.")
    return log.as_run(name, report, store.modified(f"{output}/{SUCCESS}")), report


def find(root: str) -> Adopted:
    names = sorted(siblings.candidates(store.folders_in(root)), key=lambda n: (natural_order(n), n))
    found = list(filter(None, store.in_threads(partial(_split, root), names)))
    # Of two with one fingerprint, the first by name stands for both, unless it is only a link.
    found.sort(key=lambda split: os.path.islink(f"{root}/{split[0].name}"))
    splits = {run.fingerprint: (run, report) for run, report in found[::-1]}
    # If only the log was lost, `latest.json` still knows which came last.
    latest, places = log.announced(root), {name: place for place, name in enumerate(names)}
    rank = {
        f: (bool(latest and latest.fingerprint == f), places[run.name])
        for f, (run, _) in splits.items()
    }
    earlier: dict[str, set[str]] = {fingerprint: set() for fingerprint in splits}
    for fingerprint, (_, report) in splits.items():
        if chain := report.previous:
            earlier[fingerprint] = {chain.fingerprint, *chain.merged.values()} & splits.keys()
    order, ready, sorter = [], list[str](), TopologicalSorter(earlier)
    sorter.prepare()
    while sorter.is_active():
        ready = sorted([*ready, *sorter.get_ready()], key=rank.__getitem__, reverse=True)
        order.append(first := ready.pop())
        sorter.done(first)
    ends = splits.keys() - set[str]().union(*earlier.values())
    branches = [splits[fingerprint][0].name for fingerprint in order[:-1] if fingerprint in ends]
    return Adopted([splits[fingerprint][0] for fingerprint in order], branches)
