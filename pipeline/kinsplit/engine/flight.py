"""Keeping a step's tasks in flight, on a cluster whose size and speed may change at any time."""

import logging
import math
import queue
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import count, islice
from typing import Any, Generic, TypeVar

from distributed import Client, Future, as_completed, fire_and_forget

from kinsplit.core.logs import log_event
from kinsplit.storage import access

Call = TypeVar("Call")

#: The tasks of a step that the scheduler has at once: this many, and so many for each thread.
_QUEUED, _PER_THREAD = 512, 8
#: A task is a straggler once none has finished for this long, and for so many usual tasks' times.
_LATE_S, _LATE_FACTOR = 10.0, 2
#: A step's only task has none to be compared with, and is a straggler after this long.
_LATE_ALONE_S = 60.0
_WATCH_EVERY_S, _POLL_S = 2.0, 0.1


@dataclass
class Flight(Generic[Call]):
    """Submits calls as the cluster has room, and repeats the stragglers on idle threads."""

    stage: str
    step: str
    client: Client
    #: Starts a task for each call.
    submit: Callable[[Sequence[Call]], list[Future[Any]]]
    #: Raises if there is no point in waiting, and else returns the cluster's `threads`.
    watch: Callable[[], int]
    threads: int

    def __post_init__(self) -> None:
        #: By their numbers, the unfinished calls and the attempts at each.
        self._open: dict[int, tuple[Call, list[Future[Any]]]] = {}
        self._numbers: dict[Future[Any], int] = {}
        self._done = 0
        self._started = self._last_finished = time.monotonic()

    def results(self, calls: Iterable[Call], expected: int) -> list[Any]:
        """Return the results in order, or raise the first failure that arrives."""
        with closing(self._finished(calls, expected, True)) as finished:
            found = {number: _unless_failed(*done) for number, done in finished}
        return [found[number] for number in range(len(found))]

    def futures(self, calls: Iterable[Call], expected: int) -> Iterator[tuple[int, Future[Any]]]:
        """Yield each call's number and future as it finishes. The results stay on the workers."""
        return self._finished(calls, expected, False)

    def _finished(
        self, calls: Iterable[Call], expected: int, with_results: bool
    ) -> Generator[tuple[int, Any], None, None]:
        waiting, due = zip(count(), calls), time.monotonic() + _WATCH_EVERY_S
        finished = as_completed(loop=self.client.loop, with_results=with_results)
        try:
            while True:
                window = _QUEUED + _PER_THREAD * self.threads
                if len(self._open) <= window // 2 and (wave := dict(islice(waiting, window))):
                    finished.update(self._start(wave))
                    self._log_progress(expected)
                if not self._open:
                    return
                access.check_not_ended()
                if time.monotonic() >= due:
                    self.threads = self.watch()
                    finished.update(self._start(self._stragglers()))
                    self._log_progress(expected)
                    due = time.monotonic() + _WATCH_EVERY_S
                item: Any = None
                with suppress(queue.Empty):
                    item = finished.queue.get(timeout=_POLL_S)
                if (future := item[0] if item and with_results else item) in self._numbers:
                    yield self._settle(future), item
                    self._log_progress(expected)
        finally:
            # Dask drops a task when its last future goes, and a traceback would hold these.
            for future in self._numbers:
                future.release()

    def _start(self, calls: dict[int, Call]) -> list[Future[Any]]:
        futures = self.submit([*calls.values()]) if calls else []
        for (number, call), future in zip(calls.items(), futures, strict=True):
            self._open.setdefault(number, (call, []))[1].append(future)
            self._numbers[future] = number
        return futures

    def _settle(self, winner: Future[Any]) -> int:
        """Stop waiting for a finished call's other attempt, if any, and return its number."""
        number = self._numbers[winner]
        for attempt in self._open.pop(number)[1]:
            del self._numbers[attempt]
            if attempt is not winner:
                # If it were dropped, the scheduler would take its busy thread for an idle one.
                fire_and_forget(attempt)
        self._done, self._last_finished = self._done + 1, time.monotonic()
        return number

    def _patience_s(self) -> float:
        """How long no task may finish. Half of the step must have shown what is usual."""
        if self._done < len(self._open):
            return _LATE_ALONE_S if len(self._open) == 1 else math.inf
        side_by_side = min(self.threads, self._done + len(self._open))
        usual = (self._last_finished - self._started) * side_by_side / self._done
        return max(_LATE_S, _LATE_FACTOR * usual)

    def _stragglers(self) -> dict[int, Call]:
        """The calls to start a second time."""
        idle = self.threads - len(self._numbers)
        if idle <= 0 or time.monotonic() - self._last_finished < self._patience_s():
            return {}
        once = ((n, call) for n, (call, attempts) in self._open.items() if len(attempts) == 1)
        return dict(islice(once, idle))

    def _log_progress(self, expected: int) -> None:
        done, total = self._done, max(expected, self._done + len(self._open))
        message = f"{self.stage}: {self.step}, {done} of {total} tasks"
        fields = {"stage": self.stage, "step": self.step, "done": done, "total": total}
        log_event("progress", message, logging.DEBUG, **fields)


def _unless_failed(future: Future[Any], result: Any) -> Any:
    if future.status == "error":
        _, error, traceback = result
        raise error.with_traceback(traceback)
    if isinstance(result, BaseException):
        raise result
    return result
