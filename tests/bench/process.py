"""Running the command as users do, and watching its processes and its scratch from outside."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from typing import NamedTuple

import psutil

from kinsplit import Report

_POLL_S = 0.1
_POLLS_PER_SCRATCH = 10


class Run(NamedTuple):
    seconds: float
    cpu_seconds: float
    client_bytes: int
    worker_bytes: int
    scratch_bytes: int
    #: What the workers asked the system to read and to write. Only Linux counts these.
    read_bytes: int
    written_bytes: int
    report: Report | None


def _bytes_under(folder):
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += os.stat(f"{parent}/{name}").st_size
    return total


def run(output, *flags):
    """One whole `kinsplit run`."""
    measured = watch(output, "run", "--output", output, *flags)
    return measured._replace(
        report=Report.model_validate_json((output / "report.json").read_text())
    )


def watch(output, *arguments, module="kinsplit"):
    """Any command that writes `output`. Memory and scratch are the highest of frequent looks."""
    shutil.rmtree(output, ignore_errors=True)
    log = output.with_suffix(".log")
    command = [sys.executable, "-m", module, *map(str, arguments)]
    cpu, memory, reads, writes, scratch, polls = {}, {}, {}, {}, 0, 0
    parents, started = set(), time.perf_counter()
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as client:
        watched = psutil.Process(client.pid)
        while True:
            with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                # Listing the children reads every process of the machine.
                if not polls % _POLLS_PER_SCRATCH:
                    family = [watched, *watched.children(recursive=True)]
                    scratch = max(scratch, _bytes_under(f"{output}.work"))
                for process in family:
                    cpu[process.pid] = sum(process.cpu_times()[:2])
                    memory[process.pid] = max(memory.get(process.pid, 0), process.memory_info().rss)
                    if psutil.LINUX and process is not watched:
                        parents.add(process.ppid())
                        counts = process.io_counters()
                        reads[process.pid] = counts.read_chars
                        writes[process.pid] = counts.write_chars
            polls += 1
            with suppress(subprocess.TimeoutExpired):
                client.wait(_POLL_S)
                break
    seconds = time.perf_counter() - started
    if client.returncode:
        raise RuntimeError(log.read_text())
    driver_memory = memory.pop(client.pid)
    peaks = (driver_memory, max(memory.values(), default=0), scratch)
    # The workers' fork server inherits their counts when they end.
    moved = (sum(n for pid, n in each.items() if pid not in parents) for each in (reads, writes))
    return Run(seconds, sum(cpu.values()), *peaks, *moved, None)
