"""Progress on standard error: a bar for each stage on a terminal, and log lines elsewhere."""

import json
import logging
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TaskID,
    TextColumn,
    TimeElapsedColumn,
)

from kinsplit.events import log
from kinsplit.presenting.tables import printable
from kinsplit.storage_options import scrubbed

_SECONDS_BETWEEN_LINES = 10


def _event(record: logging.LogRecord) -> str:
    return getattr(record, "event", "library")


class _Bars(logging.Handler):
    def __init__(self, bars: Progress) -> None:
        super().__init__()
        self._bars = bars
        self._stages: dict[str, TaskID] = {}

    def emit(self, record: logging.LogRecord) -> None:
        if _event(record) == "progress":
            own = vars(record)["fields"]
            if (stage := own["stage"]) not in self._stages:
                self._stages[stage] = self._bars.add_task(stage, step=own["step"])
            self._bars.update(
                self._stages[stage], completed=own["done"], total=own["total"], step=own["step"]
            )
        elif record.levelno >= logging.INFO and _event(record) != "stage":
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
    """Every message, the count of tasks now and then, and other libraries' warnings."""

    def __init__(self, formatter: logging.Formatter) -> None:
        super().__init__(sys.stderr)
        self.setFormatter(formatter)
        self._last_line = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        is_due = time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES
        least = logging.INFO if record.name == log.name else logging.WARNING
        if record.levelno >= least or (is_due and _event(record) == "progress"):
            self._last_line = time.monotonic()
            super().emit(record)


def log_json() -> None:
    """From now on, whatever this process logs or warns of is a line of JSON."""
    logging.basicConfig(handlers=[_Lines(_Json())])
    logging.captureWarnings(True)
    log.setLevel(logging.DEBUG)


@contextmanager
def shown() -> Iterator[None]:
    """Progress as text."""
    with ExitStack() as stack:
        handler: logging.Handler = _Lines(_Text())
        if sys.stderr.isatty():
            bars = Progress(
                TextColumn("{task.description:8}"),
                BarColumn(),
                MofNCompleteColumn(),
                TextColumn("{task.fields[step]:12}"),
                TimeElapsedColumn(),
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
