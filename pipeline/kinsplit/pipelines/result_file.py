"""The result file: how a run ended, for the program that started it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from kinsplit.config.storage_options import scrubbed
from kinsplit.core.errors import LEAK_EXIT_CODE, InterruptError, KinsplitError, SettingsError
from kinsplit.results.inspection_reports import AuditReport
from kinsplit.results.report import Findings, Guarantee, Latest, Report, ReportWarning, Size


class Outcome(BaseModel):
    """What `--result-file` holds."""

    #: A run that was killed outright stays `running`.
    status: Literal["running", "succeeded", "planned", "failed", "interrupted"] = "running"
    exit_code: int | None = None
    error: str | None = None
    output: str | None = None
    fingerprint: str | None = None
    sizes: dict[str, Size] = {}
    guarantee: Guarantee | None = None
    warnings: list[ReportWarning] = []
    #: With `--series`: its current split, and whether this run has found nothing to do.
    latest: Latest | None = None
    unchanged: bool = False

    def succeed(self, report: Findings) -> None:
        """Record a job that gave a report. An audit that did not pass counts as failed."""
        self.status, self.exit_code = "succeeded", 0
        self.fingerprint, self.warnings = report.fingerprint, report.warnings
        if isinstance(report, Report):
            self.status = "succeeded" if report.guarantee else "planned"
            self.sizes, self.guarantee = report.sizes, report.guarantee
            self.unchanged = report.unchanged
        if isinstance(report, AuditReport):
            self.sizes = report.sizes
            if not report.passed:
                self.status, self.exit_code, self.error = "failed", LEAK_EXIT_CODE, report.verdict

    def fail(self, error: BaseException) -> None:
        """Record an error or an interrupt, with its exit code."""
        error = InterruptError() if isinstance(error, KeyboardInterrupt) else error
        self.status = "interrupted" if isinstance(error, InterruptError) else "failed"
        if isinstance(error, KinsplitError | InterruptError):
            self.exit_code, self.error = error.exit_code, str(error)
        else:
            self.exit_code, self.error = 1, scrubbed(f"{type(error).__name__}: {error}")

    def write(self, path: str | None) -> None:
        """Write the JSON to `path`, if there is one. Raises `SettingsError` if that fails.

        It is written in place, since the path may be a mounted file such as `/dev/termination-log`.
        """
        if path is None:
            return
        file = Path(path).expanduser()
        if self.output and file.resolve().is_relative_to(Path(self.output).expanduser().resolve()):
            raise SettingsError("--result-file must be outside --output, which never changes.")
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(self.model_dump_json(ensure_ascii=True) + "\n")
        except OSError as error:
            raise SettingsError(f"Cannot write --result-file {path}: {error.strerror}.") from None


@contextmanager
def recorded(path: str | None, output: str) -> Iterator[Outcome]:
    """Yield an `Outcome`, and write it to `path` on exit, with any error recorded.

    It is also written at the start, so that an earlier run's result is not taken for this one's.
    """
    outcome = Outcome(output=output or None)
    outcome.write(path)
    try:
        yield outcome
    except BaseException as error:
        outcome.fail(error)
        with suppress(SettingsError):
            outcome.write(path)
        raise
    outcome.write(path)
