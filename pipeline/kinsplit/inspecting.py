"""Running `audit` and `calibrate` as jobs, in a folder of their own if they have no output."""

import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, cast

from distributed import Client

from kinsplit.attempts import Command
from kinsplit.auditing import stages as auditing
from kinsplit.calibration import stages as calibration
from kinsplit.driver import perform
from kinsplit.errors import KinsplitError, SettingsError
from kinsplit.inspection_reports import AuditReport, CalibrationReport
from kinsplit.inspections import Audit, Calibration, Inspection
from kinsplit.outcome import recorded
from kinsplit.output.files import CLAIM
from kinsplit.report import Findings
from kinsplit.requests import Reading
from kinsplit.runtime import access, store
from kinsplit.runtime.access import Session
from kinsplit.runtime.work import Work
from kinsplit.series import log
from kinsplit.tuning import Tuning
from kinsplit.using.finished import Finished, Path

_DEFAULT_TUNING = Tuning()


def audit(job: Audit, client: Client | None, tuning: Tuning = _DEFAULT_TUNING) -> AuditReport:
    origin = None
    with access.using(Session(access.of(job))):
        url = job.splits and log.resolved(store.absolute(job.splits))
        if url and store.exists(f"{url}/{CLAIM}"):
            made = Finished(url, Reading(storage_option=job.storage_option, patience=job.patience))
            job, origin = job.model_copy(update={"splits": f"{made.url}/manifest"}), made.report
            _check_private(job, origin.settings["vault"])
    command = Command(partial(auditing.produce, is_kept=bool(job.output), origin=origin))
    return cast("AuditReport", _inspect(command, job, client, tuning))


def _check_private(job: Audit, vault: str | None) -> None:
    if vault and job.output and not f"{store.absolute(job.output)}/".startswith(f"{vault}/"):
        raise SettingsError(
            "The audit's files would show the labels and places that the split's vault hides. "
            f"Name an --output within {vault}, or leave it out."
        )


def settings_of(output: Path, given: Mapping[str, Any]) -> dict[str, Any]:
    """Those with which a kinsplit output is audited: its own, unless others are given."""
    reading = Reading(**{name: given[name] for name in Reading.names() if name in given})
    finished = Finished(output, reading)
    names = [name for name, own in Audit.names().items() if Audit.describe(own)["changes_answer"]]
    stated = finished.stated(*names)
    if given.get("id"):
        stated.pop("positional_ids", None)
    return stated | {"splits": finished.url, **given}


def calibrate(
    job: Calibration, client: Client | None, tuning: Tuning = _DEFAULT_TUNING
) -> CalibrationReport:
    return cast("CalibrationReport", _inspect(Command(calibration.produce), job, client, tuning))


def _inspect(command: Command, job: Inspection, client: Client | None, tuning: Tuning) -> Findings:
    with recorded(job.result_file, job.output) as outcome:
        if job.output:
            report = perform(command, job, client, tuning, outcome)
        else:
            with _passing_output(job) as own:
                report = perform(command, own, client, tuning, None)
            settings = report.settings | {"output": None, "work": job.work}
            report = report.model_copy(update={"output": None, "settings": settings})
        outcome.succeed(report)
    return report


@contextmanager
def _passing_output(job: Inspection) -> Iterator[Inspection]:
    """The job with an output that is removed afterwards, whatever happens."""
    with ExitStack() as stack:
        work = job.work or stack.enter_context(
            tempfile.TemporaryDirectory(prefix="kinsplit-", ignore_cleanup_errors=True)
        )
        output = f"{work}/{store.OWN}{job.command}-{uuid.uuid4().hex}"
        try:
            yield job.model_copy(update={"output": output, "work": work})
        finally:
            with suppress(KinsplitError), access.using(Session(access.Access(job.storage_option))):
                work, output = store.absolute(work), store.absolute(output)
                store.remove([file.url for file in store.files_under(output)])
                store.remove_own(output)
                if not job.keep_work:
                    Work(work, output).clear()
