"""Whole objects and byte ranges at fsspec URLs. A reader never sees a half-written object."""

import io
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

import fsspec
import numpy as np
import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem

from kinsplit.arrays import Array, Records
from kinsplit.errors import SettingsError

_RANGES_AT_ONCE = 32
_CALLS_AT_ONCE = 16
_AHEAD_BYTES = 2**23
T = TypeVar("T")
R = TypeVar("R")


class File(NamedTuple):
    """A stored object. Its size and version change when it is replaced."""

    url: str
    size: int
    version: str


def _locate(url: str) -> tuple[Any, str]:
    try:
        fs, path = fsspec.url_to_fs(url, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise SettingsError(f"Cannot open {url}: {error}") from None
    return fs, path


def _url(fs: Any, path: str) -> str:
    return path if isinstance(fs, LocalFileSystem) else str(fs.unstrip_protocol(path))


def protocol(url: str) -> str:
    """What two absolute URLs share if they are in one store."""
    return url.rpartition("://")[0]


def absolute(url: str) -> str:
    """The URL in one spelling that means the same on every worker."""
    return _url(*_locate(url)).rstrip("/") or "/"


def _file(fs: Any, info: dict[str, Any]) -> File:
    stamps = ("ETag", "etag", "generation", "mtime", "last_modified", "created")
    version = next((info[stamp] for stamp in stamps if info.get(stamp)), "")
    return File(_url(fs, info["name"]), info["size"], str(version))


def stat(url: str) -> File | None:
    """The object at the URL, or None for a folder or nothing."""
    fs, path = _locate(url)
    with suppress(FileNotFoundError, NotADirectoryError):
        info = fs.info(path)
        if info.get("islink"):
            info = fs.info(os.path.realpath(path)) | {"name": info["name"]}
        if info["type"] == "file":
            return _file(fs, info)
    return None


def in_threads(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """For calls that wait on the storage. The first failure ends those that have not begun."""
    with ThreadPoolExecutor(_CALLS_AT_ONCE) as pool:
        return list(pool.map(function, items))


def exists(url: str) -> bool:
    """Whether an object or a folder is there."""
    fs, path = _locate(url)
    return bool(fs.exists(path))


def _files(fs: Any, listing: dict[str, dict[str, Any]]) -> list[File]:
    # A link's own size and time say nothing of its target, and a broken link is lost data.
    found = []
    for path, info in listing.items():
        if info.get("islink") and os.path.isdir(path):
            found += files_under(path + "/")
        elif info.get("islink"):
            found.append(stat(path) or File(path, 0, ""))
        elif info["type"] == "file":
            found.append(_file(fs, info))
    return found


def files_under(url: str) -> list[File]:
    """Every object below a folder, at any depth."""
    fs, path = _locate(url)
    if isinstance(fs, LocalFileSystem):
        entries = fs.ls(path, detail=True) if os.path.isdir(path) else []
        folders = [e["name"] for e in entries if e["type"] == "directory" and not e["islink"]]
        below = [file for folder in folders for file in files_under(folder)]
        return _files(fs, {entry["name"]: entry for entry in entries}) + below
    return _files(fs, fs.find(path, detail=True))


def files_matching(pattern: str) -> list[File]:
    """Every object that matches a glob, or lies below a folder that does."""
    fs, path = _locate(pattern)
    matches = fs.glob(path, detail=True)
    folders = [p for p, i in matches.items() if i["type"] == "directory" and not i.get("islink")]
    below = [file for folder in folders for file in files_under(_url(fs, folder))]
    return list(dict.fromkeys(_files(fs, matches) + below))


@contextmanager
def opened(url: str, *, in_order: bool = False) -> Iterator[BinaryIO]:
    """A seekable file that fetches only what is asked of it or, if read in order, some more."""
    fs, path = _locate(url)
    cache = "readahead" if in_order else "none"
    with fs.open(path, "rb", cache_type=cache, block_size=_AHEAD_BYTES) as file:
        yield file


def read(url: str) -> bytes:
    fs, path = _locate(url)
    data: bytes = fs.cat_file(path)
    return data


def read_if_present(url: str) -> bytes | None:
    with suppress(FileNotFoundError):
        return read(url)
    return None


def _check_length(url: str, length: int, expected: int) -> None:
    if length != expected:
        raise OSError(f"{url} gave {length} bytes where {expected} were expected")


def read_ranges(ranges: Sequence[tuple[str, int, int]], dtype: np.dtype[Any]) -> Array:
    """Byte ranges (url, start, stop) of one store, end to end, as a flat array."""
    ranges = [(url, start, stop) for url, start, stop in ranges if stop > start]
    buffer = np.empty(sum(stop - start for _, start, stop in ranges), np.uint8)
    filled = 0
    if ranges and isinstance(_locate(ranges[0][0])[0], LocalFileSystem):
        for url, start, stop in ranges:
            with open(url, "rb") as file:
                file.seek(start)
                _check_length(
                    url, file.readinto(buffer[filled:][: stop - start].data), stop - start
                )
            filled += stop - start
        return buffer.view(dtype)
    for first in range(0, len(ranges), _RANGES_AT_ONCE):
        urls, starts, stops = map(list, zip(*ranges[first : first + _RANGES_AT_ONCE], strict=True))
        pieces = _locate(urls[0])[0].cat_ranges(urls, starts, stops, on_error="raise")
        for url, start, stop, piece in zip(urls, starts, stops, pieces, strict=True):
            if isinstance(piece, Exception):
                raise piece
            _check_length(url, len(piece), stop - start)
            buffer[filled : filled + len(piece)] = np.frombuffer(piece, np.uint8)
            filled += len(piece)
    return buffer.view(dtype)


@contextmanager
def _staged(path: str, pieces: Iterable[bytes | memoryview]) -> Iterator[Path]:
    temporary = Path(path).with_name(f".{uuid.uuid4().hex}.tmp")
    temporary.parent.mkdir(parents=True, exist_ok=True)
    try:
        with temporary.open("wb") as file:
            file.writelines(pieces)
        yield temporary
    finally:
        temporary.unlink(missing_ok=True)


def _write_pieces(url: str, pieces: Iterable[bytes | memoryview]) -> None:
    fs, path = _locate(url)
    if isinstance(fs, LocalFileSystem):
        with _staged(path, pieces) as temporary:
            temporary.replace(path)
    else:
        whole = io.BytesIO()
        whole.writelines(pieces)
        fs.pipe_file(path, whole.getvalue())


def write(url: str, data: bytes | memoryview) -> None:
    _write_pieces(url, [data])


def create(url: str, data: bytes) -> bytes:
    """Write unless the object exists, and return what it then holds."""
    fs, path = _locate(url)
    with suppress(FileExistsError):
        if isinstance(fs, LocalFileSystem):
            with _staged(path, [data]) as temporary:
                os.link(temporary, path)
        else:
            fs.pipe_file(path, data, mode="create")
    return read(url)


def write_arrays(url: str, arrays: Iterable[Array]) -> None:
    """Arrays end to end. Each is done with before the next is asked for."""
    _write_pieces(
        url, (np.ascontiguousarray(own).reshape(-1).view(np.uint8).data for own in arrays)
    )


def write_array(url: str, array: Array) -> None:
    write_arrays(url, [array])


def read_array(url: str, dtype: np.dtype[Any]) -> Records:
    return np.frombuffer(read(url), dtype)


def serialised(table: pa.Table) -> memoryview:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return memoryview(sink.getvalue())


def write_table(url: str, table: pa.Table) -> None:
    write(url, serialised(table))


def read_table(url: str) -> pa.Table:
    return pa.ipc.open_stream(read(url)).read_all()


def remove(url: str) -> None:
    """Delete an object or a whole folder, if it is there."""
    fs, path = _locate(url)
    with suppress(FileNotFoundError):
        if not isinstance(fs, LocalFileSystem):
            fs.rm(path, recursive=True)
        elif os.path.isdir(path):
            # fs.rm would read brackets and stars in the name as a pattern.
            shutil.rmtree(path)
        else:
            os.remove(path)


def remove_ending(url: str, suffix: str) -> None:
    """Delete the objects below a folder whose names end in `suffix`."""
    fs, _ = _locate(url)
    urls = [file.url for file in files_under(url) if file.url.endswith(suffix)]
    if isinstance(fs, LocalFileSystem):
        for path in urls:
            Path(path).unlink(missing_ok=True)
    elif urls:
        fs.rm(urls)


def remove_if_empty(url: str) -> None:
    """Delete a local folder with nothing in it. Object stores have no such thing."""
    fs, path = _locate(url)
    if isinstance(fs, LocalFileSystem):
        with suppress(OSError):
            os.rmdir(path)
