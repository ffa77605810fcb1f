"""How a run reaches its stores: with which options, and how long it retries when they fail."""

import errno
import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

import dask.config
import fsspec
import tenacity
from fsspec.implementations.local import LocalFileSystem

from kinsplit.config import storage_options
from kinsplit.config.commands import ReadSettings
from kinsplit.config.job import Job
from kinsplit.core.errors import (
    DeniedError,
    KinsplitError,
    LostFileError,
    RetryError,
    SettingsError,
)
from kinsplit.core.logs import log_event

T = TypeVar("T")

LOCAL = LocalFileSystem()
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure"}
#: botocore's and s3fs's retries multiply: a request that hangs would take half an hour to fail.
_S3_DEFAULTS = {"config_kwargs": {"retries": {"total_max_attempts": 1}, "max_pool_connections": 64}}
_WAIT = tenacity.wait_random_exponential(multiplier=0.1, max=10)
_LASTING_ERRORS = (PermissionError, NotADirectoryError, IsADirectoryError, FileExistsError)
_LASTING_NUMBERS = (errno.EROFS, errno.ENAMETOOLONG, errno.ELOOP, errno.ENOSYS, errno.ENOTSUP)
_FULL = (errno.ENOSPC, errno.EDQUOT)
#: Parts of the names of errors that the stores' libraries raise for bad credentials or options.
_LASTING_NAMES = ("Credential", "Authentication", "ParamValidation", "Profile", "InvalidURL")


@dataclass(frozen=True)
class Access:
    """The storage options, and the seconds for which a failing request is retried.

    The options are left out of `repr`: this travels with every task, and Dask logs a failed task's
    arguments.
    """

    options: tuple[str, ...] = field(default=(), repr=False)
    patience_s: float = 0


def of(job: Job | ReadSettings) -> Access:
    return Access(job.storage_option, job.patience.total_seconds())


@dataclass
class Session:
    """The use of the stores by one task or one driver, in all its threads."""

    access: Access
    #: Once it is set, nothing more is written or retried.
    ended: threading.Event = field(default_factory=threading.Event)
    #: Every URL that was read.
    read: set[str] = field(default_factory=set)
    #: Raises if one of the URLs is a shard that has been replaced.
    check_versions: Callable[[Iterable[str]], None] = lambda _: None


_SESSION: ContextVar[Session] = ContextVar("session")


def session() -> Session:
    """Return the current session or, outside `using`, one without options or retries."""
    return _SESSION.get(None) or Session(Access())


@contextmanager
def using(current: Session) -> Iterator[None]:
    """Make a session the current one, translate the system's errors, and end it on exit."""
    token = _SESSION.set(current)
    try:
        with translate_errors():
            yield
    finally:
        _SESSION.reset(token)
        current.ended.set()


def check_not_ended() -> None:
    """Raise `RetryError` if the current session has ended."""
    if session().ended.is_set():
        raise RetryError("The run was stopped.")


@contextmanager
def translate_errors() -> Iterator[None]:
    """Turn an `OSError` into a `LostFileError`, a `DeniedError` or a `RetryError`."""
    try:
        yield
    except FileNotFoundError as error:
        url = str(error.filename or error)
        raise LostFileError(f"{url} has gone.", url) from error
    except OSError as error:
        if isinstance(error, _LASTING_ERRORS) or error.errno in _LASTING_NUMBERS:
            message = f"Cannot use a path: {error}. Check it and its permissions."
            raise DeniedError(message) from error
        remedy = "Free some space, and run" if error.errno in _FULL else "Run"
        raise RetryError(
            f"The storage or the cluster failed: {error}. {remedy} the same job again to resume."
        ) from error


def protocol(url: str) -> str:
    """Return the scheme of a remote URL, such as "s3", or "" for a local path."""
    scheme, is_url, _ = url.partition("://")
    return scheme if is_url and "/" not in scheme and scheme not in LOCAL.protocol else ""


def _given() -> tuple[dict[str, Any], dict[str, Any]]:
    """The options for any store, and those under a protocol's name."""
    options = storage_options.nested(session().access.options)
    known = options.keys() & {*fsspec.available_protocols()}
    named = {name: options.pop(name) for name in known if isinstance(options[name], dict)}
    return options, named


def check_options_apply(urls: Iterable[str]) -> None:
    """Raise `SettingsError` if the URLs use several stores and an option names no store.

    One store's secrets must not be sent to another.
    """
    stores = sorted({protocol(url) for url in urls} - {""})
    if len(stores) > 1 and (names := list(_given()[0])):
        raise SettingsError(
            f"The job uses {' and '.join(stores)}. Say which one --storage-option {names[0]} "
            f"is for, as in {stores[0]}.{names[0]}=VALUE."
        )


def locate(url: str) -> tuple[Any, str]:
    """Return a URL's fsspec filesystem, with the session's options, and the path in it.

    Raises `SettingsError` if the protocol's package is missing, or if the URL holds an option.
    """
    if not (name := protocol(url)):
        return LOCAL, LOCAL._strip_protocol(url)
    try:
        kind = fsspec.get_filesystem_class(name)
    except (ImportError, ValueError) as error:
        extra = _EXTRAS.get(name)
        cause = f"install kinsplit with its extra, as kinsplit[{extra}]" if extra else error
        raise SettingsError(f"Cannot open {url}: {cause}.") from None
    if implied := list(kind._get_kwargs_from_urls(url)):
        raise SettingsError(
            f"Cannot open {url}. Leave its {implied[0]} out of the URL, and pass "
            f"--storage-option {implied[0]}=VALUE."
        )
    names = [name, *([kind.protocol] if isinstance(kind.protocol, str) else kind.protocol)]
    general, named = _given()
    options = dask.config.merge(
        _S3_DEFAULTS if "s3" in names else {},
        *(fsspec.config.conf.get(alias, {}) for alias in names),
        general,
        *(named.get(alias, {}) for alias in names),
    )
    fs = with_retries(url, lambda: kind(**options | {"use_listings_cache": False}))
    if "s3" in names:
        fs.retries = 1
    return fs, fs._strip_protocol(url)


def _is_lasting(error: Exception) -> bool:
    status = getattr(error, "status_code", None) or getattr(error, "code", None)
    return (
        isinstance(error, (*_LASTING_ERRORS, TypeError, NotImplementedError))
        or type(error) is ValueError
        or getattr(error, "errno", None) in _LASTING_NUMBERS
        or any(part in type(error).__name__ for part in _LASTING_NAMES)
        or status in (401, 403)
        or str(error).startswith("Forbidden")
    )


def _cause(error: Exception) -> str:
    options = {"given": storage_options.nested(session().access.options)}
    text = storage_options.scrubbed(str(error), options | {"configured": fsspec.config.conf})
    return text.strip().partition("\n")[0].rstrip(".")[:300] or type(error).__name__


def _once(url: str, request: Callable[[], T]) -> T:
    """A library's error may quote a secret, so only a scrubbed copy of its message leaves."""
    check_not_ended()
    try:
        return request()
    except KinsplitError:
        raise
    except FileNotFoundError:
        failure: Exception = FileNotFoundError(errno.ENOENT, "No such object", url)
    except Exception as error:
        failure = ConnectionError(_cause(error))
        if _is_lasting(error):
            failure = DeniedError(
                f"Cannot use {url}: {failure}. Check the URL, the credentials and --storage-option."
            )
    raise failure


def with_retries(url: str, request: Callable[[], T], *, reads_shard: bool = False) -> T:
    """Return the result of a request, retrying it for as long as the session's patience lasts.

    Raises `RetryError` after that, and at once `DeniedError` or `FileNotFoundError` for a failure
    that will not pass. With `reads_shard`, each retry first checks that the shard is unchanged.
    """
    current = session()
    patience_s = current.access.patience_s

    def before_waiting(state: tenacity.RetryCallState) -> None:
        if reads_shard:
            current.check_versions([url])
        # Many requests fail together, and most succeed at their second attempt.
        level = logging.WARNING if state.attempt_number == 3 else logging.DEBUG
        cause = state.outcome and state.outcome.exception()
        log_event("retry", f"storage: {url}: {cause}; trying again", level, url=url)

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(ConnectionError),
        stop=tenacity.stop_after_delay(patience_s),
        wait=lambda state: min(_WAIT(state), max(0, patience_s - (state.seconds_since_start or 0))),
        sleep=tenacity.sleep_using_event(current.ended),
        before_sleep=before_waiting,
        reraise=True,
    )
    try:
        result: T = retrying(_once, url, request)
    except ConnectionError as error:
        raise RetryError(
            f"The storage failed for {patience_s:g} s (--patience) at {url}: {error}. "
            "Run the same job again to resume."
        ) from None
    return result
