"""The result file: how a run ended, for the program that started it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from kinsplit.errors import LEAK_EXIT_CODE, InterruptError, KinsplitError, SettingsError
from kinsplit.inspection_reports import AuditReport
from kinsplit.report import Findings, Guarantee, Latest, Notice, Report, Size
from kinsplit.storage_options import scrubbed


class Outcome(BaseModel):
    #: A run that was killed outright stays `running`.
    status: Literal["running", "succeeded", "planned", "failed", "interrupted"] = "running"
    exit_code: int | None = None
    error: str | None = None
    output: str | None = None
    fingerprint: str | None = None
    sizes: dict[str, Size] = {}
    guarantee: Guarantee | None = None
    warnings: list[Notice] = []
    #: With `--series`: its current split, and whether this run has found nothing to do.
    latest: Latest | None = None
    unchanged: bool = False

    def succeed(self, report: Findings) -> None:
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
        error = InterruptError() if isinstance(error, KeyboardInterrupt) else error
        self.status = "interrupted" if isinstance(error, InterruptError) else "failed"
        if isinstance(error, KinsplitError | InterruptError):
            self.exit_code, self.error = error.exit_code, str(error)
        else:
            self.exit_code, self.error = 1, scrubbed(f"{type(error).__name__}: {error}")

    def write(self, path: str | None) -> None:
        """In place, since the path may be a mounted file such as `/dev/termination-log`."""
        if path is None:
            return
        own = Path(path).expanduser()
        if self.output and own.resolve().is_relative_to(Path(self.output).expanduser().resolve()):
            raise SettingsError("--result-file must be outside --output, which never changes.")
        try:
            own.parent.mkdir(parents=True, exist_ok=True)
            own.write_text(self.model_dump_json(ensure_ascii=True) + "\n")
        except OSError as error:
            raise SettingsError(f"Cannot write --result-file {path}: {error.strerror}.") from None


@contextmanager
def recorded(path: str | None, output: str) -> Iterator[Outcome]:
    """Writes at the start too, so that no earlier run's result can pass for this one's."""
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
