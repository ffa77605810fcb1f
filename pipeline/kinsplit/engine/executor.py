"""Running the steps of one stage on Dask. A step is a set of tasks that call one function.

A task may run twice, and a stage that is started again skips the tasks that are finished.
"""

import logging
import queue
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count, islice, starmap
from operator import length_hint
from typing import Any, NamedTuple, TypeVar, TypeVarTuple, cast

import numpy as np
from distributed import Client, Future, as_completed

from kinsplit.core.arrays import Records
from kinsplit.core.logs import log_event
from kinsplit.engine import worker
from kinsplit.engine.worker import Run
from kinsplit.storage import access, scratch
from kinsplit.storage.scratch import DONE, Ranges
from kinsplit.storage.store import MARK

T = TypeVar("T")
Item = TypeVar("Item")
Args = TypeVarTuple("Args")

#: Results that one task of a tree reduction combines.
_FAN_IN = 16
#: Tasks of a step that wait at the scheduler, beyond those that keep every thread busy.
_QUEUED = 512
#: A step's files are spread over this many folders, since stores limit the requests to each.
PREFIXES = 256
_WATCH_EVERY_S, _POLL_S = 2, 0.1


class Budget(NamedTuple):
    """How large tasks may be, and how many run at once. It never changes an answer."""

    task_bytes: int
    threads: int
    fan_out: int

    def parts(self, total_bytes: int) -> int:
        """How many even parts leave each half a task's bytes, and every thread some work."""
        for_threads = min(4 * self.threads, -(-total_bytes // 2**23))
        return max(1, for_threads, -(-2 * total_bytes // self.task_bytes))

    def records(self, dtype: np.dtype[Any], copies: float = 1) -> int:
        """How many records a task may load, if it will hold so many copies of them."""
        return max(1, int(self.task_bytes / copies / dtype.itemsize))


@dataclass(frozen=True)
class Task:
    """What a task function gets first: its budget, and file names that no other attempt uses."""

    prefix: str
    budget: Budget

    def url(self, name: object) -> str:
        return f"{self.prefix}.{name}"

    def new_url(self) -> str:
        return self.url(uuid.uuid4().hex[:12])

    def put(self, records: Records) -> Ranges:
        """Store records in a new file, which lasts until the job ends."""
        return scratch.put(self.new_url(), records)

    def put_array(self, name: str, array: Records) -> str:
        """Store an array with an item for each row of a partition. Returns its URL."""
        scratch.write_array(self.url(name), array)
        return self.url(name)

    def stream(self, ranges: Ranges, dtype: np.dtype[Any]) -> Iterator[Records]:
        """Any number of stored records, as many at a time as the task may load."""
        for batch in scratch.batches(ranges, self.budget.records(dtype)):
            yield scratch.load(batch, dtype)


def _attempt(
    prefix: str, budget: Budget, may_exist: bool, function: Callable[..., T], *job: Any
) -> T:
    task = Task(f"{prefix}.{uuid.uuid4().hex[:12]}", budget)
    return worker.call_once(prefix + DONE, may_exist, function, task, *job)


@dataclass(frozen=True)
class Executor:
    """One stage's folder, and the means to run its steps. Each step needs a name of its own."""

    name: str
    folder: str
    client: Client
    budget: Budget
    run: Run = field(default_factory=Run)
    #: Whether an earlier run may have finished some of its tasks.
    is_begun: bool = True
    #: Called now and then while tasks run. It raises if there is no point in waiting for them.
    watch: Callable[[], None] = lambda: None

    def url(self, name: str) -> str:
        """For a file that the driver writes. Any driver must write the same under that name."""
        return f"{self.folder}/{MARK}{name}"

    def new_url(self) -> str:
        """For a file that the driver writes, and that another might write differently."""
        return self.url(uuid.uuid4().hex)

    def map(
        self, step: str, function: Callable[[Task, *Args], T], jobs: Iterable[tuple[*Args]]
    ) -> list[T]:
        """Call `function(task, *job)` for each job, and return the results in order.

        Each result is stored as JSON and goes to the client, so it must be small.
        """

        def call(number: int, job: tuple[Any, ...]) -> Callable[[], T]:
            prefix = f"{self.folder}/{step}/{number % PREFIXES}/{MARK}{number}"
            return partial(_attempt, prefix, self.budget, self.is_begun, function, *job)

        calls, window = starmap(call, enumerate(jobs)), _QUEUED + 8 * self.budget.threads
        waves = iter(lambda: self._submit(step, list(islice(calls, window))), [])
        return self._wait(step, waves, length_hint(jobs))

    def each(
        self,
        step: str,
        function: Callable[[Task, Item, *Args], T],
        items: Iterable[Item],
        *args: *Args,
    ) -> list[T]:
        """Call `function(task, item, *args)` for each item, as `map` does."""
        return self.map(step, function, [(item, *args) for item in items])

    def one(self, step: str, function: Callable[[Task, *Args], T], *args: *Args) -> T:
        return self.map(step, function, [args])[0]

    def tree_reduce(
        self,
        step: str,
        function: Callable[[*Args], T],
        jobs: Sequence[tuple[*Args]],
        combine: Callable[[list[T]], T],
    ) -> T:
        """Combine `function(*job)` over the jobs, in a tree of fixed shape. Nothing is stored."""
        level = self._submit(step, [partial(function, *job) for job in jobs])
        # Combining goes first, or every job's result would be held at once.
        submit = partial(self.client.submit, worker.guarded, self.run, pure=False, priority=1)
        while True:
            level = [
                submit(combine, *level[n : n + _FAN_IN]) for n in range(0, len(level), _FAN_IN)
            ]
            if len(level) == 1:
                return cast("T", self._wait(step, iter([level]), 1)[0])

    def _submit(self, step: str, calls: Sequence[Callable[[], Any]]) -> list[Future[Any]]:
        name, guarded = f"{self.name}-{step.rpartition('/')[2]}", partial(worker.guarded, self.run)
        futures: list[Future[Any]] = self.client.map(guarded, calls, key=name, pure=False)
        return futures

    def _wait(self, step: str, waves: Iterator[list[Future[Any]]], expected: int) -> list[Any]:
        """Results in order. The scheduler gets another wave when half of the last is done."""
        results: list[Any] = []
        running: dict[Future[Any], int] = {}
        finished = as_completed(loop=self.client.loop, with_results=True)

        def start_wave() -> int:
            wave = next(waves, [])
            running.update(zip(wave, count(len(results))))
            results.extend([None] * len(wave))
            finished.update(wave)
            return len(wave)

        def log_progress() -> None:
            name = step.rpartition("/")[2]
            done, total = len(results) - len(running), max(expected, len(results))
            fields = {"stage": self.name, "step": name, "done": done, "total": total}
            message = f"{self.name}: {name}, {done} of {total} tasks"
            log_event("progress", message, logging.DEBUG, **fields)

        try:
            wave_size, due = start_wave(), time.monotonic() + _WATCH_EVERY_S
            log_progress()
            while running:
                access.check_not_ended()
                if time.monotonic() >= due:
                    self.watch()
                    log_progress()
                    due = time.monotonic() + _WATCH_EVERY_S
                with suppress(queue.Empty):
                    future, result = finished.queue.get(timeout=_POLL_S)
                    results[running.pop(future)] = _unless_failed(future, result)
                    if len(running) == wave_size // 2:
                        start_wave()
                    log_progress()
        finally:
            # Dask drops a task when its last future goes, and a traceback would hold these.
            for future in running:
                future.release()
        return results


def _unless_failed(future: Future[Any], result: Any) -> Any:
    if future.status == "error":
        _, error, traceback = result
        raise error.with_traceback(traceback)
    if isinstance(result, BaseException):
        raise result
    return result
