"""The hash join: two aligned shuffles meet bucket by bucket."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar, TypeVarTuple

import numpy as np

from kinsplit.core.arrays import Ints, Mask, Records, find, find_hashes, first_equal
from kinsplit.engine.executor import Executor, Task
from kinsplit.engine.shuffle import Bucket, Shuffle, Shuffled
from kinsplit.engine.worker import wrapping

T = TypeVar("T")
Args = TypeVarTuple("Args")


class Matches(NamedTuple):
    """One bucket of a join. Both sides have a `hash`, of which the probe side may have one word."""

    build: Records
    probe: Records
    #: For each probe record: the first build record with its hash, and whether there is one.
    first: Ints
    found: Mask

    def pairs(self) -> tuple[Records, Records]:
        """The inner join, as new build and probe records side by side."""
        return self.build.take(self.first[self.found]), self.probe.compress(self.found)

    def unmatched(self) -> Records:
        """The probe records that have no pair."""
        return self.probe.compress(~self.found)

    def are_ambiguous(self) -> Mask:
        """For each of the `pairs`, whether another build record has that hash too."""
        counts = np.bincount(first_equal(*self.build["hash"].T), minlength=len(self.build))
        result: Mask = counts[self.first[self.found]] > 1
        return result


def join(
    executor: Executor,
    step: str,
    build: Iterable[Bucket],
    probe: Iterable[Bucket],
    visit: Callable[[Task, Matches, *Args], T],
    *args: *Args,
) -> list[T]:
    """Call `visit(task, matches, *args)` for each bucket, and return the results in order."""
    jobs = ((built, probed, args) for built, probed in zip(build, probe, strict=True))
    return executor.map(step, wrapping(_visit, visit), jobs)


def join_into(
    to: Shuffle,
    executor: Executor,
    step: str,
    build: Iterable[Bucket],
    probe: Iterable[Bucket],
    emit: Callable[[Matches], Records],
) -> Shuffled:
    """An inner join, whose records are shuffled on. The probe side may be skewed at will.

    `emit` gets a bucket's probe records in batches, and none if the build side is empty.
    """
    buckets = zip(build, probe, strict=True)
    jobs = (
        (emit, built, part)
        for built, probed in buckets
        if built
        for part in probed.batches(executor.budget.records(probed.dtype, 2))
    )
    return to.map(executor, step, _emit, jobs)


def _match(build: Bucket, probe: Bucket) -> Matches:
    built, probed = build.load(), probe.load()
    keys, wanted = built["hash"], probed["hash"]
    found = find_hashes(keys, wanted) if wanted.ndim > 1 else find(keys[:, 0], wanted)
    return Matches(built, probed, *found)


def _visit(
    visit: Callable[..., T], task: Task, build: Bucket, probe: Bucket, args: tuple[Any, ...]
) -> T:
    return visit(task, _match(build, probe), *args)


def _emit(emit: Callable[[Matches], Records], build: Bucket, probe: Bucket) -> Records:
    return emit(_match(build, probe))
