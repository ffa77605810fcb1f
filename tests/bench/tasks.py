"""A job on a cluster of this process, with the time and the bytes of every task."""

import re
import shutil
import time
from collections import defaultdict
from typing import NamedTuple

import psutil
from distributed import WorkerPlugin

from kinsplit import Job
from kinsplit.config.tuning import Tuning
from kinsplit.engine.cluster import local_client
from kinsplit.pipelines.series_runs import run_job


class Totals(NamedTuple):
    tasks: int
    seconds: float
    read_bytes: int
    written_bytes: int


class Meter(WorkerPlugin):
    """Adds up each step's tasks. A worker must have one thread."""

    name = "meter"

    def setup(self, worker):
        self.process, self.begun, self.steps = psutil.Process(), {}, defaultdict(list)

    def _reading(self):
        counts = self.process.io_counters()
        return time.perf_counter(), counts.read_chars, counts.write_chars

    def transition(self, key, start, finish, **_):
        if finish == "executing":
            self.begun[key] = self._reading()
        elif before := self.begun.pop(key, None):
            used = (b - a for a, b in zip(before, self._reading(), strict=True))
            self.steps[step_of(key)].append(Totals(1, *used))


def step_of(key):
    """The stage's and the step's name, without the task's own random part."""
    return re.split("-[0-9a-f]{8}", key)[0]


def profile(settings, tuning=None, workers=2, worker_bytes=2**31):
    """The totals of each step, in the order of the run."""
    shutil.rmtree(settings["output"], ignore_errors=True)
    steps = defaultdict(list)
    with local_client(workers, worker_bytes) as client:
        client.register_plugin(Meter())
        run_job(Job(**settings), client, tuning or Tuning())
        seen = client.run(lambda dask_worker: dict(dask_worker.plugins["meter"].steps))
    for step, tasks in (item for of_worker in seen.values() for item in of_worker.items()):
        steps[step] += tasks
    return {step: Totals(*map(sum, zip(*tasks, strict=True))) for step, tasks in steps.items()}
