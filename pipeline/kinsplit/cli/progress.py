"""Progress on standard error: a bar for each stage on a terminal, plain log lines elsewhere."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TaskID,
    TextColumn,
    TimeElapsedColumn,
)

_SECONDS_BETWEEN_LINES = 10


class _Bars(logging.Handler):
    def __init__(self, bars: Progress) -> None:
        super().__init__()
        self._bars = bars
        self._stages: dict[str, TaskID] = {}

    def emit(self, record: logging.LogRecord) -> None:
        if progress := getattr(record, "progress", None):
            stage, step, done, total = progress
            if stage not in self._stages:
                self._stages[stage] = self._bars.add_task(stage, step=step)
            self._bars.update(self._stages[stage], completed=done, total=total, step=step)
        elif not hasattr(record, "seconds"):
            self._bars.console.print(record.getMessage(), markup=False, highlight=False)


class _Lines(logging.StreamHandler):  # type: ignore[type-arg]
    """Every message, and the count of tasks now and then."""

    def __init__(self) -> None:
        super().__init__(sys.stderr)
        self.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
        self._last_line = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        is_due = time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES
        if is_due or not hasattr(record, "progress"):
            self._last_line = time.monotonic()
            super().emit(record)


@contextmanager
def shown() -> Iterator[None]:
    log = logging.getLogger("kinsplit")
    with ExitStack() as stack:
        handler: logging.Handler = _Lines()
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
