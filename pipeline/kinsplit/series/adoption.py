"""Beginning a series with the splits that its folder holds already."""

from functools import partial
from graphlib import TopologicalSorter
from typing import NamedTuple

from kinsplit.answers import Run
from kinsplit.errors import InputError
from kinsplit.output.files import REPORT, SUCCESS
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
    if not (store.stat(f"{output}/{SUCCESS}") and store.stat(f"{output}/history/state.json")):
        return None
    read_success(output)
    if (report := siblings.finished(Report, REPORT, output)) is None:
        raise InputError(f"{output}/{REPORT} cannot be read. Restore it, or move that split away.")
    return log.as_run(name, report, store.modified(f"{output}/{SUCCESS}")), report


def find(root: str) -> Adopted:
    names = sorted(siblings.candidates(store.folders_in(root)), key=lambda n: (natural_order(n), n))
    found = list(filter(None, store.in_threads(partial(_split, root), names)))
    # Of two with one fingerprint, such as a split and its copy, the first by name stands for both.
    splits = {run.fingerprint: (run, report) for run, report in found[::-1]}
    rank = {run.fingerprint: number for number, (run, _) in enumerate(found[::-1])}
    named = {run.name: run.fingerprint for run, _ in found}
    earlier: dict[str, set[str]] = {fingerprint: set() for fingerprint in splits}
    for fingerprint, (_, report) in splits.items():
        if chain := report.previous:
            merged = (named.get(url.rpartition("/")[2], "") for url in chain.merged)
            earlier[fingerprint] = {chain.fingerprint, *merged} & splits.keys() - {fingerprint}
    order, ready, sorter = [], list[str](), TopologicalSorter(earlier)
    sorter.prepare()
    while sorter.is_active():
        ready = sorted([*ready, *sorter.get_ready()], key=rank.__getitem__)
        order.append(first := ready.pop())
        sorter.done(first)
    ends = splits.keys() - set[str]().union(*earlier.values())
    branches = [splits[fingerprint][0].name for fingerprint in order[:-1] if fingerprint in ends]
    return Adopted([splits[fingerprint][0] for fingerprint in order], branches)
