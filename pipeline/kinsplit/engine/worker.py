"""What surrounds a task on its worker: its access to the stores, its stored result, and its end.

Each attempt at a task writes files under a name of its own, and then creates the task's result if
there is none. So attempts never overwrite each other, and every reader sees the first to finish.
"""

import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, TypeVar, cast, get_type_hints

import pyarrow as pa
from pydantic import TypeAdapter, ValidationError

from kinsplit.core.errors import KinsplitError, LostFileError, RetryError
from kinsplit.storage import access, scratch, versions
from kinsplit.storage.access import Access, Session
from kinsplit.version import __version__

T = TypeVar("T")


@dataclass(frozen=True)
class Run:
    """What every task knows of the run that it belongs to."""

    access: Access = field(default_factory=Access)
    #: Where the shards' versions are. Without it, no read is checked.
    versions_url: str | None = None
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    version: str = field(default_factory=lambda: __version__)


_lock = threading.Lock()
#: The tasks that are running in this process, by the event that ends each, and their runs.
_running: dict[threading.Event, str] = {}
_stopped: deque[str] = deque(maxlen=64)


def stop(run_id: str) -> int:
    """End a run's tasks in this process at their next write. Returns how many are still there."""
    with _lock:
        if run_id not in _stopped:
            _stopped.append(run_id)
        events = [ended for ended, other in _running.items() if other == run_id]
    for ended in events:
        ended.set()
    return len(events)


@contextmanager
def _stoppable(run: Run, ended: threading.Event) -> Iterator[None]:
    with _lock:
        if run.id in _stopped:
            raise RetryError("The run was stopped.")
        _running[ended] = run.id
    try:
        yield
    finally:
        with _lock:
            del _running[ended]


def wrapping(outer: Callable[..., T], inner: Callable[..., T]) -> Callable[..., T]:
    """The task function `outer(inner, task, ...)`. Its result is stored as `inner` declares it."""
    return partial(outer, inner)


def _result_format(function: Callable[..., Any]) -> TypeAdapter[Any]:
    return _declared_result(function.args[0] if isinstance(function, partial) else function)


@cache
def _declared_result(function: Callable[..., Any]) -> TypeAdapter[Any]:
    return TypeAdapter(get_type_hints(function)["return"])


def find(url: str) -> bytes | None:
    with suppress(FileNotFoundError):
        return bytes(scratch.read(url))
    return None


def parsed(url: str, function: Callable[..., T], stored: bytes) -> T:
    """A stored result of the function. JSON, because scratch is never unpickled."""
    try:
        return cast("T", _result_format(function).validate_json(stored))
    except ValidationError:
        raise LostFileError(f"{url} is damaged.", url) from None


def keep(url: str, function: Callable[..., T], result: T) -> tuple[T, bytes]:
    """Store the result, unless another attempt came first. Returns what stands, and its JSON."""
    data = _result_format(function).dump_json(result)
    held = scratch.create(url, data)
    return (result if held == data else parsed(url, function, held)), held


def call_once(url: str, may_exist: bool, function: Callable[..., T], *arguments: Any) -> T:
    """Call the function unless its result is stored."""
    if may_exist and (stored := find(url)) is not None:
        return parsed(url, function, stored)
    result = function(*arguments)
    _check_reads()
    return keep(url, function, result)[0]


def _check_reads() -> None:
    session = access.session()
    urls = list(session.read)
    session.read.clear()
    session.check_versions(urls)


def _plain(error: KinsplitError) -> KinsplitError:
    """The message and the kind alone. A client that cannot unpickle an error would wait forever."""
    kind = next(cls for cls in type(error).__mro__ if cls.__module__ == KinsplitError.__module__)
    if isinstance(error, LostFileError):
        return LostFileError(str(error), error.url)
    return cast("KinsplitError", kind(str(error)))


def guarded(run: Run, call: Callable[..., Any], *earlier: Any) -> Any:
    """The task itself. It returns an expected failure, which Dask would log with a traceback."""
    for result in earlier:
        if isinstance(result, Exception):
            return result
    if run.version != __version__:
        return RetryError(f"A worker with kinsplit {__version__}, not {run.version}, has joined.")
    session = Session(run.access)
    if run.versions_url:
        session.check_versions = partial(versions.check, run.versions_url)
    try:
        with _stoppable(run, session.ended), access.using(session):
            try:
                result = call(list(earlier)) if earlier else call()
            except Exception as error:
                # A replaced shard can cause any failure but that of the store itself.
                if type(error) is not RetryError:
                    _check_reads()
                raise
            _check_reads()
            return result
    except KinsplitError as error:
        return _plain(error)
    finally:
        # Dask pauses a worker that seems full, even if all that it holds is free for reuse.
        if (pool := pa.default_memory_pool()).backend_name != "system":
            pool.release_unused()
