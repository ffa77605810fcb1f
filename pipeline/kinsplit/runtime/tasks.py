"""Stages: named sets of Dask tasks whose results are kept in the work folder.

Every task writes its files whole, under a name of its own, and its result last. So a task may run
twice, and a job that is started again skips what is finished.
"""

import hashlib
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import count, islice, starmap
from operator import length_hint
from typing import Any, NamedTuple, TypeVar, cast, get_type_hints

import pyarrow as pa
from distributed import Client, Future, as_completed
from pydantic import TypeAdapter
from pydantic_core import to_json

from kinsplit.errors import KinsplitError
from kinsplit.runtime import store
from kinsplit.version import __version__

log = logging.getLogger("kinsplit")
T = TypeVar("T")

#: Results that one task of a fold combines.
_FAN_IN = 16
#: Tasks of a step that wait at the scheduler, beyond those that keep every thread busy.
_QUEUED = 512
#: A step's files are spread over this many folders, since stores limit the requests to each.
PREFIXES = 256
#: The ending of files that only their own stage reads. They are most of the scratch.
PASSING = ".passing"


class Budget(NamedTuple):
    """How large tasks may be, and how many run at once. It never changes an answer."""

    task_bytes: int
    threads: int
    fan_out: int

    def parts(self, total_bytes: int) -> int:
        """How many even parts leave each half a task's bytes, and every thread some work."""
        for_threads = min(4 * self.threads, -(-total_bytes // 2**23))
        return max(1, for_threads, -(-2 * total_bytes // self.task_bytes))


class Progress(NamedTuple):
    """What a log record's `progress` attribute holds."""

    stage: str
    step: str
    done: int
    total: int


@dataclass(frozen=True)
class Task:
    """What a task function gets first: a name for its files, and its budget."""

    prefix: str
    budget: Budget

    def url(self, name: object) -> str:
        return f"{self.prefix}.{name}"


def digest(*values: object) -> str:
    """A short, stable name for JSON-like values."""
    return hashlib.sha256(to_json(values)).hexdigest()[:32]


@cache
def _result_format(function: Callable[..., Any]) -> TypeAdapter[Any]:
    return TypeAdapter(get_type_hints(function)["return"])


def _kept(url: str, function: Callable[..., T], *arguments: Any) -> T:
    """Call the function unless its result is stored. JSON, because scratch is never unpickled."""
    adapter = _result_format(function)
    if (stored := store.read_if_present(url)) is not None:
        return cast("T", adapter.validate_json(stored))
    result = function(*arguments)
    store.write(url, adapter.dump_json(result))
    return result


def _plain(error: Exception) -> Exception:
    """The message and the kind alone. A client that cannot unpickle an error would wait forever."""
    own = ("builtins", KinsplitError.__module__)
    kind = next(kind for kind in type(error).__mro__ if kind.__module__ in own)
    return cast("Exception", kind(str(error)))


def _guarded(call: Callable[..., Any], *earlier: Any) -> Any:
    # Raised on a worker, an expected failure would be logged with a traceback and the arguments.
    for result in earlier:
        if isinstance(result, Exception):
            return result
    try:
        return call(list(earlier)) if earlier else call()
    except (KinsplitError, OSError) as error:
        return _plain(error)
    finally:
        # Dask pauses a worker that seems full, even if all that it holds is free for reuse.
        if (pool := pa.default_memory_pool()).backend_name != "system":
            pool.release_unused()


@dataclass
class Runner:
    """Runs stages on a cluster, in one work folder."""

    client: Client
    budget: Budget
    #: Returns the folder of a stage with the given name, and records that this job uses it.
    reserve: Callable[[str], str]
    #: Removes files while the next stage runs.
    background: Executor
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    def run(self, name: str, depends_on: object, build: Callable[..., T], *arguments: Any) -> T:
        """The result of `build(stage, *arguments)`, reused if `depends_on` is as it was."""
        folder = self.reserve(f"{name}-{digest(__version__, depends_on)}")
        # Unfinished tasks were cut to a budget, and fit no other.
        stage = Stage(name, f"{folder}/{digest(self.budget)[:8]}", self.client, self.budget)
        with self.timed(name):
            result = _kept(f"{folder}/result.json", build, stage, *arguments)
        self.background.submit(store.remove_ending, folder, PASSING)
        return result

    @contextmanager
    def timed(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        seconds = time.perf_counter() - started
        self.seconds[name] += seconds
        log.info("%s: done in %.1f s", name, seconds, extra={"seconds": seconds})


@dataclass(frozen=True)
class Stage:
    """One stage's folder, and the means to run its steps. Each step needs a name of its own."""

    name: str
    folder: str
    client: Client
    budget: Budget

    def map(
        self, step: str, function: Callable[..., T], jobs: Iterable[tuple[Any, ...]]
    ) -> list[T]:
        """Call `function(task, *job)` for each job. Results must be small: the client gets them."""

        def call(number: int, job: tuple[Any, ...]) -> Callable[[], T]:
            task = Task(f"{self.folder}/{step}/{number % PREFIXES}/{number}", self.budget)
            return partial(_kept, task.url("done"), function, task, *job)

        calls, window = starmap(call, enumerate(jobs)), _QUEUED + 8 * self.budget.threads
        waves = iter(lambda: self._submit(step, list(islice(calls, window))), [])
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
        submit = partial(self.client.submit, _guarded, combine, pure=False, priority=1)
        while True:
            level = [submit(*level[n : n + _FAN_IN]) for n in range(0, len(level), _FAN_IN)]
            if len(level) == 1:
                return cast("T", self._wait(step, iter([level]), 1)[0])

    def _submit(self, step: str, calls: Sequence[Callable[[], Any]]) -> list[Future[Any]]:
        name = f"{self.name}-{step.rpartition('/')[2]}"
        futures: list[Future[Any]] = self.client.map(_guarded, calls, key=name, pure=False)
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
            wave_size = start_wave()
            self._tell(step, 0, max(expected, wave_size))
            for future, result in finished:
                if future.status == "cancelled" or isinstance(result, Exception):
                    raise result
                results[running.pop(future)] = result
                if len(running) == wave_size // 2:
                    start_wave()
                self._tell(step, len(results) - len(running), max(expected, len(results)))
        except BaseException:
            self.client.cancel(list(running))
            raise
        return results

    def _tell(self, step: str, done: int, total: int) -> None:
        progress = Progress(self.name, step.rpartition("/")[2], done, total)
        log.debug("%s: %s, %d of %d tasks", *progress, extra={"progress": progress})
