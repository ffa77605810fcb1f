"""`kinsplit history`, and checking a series' log."""

from kinsplit.core.errors import InputError
from kinsplit.features.series import series_log
from kinsplit.results.answers import History, PastRun, Run
from kinsplit.stages.publish import commit
from kinsplit.stages.publish.output_files import LATEST
from kinsplit.storage import store


def _set_numbers(runs: list[Run], name: str) -> list[int | None]:
    """Number each run's set of this name from 1. Sets with the same rows share a number."""
    numbers: dict[str, int] = {}
    fingerprints = (run.sizes[name].fingerprint for run in runs)
    return [numbers.setdefault(f, len(numbers) + 1) if f else None for f in fingerprints]


def history(root: str) -> History:
    """Return the runs of the series at `root`, oldest first, including deleted ones.

    Raises `InputError` if it has no finished split.
    """
    runs = series_log.runs(root)
    is_committed = runs and commit.find(f"{root}/{runs[-1].name}")
    if is_committed and not series_log.is_finished(root, runs[-1]):
        # The last run's files are still being put in place.
        runs.pop()
    if not runs:
        parent = root.rpartition("/")[0]
        remedy = f"Name {parent}" if series_log.numbers(parent) else "Start one with --series"
        raise InputError(f"{root} is not a series with a finished split. {remedy}.")
    are_there = store.in_threads(lambda run: series_log.is_finished(root, run), runs)
    columns = (runs, _set_numbers(runs, "test"), _set_numbers(runs, "validation"), are_there)
    past = [
        PastRun(**dict(run), test_set=test, validation_set=validation, is_deleted=not is_there)
        for run, test, validation, is_there in zip(*columns, strict=True)
    ]
    return History(series=root, runs=past)


def check(root: str, fingerprint: str) -> None:
    """Raise `InputError` unless the log has no gap and ends with this fingerprint's split."""
    numbers = series_log.numbers(root)
    if missing := {*range(1, max(numbers, default=1) + 1)} - {*numbers}:
        raise InputError(f"{series_log.entry_url(root, min(missing))} is missing. Restore it.")
    if history(root).runs[-1].fingerprint != fingerprint:
        raise InputError(
            f"{root}/{LATEST} does not name the last split of the log. If a run was interrupted, "
            "the next run repairs this."
        )
