"""Stages: named sets of Dask tasks whose results are kept in the work folder.

A task may run twice, and a job that is started again skips what is finished.
"""

import contextvars
import logging
import queue
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count, islice, starmap
from operator import length_hint
from typing import Any, NamedTuple, TypeVar, cast

from distributed import Client, Future, as_completed

from kinsplit.errors import LostFileError
from kinsplit.events import tell
from kinsplit.runtime import access, calls, store
from kinsplit.runtime.calls import DONE, Run
from kinsplit.runtime.digests import digest
from kinsplit.runtime.store import OWN
from kinsplit.runtime.work import Work
from kinsplit.version import __version__

T = TypeVar("T")

#: Results that one task of a fold combines.
_FAN_IN = 16
#: Tasks of a step that wait at the scheduler, beyond those that keep every thread busy.
_QUEUED = 512
#: A step's files are spread over this many folders, since stores limit the requests to each.
PREFIXES = 256
#: The ending of files that only their own stage reads. They are most of the scratch.
PASSING = ".passing"
_WATCH_EVERY_S = 2


class Budget(NamedTuple):
    """How large tasks may be, and how many run at once. It never changes an answer."""

    task_bytes: int
    threads: int
    fan_out: int

    def parts(self, total_bytes: int) -> int:
        """How many even parts leave each half a task's bytes, and every thread some work."""
        for_threads = min(4 * self.threads, -(-total_bytes // 2**23))
        return max(1, for_threads, -(-2 * total_bytes // self.task_bytes))


@dataclass(frozen=True)
class Task:
    """What a task function gets first: a name for its files, and its budget."""

    prefix: str
    budget: Budget

    def url(self, name: object) -> str:
        return f"{self.prefix}.{name}"


def _attempt(
    prefix: str, budget: Budget, may_exist: bool, function: Callable[..., T], *job: Any
) -> T:
    task = Task(f"{prefix}.{uuid.uuid4().hex[:12]}", budget)
    return calls.kept(prefix + DONE, may_exist, function, task, *job)


@dataclass(frozen=True)
class Stage:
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
        return f"{self.folder}/{OWN}{name}"

    def new_url(self) -> str:
        """For a file that the driver writes, and that another might write differently."""
        return self.url(uuid.uuid4().hex)

    def map(
        self, step: str, function: Callable[..., T], jobs: Iterable[tuple[Any, ...]]
    ) -> list[T]:
        """Call `function(task, *job)` for each job. Results must be small: the client gets them."""

        def call(number: int, job: tuple[Any, ...]) -> Callable[[], T]:
            prefix = f"{self.folder}/{step}/{number % PREFIXES}/{OWN}{number}"
            return partial(_attempt, prefix, self.budget, self.is_begun, function, *job)

        own, window = starmap(call, enumerate(jobs)), _QUEUED + 8 * self.budget.threads
        waves = iter(lambda: self._submit(step, list(islice(own, window))), [])
        return self._wait(step, waves, length_hint(jobs))

    def one(self, step: str, function: Callable[..., T], *job: Any) -> T:
        return self.map(step, function, [job])[0]

    def fold(
        self,
        step: str,
        function: Callable[..., T],
        jobs: Sequence[tuple[Any, ...]],
        combine: Callable[[list[T]], T],
    ) -> T:
        """Combine `function(*job)` over the jobs on the workers, in a tree of fixed shape."""
        level = self._submit(step, [partial(function, *job) for job in jobs])
        # Combining goes first, or every job's result would be held at once.
        submit = partial(
            self.client.submit, calls.guarded, self.run, combine, pure=False, priority=1
        )
        while True:
            level = [submit(*level[n : n + _FAN_IN]) for n in range(0, len(level), _FAN_IN)]
            if len(level) == 1:
                return cast("T", self._wait(step, iter([level]), 1)[0])

    def _submit(self, step: str, own: Sequence[Callable[[], Any]]) -> list[Future[Any]]:
        name = f"{self.name}-{step.rpartition('/')[2]}"
        guarded = partial(calls.guarded, self.run)
        futures: list[Future[Any]] = self.client.map(guarded, own, key=name, pure=False)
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

        try:
            wave_size, due = start_wave(), time.monotonic() + _WATCH_EVERY_S
            self._tell(step, 0, max(expected, wave_size))
            while running:
                if time.monotonic() >= due:
                    self.watch()
                    due = time.monotonic() + _WATCH_EVERY_S
                with suppress(queue.Empty):
                    future, result = finished.queue.get(timeout=_WATCH_EVERY_S)
                    results[running.pop(future)] = _unless_failed(future, result)
                    if len(running) == wave_size // 2:
                        start_wave()
                self._tell(step, len(results) - len(running), max(expected, len(results)))
        finally:
            # Dask drops a task when its last future goes, and a traceback would hold these.
            for future in running:
                future.release()
        return results

    def _tell(self, step: str, done: int, total: int) -> None:
        step = step.rpartition("/")[2]
        message = f"{self.name}: {step}, {done} of {total} tasks"
        tell("progress", message, logging.DEBUG, stage=self.name, step=step, done=done, total=total)


def _unless_failed(future: Future[Any], result: Any) -> Any:
    if future.status == "error":
        _, error, traceback = result
        raise error.with_traceback(traceback)
    if isinstance(result, BaseException):
        raise result
    return result


@dataclass
class Runner:
    """Runs stages on a cluster, in one work folder."""

    client: Client
    budget: Budget
    own: Run
    work: Work
    watch: Callable[[], None]
    #: Removes files while the next stage runs.
    background: Executor
    #: What every stage depends on.
    salt: str = ""
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    def run(self, name: str, depends_on: object, build: Callable[..., T], *arguments: Any) -> T:
        """The result of `build(stage, *arguments)`, reused if `depends_on` is as it was."""
        started, key = time.perf_counter(), f"{name}-{digest(__version__, self.salt, depends_on)}"
        folder = self.work.folder(key)
        # Unfinished tasks were cut to a budget, and fit no other.
        tasks, url = f"{folder}/{digest(self.budget)[:8]}", f"{folder}/{OWN}stage{DONE}"
        _, _, is_begun, stored = store.together(
            folder,
            self.watch,
            partial(self.work.reserve, key),
            partial(store.exists, tasks),
            partial(calls.find, url),
        )
        if stored is None:
            stage = Stage(name, tasks, self.client, self.budget, self.own, is_begun, self.watch)
            try:
                with access.trouble_named():
                    result = calls.keep(url, build, build(stage, *arguments))
            except LostFileError:
                # Another driver may have finished the stage, and removed what only it reads.
                if (stored := calls.find(url)) is None:
                    raise
        if stored is not None:
            result = calls.parsed(url, build, stored)
        self.background.submit(contextvars.copy_context().run, store.remove_own, folder, PASSING)
        self.done(name, started, is_reused=stored is not None)
        return result

    def done(self, name: str, started: float, *, is_reused: bool = False) -> None:
        seconds = time.perf_counter() - started
        self.seconds[name] += seconds
        message = f"{name}: reused" if is_reused else f"{name}: done in {seconds:.1f} s"
        tell("stage", message, stage=name, seconds=round(seconds, 2), reused=is_reused)
