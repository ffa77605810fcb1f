"""The task graph of a billion rows, on the real driver, scheduler and workers.

The corpus and every limit on a task's size are smaller by one factor. So there are as many
partitions, buckets, merge passes and tasks as at full size, and each task has next to no work.
"""

import multiprocessing
import re
import shutil
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from distributed import Client

from kinsplit import Job
from kinsplit.config.tuning import Tuning
from kinsplit.engine.cluster import local_client
from kinsplit.engine.flight import Flight
from kinsplit.pipelines.series_runs import run_job
from kinsplit.tables.shards import usual_partition_rows
from tests.bench import tasks
from tests.bench.corpus import Shape
from tests.bench.markdown import row, table

FACTOR = 1000
#: The budget of a worker with 3 GiB or more.
_TASK_BYTES = 2**28


class Step(NamedTuple):
    name: str
    tasks: int
    #: When the driver began it, and when it had the last result.
    start: float
    stop: float


class Usage(NamedTuple):
    cpu_seconds: float
    peak_bytes: int


class Trace(NamedTuple):
    seconds: float
    driver: Usage
    scheduler: Usage
    seal_rounds: int
    steps: list[Step]
    #: What `tasks.metered` returns.
    costs: dict[str, list[tasks.Cost]]

    @property
    def tasks(self):
        return sum(map(len, self.costs.values()))


def shape(rows):
    """The corpus that stands for `FACTOR` times as many rows, in shards of a million."""
    return Shape(rows, dimensions=768, shard_rows=10**6 // FACTOR)


def _tuning(rows):
    usual = Tuning()
    return Tuning(
        partition_rows=-(-usual_partition_rows(rows * FACTOR) // FACTOR),
        task_bytes=_TASK_BYTES // FACTOR,
        code_file_rows=-(-usual.code_file_rows // FACTOR),
        pool_rows=usual.pool_rows // FACTOR,
        pool_groups=usual.pool_groups // FACTOR,
        # Cells cannot shrink as much. There are still several for each bucket.
        cell_rows=20,
    )


def _usage():
    # The peak that `getrusage` gives includes that of the parent.
    [peak_kib] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return Usage(time.process_time(), 1024 * int(peak_kib))


def _drive(settings, tuning, address):
    steps, finished = [], Flight._finished

    def noted(flight, *arguments):
        start, count = time.perf_counter(), 0
        for result in finished(flight, *arguments):
            count += 1
            yield result
        steps.append(Step(f"{flight.stage}-{flight.step}", count, start, time.perf_counter()))

    with mock.patch.object(Flight, "_finished", noted), Client(address) as client:
        report = run_job(Job(**settings), client, tuning)
    return _usage(), report.guarantee.seal_rounds, steps


def _schedule(corpus, rows):
    # The sets' vectors fit one task, as those of the default sizes do at full size.
    settings = tasks.settings(corpus) | {"test_size": 20, "validation_size": 20}
    shutil.rmtree(settings["output"], ignore_errors=True)
    with local_client(2, 2**32) as client:
        client.register_plugin(tasks.Meter())
        started = time.perf_counter()
        driver, *rest = _in_process(_drive, settings, _tuning(rows), client.scheduler.address)
        return Trace(time.perf_counter() - started, driver, _usage(), *rest, tasks.metered(client))


def _in_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def trace(corpus, rows):
    """Run the job, with the scheduler and the driver each in a new process."""
    return _in_process(_schedule, corpus, rows)


def show(trace):
    print(
        f"\n{trace.tasks:,} tasks in {len(trace.steps)} steps, with {trace.seal_rounds} rounds of "
        f"the seal, took {trace.seconds:.0f} s."
    )
    table("process", "processor seconds", "peak MiB")
    for name, usage in {"driver": trace.driver, "scheduler": trace.scheduler}.items():
        row(name, f"{usage.cpu_seconds:.0f}", usage.peak_bytes >> 20)
