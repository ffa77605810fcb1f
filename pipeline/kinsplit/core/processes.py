"""Starting the local cluster's processes. This file loads quickly: it imports nothing of Dask."""

import multiprocessing
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from multiprocessing import forkserver, resource_tracker
from threading import current_thread, main_thread

import psutil

#: Dask's own allocator setting hands every large array back to the system, and the page faults of
#: getting the next one then cost as much as the arithmetic.
WORKER_ENVIRONMENT = {
    "MALLOC_TRIM_THRESHOLD_": str(2**26),
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    # With a separate pool, Arrow would keep memory that NumPy cannot use.
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    "MKL_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
INTERRUPTS = (signal.SIGINT, signal.SIGTERM)
START_METHOD = ContextVar("start_method", default="spawn")


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    """Hold Ctrl-C and SIGTERM back until the end. Processes started meanwhile never see Ctrl-C.

    A terminal sends it to the workers too, and each would print a traceback.
    """
    if current_thread() is not main_thread() or not hasattr(signal, "pthread_sigmask"):
        yield
        return
    # Starting the tracker would unblock the signal again.
    resource_tracker.ensure_running()
    received: list[int] = []
    handled = [number for number in INTERRUPTS if callable(signal.getsignal(number))]
    handlers = {n: signal.signal(n, lambda number, _: received.append(number)) for n in handled}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])


@contextmanager
def workers_preloaded(modules: list[str]) -> Iterator[None]:
    """Begin loading modules in a process that local workers are then forked from.

    They load once for all workers, and while the caller is still importing. This takes over
    the process's environment and its fork server, so it is for commands and not for the library.
    """
    if "forkserver" not in multiprocessing.get_all_start_methods():
        yield
        return
    os.environ.update(WORKER_ENVIRONMENT)
    forkserver.set_forkserver_preload(modules)
    with interrupts_deferred():
        before = set(psutil.Process().children())
        forkserver.ensure_running()
        started = set(psutil.Process().children()) - before
    token = START_METHOD.set("forkserver")
    try:
        yield
    finally:
        START_METHOD.reset(token)
        # After an early error it would go on loading, and hold the command's output open.
        for process in started:
            with suppress(psutil.NoSuchProcess):
                process.kill()
