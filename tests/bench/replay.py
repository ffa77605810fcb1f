"""A simulation: the steps of a miniature run, with the task times of a real one, on many cores."""

import heapq
from collections import Counter
from typing import NamedTuple

import numpy as np

from tests.bench import miniature
from tests.bench.markdown import row, table

CORES = 1000
#: A gigabit a second for each core.
_BYTE_S = 8e-9


class Step(NamedTuple):
    seconds: np.ndarray
    #: The steps that it waits for, and then how long the driver takes to begin it.
    needs: list[int]
    delay: float


def makespan(steps, cores, dispatch_s):
    """When the last task ends. Tasks start in their steps' order, one in each `dispatch_s`."""
    ends, free, dispatched = {}, [0.0] * cores, 0.0
    ready = [(step.delay, n) for n, step in enumerate(steps) if not step.needs]
    heapq.heapify(ready)
    while ready:
        start, number = heapq.heappop(ready)
        ends[number] = start
        for seconds in steps[number].seconds.tolist():
            dispatched = max(dispatched + dispatch_s, start, free[0])
            heapq.heapreplace(free, dispatched + seconds)
            ends[number] = max(ends[number], dispatched + seconds)
        for n, step in enumerate(steps):
            if number in step.needs and ends.keys() >= {*step.needs}:
                heapq.heappush(ready, (max(ends[need] for need in step.needs) + step.delay, n))
    return max(ends.values())


def steps_of(trace, recorded, growth, byte_s):
    """The trace's steps at full size. `recorded` is from a corpus that is `growth` times smaller.

    A step waits for all that had ended when it began, which includes all that it needs.
    """
    rng, counts, steps = np.random.default_rng(0), Counter(), []
    for step in trace.steps:
        counts[step.name] += step.tasks
    for step in trace.steps:
        seconds = np.empty(0)
        if step.name in recorded and step.tasks:
            costs = np.array(recorded[step.name]) @ [1, byte_s, byte_s]
            seconds = rng.choice(costs, step.tasks)
            if step.tasks > 1:
                # The work grows with the rows, and is shared among this step's tasks.
                seconds *= growth * len(costs) / counts[step.name]
        elif step.name in trace.costs:
            # Only huge corpora have merge passes. They get their own times, and their full bytes.
            full = miniature.FACTOR * byte_s
            seconds = rng.choice(np.array(trace.costs[step.name]) @ [1, full, full], step.tasks)
        needs = [n for n, other in enumerate(trace.steps) if other.stop <= step.start]
        delay = step.start - max((trace.steps[n].stop for n in needs), default=step.start)
        steps.append(Step(seconds, needs, delay))
    return steps


def show(trace, recorded, growth):
    measured = max(trace.scheduler.cpu_seconds, trace.driver.cpu_seconds) / trace.tasks
    table(f"simulated on {CORES:,} cores", "ms to dispatch a task", "core-hours", "seconds", "busy")
    for name, byte_s in {"local disk": 0, "1 Gbit/s for each core": _BYTE_S}.items():
        steps = steps_of(trace, recorded, growth, byte_s)
        work = sum(step.seconds.sum() for step in steps)
        for dispatch_s in (0, measured):
            seconds = makespan(steps, CORES, dispatch_s)
            times = (f"{dispatch_s * 1000:.1f}", f"{work / 3600:.1f}", f"{seconds:.0f}")
            row(name, *times, f"{work / seconds / CORES:.0%}")
