"""A stage that runs in the caller's process, for work that needs no cluster."""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from itertools import starmap
from typing import Any, TypeVar, cast

from distributed import Client

from kinsplit.runtime.store import OWN
from kinsplit.runtime.tasks import Budget, Stage, Task
from kinsplit.tuning import Tuning

T = TypeVar("T")
BUDGET = Budget(2**26, 1, Tuning().fan_out)


class Inline(Stage):
    def __init__(self, name: str, folder: str, budget: Budget = BUDGET) -> None:
        super().__init__(name, folder, cast("Client", None), budget)

    def map(
        self, step: str, function: Callable[..., T], jobs: Iterable[tuple[Any, ...]]
    ) -> list[T]:
        return [
            function(Task(f"{self.folder}/{step}/{OWN}{number}", self.budget), *job)
            for number, job in enumerate(jobs)
        ]

    def fold(
        self,
        step: str,
        function: Callable[..., T],
        jobs: Sequence[tuple[Any, ...]],
        combine: Callable[[list[T]], T],
    ) -> T:
        return combine([reduce(lambda a, b: combine([a, b]), starmap(function, jobs))])
