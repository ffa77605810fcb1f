"""The commands that run on a cluster: `run`, `audit` and `calibrate`."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any, TypeVar

import rich_click as click

import kinsplit
from kinsplit.cli import options, progress, summary
from kinsplit.errors import LEAK_EXIT_CODE
from kinsplit.events import tell
from kinsplit.inspections import Audit, Calibration
from kinsplit.job import Job
from kinsplit.report import Findings
from kinsplit.runtime.processes import workers_preloaded

R = TypeVar("R", bound=Findings)
_JOB_FILE = click.argument(
    "job_file", required=False, type=click.Path(path_type=Path), metavar="[JOB.toml]"
)


def _perform(jobs: list[Job], job: Job, work: Callable[[], R], text: Callable[[R], str]) -> R:
    """`jobs` gets the job once that writes its own result file."""
    if is_json := job.log_format == "json":
        progress.log_json()
    is_local = not (job.scheduler or job.dry_run)
    preloaded = workers_preloaded(["kinsplit.cli.preload"]) if is_local else nullcontext()
    with preloaded, nullcontext() if is_json else progress.shown():
        jobs.append(job)
        report = work()
    if is_json:
        for notice in report.warnings:
            tell("warning", notice.message, logging.WARNING, code=notice.code, remedy=notice.remedy)
        message = f"done: {report.output or job.command}"
        tell("done", message, output=report.output, fingerprint=report.fingerprint)
    click.echo(summary.as_json(report) if job.as_json else text(report))
    return report


@click.command(params=options.options_of(Job))
@_JOB_FILE
@click.pass_obj
def run(jobs: list[Job], /, job_file: Path | None, **flags: Any) -> None:
    """Split a corpus, and prove that no held-out row leaks.

    Every flag is also a key of the job file, with _ for -. Flags override the file.

    Exit codes: 0 done, 1 a bug, 2 bad settings, 3 bad or unsplittable input, 5 the output belongs
    to another job, 75 worth a retry, 130 and 143 stopped by a signal.
    """
    job = options.make_job(job_file, flags)
    _perform(jobs, job, lambda: kinsplit.run(job), summary.summary)


@click.command(params=options.options_of(Audit))
@click.argument("source", required=False, metavar="[JOB.toml | OUTPUT]")
@click.pass_obj
def audit(jobs: list[Job], /, source: str | None, **flags: Any) -> int:
    """Count the leaks of a split that anyone made. Exits 4 if it leaks.

    Name the split with --split-column or --splits, or give a kinsplit OUTPUT, whose own settings
    are then the defaults. With --output it lists the leaking rows, and prints a repair.
    """
    settings = options.flagged(flags)
    if source and source.lower().endswith(".toml"):
        settings = options.inspected(Audit, Path(source)) | settings
    elif source:
        from kinsplit.inspecting import settings_of

        settings = settings_of(source, settings)
    report = _perform(jobs, Audit(**settings), lambda: kinsplit.audit(**settings), summary.of_audit)
    return 0 if report.passed else LEAK_EXIT_CODE


@click.command(params=options.options_of(Calibration))
@_JOB_FILE
@click.pass_obj
def calibrate(jobs: list[Job], /, job_file: Path | None, **flags: Any) -> None:
    """Show what each threshold would do, and suggest one.

    With --pairs it gives the recall of known duplicates. With --output and --image-column, the
    page shows sample pairs to judge by eye.
    """
    flags = options.flagged(flags)
    settings = options.inspected(Calibration, job_file) | flags
    job = Calibration(**settings)
    _perform(jobs, job, lambda: kinsplit.calibrate(**settings), summary.of_calibration)
