"""Running the steps of one stage on Dask. A step is a set of tasks that call one function.

A task may run twice, and a stage that is started again skips the tasks that are finished.
"""

import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import starmap
from operator import length_hint
from typing import Any, NamedTuple, TypeVar, TypeVarTuple, cast

import numpy as np
from distributed import Client, Future

from kinsplit.core.arrays import Records
from kinsplit.engine import worker
from kinsplit.engine.flight import Flight
from kinsplit.engine.worker import Run
from kinsplit.storage import columns, scratch
from kinsplit.storage.scratch import DONE, Ranges
from kinsplit.storage.store import MARK

T = TypeVar("T")
Item = TypeVar("Item")
Args = TypeVarTuple("Args")

#: Results that one task of a tree reduction combines.
_FAN_IN = 16
#: Work that would fit fewer tasks is cut into this many, for a cluster of any size to share.
MIN_TASKS = 32
#: A step's files are spread over this many folders, since stores limit the requests to each.
PREFIXES = 256


class Budget(NamedTuple):
    """How large tasks may be. It never changes an answer, and knows no number of workers."""

    task_bytes: int
    fan_out: int

    def parts(self, total_bytes: int) -> int:
        """How many even parts leave each half a task's bytes, and many threads some work."""
        for_threads = min(MIN_TASKS, -(-total_bytes // 2**23))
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

    def put_columns(self, name: str, rows: Records) -> str:
        """The same for records that `storage.columns` will read."""
        columns.write(self.url(name), rows)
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
    #: Called now and then while tasks run, as in `Flight`, and what it returned last.
    watch: Callable[[], int] = lambda: 1
    threads: int = 1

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

        flight = self._flight(step, partial(self._submit, step))
        return flight.results(starmap(call, enumerate(jobs)), length_hint(jobs))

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

        def combined(futures: Sequence[Future[Any]]) -> Future[Any]:
            # Combining goes first, or every job's result would be held at once.
            call, key = (self.run, combine, *futures), f"{self.name}-combine-{uuid.uuid4().hex}"
            future: Future[Any] = self.client.submit(worker.guarded, *call, key=key, priority=1)
            return future

        #: By the size of their level and the number of their parent, those that wait for siblings.
        waiting: dict[tuple[int, int], dict[int, Future[Any]]] = defaultdict(dict)
        leaves = self._flight(step, partial(self._submit, step))
        for number, future in leaves.futures((partial(function, *job) for job in jobs), len(jobs)):
            size = len(jobs)
            while True:
                siblings = waiting[size, parent := number // _FAN_IN]
                siblings[number] = future
                if size <= _FAN_IN or len(siblings) < min(_FAN_IN, size - parent * _FAN_IN):
                    break
                future = combined(_in_order(waiting.pop((size, parent))))
                size, number = -(-size // _FAN_IN), parent
        root: Flight[list[Future[Any]]] = self._flight(step, lambda calls: [*map(combined, calls)])
        return cast("T", root.results(map(_in_order, waiting.values()), 1)[0])

    def _flight(self, step: str, submit: Callable[[Sequence[T]], list[Future[Any]]]) -> Flight[T]:
        name = step.rpartition("/")[2]
        return Flight(self.name, name, self.client, submit, self.watch, self.threads)

    def _submit(self, step: str, calls: Sequence[Callable[[], Any]]) -> list[Future[Any]]:
        name, guarded = f"{self.name}-{step.rpartition('/')[2]}", partial(worker.guarded, self.run)
        futures: list[Future[Any]] = self.client.map(guarded, calls, key=name, pure=False)
        return futures


def _in_order(numbered: dict[int, T]) -> list[T]:
    return [numbered[number] for number in sorted(numbered)]
