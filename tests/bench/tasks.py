"""The time and the bytes of every task of a job, as the workers count them."""

import re
import shutil
import time
from collections import defaultdict
from typing import NamedTuple

import psutil
from distributed import WorkerPlugin

from kinsplit import Job
from kinsplit.engine.cluster import local_client
from kinsplit.pipelines.series_runs import run_job
from tests.bench.markdown import row, table


class Cost(NamedTuple):
    seconds: float
    read_bytes: int
    written_bytes: int


class Meter(WorkerPlugin):
    """Notes the cost of each task. A worker must have one thread."""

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
            # A key is the stage's and the step's name, and then a random part.
            self.steps[re.split("-[0-9a-f]{8}", key)[0]].append(Cost(*used))


def metered(client):
    """The cost of each task that the workers' meters have seen, by the name of its step."""
    steps = defaultdict(list)
    seen = client.run(lambda dask_worker: dict(dask_worker.plugins["meter"].steps))
    for step, tasks in (item for of_worker in seen.values() for item in of_worker.items()):
        steps[step] += tasks
    return steps


def settings(corpus):
    """The job of every benchmark."""
    inputs = {name: corpus / name for name in ("metadata", "embeddings")}
    terms = {"threshold": 0.9, "label": "label", "group_by": ["album"]}
    return inputs | terms | {"output": corpus.with_suffix(".split")}


def profile(settings):
    """Run a job on two workers, and return what `metered` does."""
    shutil.rmtree(settings["output"], ignore_errors=True)
    with local_client(2, 2**31) as client:
        client.register_plugin(Meter())
        run_job(Job(**settings), client)
        return metered(client)


def show(steps, vector_bytes):
    totals = {step: Cost(*map(sum, zip(*tasks, strict=True))) for step, tasks in steps.items()}
    totals["all"] = whole = Cost(*map(sum, zip(*totals.values(), strict=True)))
    table("step", "tasks", "seconds", "share", "read, over the vectors' size", "written")
    for step, (seconds, *sizes) in totals.items():
        count = len(steps[step]) if step in steps else sum(map(len, steps.values()))
        shares = (f"{size / vector_bytes:.2f}" for size in sizes)
        row(step, count, f"{seconds:.1f}", f"{seconds / whole.seconds:.1%}", *shares)
