"""Progress on standard error: a bar for each stage on a terminal, and log lines elsewhere."""

import json
import logging
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime

from rich import progress
from rich.console import Console

from kinsplit.config.storage_options import scrubbed
from kinsplit.core.logs import log
from kinsplit.reporting.text_tables import printable

_SECONDS_BETWEEN_LINES = 10


def _event(record: logging.LogRecord) -> str:
    return getattr(record, "event", "library")


class _Bars(logging.Handler):
    """A bar for each stage, which adds up its running steps. `logging` locks around `emit`."""

    def __init__(self, bars: progress.Progress) -> None:
        super().__init__()
        self._bars = bars
        self._ids: dict[str, progress.TaskID] = {}
        #: For each stage, the tasks (done, total) of each step that is still running.
        self._steps: dict[str, dict[str, tuple[int, int]]] = {}

    def _update(self, stage: str, step: str, done: int, total: int, **_: object) -> None:
        if stage not in self._ids:
            self._ids[stage] = self._bars.add_task(stage, step=step)
        steps = self._steps.get(stage, {}) | {step: (done, total)}
        self._steps[stage] = {name: tasks for name, tasks in steps.items() if tasks[0] < tasks[1]}
        done, total = map(sum, zip(*steps.values(), strict=True))
        self._bars.update(self._ids[stage], completed=done, total=total, step=", ".join(steps))

    def emit(self, record: logging.LogRecord) -> None:
        if _event(record) == "progress":
            self._update(**vars(record)["fields"])
        elif _event(record) == "stage":
            self._steps.pop(vars(record)["fields"]["stage"], None)
        elif record.levelno >= logging.INFO:
            self._bars.console.print(printable(record.getMessage()), markup=False, highlight=False)


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"{self.formatTime(record, '%Y-%m-%dT%H:%M:%S%z')} {printable(record.getMessage())}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "event": _event(record),
            "message": scrubbed(super().format(record)),
        }
        return json.dumps(line | getattr(record, "fields", {"logger": record.name}))


class _Lines(logging.StreamHandler):  # type: ignore[type-arg]
    """Every message, other libraries' warnings, and now and then each stage's count of tasks."""

    def __init__(self, formatter: logging.Formatter) -> None:
        super().__init__(sys.stderr)
        self.setFormatter(formatter)
        #: When each stage began or last had a line. With one clock, a busy stage would hide others.
        self._last_lines: dict[str, float] = {}

    def emit(self, record: logging.LogRecord) -> None:
        if _event(record) == "progress":
            stage, now = vars(record)["fields"]["stage"], time.monotonic()
            if now - self._last_lines.setdefault(stage, now) >= _SECONDS_BETWEEN_LINES:
                self._last_lines[stage] = now
                super().emit(record)
        elif record.levelno >= (logging.INFO if record.name == log.name else logging.WARNING):
            super().emit(record)


def log_json() -> None:
    """From now on, whatever this process logs or warns of is a line of JSON."""
    logging.basicConfig(handlers=[_Lines(_Json())])
    logging.captureWarnings(True)
    log.setLevel(logging.DEBUG)


@contextmanager
def shown() -> Iterator[None]:
    """Show progress on standard error, as bars or lines of text, while the context lasts."""
    with ExitStack() as stack:
        handler: logging.Handler = _Lines(_Text())
        if sys.stderr.isatty():
            bars = progress.Progress(
                progress.TextColumn("{task.description:8}"),
                progress.BarColumn(),
                progress.MofNCompleteColumn(),
                progress.TextColumn("{task.fields[step]:12}"),
                progress.TimeElapsedColumn(),
                console=Console(stderr=True),
                transient=True,
                redirect_stdout=False,
            )
            handler = _Bars(stack.enter_context(bars))
        stack.callback(log.setLevel, log.level)
        stack.callback(log.removeHandler, handler)
        log.addHandler(handler)
        log.setLevel(logging.DEBUG)
        yield
