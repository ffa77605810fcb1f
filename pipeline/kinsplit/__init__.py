"""Split an image corpus into train, validation and test sets that do not leak."""

from typing import TYPE_CHECKING, Any

from kinsplit import events  # noqa: F401  (it sets up the logger)
from kinsplit.errors import InputError, KinsplitError, OutputTakenError, RetryError, SettingsError
from kinsplit.inspections import Audit, Calibration
from kinsplit.job import Job
from kinsplit.outcome import recorded
from kinsplit.report import Report
from kinsplit.requests import Explaining, Exporting, Fitting, Listing, Opening, Scoring, Sizing
from kinsplit.version import __version__

if TYPE_CHECKING:
    from distributed import Client

    from kinsplit.answers import Explanation, Exported, History, Needed, Score, Statistics
    from kinsplit.inspection_reports import AuditReport, CalibrationReport
    from kinsplit.using.finished import Path
    from kinsplit.using.split import Split

__all__ = [
    "InputError",
    "Job",
    "KinsplitError",
    "OutputTakenError",
    "Report",
    "RetryError",
    "SettingsError",
    "__version__",
    "audit",
    "calibrate",
    "explain",
    "export",
    "history",
    "open",
    "run",
    "score",
    "size",
    "stats",
]


def run(job: Job, client: "Client | None" = None) -> Report:
    """Split the corpus that `job` describes, or return the report of the same finished job.

    When this returns, every input row is in the manifest once, no group crosses two splits and
    time runs forward. Otherwise it raises a `KinsplitError`. In a `series` whose corpus has not
    changed, it returns the latest report, with `unchanged` true.

    `client` is used and never closed. Without one, the job's scheduler or a local cluster does
    the work. A local cluster starts processes, so a script needs the usual guard:

        if __name__ == "__main__":
            job = kinsplit.Job(metadata="frames/", group_by="video", output="split/")
            print(kinsplit.run(job).sizes["test"].rows)
    """
    with recorded(job.result_file, job.output) as outcome:
        # Dask, Arrow and SciPy take seconds to load, which `--help` should not pay.
        from kinsplit.scheduling import run_job

        report = run_job(job, client, outcome=outcome)
        outcome.succeed(report)
    return report


def audit(
    split: "Path | None" = None, /, *, client: "Client | None" = None, **settings: Any
) -> "AuditReport":
    """Count the leaks of any split. The settings are the flags of `kinsplit audit`.

    `split` is a kinsplit output, whose own settings are then the defaults. A leak raises nothing:
    see the report's `passed`.
    """
    from kinsplit import inspecting

    settings = settings if split is None else inspecting.settings_of(split, settings)
    return inspecting.audit(Audit(**settings), client)


def calibrate(*, client: "Client | None" = None, **settings: Any) -> "CalibrationReport":
    """What each threshold would do. The settings are the flags of `kinsplit calibrate`."""
    from kinsplit import inspecting

    return inspecting.calibrate(Calibration(**settings), client)


def explain(output: "Path", id: object, other_id: object = None, **settings: Any) -> "Explanation":
    """Why a row is where it is or, with two ids, the chain of pairs and keys between them."""
    from kinsplit.using import explain, finished

    own = Explaining(**settings)
    return explain.explain(finished.Finished(output, own), own.vault, id, other_id)


def history(series: "Path", **settings: Any) -> "History":
    """The runs of a series: what each changed, and whose scores compare."""
    from kinsplit.runtime import access
    from kinsplit.series.history import history
    from kinsplit.using.finished import absolute

    with access.using(access.Session(access.of(Listing(**settings)))):
        return history(absolute("ROOT", series))


def size(**settings: Any) -> "Needed":
    """The rows that a half-width needs, or the half-width that `test_size` gives."""
    from kinsplit.using.size import size

    return size(Sizing(**settings))


def score(output: "Path", predictions: "Path", **settings: Any) -> "Score":
    """Score predictions on a held-out set, and record that in the ledger.

    Raises `SettingsError` if the test set's budget is spent on other predictions.
    """
    from kinsplit.scoring.score import score
    from kinsplit.using.finished import Finished

    own = Scoring(predictions=predictions, **settings)
    return score(Finished(output, own), own)


def stats(output: "Path", *, client: "Client | None" = None, **settings: Any) -> "Statistics":
    """Preprocessing constants, fitted on train rows alone. Without a client, in this process."""
    from kinsplit.using.finished import Finished
    from kinsplit.using.stats import stats

    own = Fitting(**settings)
    return stats(Finished(output, own), own, client)


def export(output: "Path", destination: "Path", **settings: Any) -> "Exported":
    """Write a split in the `format` that another program takes."""
    from kinsplit.exporting.export import export
    from kinsplit.using.finished import Finished

    own = Exporting(**settings)
    return export(Finished(output, own), destination, own)


def open(output: "Path", **settings: Any) -> "Split":
    """A finished split: its `report`, each set's `dataset` and `dataframe`, and `cv(ids)`."""
    from kinsplit.using.finished import Finished
    from kinsplit.using.split import Split

    own = Opening(**settings)
    return Split(Finished(output, own), own)
