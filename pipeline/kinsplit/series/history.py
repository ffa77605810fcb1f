"""`kinsplit history`, and checking a series' log."""

from kinsplit.answers import History, PastRun, Run
from kinsplit.errors import InputError
from kinsplit.output import commit
from kinsplit.output.files import LATEST
from kinsplit.runtime import store
from kinsplit.series import log


def _set_numbers(runs: list[Run], name: str) -> list[int | None]:
    """From 1, and equal where the set has the same rows."""
    numbers: dict[str, int] = {}
    fingerprints = (run.sizes[name].fingerprint for run in runs)
    return [numbers.setdefault(f, len(numbers) + 1) if f else None for f in fingerprints]


def history(root: str) -> History:
    runs = log.runs(root)
    if runs and commit.find(f"{root}/{runs[-1].name}") and not log.is_finished(root, runs[-1]):
        # Its files are being put in place.
        runs.pop()
    if not runs:
        parent = root.rpartition("/")[0]
        remedy = f"Name {parent}" if log.numbers(parent) else "A run with --series makes it one"
        raise InputError(f"{root} is not a series with a finished split. {remedy}.")
    are_there = store.in_threads(lambda run: log.is_finished(root, run), runs)
    columns = (runs, _set_numbers(runs, "test"), _set_numbers(runs, "validation"), are_there)
    past = [
        PastRun(**dict(run), test_set=test, validation_set=validation, is_deleted=not is_there)
        for run, test, validation, is_there in zip(*columns, strict=True)
    ]
    return History(series=root, runs=past)


def check(root: str, fingerprint: str) -> None:
    """Raises `InputError` unless the log is whole and ends with the split of this fingerprint."""
    numbers = log.numbers(root)
    for number in sorted({*range(1, max(numbers, default=1) + 1)} - {*numbers})[:1]:
        raise InputError(f"{log.entry_url(root, number)} is missing. Restore it.")
    if history(root).runs[-1].fingerprint != fingerprint:
        raise InputError(
            f"{root}/{LATEST} does not name the last split of the log. If a run was cut off, the "
            "next one mends that."
        )
